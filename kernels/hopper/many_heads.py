"""Compute-bound absorbed attention on Hopper, 64 columns to a block. The kernel is `many_heads.cu`.

A column is a (query, head). Shapes are in `kernels/attention.py`.
"""

import ctypes
from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from triton import cdiv

from latentserve.kernels.hopper.nvrtc import Kernel, compile_cubin
from latentserve.kernels.layout import RowLayout
from latentserve.kernels.portable.splits import Plan, even_splits, merge, new_partials, plan_splits
from latentserve.kernels.target import Target

SOURCE = Path(__file__).with_suffix(".cu")
COLUMNS = 64
THREADS = 512
SHARED_BYTES = 232_448
TYPES = {
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
}


class Arguments(ctypes.Structure):
    """Mirrors `Arguments` in many_heads_work.cuh."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("q", "rows", "index", "lengths", "work")),
        *((name, ctypes.c_void_p) for name in ("out", "lse", "peaks", "partial_out", "partial_lse")),
        ("q_strides", ctypes.c_int64 * 3),
        ("index_stride", ctypes.c_int64),
        *((name, ctypes.c_int32) for name in ("heads", "columns", "slot_count")),
        *((name, ctypes.c_float) for name in ("scale", "empty")),
        *((name, ctypes.c_int32) for name in ("causal_rows", "skip")),
        *((name, ctypes.c_int32) for name in ("tokens", "picks", "pieces", "piece_rows")),
    )


def covers(layout: RowLayout, dtype: torch.dtype, heads: int, queries: int) -> bool:
    """Above half a block of columns. Below that, padding them costs more than `few_heads` does."""
    readable = dtype in (torch.float16, torch.bfloat16) and (layout.quantised or layout.storage == dtype)
    return readable and (layout.latent, layout.rope) == (512, 64) and heads * queries > COLUMNS // 2


def plan_decode(
    target: Target, layout: RowLayout, dtype: torch.dtype, heads: int, queries: int, lengths: Tensor
) -> Plan:
    return plan_splits(lengths, _workers(target, heads * queries))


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
    lengths = lengths.contiguous()
    arguments = Arguments(scale=scale, empty=empty, skip=skip)
    arguments.lengths, arguments.work = lengths.data_ptr(), plan.work.data_ptr()
    arguments.causal_rows = q.shape[1] - 1 if causal else 0
    return _attend(q, rows, layout, page_table, arguments, plan.workers, plan)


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
        slots, picks = slots.new_full((tokens, 1), -1), 1
    workers = _workers(target, q.shape[1])
    pieces, piece_rows = even_splits(tokens, picks, workers if peaks is None else 1)
    arguments = Arguments(scale=scale, empty=empty, tokens=tokens, picks=picks)
    arguments.pieces, arguments.piece_rows = pieces, piece_rows
    arguments.peaks = None if peaks is None else peaks.data_ptr()
    out, lse = _attend(q[:, None], rows, layout, slots, arguments, min(workers, tokens * pieces), pieces)
    return out[:, 0], lse[:, 0]


def _workers(target: Target, columns: int) -> int:
    """A worker is one block per 64 columns. Its blocks read the same rows together, sharing them in L2."""
    return max(1, target.multiprocessors // cdiv(columns, COLUMNS))


def _attend(
    q: Tensor,
    rows: Tensor,
    layout: RowLayout,
    index: Tensor,
    arguments: Arguments,
    workers: int,
    split: Plan | int,
) -> tuple[Tensor, Tensor]:
    """Fill in the arguments that dense and sparse calls share, launch, and merge."""
    batch, queries, heads, _ = q.shape
    out = q.new_empty(batch, queries, heads, layout.latent)
    lse = q.new_empty(batch, queries, heads, dtype=torch.float32)
    if not out.numel():
        return out, lse
    if q.data_ptr() % 16 or any(stride % 8 for stride in q.stride()[:3]):
        q = q.clone(memory_format=torch.contiguous_format)  # the kernel copies 16 bytes at a time
    if index.stride(1) != 1:
        index = index.contiguous()
    slots = split.slots if isinstance(split, Plan) else batch * split * (split > 1)
    partials = new_partials(slots, queries * heads, layout.latent, q.device)
    arguments.q, arguments.q_strides = q.data_ptr(), tuple(2 * stride for stride in q.stride()[:3])
    arguments.rows, arguments.slot_count = rows.data_ptr(), rows.numel() // layout.row_bytes
    arguments.index, arguments.index_stride = index.data_ptr(), index.stride(0)
    arguments.heads, arguments.columns = heads, queries * heads
    arguments.out, arguments.lse = out.data_ptr(), lse.data_ptr()
    arguments.partial_out, arguments.partial_lse = partials.out.data_ptr(), partials.lse.data_ptr()
    kernel = _kernel(q.device, q.dtype, layout.storage, sparse=not isinstance(split, Plan))
    kernel.launch((cdiv(queries * heads, COLUMNS), workers), arguments)
    merge(partials, split, out, lse, arguments.empty)
    return out, lse


def macros(dtype: torch.dtype, storage: torch.dtype, sparse: bool) -> dict[str, object]:
    """What a variant of the kernel is compiled with."""
    return {
        "QUERY_TYPE": TYPES[dtype],
        "STORAGE_TYPE": TYPES[storage],
        "SPARSE": int(sparse),
        "SHARED_BYTES": SHARED_BYTES,
    }


@cache
def _kernel(device: torch.device, dtype: torch.dtype, storage: torch.dtype, sparse: bool) -> Kernel:
    cubin, _ = compile_cubin(SOURCE, macros(dtype, storage, sparse))
    return Kernel(cubin, "attend", device, THREADS, SHARED_BYTES)
