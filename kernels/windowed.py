"""DeepSeek-V4's attention: over a sliding window of rows, and over compressed rows in a second cache.

A row is both key and value, for every head, and its last values are rotated (interleaved, as in `rope.py`).
A slot is `page * rows_per_page + place`, as int32. No call waits for the device.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.kernels import hopper, portable, reference
from latentserve.kernels.target import Target

SCALE_GROUP = 64
"""Values that share a scale."""

LEAST_MAGNITUDE = 1e-4
"""A group is scaled as if it held a value at least this large."""

FEW_LOGITS = 512
"""Tokens times heads times rows, for each multiprocessor. Up to here the portable kernel beats Hopper's."""


@dataclass(frozen=True)
class SharedRowLayout:
    """A page has all its rows' values, and then all their scales.

    FP8: e4m3 values, then bf16 RoPE values; and a power-of-two (e8m0) scale for each 64 of the former, padded
    to 8 bytes. For 448 + 64 that is FlashMLA's 584 bytes. Unquantised: only values, in `storage`.
    """

    width: int
    rope: int
    storage: torch.dtype

    @property
    def quantised(self) -> bool:
        return self.storage == torch.float8_e4m3fn

    @property
    def nope(self) -> int:
        return self.width - self.rope

    @property
    def value_bytes(self) -> int:
        return self.nope + 2 * self.rope if self.quantised else self.width * self.storage.itemsize

    @property
    def scale_bytes(self) -> int:
        return -(-self.nope // SCALE_GROUP // 8) * 8 if self.quantised else 0

    def page_bytes(self, rows_per_page: int) -> int:
        return rows_per_page * (self.value_bytes + self.scale_bytes)


class RowCache(NamedTuple):
    pages: Tensor  # uint8 [pages, at least the layout's page_bytes]. Each starts on a multiple of 16 bytes
    rows_per_page: int
    layout: SharedRowLayout


class Visible(NamedTuple):
    """The rows of one cache that each token attends to. Slots outside the cache, such as -1, are ignored."""

    cache: RowCache
    slots: Tensor  # [tokens, most]. Its rows may have any stride, 0 included
    lengths: Tensor | None = None  # int32 [tokens]: only so many leading slots count, and cost time


class Rotation(NamedTuple):
    positions: Tensor  # int32 [tokens]
    table: Tensor


def store_rows(target: Target, cache: RowCache, slots: Tensor, rows: Tensor) -> None:
    """Store contiguous rows [tokens, width]. Slot -1 is skipped."""
    backend = reference.windowed if target.is_reference else portable.windowed
    backend.store_rows(target, cache, slots, rows)


def rotate_and_store(
    target: Target,
    q: Tensor,
    q_out: Tensor,
    kv: Tensor,
    norm: Tensor,
    eps: float,
    rotation: Rotation,
    window: RowCache,
    slots: Tensor,
) -> None:
    """Everything between the projections and attention. Each result is rounded to its input's dtype.

    Each head of q [tokens, heads, width] gets an RMS norm without a weight and is rotated into q_out, which
    may be q. kv [tokens, width] gets one with weight `norm`, is rotated, and is stored. All three are strided
    between tokens.
    """
    backend = reference.windowed if target.is_reference else portable.windowed
    backend.rotate_and_store(target, q, q_out, kv, norm, eps, rotation, window, slots)


def attend(
    target: Target,
    q: Tensor,
    window: Visible,
    compressed: Visible | None,
    scale: float,
    out: Tensor,
    *,
    sinks: Tensor | None = None,
    unrotate: Rotation | None = None,
    empty: float = -torch.inf,
) -> Tensor:
    """One softmax over both caches' rows, from q into `out`, both contiguous [tokens, heads, width].

    sinks: float32 [heads], an unscaled logit that joins the softmax's sum and has no value. `unrotate` turns
    the output's RoPE part back by each token's position. Returns the float32 log-sum-exp [tokens, heads] of
    the rows alone. A token that sees no row gets zeros and `empty`.
    """
    if compressed and compressed.cache.layout != window.cache.layout:
        raise ValueError(
            f"Both caches need one layout, not {window.cache.layout} and {compressed.cache.layout}."
        )
    arguments = target, q, window, compressed, scale, out, sinks, unrotate, empty
    rows = window.slots.shape[1] + (compressed.slots.shape[1] if compressed else 0)
    is_large = q.shape[0] * q.shape[1] * rows > FEW_LOGITS * target.multiprocessors
    if target.is_hopper and is_large and hopper.windowed.covers(window.cache.layout, q, out):
        return hopper.windowed.attend(*arguments)
    backend = reference.windowed if target.is_reference else portable.windowed
    return backend.attend(*arguments)
