"""The thread that builds the engine and then runs its loop, and how to tell that it is stuck."""

import asyncio
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TypeVar

import torch

from latentserve.config.settings import WorkerSettings
from latentserve.engine.distributed.later_stage import follow_stage
from latentserve.engine.distributed.lockstep import Lockstep
from latentserve.engine.distributed.pipeline import FirstStage
from latentserve.engine.distributed.placement import Placement, place
from latentserve.engine.distributed.rendezvous import common_store
from latentserve.engine.distributed.stage_copies import copy_in_every_stage, follow_copies
from latentserve.engine.distributed.stage_links import StageLinks
from latentserve.engine.events import EngineEvent
from latentserve.engine.kv_cache.host_memory import CopyThread
from latentserve.engine.loop import Engine, Launcher
from latentserve.engine.runner.stage_runner import EarlyStageRunner, StageRunner
from latentserve.engine.startup.build import Built, build
from latentserve.kernels.compilation import compile_seconds, install_triton_hooks
from latentserve.kvtransfer.transport import STAGING_BYTES
from latentserve.worker.activity import ActivityMonitor, CpuMeter
from latentserve.worker.pace import Pace, TimedLauncher
from latentserve.worker.rank_board import RankBoard

STUCK_SECONDS = 8.0
"""Without finishing a copy of pages, or without a finished layer or an active rank."""

COMPILE_SECONDS = 300.0
STALLED_SECONDS = 0.5
"""After this long without a finished layer, a rank asks whether another is active."""

DEPLOYMENT_KEY = "latentserve/deployment"

T = TypeVar("T")


def on_loop(callback: Callable[[T], None]) -> Callable[[T], None]:
    """Wraps a callback so that any thread can have it run on the current event loop."""
    loop = asyncio.get_running_loop()

    def call(value: T) -> None:
        with suppress(RuntimeError):  # the loop has closed, and the process is ending
            loop.call_soon_threadsafe(callback, value)

    return call


class EngineThread:
    """`built` resolves when the engine can take requests, and `ended` when the thread is over."""

    engine: Engine
    pace: Pace
    board: RankBoard
    deployment: str  # an id that all ranks share
    links: StageLinks | None
    _activity: ActivityMonitor
    _cpu_meter: CpuMeter | None = None
    _stage: StageRunner | None = None

    def __init__(self, settings: WorkerSettings, notify: Callable[[list[EngineEvent]], None]) -> None:
        self._settings = settings
        self._notify = on_loop(notify)
        self._built: Future[Built] = Future()
        self._ended: Future[None] = Future()
        self.built, self.ended = asyncio.wrap_future(self._built), asyncio.wrap_future(self._ended)
        self.stopping = threading.Event()  # this or another rank has been told to stop
        self.stepping = False  # loading is over
        # A daemon, so that a hung device cannot keep the process alive.
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def stuck(self) -> bool:
        return min(self.engine.stalled_seconds(), self._activity.idle_seconds()) > STUCK_SECONDS

    def _active(self) -> bool:
        """Whether this rank is doing work that the engine's own progress does not show."""
        if (
            self._stage and self._stage.has_advanced()
        ):  # the engine hears of a pipeline's step only at its end
            return True
        if (seconds := compile_seconds(self._thread)) is not None:
            return seconds < COMPILE_SECONDS
        return self._cpu_meter is not None and self._cpu_meter.computed()

    def _stalled(self) -> bool:
        """Only a rank that schedules has an engine."""
        return hasattr(self, "engine") and self.engine.stalled_seconds() > STALLED_SECONDS

    def _run(self) -> None:
        try:
            self._serve()
        except _GaveUp:
            self._ended.set_result(None)
        except BaseException as error:
            self._ended.set_exception(error)
        else:
            self._ended.set_result(None)

    def _serve(self) -> None:
        placement = place(self._settings)
        built = build(self._settings, placement, STAGING_BYTES, self._give_up_if_stopping)
        self.links = placement.links
        self._watch(built, placement)
        self.stepping = True
        if placement.ranks.stage:
            self._follow_first_stage(built, placement)
        elif placement.ranks.tensor_rank:
            self._launcher(built, placement).leave()
        else:
            self._schedule(built, placement)
        # Other ranks' last steps need the collectives and sends that are still queued here.
        torch.get_device_module(placement.device).synchronize()

    def _watch(self, built: Built, placement: Placement) -> None:
        if isinstance(built.runner, StageRunner):
            self._stage = built.runner
        if placement.device.type == "cuda":
            install_triton_hooks()
        else:  # on a GPU, CPU time says nothing: the driver spins while it waits for a hung device
            self._cpu_meter = CpuMeter()
        self._activity = ActivityMonitor(common_store(), self._active, self._stalled)
        built.runner.monitor.reset()
        self.board = RankBoard(common_store(), placement.ranks, built.runner.monitor)

    def _follow_first_stage(self, built: Built, placement: Placement) -> None:
        assert self._stage and placement.links
        if built.host_cache:
            follow_copies(built.host_cache, placement.links)
        self._built.set_result(built)
        follow_stage(self._stage, placement.ranks, placement.links, self.stopping)

    def _schedule(self, built: Built, placement: Placement) -> None:
        self.deployment = common_store().compare_set(DEPLOYMENT_KEY, "", secrets.token_hex(4)).decode()
        limits = built.runner.limits
        gap = self._settings.max_token_gap / 1000
        stall = self._settings.max_history_stall / 1000
        self.pace = Pace(built.speeds, limits.max_num_batched_tokens, gap, stall)
        launcher = TimedLauncher(self._launcher(built, placement), built.runner, self.pace)
        self.engine = Engine(
            limits, launcher, self._notify, self.pace.prompt_budget, self._host_copier(built)
        )
        built.runner.progress = self.engine.progress
        self._built.set_result(built)
        self.engine.run()

    def _launcher(self, built: Built, placement: Placement) -> Launcher:
        runner = built.runner
        ranks = placement.ranks
        batch_group = placement.batch_group
        if not batch_group:
            return runner
        if not placement.links:
            return Lockstep(runner, ranks, batch_group, self.stopping)
        assert isinstance(runner, EarlyStageRunner)
        return FirstStage(runner, ranks, batch_group, self.stopping, placement.links)

    def _host_copier(self, built: Built) -> CopyThread | None:
        if not built.host_cache:
            return None
        if not self.links:
            return CopyThread(built.host_cache.copy)
        num_stages = built.runner.limits.num_stages
        return CopyThread(partial(copy_in_every_stage, built.host_cache, self.links, num_stages))

    def _give_up_if_stopping(self) -> None:
        if self.stopping.is_set():
            raise _GaveUp


class _GaveUp(Exception):
    """Told to stop while loading."""
