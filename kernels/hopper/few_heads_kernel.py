# mypy: disable-error-code="assignment,attr-defined"
"""The Gluon kernels behind `few_heads.py`: one warpgroup attends to a piece, a tile at a time."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from latentserve.kernels.hopper.few_heads_copy import SHARED8, SHARED16, TILE, copy, locate, look_up
from latentserve.kernels.hopper.few_heads_math import (
    QUERY,
    load_query,
    mix_fp8,
    mix_plain,
    score_fp8,
    store_as_terms,
)

LOG2_E = gl.constexpr(1.4426950408889634)
HEADROOM = gl.constexpr(14)


@gluon.jit
def _load_scales(
    pool: gl.tensor,
    span: gl.tensor,
    at: gl.tensor,
    found: gl.tensor,
    MMA: gl.constexpr,
    SPARSE: gl.constexpr,
    WORDS: gl.constexpr,
    SCALES: gl.constexpr,
) -> Any:
    starts, present = locate(pool, span, at, found, MMA, SPARSE, WORDS)
    scales = ()
    for j in gl.static_range(SCALES):
        scales += (gl.load((starts + 256).to(gl.pointer_type(gl.float32), bitcast=True) + j, present, 0.0),)
    return scales, present


@gluon.jit
def attend(
    q: gl.tensor,
    q_strides: gl.tensor,
    heads: gl.tensor,
    columns: gl.tensor,
    pool: gl.tensor,
    span: gl.tensor,
    last: gl.tensor,
    scale: gl.tensor,
    SPARSE: gl.constexpr,
    K: gl.constexpr,
) -> Any:
    COLUMNS: gl.constexpr = K.columns
    FP8: gl.constexpr = K.scales > 0
    WORDS: gl.constexpr = 328 if FP8 else 576
    CHUNKS: gl.constexpr = 4 if FP8 else 8
    STAGES: gl.constexpr = K.stages
    ROPES: gl.constexpr = K.ropes
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, 16])
    WIDE: gl.constexpr = gl.BlockedLayout(
        [K.lanes // 2 if SPARSE else 1, 8], [32 // K.lanes, K.lanes], [4, 1], [1, 0]
    )
    NARROW: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    DTYPE: gl.constexpr = q.dtype.element_ty
    latent = gl.allocate_shared_memory(gl.int16 if FP8 else DTYPE, [STAGES * CHUNKS, TILE, 64], SHARED16)
    stages = latent._reinterpret(gl.int16, [STAGES, TILE, CHUNKS * 64], SHARED16)
    rope = gl.allocate_shared_memory(gl.bfloat16 if FP8 else DTYPE, [ROPES, TILE, 64], SHARED16)
    begin, end = span[1] // TILE * TILE, span[2]

    wides = ()
    narrows = ()
    for i in gl.static_range(STAGES):
        wides += (look_up(span, begin + i * TILE, WIDE, SPARSE),)
    for i in gl.static_range(ROPES):
        narrows += (look_up(span, begin + i * TILE, NARROW, SPARSE),)
    found = look_up(span, begin, MMA, SPARSE)
    column = gl.program_id(0) % gl.cdiv(columns, COLUMNS) * COLUMNS + gl.arange(
        0, COLUMNS, gl.SliceLayout(1, QUERY)
    )
    starts = q + (column // heads).to(gl.int64) * q_strides[0] + (column % heads).to(gl.int64) * q_strides[1]
    chunks = ()
    for j in gl.static_range(CHUNKS):
        chunks += (load_query(starts, column < columns, 512 // CHUNKS, j * 512 // CHUNKS),)
    rope_part = load_query(starts, column < columns, 64, 512)
    for i in gl.static_range(STAGES):
        copy(stages.index(i), pool, span, begin + i * TILE, wides[i], WIDE, SPARSE, WORDS, 0)
        if i < ROPES:
            copy(rope.index(i), pool, span, begin + i * TILE, narrows[i], NARROW, SPARSE, WORDS, WORDS - 64)
        async_copy.commit_group()
    scales, present = _load_scales(pool, span, begin, found, MMA, SPARSE, WORDS, K.scales)

    q_rope = gl.allocate_shared_memory(rope.dtype, [COLUMNS, 64], SHARED16, rope_part.to(rope.dtype))
    if FP8:
        q_latent = gl.allocate_shared_memory(gl.float8e4nv, [4, 2 * COLUMNS, 128], SHARED8)
        q_scale = gl.convert_layout(store_as_terms(q_latent, chunks), gl.SliceLayout(0, MMA))
    else:
        q_latent = gl.allocate_shared_memory(DTYPE, [8, COLUMNS, 64], SHARED16)
        for j in gl.static_range(8):
            q_latent.index(j).store(chunks[j])
    buffers = gl.allocate_shared_memory(gl.float16 if FP8 else DTYPE, [K.buffers, COLUMNS, TILE], SHARED16)

    fence_async_shared()
    zero = gl.zeros([TILE, COLUMNS], gl.float32, MMA)
    sums = (zero, zero, zero, zero, zero, zero, zero, zero)
    total = zero
    top = gl.full([COLUMNS], -1e38, gl.float32, gl.SliceLayout(0, MMA))
    for i in range(gl.cdiv(end - begin, TILE)):
        at = begin + i * TILE
        first = i % STAGES * CHUNKS
        async_copy.wait_group(STAGES - 1)
        gl.thread_barrier()
        wide = look_up(span, at + STAGES * TILE, WIDE, SPARSE)
        narrow = look_up(span, at + ROPES * TILE, NARROW, SPARSE)
        found = look_up(span, at + TILE, MMA, SPARSE)
        nought = gl.inline_asm_elementwise("shr.u32 $0,$1,31;", "=r,r", [i], gl.int32, is_pure=True, pack=1)
        if STAGES == 1:
            first = nought
        scores = warpgroup_mma(
            rope.index(i % ROPES), q_rope.permute((1, 0)), zero, use_acc=False, is_async=True
        )
        if FP8:
            of_latent = score_fp8(latent, first, q_latent, nought, scales, MMA)
            scores = warpgroup_mma_wait(0, (scores,)) + of_latent * q_scale[None, :]
        else:
            for j in gl.static_range(8):
                scores = warpgroup_mma(
                    latent.index(first + j), q_latent.index(nought + j).permute((1, 0)), scores, is_async=True
                )
            scores = warpgroup_mma_wait(0, (scores,))
        visible = present[:, None]
        if last is not None:
            visible = visible & (gl.arange(0, TILE, gl.SliceLayout(1, MMA))[:, None] < (last - at)[None, :])
        scores = gl.where(visible, scores * (scale * LOG2_E), -float("inf"))
        if FP8:
            largest = gl.abs(scales[0])
            for j in gl.static_range(1, len(scales)):
                largest = gl.maximum(largest, gl.abs(scales[j]))
            lift = (gl.maximum(largest.to(gl.int32, bitcast=True) >> 23, 47) - (126 + HEADROOM)).to(
                gl.float32
            )
            new_top = gl.maximum(top, gl.max(scores + lift[:, None], 0))
        else:
            new_top = gl.maximum(top, gl.max(scores, 0))
        if ROPES < STAGES or STAGES == 1:
            copy(rope.index(0), pool, span, at + TILE, narrow, NARROW, SPARSE, WORDS, WORDS - 64)
            async_copy.commit_group()
        decay = gl.exp2(top - new_top)[None, :]
        weights = gl.exp2(scores - new_top[None, :])
        top = new_top
        total = total * decay + weights
        decayed = ()
        for j in gl.static_range(8):
            decayed += (sums[j] * decay,)
        if FP8:
            sums = mix_fp8(latent, first, buffers, weights, scales, decayed, MMA)
        else:
            sums = mix_plain(latent, first, buffers, weights, decayed)
        next_scales, present = _load_scales(pool, span, at + TILE, found, MMA, SPARSE, WORDS, K.scales)
        scales = next_scales
        gl.thread_barrier()
        copy(stages.index(i % STAGES), pool, span, at + STAGES * TILE, wide, WIDE, SPARSE, WORDS, 0)
        if ROPES == STAGES and STAGES > 1:
            copy(
                rope.index(i % ROPES),
                pool,
                span,
                at + ROPES * TILE,
                narrow,
                NARROW,
                SPARSE,
                WORDS,
                WORDS - 64,
            )
        async_copy.commit_group()
    return sums, gl.sum(total, 0), top


@gluon.jit
def _store_block(out: gl.tensor, block: gl.tensor, room: gl.tensor) -> Any:
    column = gl.arange(0, block.shape[0], gl.SliceLayout(1, block.type.layout))[:, None]
    channel = gl.arange(0, block.shape[1], gl.SliceLayout(0, block.type.layout))[None, :]
    gl.store(out + column * 512 + channel, block, column < room)


@gluon.jit
def store(
    out: gl.tensor,
    lse: gl.tensor,
    slot: gl.tensor,
    columns: gl.tensor,
    sums: gl.tensor,
    total: gl.tensor,
    top: gl.tensor,
    empty: gl.tensor,
    K: gl.constexpr,
) -> Any:
    first = gl.program_id(0) % gl.cdiv(columns, K.columns) * K.columns
    at = slot.to(gl.int64) * columns + first
    inverse = gl.where(total == 0, 0.0, 1 / total)[None, :]
    if K.scales > 0:
        for j in gl.static_range(4):
            pairs = gl.permute(gl.join(sums[2 * j] * inverse, sums[2 * j + 1] * inverse), (1, 0, 2))
            _store_block(out + at * 512 + j * 128, gl.reshape(pairs, [K.columns, 128]), columns - first)
    else:
        for j in gl.static_range(8):
            _store_block(out + at * 512 + j * 64, gl.permute(sums[j] * inverse, (1, 0)), columns - first)
    column = gl.arange(0, K.columns, top.type.layout)
    gl.store(
        lse + at + column,
        gl.where(total == 0, empty, (top + gl.log2(total)) * (1 / LOG2_E)),
        column < columns - first,
    )


@gluon.jit(do_not_specialize=["heads", "queries", "table_stride", "causal", "skip"])
def dense(
    q: gl.tensor,
    rows: gl.tensor,
    page_table: gl.tensor,
    lengths: gl.tensor,
    work: gl.tensor,
    out: gl.tensor,
    lse: gl.tensor,
    parts: gl.tensor,
    part_lse: gl.tensor,
    batch_stride: gl.tensor,
    query_stride: gl.tensor,
    head_stride: gl.tensor,
    table_stride: gl.tensor,
    heads: gl.tensor,
    queries: gl.tensor,
    scale: gl.tensor,
    causal: gl.tensor,
    skip: gl.tensor,
    empty: gl.tensor,
    K: gl.constexpr,
) -> Any:
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, K.columns, 16])
    columns = heads * queries
    groups = gl.cdiv(columns, K.columns)
    worker = gl.program_id(0) // groups
    column = gl.program_id(0) % groups * K.columns + gl.arange(0, K.columns, gl.SliceLayout(0, MMA))
    short = (queries - 1 - column // heads) * causal
    first, stop = gl.load(work + worker * 4), gl.load(work + worker * 4 + 1)
    first_row, last_row = gl.load(work + worker * 4 + 2), gl.load(work + worker * 4 + 3)
    for sequence in range(first, stop):
        length = gl.load(lengths + sequence)
        begin = gl.where(sequence == first, first_row, 0)
        end = gl.where(sequence == stop - 1, last_row, length)
        if begin < end:
            span = (page_table + sequence.to(gl.int64) * table_stride, gl.maximum(begin, skip), end)
            sums, total, top = attend(
                q + sequence.to(gl.int64) * batch_stride,
                (query_stride, head_stride),
                heads,
                columns,
                (rows, 0),
                span,
                length - short,
                scale,
                False,
                K,
            )
            if (begin == 0) & (end == length):
                store(out, lse, sequence, columns, sums, total, top, empty, K)
            else:
                store(parts, part_lse, worker + sequence, columns, sums, total, top, -float("inf"), K)
            gl.thread_barrier()


@gluon.jit(do_not_specialize=["heads", "count", "pieces"])
def sparse(
    q: gl.tensor,
    rows: gl.tensor,
    slots: gl.tensor,
    out: gl.tensor,
    lse: gl.tensor,
    peaks: gl.tensor,
    token_stride: gl.tensor,
    head_stride: gl.tensor,
    slot_stride: gl.tensor,
    heads: gl.tensor,
    count: gl.tensor,
    picks: gl.tensor,
    pieces: gl.tensor,
    share: gl.tensor,
    scale: gl.tensor,
    empty: gl.tensor,
    K: gl.constexpr,
) -> Any:
    slot = gl.program_id(0) // gl.cdiv(heads, K.columns)
    token, begin = (slot // pieces).to(gl.int64), slot % pieces * share
    span = (slots + token * slot_stride, begin, gl.minimum(begin + share, picks))
    sums, total, top = attend(
        q + token * token_stride,
        (0, head_stride),
        heads,
        heads,
        (rows, count.to(gl.uint32)),
        span,
        None,
        scale,
        True,
        K,
    )
    store(out, lse, slot, heads, sums, total, top, empty, K)
    if peaks is not None:
        column = gl.program_id(0) % gl.cdiv(heads, K.columns) * K.columns + gl.arange(
            0, K.columns, top.type.layout
        )
        gl.store(
            peaks + token * heads + column,
            gl.where(total == 0, -float("inf"), top * (1 / LOG2_E)),
            column < heads,
        )
