"""Norms, one token to a program. Shapes are in `kernels/norms.py`."""

import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.target import Target


@triton.jit
def rms_normalised(x: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """x is float32, and zero past WIDTH."""
    return x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps)


@triton.jit
def _norm(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    x_stride: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    at = tl.arange(0, BLOCK)
    inside = at < WIDTH
    x = tl.load(x_ptr + token * x_stride + at, inside, 0.0).to(tl.float32)
    weight = tl.load(weight_ptr + at, inside, 0.0).to(tl.float32)
    if residual_ptr is not None:
        x += tl.load(residual_ptr + token * WIDTH + at, inside, 0.0).to(tl.float32)
        stored = x.to(residual_ptr.dtype.element_ty)
        tl.store(residual_ptr + token * WIDTH + at, stored, inside)
        x = stored.to(tl.float32)
    if bias_ptr is not None:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    out = rms_normalised(x, eps, WIDTH) * weight
    if bias_ptr is not None:
        out += tl.load(bias_ptr + at, inside, 0.0).to(tl.float32)
    tl.store(out_ptr + token * WIDTH + at, out, inside)


def _launch(x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    tokens, width = x.shape
    out = weight.new_empty(tokens, width)
    block = triton.next_power_of_2(width)
    warps = min(max(block // 256, 1), 8)
    _norm[(tokens,)](x, residual, weight, bias, out, x.stride(0), eps, width, block, num_warps=warps)
    return out


def rms_norm(target: Target, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _launch(x, None, weight, None, eps)


def add_rms_norm(target: Target, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _launch(x, residual, weight, None, eps)


def layer_norm(target: Target, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return _launch(x, None, weight, bias, eps)
