"""Copying tiles of 64 rows from the pool to shared memory, for `few_heads.py`.

A `span` is (index, first, end): the positions first <= p < end of one sequence, and its page table or
its picks. A row outside the span, or a hole, arrives as zeros and its memory is never read.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

TILE = gl.constexpr(64)
SHARED8 = gl.constexpr(gl.NVMMASharedLayout(128, 8))
SHARED16 = gl.constexpr(gl.NVMMASharedLayout(128, 16))


@gluon.jit
def look_up(span: gl.tensor, at: gl.tensor, COPY: gl.constexpr, SPARSE: gl.constexpr) -> Any:
    """The tile's picks or its page. Apart from `locate`, so that other work can hide the load."""
    index, _, end = span
    if SPARSE:
        position = at + gl.arange(0, TILE, gl.SliceLayout(1, COPY))
        return gl.load(index + position, position < end, -1)
    else:
        return gl.load(index + at // TILE, at < end, 0)


@gluon.jit
def locate(
    pool: gl.tensor,
    span: gl.tensor,
    at: gl.tensor,
    found: gl.tensor,
    COPY: gl.constexpr,
    SPARSE: gl.constexpr,
    WORDS: gl.constexpr,
) -> Any:
    """Pointers to the tile's rows of WORDS 16-bit words, and which of them exist."""
    rows, count = pool
    if SPARSE:
        return rows + gl.multiple_of(found.to(gl.int64) * WORDS, 8), found.to(gl.uint32) < count
    else:
        _, first, end = span
        lane = gl.arange(0, TILE, gl.SliceLayout(1, COPY))
        page = rows + found.to(gl.int64) * (TILE * WORDS)
        return page + gl.multiple_of(lane * WORDS, 8), (lane >= first - at) & (lane < end - at)


@gluon.jit
def copy(
    into: gl.tensor,
    pool: gl.tensor,
    span: gl.tensor,
    at: gl.tensor,
    found: gl.tensor,
    COPY: gl.constexpr,
    SPARSE: gl.constexpr,
    WORDS: gl.constexpr,
    FROM: gl.constexpr,
) -> Any:
    """Start copying as many words of each row as `into` holds, beginning at word FROM."""
    if at < span[2]:
        starts, present = locate(pool, span, at, found, COPY, SPARSE, WORDS)
        words = FROM + gl.arange(0, into.shape[1], gl.SliceLayout(0, COPY))
        source = (starts[:, None] + words[None, :]).to(gl.pointer_type(into.dtype), bitcast=True)
        async_copy.async_copy_global_to_shared(into, source, present[:, None])
