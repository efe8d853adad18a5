"""The thread that builds the engine and then runs its loop, and how to tell that it is stuck."""

import asyncio
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

from latentserve.engine.build import Built, build
from latentserve.engine.distributed import place
from latentserve.engine.lockstep import Lockstep
from latentserve.engine.loop import Engine, Launcher
from latentserve.engine.notices import Notice
from latentserve.kvtransfer.transport import STAGING_BYTES
from latentserve.settings import WorkerSettings

STUCK_SECONDS = 8.0
"""Without finishing one layer, or one copy of pages."""

COMPILE_SECONDS = 300.0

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

    def __init__(self, settings: WorkerSettings, notify: Callable[[list[Notice]], None]) -> None:
        self._settings = settings
        self._notify = on_loop(notify)
        self._built: Future[Built] = Future()
        self._ended: Future[None] = Future()
        self.built, self.ended = asyncio.wrap_future(self._built), asyncio.wrap_future(self._ended)
        self.stopping = threading.Event()  # this or another rank has been told to stop
        self.stepping = False  # loading is over
        self._compiled_at = time.monotonic()
        # A daemon, so that a hung device cannot keep the process alive.
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def stuck(self) -> bool:
        stalled = self.engine.stalled_seconds()
        if 1 < stalled < COMPILE_SECONDS and self._compiling():
            self._compiled_at = time.monotonic()
        # The step that needed the compile still has to run after it.
        return min(stalled, time.monotonic() - self._compiled_at) > STUCK_SECONDS

    def whereabouts(self) -> str:
        return " > ".join(f"{frame.name}:{frame.lineno}" for frame in self._stack()[-6:])

    def _stack(self) -> traceback.StackSummary:
        frame = sys._current_frames().get(self._thread.ident or 0)
        return traceback.extract_stack(frame) if frame else traceback.StackSummary()

    def _compiling(self) -> bool:
        """A shape that the rehearsal did not cover can need a new kernel."""
        return any("compile" in frame.name for frame in self._stack())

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
        launcher: Launcher = built.runner
        if placement.batch_group:
            launcher = Lockstep(built.runner, placement.ranks, placement.batch_group, self.stopping)
        self.stepping = True
        if placement.ranks.tensor_rank:
            launcher.leave()
            return
        self.engine = Engine(built.runner.limits, launcher, self._notify)
        self._built.set_result(built)
        self.engine.run()

    def _give_up_if_stopping(self) -> None:
        if self.stopping.is_set():
            raise _GaveUp


class _GaveUp(Exception):
    """Told to stop while loading."""
