"""Sparse attention for many heads as two ordinary matmuls, with the softmax weights in memory between.

In one pass, 64 heads' queries and sums overflow the registers of a GPU whose matrix instruction cannot
read shared memory, so `attention.py` takes 16 heads at a time and widens each row again for each 16.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.layout import RowLayout
from latentserve.kernels.portable import fp8
from latentserve.kernels.portable.access import load_tile, store_tile
from latentserve.kernels.portable.rows import SCALE_TILE, describe, load_rope, locate, pin, typed
from latentserve.kernels.portable.softmax import LOG2_E, WEIGHT_BITS
from latentserve.kernels.target import Target

LOWEST = tl.constexpr(-1e30)
"""Stands for the top score of no rows. It is finite, since -inf minus -inf is not a number."""
RUN = tl.constexpr(128)
"""Picks whose weights share a power of two."""
STEP = tl.constexpr(64)
BUFFER_BYTES = 128 << 20


def covers(target: Target, layout: RowLayout, q: Tensor, picks: int) -> bool:
    """The second pass does not split picks, so it needs tokens enough to fill the GPU."""
    tokens, heads, _ = q.shape
    programs = tokens * triton.cdiv(heads, 128) * (layout.latent // SCALE_TILE.value)
    fits = layout.latent % SCALE_TILE.value == 0 and layout.rope <= 64 and 0 < picks <= 16_384
    return fits and heads > 32 and q.itemsize == 2 and 2 * programs >= target.multiprocessors


def sparse_attention(
    target: Target,
    q: Tensor,
    rows: Tensor,
    layout: RowLayout,
    slots: Tensor,
    scale: float,
    peaks: Tensor | None,
    empty: float,
) -> tuple[Tensor, Tensor]:
    (tokens, heads, _), picks, slots = q.shape, slots.shape[1], slots.contiguous()
    out, lse = q.new_empty(tokens, heads, layout.latent), q.new_empty(tokens, heads, dtype=torch.float32)
    runs, pool = triton.cdiv(picks, RUN.value), rows.numel() // layout.row_bytes
    row = describe(target, layout)
    at_once = min(tokens, max(1, BUFFER_BYTES // (heads * runs * RUN.value * q.itemsize)))
    weights = q.new_empty(at_once, runs, heads, RUN.value)
    tops, totals = lse.new_empty(at_once, runs, heads), lse.new_empty(at_once, runs, heads)
    block = 64 if heads <= 64 else 128
    pins = target.arch != 100  # whose pipeliner refuses a side effect
    for first in range(0, tokens, at_once):
        shared = typed(rows, layout), slots, weights, tops, totals, first, heads, picks, pool
        count = min(at_once, tokens - first)
        _weigh[(count * runs * triton.cdiv(heads, block),)](
            *shared, q, *q.stride()[:2], scale * LOG2_E.value, row, block, pins
        )
        _mix[(count * (layout.latent // SCALE_TILE.value), triton.cdiv(heads, block))](
            *shared, out, lse, peaks, empty, row, block, pins
        )
    return out, lse


@triton.jit
def _slots(
    slots: tl.tensor, pick: tl.tensor, picks: tl.tensor, pool: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    slot = tl.load(slots + pick, pick < picks, -1)
    return slot, (slot >= 0) & (slot < pool)


@triton.jit
def _channels(
    rows: tl.tensor, slot: tl.tensor, present: tl.tensor, start: tl.tensor, dtype: tl.constexpr,
    WIDTH: tl.constexpr, ROW: tl.constexpr, PIN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """WIDTH latent values from `start` on, which share a scale."""
    STORED: tl.constexpr = tl.uint8 if ROW.scales else rows.dtype.element_ty
    values = load_tile(locate(rows, slot, 0, STORED, ROW) + start, present, WIDTH, WIDTH)
    if ROW.scales:
        scale = tl.load(
            locate(rows, slot, ROW.scale_offset, tl.float32, ROW) + start // SCALE_TILE, present, 0
        )
        values = (fp8.decode(values, ROW.e5m2, ROW.native).to(tl.float32) * scale[:, None]).to(dtype)
        if PIN:
            values = pin(values)
    return values.to(dtype)


@triton.jit(do_not_specialize=["first", "heads", "picks", "pool"])
def _weigh(
    rows: tl.tensor, slots: tl.tensor, weights: tl.tensor, tops: tl.tensor, totals: tl.tensor,
    first: tl.tensor, heads: tl.tensor, picks: tl.tensor, pool: tl.tensor,
    q: tl.tensor, token_stride: tl.tensor, head_stride: tl.tensor, scale: tl.tensor,
    ROW: tl.constexpr, HEADS: tl.constexpr, PIN: tl.constexpr,
) -> None:  # fmt: skip
    """A run's weights are 2^(score - ceil(top score) + WEIGHT_BITS), with scores in base 2."""
    dtype: tl.constexpr = q.dtype.element_ty
    blocks, runs = tl.cdiv(heads, HEADS), tl.cdiv(picks, RUN)
    run, head = tl.program_id(0) // blocks, tl.program_id(0) % blocks * HEADS + tl.arange(0, HEADS)
    token, real = (first + run // runs).to(tl.int64), head < heads
    slot, present = _slots(slots + token * picks, run % runs * RUN + tl.arange(0, RUN), picks, pool)
    q += token * token_stride + head.to(tl.int64) * head_stride
    rope = load_rope(rows, slot, present, ROW).to(dtype)
    scores = tl.dot(load_tile(q + ROW.latent, real, ROW.rope, ROW.rope_tile), rope.T)
    for start in range(0, ROW.latent, STEP):
        keys = _channels(rows, slot, present, start, dtype, STEP, ROW, PIN)
        scores = tl.dot(load_tile(q + start, real, STEP, STEP), keys.T, scores)
    scores = tl.where(present[None, :], scores * scale, -float("inf"))
    top, at = tl.maximum(tl.max(scores, 1), LOWEST), run * heads + head
    shares = tl.exp2(scores - (tl.ceil(top) - WEIGHT_BITS)[:, None])
    store_tile(weights + at * RUN, real, shares, RUN)
    tl.store(tops + at, top, real)
    tl.store(totals + at, tl.sum(shares, 1), real)


@triton.jit(do_not_specialize=["first", "heads", "picks", "pool"])
def _mix(
    rows: tl.tensor, slots: tl.tensor, weights: tl.tensor, tops: tl.tensor, totals: tl.tensor,
    first: tl.tensor, heads: tl.tensor, picks: tl.tensor, pool: tl.tensor,
    out: tl.tensor, lse: tl.tensor, peaks: tl.tensor, empty: tl.tensor,
    ROW: tl.constexpr, HEADS: tl.constexpr, PIN: tl.constexpr,
) -> None:  # fmt: skip
    """A program has one scale's channels. Runs differ by powers of two, so joining them rounds nothing."""
    PARTS: tl.constexpr = ROW.latent // SCALE_TILE
    dtype: tl.constexpr = out.dtype.element_ty
    place, start = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * SCALE_TILE
    runs, head = tl.cdiv(picks, RUN), tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    token, real, base = (first + place).to(tl.int64), head < heads, place * runs * heads + head
    top, total = tl.full([HEADS], LOWEST, tl.float32), tl.zeros([HEADS], tl.float32)
    for done in range(0, runs, 16):
        some = done + tl.arange(0, 16)[:, None]
        where, known = base[None, :] + some * heads, real[None, :] & (some < runs)
        theirs = tl.load(tops + where, known, LOWEST)
        new_top = tl.maximum(top, tl.max(theirs, 0))
        added = tl.load(totals + where, known, 0) * tl.exp2(tl.ceil(theirs) - tl.ceil(new_top)[None, :])
        top, total = new_top, total * tl.exp2(tl.ceil(top) - tl.ceil(new_top)) + tl.sum(added, 0)
    mixed = tl.zeros([HEADS, SCALE_TILE], tl.float32)
    for pick in tl.range(0, picks, STEP, num_stages=5):  # slots, then rows: two steps ahead
        slot, present = _slots(slots + token * picks, pick + tl.arange(0, STEP), picks, pool)
        at = base + pick // RUN * heads
        factor = tl.exp2(tl.ceil(tl.load(tops + at, real, LOWEST)) - tl.ceil(top)).to(dtype)
        shares = (
            load_tile(weights + at * RUN + tl.multiple_of(pick - pick // RUN * RUN, STEP), real, STEP, STEP)
            * factor[:, None]
        )
        mixed = tl.dot(shares, _channels(rows, slot, present, start, dtype, SCALE_TILE, ROW, PIN), mixed)
    column, seen = token * heads + head, total != 0
    store_tile(
        out + column * ROW.latent + start, real, mixed * tl.where(seen, 1 / total, 0)[:, None], SCALE_TILE
    )
    if start == 0:
        tl.store(
            lse + column, tl.where(seen, (tl.ceil(top) - WEIGHT_BITS + tl.log2(total)) / LOG2_E, empty), real
        )
        if peaks is not None:
            tl.store(peaks + column, tl.where(seen, top / LOG2_E, -float("inf")), real)
