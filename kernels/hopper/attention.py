"""Absorbed attention on Hopper. Shapes are in `kernels/attention.py`.

A column is a (query, head). `few_heads.cu` takes up to 16 of them over FP8 rows and 32 over 16-bit rows.
More go to `many_heads_fp8.cu` and `many_heads.cu`.
"""

import ctypes
from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from triton import cdiv

from latentserve.kernels.decode_plan import SplitPlan
from latentserve.kernels.hopper.nvrtc import TYPES, Kernel, compile_cubin
from latentserve.kernels.layout import RowLayout
from latentserve.kernels.portable.splits import even_splits, merge, new_partials, plan_splits
from latentserve.kernels.target import Target

BLOCKS = (16, 32, 64)
"""The columns that a block may have."""
THREADS = {"few_heads": 384, "many_heads": 512, "many_heads_fp8": 512}
MOST_ROUNDS = 8
LEAST_PICKS = 1024
"""With more rounds of tokens, or fewer picks, a launch of its own for the last round gains too little."""


class Source(ctypes.Structure):
    """Mirrors `Source` in work.cuh."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("pages", "slots", "lengths")),
        *((name, ctypes.c_int64) for name in ("page_stride", "slots_stride")),
        *((name, ctypes.c_uint32) for name in ("rows_per_page", "slot_count")),
        ("most", ctypes.c_int32),
    )


class Arguments(ctypes.Structure):
    """Mirrors `Arguments` in work.cuh."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("q", "rows", "index", "lengths", "work")),
        *((name, ctypes.c_void_p) for name in ("out", "lse", "peaks", "partial_out", "partial_lse")),
        ("q_strides", ctypes.c_int64 * 3),
        ("index_stride", ctypes.c_int64),
        *((name, ctypes.c_int32) for name in ("heads", "columns", "slot_count", "read_once")),
        *((name, ctypes.c_float) for name in ("scale", "empty")),
        *((name, ctypes.c_int32) for name in ("causal_rows", "skip")),
        *((name, ctypes.c_int32) for name in ("tokens", "picks", "pieces", "piece_rows")),
        ("sources", Source * 2),
        *((name, ctypes.c_void_p) for name in ("sinks", "positions", "angles")),
    )


def covers(layout: RowLayout, dtype: torch.dtype) -> bool:
    readable = dtype in (torch.float16, torch.bfloat16) and (layout.quantised or layout.storage == dtype)
    return readable and (layout.latent, layout.rope) == (512, 64)


def plan_decode(
    target: Target, layout: RowLayout, dtype: torch.dtype, heads: int, queries: int, lengths: Tensor
) -> SplitPlan:
    return plan_splits(lengths, _workers(target, heads * queries))


def dense_decode(
    target: Target,
    q: Tensor,
    rows: Tensor,
    layout: RowLayout,
    page_table: Tensor,
    lengths: Tensor,
    plan: SplitPlan,
    scale: float,
    causal: bool,
    skip: int,
    empty: float,
) -> tuple[Tensor, Tensor]:
    lengths = lengths.contiguous()
    arguments = Arguments(scale=scale, empty=empty, skip=skip)
    arguments.lengths = lengths.data_ptr()
    arguments.work = plan.work.data_ptr()
    arguments.causal_rows = q.shape[1] - 1 if causal else 0
    out, lse = _new_outputs(q, layout)
    _attend(q, rows, layout, page_table, arguments, plan.workers, plan, out, lse)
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
    tokens, picks = slots.shape
    if not picks:
        slots = slots.new_full((tokens, 1), -1)
        picks = 1
    workers = _workers(target, q.shape[1])
    one_block = q.shape[1] <= max(BLOCKS)  # several read the same rows
    read_once = one_block and tokens * picks <= rows.numel() // layout.row_bytes
    out, lse = _new_outputs(q, layout)
    sharing = workers if peaks is None else 1  # pieces cannot report peaks
    for part in split_last_round(tokens, picks, sharing):
        count = len(q[part])
        arguments = Arguments(scale=scale, empty=empty, tokens=count, picks=picks, read_once=read_once)
        arguments.pieces, arguments.piece_rows = even_splits(count, picks, sharing)
        arguments.peaks = None if peaks is None else peaks.data_ptr()
        _attend(
            q[part, None], rows, layout, slots[part], arguments, min(workers, count * arguments.pieces),
            arguments.pieces, out[part], lse[part],
        )  # fmt: skip
    return out, lse


