"""The engine's one loop: schedule and launch a step, then collect the one before it."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Protocol

from latentserve.core.block_hash import PAGE_SIZE
from latentserve.core.request import Request
from latentserve.engine.events import EngineEvent, Written
from latentserve.engine.kv_cache.offloading import HostCopy
from latentserve.engine.limits import Limits
from latentserve.engine.scheduler.admission import CacheCounts
from latentserve.engine.scheduler.batch import Batch, StepOutput
from latentserve.engine.scheduler.scheduler import Counts, PromptBudget, Scheduler
from latentserve.engine.scheduler.sequence import Mode, Sequence

STEPS_AHEAD = 1
"""Launched steps that stay queued on the device while the host reads an earlier one, for each stage."""

PIPELINE_POLL_SECONDS = 0.0005


class Handle(Protocol):
    def done(self) -> bool: ...

    def collect(self, progress: Callable[[], None]) -> StepOutput:
        """Wait for the step, calling `progress` as its layers pass."""


class Launcher(Protocol):
    idle_wait: float | None  # how long it may go without a call to `launch`; None for ever

    def launch(self, batch: Batch, written: Callable[[int, Any], None]) -> Handle | None:
        """Queue a step, which may be empty. `written(planes, event)` follows each layer of chunks."""

    def leave(self) -> None:
        """Return once no other rank needs this one."""


class HostCopier(Protocol):
    def start(self, copy: HostCopy, on_end: Callable[[Exception | None], None]) -> None:
        """Return at once. Another thread calls `on_end`."""

    def stalled_seconds(self) -> float:
        """How long the copy that is under way has taken."""


@dataclass(frozen=True)
class Load:
    """A snapshot that other threads may read."""

    waiting: int
    queued_tokens: int
    pages_free: int
    pages_cached: int
    pages_in_use: int
    pages_on_host: int
    counts: Counts
    cache_counts: CacheCounts


@dataclass(frozen=True)
class _Launched:
    handle: Handle
    scheduled: bool  # else the step is padding, which keeps other attention groups company


class Engine:
    """`run` has a thread of its own. Every other method may be called from any thread, and never waits."""

    def __init__(
        self,
        limits: Limits,
        launcher: Launcher,
        notify: Callable[[list[EngineEvent]], object],
        prompt_budget: PromptBudget | None = None,
        host_copier: HostCopier | None = None,
    ) -> None:
        self._scheduler = Scheduler(limits, prompt_budget)
        self._launcher = launcher
        self._steps_ahead = STEPS_AHEAD * limits.num_stages
        self._is_pipelined = limits.num_stages > 1
        self._host_copier = host_copier
        self._notify = notify
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._stopped = False
        self._progressed: float | None = None
        self.load = self._measure()

    def submit(self, attempt: int, request: Request, mode: Mode) -> None:
        self._commands.put(partial(self._scheduler.add, Sequence(attempt, request, mode)))

    def land(self, attempt: int, num_tokens: int) -> None:
        self._commands.put(partial(self._scheduler.land, attempt, num_tokens))

    def start(self, attempt: int, token: int) -> None:
        self._commands.put(partial(self._scheduler.start, attempt, token))

    def end(self, attempt: int) -> None:
        self._commands.put(partial(self._scheduler.end, attempt))

    def reset_prefix_cache(self) -> None:
        self._commands.put(self._scheduler.kv_cache.reset_prefix_cache)

    def stop(self) -> None:
        self._commands.put(partial(setattr, self, "_stopped", True))

    def stalled_seconds(self) -> float:
        """How long the loop has been busy without finishing a layer or a step, or a host copy has taken."""
        progressed = self._progressed
        stepping = 0.0 if progressed is None else time.monotonic() - progressed
        return max(stepping, self._host_copier.stalled_seconds()) if self._host_copier else stepping

    def progress(self) -> None:
        """A layer has passed. Once the loop has ended, its rank only follows others, and is not timed."""
        if self._progressed is not None:
            self._progressed = time.monotonic()

    def run(self) -> None:
        in_flight: deque[_Launched] = deque()
        busy = False
        while not self._stopped:
            self._handle_commands(wait=not busy)
            if launched := self._launch():
                in_flight.append(launched)
            busy = bool(in_flight)
            if self._is_pipelined and in_flight and not launched:
                self._await_step_or_command(in_flight[0].handle)
            elif len(in_flight) > (self._steps_ahead if launched else 0):
                self._collect(in_flight.popleft())
            while in_flight and in_flight[0].handle.done():  # always so on a CPU
                self._collect(in_flight.popleft())
        self._progressed = None
        self._launcher.leave()

    def _await_step_or_command(self, handle: Handle) -> None:
        """While a step is in the later stages, the first is free for a prompt, here or in another group."""
        for _ in range(max(1, round((self._launcher.idle_wait or 1) / PIPELINE_POLL_SECONDS))):
            if handle.done() or not self._commands.empty():
                return
            time.sleep(PIPELINE_POLL_SECONDS)

    def _handle_commands(self, wait: bool) -> None:
        if wait:
            self._progressed = None
            with suppress(Empty):
                self._commands.get(timeout=self._launcher.idle_wait)()
        if wait or not self._is_pipelined:  # there, commands go on arriving while a later stage hangs
            self._progressed = time.monotonic()
        while not self._commands.empty():
            self._commands.get()()

    def _launch(self) -> _Launched | None:
        scheduled = self._scheduler.schedule()
        batch = scheduled.batch if scheduled else Batch()
        exports = scheduled.exports() if scheduled else []

        def written(num_planes: int, event: Any) -> None:
            self.progress()
            layer = [Written(attempt, c.end, c.samples, num_planes, event) for attempt, c in exports]
            if events := self._scheduler.take_events() + layer:
                self._notify(events)

        # A page that is being swapped out must not be announced to a transfer before it is copied.
        # Before a first token, events would wake the event loop just when the launch needs the GIL.
        # So those of a step with chunks go with its first layer.
        if batch.swap_out or batch.chunks or batch.landed:
            self.load = self._measure()
        else:
            self._publish()
        handle = self._launcher.launch(batch, written)
        if self._host_copier:
            for copy in self._scheduler.kv_cache.take_host_copies():
                self._host_copier.start(copy, partial(self._on_host_copy, copy))
        self._publish()
        return _Launched(handle, scheduled=bool(scheduled)) if handle else None

    def _on_host_copy(self, copy: HostCopy, error: Exception | None) -> None:
        def end() -> None:
            if error:
                raise error
            self._scheduler.end_host_copy(copy)

        self._commands.put(end)

    def _collect(self, launched: _Launched) -> None:
        output = launched.handle.collect(self.progress)
        if launched.scheduled:
            self._scheduler.confirm(output)
            self._publish()

    def _publish(self) -> None:
        self.load = self._measure()
        if events := self._scheduler.take_events():
            self._notify(events)

    def _measure(self) -> Load:
        scheduler = self._scheduler
        pages = self._scheduler.kv_cache.groups[0]
        blocks = pages.spec.page_tokens // PAGE_SIZE  # so that a page is 64 tokens, whatever the model
        return Load(
            waiting=scheduler.num_waiting,
            queued_tokens=scheduler.num_queued_tokens,
            pages_free=blocks * pages.num_free,
            pages_cached=blocks * pages.num_cached,
            pages_in_use=blocks * pages.num_in_use,
            pages_on_host=blocks * pages.num_on_host,
            counts=replace(scheduler.counts),
            cache_counts=scheduler.cache_counts,
        )
