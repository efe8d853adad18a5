"""Noticing that some rank is compiling a kernel, which holds up every rank and is no hang."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

import torch.distributed as dist

POLL_SECONDS = 0.25
TALLY_KEY = "latentserve/compiling"


class CompileWatch:
    """Ranks that compile raise a tally in their common store, and ranks that are held up read it.

    It has a thread of its own, because a call to the store hangs when the store's host does.
    """

    def __init__(self, store: dist.Store, compiling: Callable[[], bool], held_up: Callable[[], bool]) -> None:
        self._store, self._compiling, self._held_up = store, compiling, held_up
        self._seen_at = time.monotonic()
        threading.Thread(target=self._run, name="compile-watch", daemon=True).start()

    def seconds_since(self) -> float:
        return time.monotonic() - self._seen_at

    def _run(self) -> None:
        known = 0
        while True:
            time.sleep(POLL_SECONDS)
            if compiling := self._compiling():
                self._seen_at = time.monotonic()
            if compiling or self._held_up():
                with suppress(dist.DistError):  # without the store, a rank knows only of its own compiles
                    if (tally := self._store.add(TALLY_KEY, compiling)) > known:
                        known, self._seen_at = tally, time.monotonic()