def split_last_round(tokens: int, picks: int, workers: int) -> list[slice]:
    """The tokens of each launch. A last round that would leave half the workers idle is cut into pieces."""
    rounds, left = divmod(tokens, workers)
    is_half_idle = 0 < left <= workers // 2
    is_worthwhile = 0 < rounds <= MOST_ROUNDS and picks >= LEAST_PICKS
    if is_half_idle and is_worthwhile:
        return [slice(tokens - left), slice(tokens - left, tokens)]
    return [slice(tokens)]


def _new_outputs(q: Tensor, layout: RowLayout) -> tuple[Tensor, Tensor]:
    return q.new_empty(*q.shape[:-1], layout.latent), q.new_empty(q.shape[:-1], dtype=torch.float32)


def _block(columns: int) -> int:
    return next((block for block in BLOCKS if block >= columns), max(BLOCKS))


def _workers(target: Target, columns: int) -> int:
    """A worker has blocks for all the columns. They read the same rows together, sharing them in L2."""
    return max(1, target.multiprocessors // cdiv(columns, _block(columns)))


def _attend(
    q: Tensor,
    rows: Tensor,
    layout: RowLayout,
    index: Tensor,
    arguments: Arguments,
    workers: int,
    split: SplitPlan | int,
    out: Tensor,
    lse: Tensor,
) -> None:
    """Fill in the arguments that dense and sparse calls share, launch, and merge."""
    batch, queries, heads, _ = q.shape
    if not out.numel():
        return
    if q.data_ptr() % 16 or any(stride % 8 for stride in q.stride()[:3]):
        q = q.clone(memory_format=torch.contiguous_format)  # the kernel copies 16 bytes at a time
    if index.stride(1) != 1:
        index = index.contiguous()
    slots = split.slots if isinstance(split, SplitPlan) else batch * split * (split > 1)
    partials = new_partials(slots, queries * heads, layout.latent, q.device)
    arguments.q = q.data_ptr()
    arguments.q_strides = tuple(2 * stride for stride in q.stride()[:3])
    arguments.rows = rows.data_ptr()
    arguments.slot_count = rows.numel() // layout.row_bytes
    arguments.index = index.data_ptr()
    arguments.index_stride = index.stride(0)
    arguments.heads = heads
    arguments.columns = queries * heads
    arguments.out = out.data_ptr()
    arguments.lse = lse.data_ptr()
    arguments.partial_out = partials.out.data_ptr()
    arguments.partial_lse = partials.lse.data_ptr()
    block = _block(queries * heads)
    kernel = load_kernel(q.device, block, q.dtype, layout.storage, not isinstance(split, SplitPlan))
    kernel.launch((cdiv(queries * heads, block), workers), arguments)
    merge(partials, split, out, lse, arguments.empty, early=True)


def _source(block: int, storage: torch.dtype) -> str:
    if storage.itemsize == 1:
        return "few_heads" if block <= 16 else "many_heads_fp8"
    return "few_heads" if block <= 32 else "many_heads"


def compile_variant(
    block: int, dtype: torch.dtype, storage: torch.dtype, sparse: bool, windowed: bool = False
) -> tuple[bytes, str]:
    macros = {
        "COLUMNS": block,
        "QUERY_TYPE": TYPES[dtype],
        "STORAGE_TYPE": TYPES[storage],
        "SPARSE": int(sparse),
        "WINDOWED": int(windowed),
    }
    return compile_cubin(Path(__file__).with_name(f"{_source(block, storage)}.cu"), macros)


@cache
def load_kernel(
    device: torch.device,
    block: int,
    dtype: torch.dtype,
    storage: torch.dtype,
    sparse: bool,
    windowed: bool = False,
) -> Kernel:
    cubin, _ = compile_variant(block, dtype, storage, sparse, windowed)
    return Kernel(cubin, "attend", device, THREADS[_source(block, storage)], overlaps=True)
