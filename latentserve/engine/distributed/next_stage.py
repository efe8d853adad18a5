"""Passing each step on to the rank in the same place of the next pipeline stage."""

import threading
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from enum import StrEnum, auto
from typing import Any

from latentserve.engine.distributed.lockstep import RANK_IDLE_WAIT
from latentserve.engine.distributed.packing import StageBatch, pack_for_stage
from latentserve.engine.distributed.stage_links import StageLinks
from latentserve.engine.runner.graphs import step_stream
from latentserve.engine.runner.model_runner import StepSize
from latentserve.engine.runner.stage_runner import StageRunner
from latentserve.models.ranks import Ranks

IDLE_NOTICES = 2
"""After a step, the calls that a `StepMonitor` needs to see that work has ended."""


class Notice(StrEnum):
    STEP = auto()
    IDLE = auto()
    LEAVE = auto()


class NextStage:
    """Notices go from a thread, so that a stage can start a step while the next is still at work."""

    def __init__(self, links: StageLinks, ranks: Ranks, stopping: threading.Event) -> None:
        self._links = links
        self._stage = ranks.stage + 1
        self._stopping = stopping
        self._thread = ThreadPoolExecutor(1, "next-stage")
        self._sent: deque[Future[None]] = deque()
        self._idle_notices = 0
        self._notified_at = 0.0

    def step(self, runner: StageRunner, batch: StageBatch, size: StepSize) -> None:
        self._idle_notices = 0
        notice = {"kind": Notice.STEP, "size": size, "profile": runner.monitor.profiler.agreed}
        self._notify(notice, pack_for_stage(batch))
        if size.num_tokens:
            with step_stream(runner.device):
                self._links.states.send(runner.states[: size.num_tokens])

    def idle(self) -> None:
        """Repeated now and then, which is how an idle pipeline notices a stage that has died."""
        self._raise_failure()
        self._idle_notices += 1
        is_due = not self._sent and time.monotonic() - self._notified_at > RANK_IDLE_WAIT / 2
        if is_due or self._idle_notices <= IDLE_NOTICES:
            self._notify({"kind": Notice.IDLE})

    def leave(self) -> None:
        self._notify({"kind": Notice.LEAVE})
        self._links.states.flush()
        self._thread.shutdown()

    def _notify(self, notice: dict[str, Any], data: bytes = b"") -> None:
        self._raise_failure()
        self._notified_at = time.monotonic()
        self._sent.append(self._thread.submit(self._deliver, notice, data))

    def _deliver(self, notice: dict[str, Any], data: bytes) -> None:
        self._links.steps.send(self._stage, notice, data)
        is_stopping, _ = self._links.steps.receive(self._stage)
        if is_stopping:
            self._stopping.set()

    def _raise_failure(self) -> None:
        while self._sent and self._sent[0].done():
            self._sent.popleft().result()
