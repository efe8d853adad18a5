"""CUDA graphs of a function, one for each of a few sizes. A graph may be cut into pieces."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache

import torch

from latentserve.models.collective_timer import CollectiveTimer

Cut = Callable[[], None]
"""Ends one piece and begins the next."""


def decode_sizes(most: int) -> list[int]:
    return _up_to(most, [1, 2, 4, 8, 12, 24, *range(16, 129, 16), *range(128, most, 32)])


def token_sizes(most: int) -> list[int]:
    """Padding meets the dense layers and not the experts, and is under a quarter from 512 tokens up."""
    small = [16, 32, 64, 128, 192, 256, 384, *range(512, 1024, 128), *range(1024, 2048, 256)]
    return _up_to(most, [*small, *range(2048, most, 512)])


def geometric_sizes(least: int, most: int) -> list[int]:
    """Multiples of `least`, each at most half as large again as the one before it, from the third on."""
    doublings = [least << shift for shift in range(most.bit_length())]
    return _up_to(most, [*doublings, *(3 * size for size in doublings)])


def _up_to(most: int, sizes: list[int]) -> list[int]:
    return [*sorted({size for size in sizes if size < most}), most]


class Graphs:
    """A captured function reads and writes only buffers that outlive it.

    With a `timer`, a function that has collectives is captured twice: the second graph also times them.
    """

    def __init__(self, timer: CollectiveTimer | None = None) -> None:
        self.sizes: list[int] = []
        self.pieces: dict[int, list[torch.cuda.CUDAGraph]] = {}
        self._timed_pieces: dict[int, list[torch.cuda.CUDAGraph]] = {}
        self._timer = timer

    def holds(self, size: int) -> bool:
        return bool(self.sizes) and size <= self.sizes[-1]

    def padded(self, size: int) -> int:
        return self.sizes[bisect_left(self.sizes, size)] if self.holds(size) else size

    def pieces_to_run(self, size: int) -> list[torch.cuda.CUDAGraph]:
        if self._timer and self._timer.is_on and size in self._timed_pieces:
            return self._timed_pieces[size]
        return self.pieces[size]

    def run(self, function: Callable[[int], None], size: int) -> None:
        """Replay the one piece for a padded size, or call the function if it was not captured."""
        if self.sizes:
            self.pieces_to_run(size)[0].replay()
        else:
            function(size)

    def capture(self, function: Callable[[int], None], sizes: Sequence[int], pool: tuple[int, int]) -> None:
        self.capture_pieces(lambda size, cut: function(size), sizes, pool)

    def capture_pieces(
        self, function: Callable[[int, Cut], None], sizes: Sequence[int], pool: tuple[int, int]
    ) -> None:
        """Graphs of one `pool` reuse each other's memory, so none may run between the pieces of another."""
        stream = _capture_stream(torch.cuda.current_device())
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for size in reversed(sizes):  # the largest first, so that the others fit in its memory
                self._capture_size(function, size, pool)
        stream.synchronize()
        self.sizes = list(sizes)

    def _capture_size(self, function: Callable[[int, Cut], None], size: int, pool: tuple[int, int]) -> None:
        timer = self._timer
        timed_before = timer.num_timed if timer else 0
        with timer.on() if timer else nullcontext():
            function(size, lambda: None)  # so that kernels compile outside a graph
        self.pieces[size] = _capture(function, size, pool)
        if timer and timer.num_timed > timed_before:
            with timer.on():
                self._timed_pieces[size] = _capture(function, size, pool)


def _capture(
    function: Callable[[int, Cut], None], size: int, pool: tuple[int, int]
) -> list[torch.cuda.CUDAGraph]:
    # Not `torch.cuda.graph`, which collects garbage and empties the cache for every graph.
    pieces: list[torch.cuda.CUDAGraph] = []

    def begin() -> None:
        pieces.append(torch.cuda.CUDAGraph())
        pieces[-1].capture_begin(pool, capture_error_mode="thread_local")  # type: ignore[arg-type]

    def cut() -> None:
        pieces[-1].capture_end()
        begin()

    begin()
    function(size, cut)
    pieces[-1].capture_end()
    return pieces


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """One for all graphs: a pool's memory is reused only on the stream that took it."""
    return torch.cuda.Stream(device)


@contextmanager
def step_stream(device: torch.device) -> Iterator[None]:
    """Queue work on a stream of its own, after what the current stream has and before what it gets later.

    On CUDA's default stream the GPU idles between pieces, for longer at each layer. At 61 layers, that is a
    fifth of a short prompt's step. Torch caches memory by stream, so all activations belong on this one.
    """
    if device.type != "cuda":
        yield
        return
    current = torch.cuda.current_stream(device)
    stream = _step_stream(current.device)
    stream.wait_stream(current)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        current.wait_stream(stream)


@cache
def _step_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def new_pool() -> tuple[int, int]:
    return torch.cuda.graph_pool_handle()
