"""Absorbed attention on Hopper for the head counts that tensor parallelism leaves.

Shapes are in `kernels/attention.py`.
"""

from dataclasses import dataclass

import torch
import triton
from torch import Tensor

from latentserve.kernels.hopper import few_heads_kernel
from latentserve.kernels.layout import RowLayout
from latentserve.kernels.portable.splits import Plan, even_splits, merge, new_partials, plan_splits
from latentserve.kernels.target import Target


@dataclass(frozen=True)
class Tiling:
    columns: int
    scales: int
    stages: int
    ropes: int
    buffers: int
    lanes: int = 32
    blocks: int = 2
    least: int = 2


def covers(layout: RowLayout, dtype: torch.dtype, heads: int, queries: int) -> bool:
    return (
        (layout.latent, layout.rope) == (512, 64)
        and dtype in (torch.bfloat16, torch.float16)
        and layout.storage in (torch.float8_e4m3fn, dtype)
    )


def _tiling(layout: RowLayout, columns: int) -> Tiling:
    width = 16 if columns <= 16 else 32
    if not layout.quantised:
        return Tiling(width, 0, 1, 1, 1, 8)
    scales = 1 if layout.one_scale else 4
    return Tiling(16, scales, 2, 2, scales) if width == 16 else Tiling(32, scales, 2, 1, 1, 8)


def _workers(target: Target, tiling: Tiling, columns: int) -> int:
    return max(1, tiling.blocks * target.multiprocessors // triton.cdiv(columns, tiling.columns))


def plan_decode(
    target: Target, layout: RowLayout, dtype: torch.dtype, heads: int, queries: int, lengths: Tensor
) -> Plan:
    tiling = _tiling(layout, heads * queries)
    return plan_splits(lengths, _workers(target, tiling, heads * queries), tiling.least)


def dense_decode(
    target: Target,
    q: Tensor,
    rows: Tensor,
    layout: RowLayout,
    page_table: Tensor,
    lengths: Tensor,
    plan: Plan,
    scale: float,
    causal: bool,
    skip: int,
    empty: float,
) -> tuple[Tensor, Tensor]:
    batch, queries, heads, _ = q.shape
    columns = queries * heads
    tiling = _tiling(layout, columns)
    out = q.new_empty(batch, queries, heads, layout.latent)
    lse = q.new_empty(batch, queries, heads, dtype=torch.float32)
    partials = new_partials(plan.slots, columns, layout.latent, q.device)
    few_heads_kernel.dense[(plan.workers * triton.cdiv(columns, tiling.columns),)](
        q, rows.view(torch.int16), page_table, lengths, plan.work, out, lse, partials.out, partials.lse,
        *q.stride()[:3], page_table.stride(0), heads, queries, scale, int(causal), skip, empty, tiling,
    )  # fmt: skip
    merge(partials, plan, out, lse, empty)
    return out, lse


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
    tokens, heads, _ = q.shape
    tiling = _tiling(layout, heads)
    workers = _workers(target, tiling, heads) if peaks is None else 1
    pieces, share = even_splits(tokens, slots.shape[1], workers, tiling.least)
    out = q.new_empty(tokens, heads, layout.latent)
    lse = q.new_empty(tokens, heads, dtype=torch.float32)
    partials = new_partials(tokens * pieces if pieces > 1 else 0, heads, layout.latent, q.device)
    into = (partials.out, partials.lse) if pieces > 1 else (out, lse)
    few_heads_kernel.sparse[(tokens * pieces * triton.cdiv(heads, tiling.columns),)](
        q, rows.view(torch.int16), slots, *into, peaks, *q.stride()[:2], slots.stride(0), heads,
        rows.numel() // layout.row_bytes, slots.shape[1], pieces, share, scale,
        empty if pieces == 1 else -torch.inf, tiling,
    )  # fmt: skip
    merge(partials, pieces, out, lse, empty)
    return out, lse
