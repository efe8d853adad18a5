"""`kernels/pages.py` on a GPU: one program for each run."""

import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.pages import FIRST_MULTIPLIER, POSITION_STEP, SECOND_MULTIPLIER
from latentserve.kernels.target import Target


@triton.jit
def _copy_runs(
    source: tl.tensor,
    destination: tl.tensor,
    runs: tl.tensor,
    sums: tl.tensor,
    STEP: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    run = runs + 4 * tl.program_id(0)
    # Going through units of 16 bytes tells the compiler that it may load two words at once.
    reads = source.to(tl.pointer_type(tl.uint64)) + (tl.load(run) >> 4) * 2
    writes = destination.to(tl.pointer_type(tl.uint64)) + (tl.load(run + 1) >> 4) * 2
    size = (tl.load(run + 2) >> 4).to(tl.int32) * 2
    seed = tl.load(run + 3).to(tl.uint64)
    total = tl.zeros([BLOCK], tl.uint64)
    start = 0
    while start < size:
        positions = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)
        inside = positions < size
        words = tl.load(reads + positions, inside)
        tl.store(writes + positions, words, inside)
        words = ((words + positions.to(tl.uint64) * STEP) ^ seed) * FIRST
        words = (words ^ (words >> 32)) * SECOND
        total += tl.where(inside, words ^ (words >> 29), 0)
        start += BLOCK
    tl.store(sums + tl.program_id(0), tl.sum(total).to(tl.int64))


def copy_runs(target: Target, source: Tensor, destination: Tensor, runs: Tensor, sums: Tensor) -> None:
    _copy_runs[(len(runs),)](
        source, destination, runs, sums, POSITION_STEP, FIRST_MULTIPLIER, SECOND_MULTIPLIER, BLOCK=2048
    )
