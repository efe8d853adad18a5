"""Absorbed attention in float32. Shapes are in `kernels/attention.py`."""

import torch
from torch import Tensor

from latentserve.kernels.layout import RowLayout
from latentserve.kernels.target import Target
from latentserve.kernels.twins.rows import unpack
from latentserve.page_hash import PAGE_SIZE

ROWS_AT_ONCE = 1 << 15
"""Bounds the memory that gathered rows take."""


def plan_decode(
    target: Target, layout: RowLayout, dtype: torch.dtype, heads: int, queries: int, lengths: Tensor
) -> int:
    """The twin needs only the longest length."""
    return int(lengths.max()) if len(lengths) else 0


def dense_decode(
    target: Target,
    q: Tensor,
    rows: Tensor,
    layout: RowLayout,
    page_table: Tensor,
    lengths: Tensor,
    plan: int,
    scale: float,
    causal: bool,
    skip: int,
    empty: float,
) -> tuple[Tensor, Tensor]:
    positions = torch.arange(plan, device=q.device)
    slots = page_table[:, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    slots = slots.where((positions >= skip) & (positions < lengths[:, None]), -1)
    short = torch.arange(q.shape[1] - 1, -1, -1, device=q.device) * causal
    return _attend(q, rows, layout, slots, positions < (lengths[:, None] - short)[..., None], scale, empty)[
        :2
    ]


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
    inside = slots < rows.numel() // layout.row_bytes
    out, lse, top = _attend(q[:, None], rows, layout, slots.where(inside, -1), inside[:, None], scale, empty)
    if peaks is not None:
        peaks.copy_(top[:, 0])
    return out[:, 0], lse[:, 0]


def _attend(
    q: Tensor, rows: Tensor, layout: RowLayout, slots: Tensor, visible: Tensor, scale: float, empty: float
) -> tuple[Tensor, Tensor, Tensor]:
    """slots: [batch, n], negative for none. visible: bool [batch, queries, n]. Adds the top scores."""
    out = q.new_empty(*q.shape[:3], layout.latent)
    lse = q.new_empty(q.shape[:3], dtype=torch.float32)
    top = torch.full_like(lse, -torch.inf)
    step = max(1, ROWS_AT_ONCE // max(1, slots.shape[1]))
    for start in range(0, len(q), step):
        part = slice(start, start + step)
        present = slots[part] >= 0
        # Unused slots may hold anything, NaN included, so their bytes are cleared and not just masked.
        packed = rows.view(-1, layout.row_bytes)[slots[part].clamp_min(0).long()] * present[..., None]
        latent, rope = unpack(layout, packed)
        scores = torch.einsum("bqhd,bnd->bqhn", q[part].float(), torch.cat([latent, rope], -1)) * scale
        scores.masked_fill_(~(visible[part] & present[:, None])[:, :, None], -torch.inf)
        lse[part] = scores.logsumexp(-1)
        if slots.shape[1]:
            top[part] = scores.amax(-1)
        weights = (scores - lse[part].clamp_min(torch.finfo(torch.float32).min)[..., None]).exp()
        out[part] = torch.einsum("bqhn,bnd->bqhd", weights, latent)
    return out, lse.masked_fill_(lse == -torch.inf, empty), top
