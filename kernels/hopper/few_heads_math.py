# mypy: disable-error-code="assignment,attr-defined"
"""The two matrix products of `few_heads.py`, over a tile in shared memory.

Rows are the matrix instruction's 64 rows and (query, head) pairs are its columns, so no head is padded
to 64. The latent is handled in chunks of 64 16-bit words: 128 FP8 values, which share a scale, or 64 others.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from latentserve.kernels.hopper.few_heads_copy import SHARED8, TILE

QUERY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def load_query(starts: gl.tensor, real: gl.tensor, WIDTH: gl.constexpr, FROM: gl.constexpr) -> Any:
    words = FROM + gl.arange(0, WIDTH, gl.SliceLayout(0, QUERY))
    return gl.load(starts[:, None] + words[None, :], real[:, None], 0.0)


@gluon.jit
def store_as_terms(terms: gl.tensor, chunks: gl.tensor) -> Any:
    """Store each column as two FP8 terms, value and remainder, and return the scale that they carry.

    FP8 keys can then go to the tensor cores unconverted, at bf16 accuracy.
    """
    COLUMNS: gl.constexpr = chunks[0].shape[0]
    largest = gl.maximum(
        gl.maximum(gl.abs(chunks[0]), gl.abs(chunks[1])), gl.maximum(gl.abs(chunks[2]), gl.abs(chunks[3]))
    )
    largest = gl.maximum(gl.max(largest.to(gl.float32), 1), 1e-30)
    exponent = (largest.to(gl.int32, bitcast=True) & 0x7F800000) - (7 << 23)  # brings it within [128, 256)
    inverse = (0x7F000000 - exponent).to(gl.float32, bitcast=True)
    for j in gl.static_range(4):
        exact = chunks[j].to(gl.float32) * inverse[:, None]
        rounded = exact.to(gl.float8e4nv)
        terms.index(j).slice(0, COLUMNS).store(rounded)
        terms.index(j).slice(COLUMNS, COLUMNS).store((exact - rounded.to(gl.float32)).to(gl.float8e4nv))
    return exponent.to(gl.float32, bitcast=True)


@gluon.jit
def _sum_terms(product: gl.tensor, MMA: gl.constexpr) -> Any:
    value, remainder = gl.split(gl.permute(gl.reshape(product, [TILE, 2, product.shape[1] // 2]), (0, 2, 1)))
    return gl.convert_layout(value + remainder, MMA, assert_trivial=True)


@gluon.jit
def score_fp8(
    latent: gl.tensor,
    first: gl.tensor,
    terms: gl.tensor,
    nought: gl.tensor,
    scales: gl.tensor,
    MMA: gl.constexpr,
) -> Any:
    """Latent scores, short of the query's scale. The FP8 accumulator is short, so chunks sum in float32."""
    COLUMNS: gl.constexpr = terms.shape[1] // 2
    BOTH: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 2 * COLUMNS, 32])
    zero = gl.zeros([TILE, 2 * COLUMNS], gl.float32, BOTH)
    AT_ONCE: gl.constexpr = 4 if COLUMNS == 16 else 1
    scores = gl.zeros([TILE, COLUMNS], gl.float32, MMA)
    if len(scales) == 1:
        product = zero
        for j in gl.static_range(4):
            keys = latent.index(first + j)._reinterpret(gl.float8e4nv, [TILE, 128], SHARED8)
            product = warpgroup_mma(
                keys, terms.index(nought + j).permute((1, 0)), product, use_acc=j > 0, is_async=True
            )
        scores = _sum_terms(warpgroup_mma_wait(0, (product,)), MMA) * scales[0][:, None]
    else:
        for done in gl.static_range(0, 4, AT_ONCE):
            products = ()
            for j in gl.static_range(done, done + AT_ONCE):
                keys = latent.index(first + j)._reinterpret(gl.float8e4nv, [TILE, 128], SHARED8)
                products += (
                    warpgroup_mma(
                        keys, terms.index(nought + j).permute((1, 0)), zero, use_acc=False, is_async=True
                    ),
                )
            for j in gl.static_range(AT_ONCE):
                product = warpgroup_mma_wait(AT_ONCE - 1 - j, (products[j],))
                scores += _sum_terms(product, MMA) * scales[done + j][:, None]
    return scores


@gluon.jit
def _widen(pairs: gl.tensor) -> Any:
    """Split 16-bit words that each hold two e4m3 values into fp16 tensors of the even and the odd ones."""
    return gl.inline_asm_elementwise(
        "{.reg .b32 t; .reg .b16 a,b; prmt.b32 t,$2,0,0x3120; mov.b32 {a,b},t;"
        " cvt.rn.f16x2.e4m3x2 $0,a; cvt.rn.f16x2.e4m3x2 $1,b;}",
        "=r,=r,r", [pairs], dtype=(gl.float16, gl.float16), is_pure=True, pack=2,
    )  # fmt: skip


@gluon.jit
def _publish(buffer: gl.tensor, weights: gl.tensor) -> Any:
    buffer.store(gl.permute(weights.to(buffer.dtype), (1, 0)))


@gluon.jit
def mix_fp8(
    latent: gl.tensor,
    first: gl.tensor,
    buffers: gl.tensor,
    weights: gl.tensor,
    scales: gl.tensor,
    sums: gl.tensor,
    MMA: gl.constexpr,
) -> Any:
    """Add weighted values to `sums`: for each chunk, its even channels and its odd ones.

    Only 16-bit words can be loaded transposed, which is why FP8 values come in pairs.
    """
    HELD: gl.constexpr = buffers.shape[0]
    updated = ()
    for j in gl.static_range(4):
        even, odd = _widen(latent.index(first + j).permute((1, 0)).load(gl.DotOperandLayout(0, MMA, 2)))
        if j % HELD == 0 and j < len(scales):
            for k in gl.static_range(HELD):
                _publish(buffers.index(k), weights * scales[j + k][:, None])
            fence_async_shared()
            gl.thread_barrier()
        scaled = buffers.index(j % HELD).permute((1, 0))
        even = warpgroup_mma(even, scaled, sums[2 * j], is_async=True)
        odd = warpgroup_mma(odd, scaled, sums[2 * j + 1], is_async=True)
        updated += warpgroup_mma_wait(0, (even, odd))
    return updated


@gluon.jit
def mix_plain(
    latent: gl.tensor, first: gl.tensor, buffers: gl.tensor, weights: gl.tensor, sums: gl.tensor
) -> Any:
    """Add weighted values to `sums`, one for each chunk."""
    _publish(buffers.index(0), weights)
    fence_async_shared()
    gl.thread_barrier()
    updated = ()
    for j in gl.static_range(8):
        values = latent.index(first + j).permute((1, 0))
        updated += (warpgroup_mma(values, buffers.index(0).permute((1, 0)), sums[j], is_async=True),)
    return warpgroup_mma_wait(0, updated)
