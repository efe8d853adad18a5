"""Packing and unpacking rows. Shapes are in `kernels/rows.py`."""

import torch
from torch import Tensor

from latentserve.kernels.layout import SCALE_TILE, RowLayout
from latentserve.kernels.target import Target

MIN_SCALE = 2.0**-100
"""Keeps an all-zero row's scale, and its reciprocal, normal float32 numbers."""


def quantise(values: Tensor, storage: torch.dtype) -> tuple[Tensor, Tensor]:
    """FP8 codes, and per row the least power of two that brings every value within range."""
    values = values.float()
    needed = (values.abs().amax(-1, keepdim=True) * (1 / torch.finfo(storage).max)).clamp_min(MIN_SCALE)
    scale = ((needed.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    return (values / scale).to(storage), scale


def pack(layout: RowLayout, latent: Tensor, rope: Tensor) -> Tensor:
    """[..., latent] and [..., rope] to uint8 [..., row_bytes]."""
    packed = latent.new_zeros(*latent.shape[:-1], layout.row_bytes, dtype=torch.uint8)
    values, scales, rope_part = _parts(layout, packed)
    if layout.quantised:
        latent, scale = quantise(latent, layout.storage)
        scales.copy_(scale)
    values.copy_(latent)
    rope_part.copy_(rope)
    return packed


def unpack(layout: RowLayout, packed: Tensor) -> tuple[Tensor, Tensor]:
    """uint8 [..., row_bytes] to float32 [..., latent] and [..., rope]."""
    values, scales, rope = _parts(layout, packed)
    latent = values.float()
    if layout.quantised:
        latent *= scales.repeat_interleave(SCALE_TILE, -1)[..., : layout.latent]
    return latent, rope.float()


def _parts(layout: RowLayout, packed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return (
        packed.view(layout.storage)[..., : layout.latent],
        packed.view(torch.float32)[..., layout.scale_offset // 4 :][..., : layout.scales],
        packed[..., layout.rope_offset :].view(layout.rope_dtype)[..., : layout.rope],
    )


def write_rows(
    target: Target, rows: Tensor, layout: RowLayout, slots: Tensor, latent: Tensor, rope: Tensor
) -> None:
    kept = slots >= 0
    rows.view(-1, layout.row_bytes)[slots[kept].long()] = pack(layout, latent[kept], rope[kept])


def read_rows(
    target: Target, rows: Tensor, layout: RowLayout, slots: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    latent, rope = unpack(layout, rows.view(-1, layout.row_bytes)[slots.long()])
    return latent.to(dtype), rope.to(dtype)
