"""The host tier's pinned memory, and the thread that copies pages to and from it beside the steps."""

import bisect
import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from queue import PriorityQueue

import numpy as np
import torch
from torch import Tensor

from latentserve.config.settings import WorkerSettings
from latentserve.engine.kv_cache.offloading import COPY_PAGES, Direction, HostCopy
from latentserve.engine.kv_cache.pool import Pool
from latentserve.engine.limits import Limits
from latentserve.engine.runner.copies import mark, upload
from latentserve.errors import ConfigError
from latentserve.kernels.device import select_device
from latentserve.models.interface import Plane

GIB = 1 << 30
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")

STAGING_BYTES = 5 << 20
"""Pages are gathered on the device this much at a time, so that each crosses the bus in one piece.

A step's own inputs and tokens queue behind such a burst, so it is short.
"""

DEVICE_BYTES = 128 << 20
"""Room on the device for each cache group's staging and row indices."""

SLAB_BYTES = 256 << 20
"""Pinned memory is allocated in pieces of this size, because torch rounds each up to a power of two."""


def check_offloading(settings: WorkerSettings, ranks_on_host: int) -> None:
    """Refuse a --kv-offloading-size that cannot work, before a long load."""
    if not (gibibytes := settings.kv_offloading_size):
        return
    flag = f"--kv-offloading-size {gibibytes:g}"
    if not settings.enable_prefix_caching:
        raise ConfigError(f"{flag} extends the prefix cache, so it needs --enable-prefix-caching.")
    groups_on_host = -(-ranks_on_host // settings.tensor_parallel_size)  # of all its stages
    pinned = gibibytes * groups_on_host / settings.pipeline_parallel_size
    if pinned * GIB > (usable := usable_memory()):
        each = ", as each data-parallel group takes that much" if pinned > gibibytes else ""
        raise ConfigError(
            f"{flag} pins {pinned:g} GiB on this host{each}. That is more than its {usable / GIB:.0f} GiB of "
            "memory."
        )


def usable_memory() -> int:
    """The host's, within its container's limit."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # "max" is no limit
        return min(installed, int(CONTAINER_LIMIT.read_text()))
    return installed


def fit_offload_pages(gibibytes: float, planes: Sequence[Plane], limits: Limits) -> int:
    """The most `offload_pages` that --kv-offloading-size holds, with their share of windows."""
    if not gibibytes:
        return 0

    def size_of(pages: int) -> int:
        sized = replace(limits, offload_pages=pages)
        return sum(plane.page_bytes * sized.offloaded_pages(plane.spec) for plane in planes)

    pages = bisect.bisect_right(range(math.ceil(gibibytes * GIB) + 1), gibibytes * GIB, key=size_of) - 1
    if not replace(limits, offload_pages=pages).offloaded_pages(limits.cache_specs[0]):
        raise ConfigError(f"--kv-offloading-size {gibibytes:g} is too small to hold a page. It is in GiB.")
    return pages


def _host_slab(num_pages: int, page_bytes: int, *, pinned: bool) -> Tensor:
    try:
        return torch.empty(num_pages, page_bytes, dtype=torch.uint8, pin_memory=pinned)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise ConfigError(
            f"The host cache did not get its memory ({cause}). Lower --kv-offloading-size."
        ) from None


class _GroupMemory:
    """One cache group in both tiers. On the host, a page has all of its planes side by side."""

    def __init__(self, planes: Sequence[Tensor], num_host_pages: int) -> None:
        """planes: uint8 [pages, page_bytes], views of one buffer."""
        self._device = device = planes[0].device
        spans = [(int(plane.storage_offset()), plane.shape[1]) for plane in planes]
        # The buffer is seen as rows that no plane's page splits, so that one kernel moves all planes.
        unit = math.gcd(*(number for span in spans for number in span))
        buffer = torch.empty(0, dtype=torch.uint8, device=device).set_(planes[0].untyped_storage())
        word = torch.int64 if unit % 8 == 0 else torch.uint8
        self._rows = buffer[: len(buffer) // unit * unit].view(word).view(-1, unit // word.itemsize)
        first_rows = [np.arange(start // unit, (start + size) // unit) for start, size in spans]
        strides = [np.full(size // unit, size // unit) for _, size in spans]
        self._first_rows = torch.from_numpy(np.concatenate(first_rows)).to(device)
        self._strides = torch.from_numpy(np.concatenate(strides)).to(device)
        page_bytes = sum(size for _, size in spans)
        # These are kept, or torch would cache one of every size, in memory that steps count on.
        self._copied_rows = self._first_rows.new_empty(COPY_PAGES, len(self._first_rows))
        staging = buffer.new_empty(max(1, STAGING_BYTES // page_bytes), page_bytes)
        self._staged_pages = staging.unbind()
        self._staging = staging.view(word).view(-1, self._rows.shape[1])
        self._host: list[Tensor] = []
        while count := min(num_host_pages - len(self._host), max(1, SLAB_BYTES // page_bytes)):
            self._host += _host_slab(count, page_bytes, pinned=device.type == "cuda").unbind()

    def copy(self, copy: HostCopy) -> None:
        """Queue it on the current stream, in few calls, as each takes turns with the engine for the GIL."""
        move = self._store if copy.direction is Direction.STORE else self._load
        pages = upload([[page] for page in copy.pages], self._device, np.int64)
        rows = torch.addcmul(self._first_rows, pages, self._strides, out=self._copied_rows[: len(pages)])
        host_pages = [self._host[page] for page in copy.host_pages]
        burst = len(self._staged_pages)
        for index, burst_rows in enumerate(rows.flatten().split(burst * len(self._first_rows))):
            move(burst_rows, host_pages[index * burst : (index + 1) * burst])

    def _store(self, rows: Tensor, host_pages: list[Tensor]) -> None:
        torch.index_select(self._rows, 0, rows, out=self._staged_rows(len(host_pages)))
        torch._foreach_copy_(host_pages, self._staged_pages[: len(host_pages)], non_blocking=True)

    def _load(self, rows: Tensor, host_pages: list[Tensor]) -> None:
        torch._foreach_copy_(self._staged_pages[: len(host_pages)], host_pages, non_blocking=True)
        self._rows.index_copy_(0, rows, self._staged_rows(len(host_pages)))

    def _staged_rows(self, num_pages: int) -> Tensor:
        is_full = num_pages == len(self._staged_pages)
        return self._staging if is_full else self._staging[: num_pages * len(self._first_rows)]


class HostMemory:
    """Copies have a CUDA stream, which waits for no step: no launched step writes a copy's pages."""

    def __init__(self, pool: Pool, limits: Limits) -> None:
        self._device = device = pool.planes[0].device
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._groups: dict[int, _GroupMemory] = {}
        for index, spec in enumerate(limits.cache_specs):
            planes = [p for p, group in zip(pool.planes, pool.group_of_plane, strict=True) if group == index]
            if planes and (num_pages := limits.offloaded_pages(spec)):
                self._groups[index] = _GroupMemory(planes, num_pages)
        self._wait()
        for index, direction in itertools.product(self._groups, (Direction.STORE, Direction.LOAD)):
            self.copy(HostCopy(direction, index, [0], [0]))  # loads the kernels, and changes no page

    def copy(self, copy: HostCopy) -> None:
        """Returns when it has ended. Only one thread may call."""
        if copy.group not in self._groups:  # a pipeline stage may have none of its layers
            return
        select_device(self._device)
        with torch.cuda.stream(self._stream) if self._stream is not None else nullcontext():
            self._groups[copy.group].copy(copy)
            self._wait()

    def _wait(self) -> None:
        if event := mark(self._device):
            event.synchronize()


OnEnd = Callable[[Exception | None], None]


class CopyThread:
    """Makes one copy at a time, which disturbs steps least. Loads go first, as a request waits for them."""

    def __init__(self, make_copy: Callable[[HostCopy], None]) -> None:
        self._make_copy = make_copy
        self._queue: PriorityQueue[tuple[bool, int, HostCopy, OnEnd]] = PriorityQueue()
        self._arrivals = itertools.count()
        self._copying_since: float | None = None
        threading.Thread(target=self._run, name="host-copies", daemon=True).start()

    def start(self, copy: HostCopy, on_end: OnEnd) -> None:
        self._queue.put((copy.direction is Direction.STORE, next(self._arrivals), copy, on_end))

    def stalled_seconds(self) -> float:
        since = self._copying_since
        return 0.0 if since is None else time.monotonic() - since

    def _run(self) -> None:
        while True:
            _, _, copy, on_end = self._queue.get()
            self._copying_since = time.monotonic()
            try:
                self._make_copy(copy)
            except Exception as error:
                on_end(error)
            else:
                on_end(None)
            self._copying_since = None
