"""DeepSeek-V4's attention on Hopper, by the kernels of `attention.py`. Shapes are in `kernels/windowed.py`.

A column is a head. Shapes decide how many pieces a token has, and lengths, on the device, where they end.
"""

import torch
from torch import Tensor
from triton import cdiv

from latentserve.kernels.hopper.attention import BLOCKS, Arguments, Source, load_kernel
from latentserve.kernels.portable.splits import even_splits, new_partials
from latentserve.kernels.portable.windowed_attention import MOST_PIECES, merge
from latentserve.kernels.target import Target
from latentserve.kernels.windowed import Rotation, SharedRowLayout, Visible

LAYOUT = SharedRowLayout(512, 64, torch.float8_e4m3fn)
NO_ROWS = Source(rows_per_page=1)
WHOLE_ROWS = 192
"""Cutting so few saves less than the merge costs."""


def covers(layout: SharedRowLayout, q: Tensor, out: Tensor) -> bool:
    is_aligned = q.data_ptr() % 16 == 0 and out.data_ptr() % 16 == 0
    is_16_bits = q.dtype in (torch.float16, torch.bfloat16) and out.dtype == q.dtype
    return layout == LAYOUT and is_16_bits and is_aligned


def choose_block(target: Target, tokens: int, heads: int) -> int:
    """Tokens too few to fill the GPU are split by heads first. Only a split by rows needs a merge."""
    small, medium, large = BLOCKS
    if heads <= small:
        return small
    fits_at_once = tokens * cdiv(heads, medium) <= target.multiprocessors
    return medium if heads <= medium or fits_at_once else large


def attend(
    target: Target,
    q: Tensor,
    window: Visible,
    compressed: Visible | None,
    scale: float,
    out: Tensor,
    sinks: Tensor | None,
    unrotate: Rotation | None,
    empty: float,
) -> Tensor:
    tokens, heads, width = q.shape
    lse = q.new_empty(tokens, heads, dtype=torch.float32)
    if not lse.numel():
        return lse
    caches = [_packed(each) for each in (window, compressed) if each]  # copies must outlive the launch
    positions = unrotate.positions.contiguous() if unrotate else None
    block = choose_block(target, tokens, heads)
    blocks = cdiv(heads, block)
    workers = max(1, target.multiprocessors // blocks)
    rows = sum(each.slots.shape[1] for each in caches)
    pieces = 1 if rows <= WHOLE_ROWS else even_splits(tokens, rows, min(workers, tokens * MOST_PIECES))[0]
    partials = new_partials(tokens * pieces if pieces > 1 else 0, heads, width, q.device)

    arguments = Arguments(scale=scale, empty=empty, tokens=tokens, pieces=pieces, heads=heads, columns=heads)
    arguments.q = q.data_ptr()
    arguments.q_strides = (2 * q.stride(0), 0, 2 * q.stride(1))
    arguments.sources = _source(caches[0]), _source(caches[1]) if compressed else NO_ROWS
    arguments.read_once = blocks == 1 and window.slots.numel() <= arguments.sources[0].slot_count
    arguments.sinks = _address(sinks)
    arguments.positions = _address(positions)
    arguments.angles = _address(unrotate.table if unrotate else None)
    arguments.out = out.data_ptr()
    arguments.lse = lse.data_ptr()
    arguments.partial_out = partials.out.data_ptr()
    arguments.partial_lse = partials.lse.data_ptr()
    kernel = load_kernel(q.device, block, q.dtype, LAYOUT.storage, sparse=True, windowed=True)
    kernel.launch((blocks, min(workers, tokens * pieces)), arguments)
    if pieces > 1:
        merge(target, LAYOUT, partials, out, lse, sinks, unrotate, empty)
    return lse


def _packed(visible: Visible) -> Visible:
    cache, slots, lengths = visible
    slots = slots if slots.stride(1) == 1 else slots.contiguous()
    return Visible(cache, slots, None if lengths is None else lengths.contiguous())


def _source(visible: Visible) -> Source:
    (pages, rows_per_page, _), slots, lengths = visible
    return Source(
        pages=pages.data_ptr(),
        slots=slots.data_ptr(),
        lengths=_address(lengths),
        page_stride=pages.stride(0),
        slots_stride=slots.stride(0),
        rows_per_page=rows_per_page,
        slot_count=len(pages) * rows_per_page,
        most=slots.shape[1],
    )


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
