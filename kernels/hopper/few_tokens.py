"""FP8 and FP4 matmuls that are bound by reading their weights on Hopper, by `few_tokens.cu`."""

import ctypes
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from latentserve.kernels.activations import Activations, Fp8Copy, Fp8Form
from latentserve.kernels.hopper.nvrtc import TYPES, Kernel, TensorMap, compile_cubin, tensor_map
from latentserve.kernels.portable.activations import quantise
from latentserve.kernels.reference.linear import MIN_AMAX
from latentserve.kernels.routing import ExpertGroups
from latentserve.kernels.target import SHARED_MEMORY, Target
from latentserve.kernels.w4a8 import W4A8Weight
from latentserve.kernels.weights import Fp8Weight

BLOCK = 128
"""A weight's scale covers this many rows and inputs. A step has one block in each half of a tile."""
FEW_TOKENS, SOME_TOKENS, MANY_TOKENS = 16, 96, 128
"""The tokens that a tile may have. An expert with more is read again."""
SHARED_BYTES = {FEW_TOKENS: 190 << 10, SOME_TOKENS: SHARED_MEMORY[90], MANY_TOKENS: SHARED_MEMORY[90]}
TOKEN_ALIGNMENT = 8
"""Tensor cores multiply a tile's tokens padded to a multiple of this."""
WEIGHTS_COST, STORE_COST = 32, 10
MULTIPLY_COST = {FEW_TOKENS: 3, SOME_TOKENS: 4, MANY_TOKENS: 5}
"""Blocks share the work by its time: of a step's weights, of storing 8 tokens, and of those in a step."""
MAX_EXPERTS = 512
MAX_BLOCKS = 256
THREADS = 384


class Arguments(ctypes.Structure):
    """Mirrors `Arguments` in few_tokens_work.cuh."""

    _fields_ = (
        ("weights", TensorMap),
        *((name, ctypes.c_void_p) for name in ("x", "x_scales", "scales", "pairs", "counts")),
        *((name, ctypes.c_void_p) for name in ("out", "out_scales", "partials")),
        *((name, ctypes.c_int32) for name in ("experts", "tokens", "height", "steps", "pairs_per_row")),
        *((name, ctypes.c_int32) for name in ("x_rows", "out_rows", "ue8m0", "token_cost")),
        ("padding", ctypes.c_byte * 28),  # to the tensor map's alignment
    )


class Variant(NamedTuple):
    out_dtype: torch.dtype
    tokens: int  # of a tile
    grouped: bool
    gated: bool
    swiglu_limit: float | None = None
    fp4: bool = False


def covers_layer(x: Tensor, weight: Fp8Weight) -> bool:
    return len(x) <= FEW_TOKENS and _is_readable(x, weight) and weight.shape[-2] % 8 == 0


def covers_experts(x: Tensor, gate_up: Fp8Weight, down: Fp8Weight, tokens: int) -> bool:
    """For about `tokens` tokens to an expert."""
    readable = _is_readable(x, gate_up) and _is_readable(x, down)
    return readable and tokens <= MANY_TOKENS and down.shape[0] <= MAX_EXPERTS


def covers_fp4_experts(x: Tensor, gate_up: W4A8Weight, down: W4A8Weight, tokens: int) -> bool:
    """For about `tokens` tokens to an expert. Tiles have FEW_TOKENS, and a weight's rows must fill them."""
    readable = all(w.is_fp4 and w.inputs % BLOCK == 0 and w.shape[1] % 256 == 0 for w in (gate_up, down))
    fits = tokens <= FEW_TOKENS and down.shape[0] <= MAX_EXPERTS
    return readable and fits and x.itemsize == 2


def _is_readable(x: Tensor, weight: Fp8Weight) -> bool:
    return weight.block == (BLOCK, BLOCK) and weight.shape[-1] % BLOCK == 0 and x.itemsize == 2


def linear(target: Target, x: Activations, weight: Fp8Weight, out_dtype: torch.dtype) -> Tensor:
    out = x.values.new_empty(len(x), weight.shape[0], dtype=out_dtype)
    variant = Variant(out_dtype, FEW_TOKENS, grouped=False, gated=False)
    codes = quantise(target, x, Fp8Form(BLOCK, weight.ue8m0))
    _launch(target, variant, codes, weight, out, Arguments(experts=1, tokens=len(x)))
    return out


def grouped_linear(target: Target, x: Activations, weight: Fp8Weight, groups: ExpertGroups) -> Tensor:
    """[pairs, out] for a row of x for each pair. The groups are read at once, so they must be constants."""
    experts, tokens = groups.pairs.shape
    out = x.values.new_empty(len(x), weight.shape[1])
    arguments = Arguments(experts=experts, tokens=tokens)
    arguments.pairs = groups.pairs.data_ptr()
    arguments.counts = groups.counts.data_ptr()
    variant = Variant(out.dtype, FEW_TOKENS, grouped=True, gated=False)
    _launch(target, variant, quantise(target, x, Fp8Form(BLOCK, weight.ue8m0)), weight, out, arguments)
    return out


def expert_mlp(
    target: Target, gate_up: Fp8Weight | W4A8Weight, down: Fp8Weight | W4A8Weight, x: Activations,
    out: Tensor, groups: ExpertGroups, swiglu_limit: float | None, *, busy: int,
) -> None:  # fmt: skip
    """Both matmuls, into out [pairs, 1, hidden]. The first quantises its result for the second.

    A busy expert has about `busy` tokens.
    """
    pairs = len(out)
    experts, _, width = down.shape
    codes = quantise(target, x, Fp8Form(BLOCK, gate_up.ue8m0))
    inner_scales = codes.scales.new_empty(width // BLOCK, pairs).T
    inner = Fp8Copy(codes.codes.new_empty(pairs, width), inner_scales, Fp8Form(BLOCK, down.ue8m0))
    arguments = Arguments(experts=experts, tokens=len(x), pairs_per_row=pairs // len(x))
    arguments.pairs = groups.pairs.data_ptr()
    arguments.counts = groups.counts.data_ptr()
    arguments.out_scales = inner_scales.data_ptr()
    arguments.out_rows = pairs
    arguments.ue8m0 = down.ue8m0
    fp4 = isinstance(down, W4A8Weight)
    tile = FEW_TOKENS if fp4 else choose_tile(len(x), busy)
    _launch(
        target,
        Variant(x.values.dtype, tile, grouped=True, gated=True, swiglu_limit=swiglu_limit, fp4=fp4),
        codes,
        gate_up,
        inner.codes,
        arguments,
    )
    _launch(target, Variant(out.dtype, tile, grouped=True, gated=False, fp4=fp4), inner, down, out, arguments)


def choose_tile(tokens: int, busy: int) -> int:
    """The smallest that few experts overflow, as that is the quickest."""
    if tokens <= FEW_TOKENS or 2 * busy <= FEW_TOKENS:
        return FEW_TOKENS
    return SOME_TOKENS if busy <= SOME_TOKENS else MANY_TOKENS


def _launch(
    target: Target,
    variant: Variant,
    x: Fp8Copy,
    weight: Fp8Weight | W4A8Weight,
    out: Tensor,
    arguments: Arguments,
) -> None:
    """Fill in the arguments that every variant has."""
    *_, height, depth = weight.shape
    arguments.weights = _map_of(weight)
    arguments.scales = weight.scales.data_ptr()
    arguments.height = height
    arguments.steps = depth // BLOCK
    arguments.x = x.codes.data_ptr()
    arguments.x_scales = x.scales.data_ptr()
    arguments.x_rows = len(x.codes)
    arguments.token_cost = MULTIPLY_COST[variant.tokens] + STORE_COST // arguments.steps
    blocks = min(target.multiprocessors, MAX_BLOCKS)
    tokens = cdiv(min(variant.tokens, arguments.tokens), TOKEN_ALIGNMENT) * TOKEN_ALIGNMENT
    partials = x.scales.new_empty(blocks, 2, tokens, 2 * BLOCK)
    arguments.out = out.data_ptr()
    arguments.partials = partials.data_ptr()
    _kernel(out.device, variant).launch((blocks, 1), arguments)


def _map_of(weight: Fp8Weight | W4A8Weight) -> TensorMap:
    """A box is one step of BLOCK rows. In FP4 those lie together, two to a line of BLOCK bytes."""
    if isinstance(weight, W4A8Weight):
        values = weight.words
        line = BLOCK
        lines_at_once = BLOCK // 2
    else:
        values = weight.values
        line = weight.shape[-1]
        lines_at_once = BLOCK
    sizes = line, values.nbytes // line
    return tensor_map(values.data_ptr(), sizes, (line,), (BLOCK, lines_at_once), read_ahead=False)


def compile_variant(
    out_dtype: torch.dtype,
    tokens: int,
    grouped: bool,
    gated: bool,
    swiglu_limit: float | None = None,
    fp4: bool = False,
) -> tuple[bytes, str]:
    macros = {
        "OUT_TYPE": TYPES[out_dtype],
        "TOKENS": tokens,
        "GROUPED": int(grouped),
        "GATED": int(gated),
        "FP4": int(fp4),
        "SHARED_BYTES": SHARED_BYTES[tokens],
        "WEIGHTS_COST": WEIGHTS_COST,
        "MAX_EXPERTS": MAX_EXPERTS,
        "MAX_BLOCKS": MAX_BLOCKS,
        "MIN_AMAX": MIN_AMAX,
    }
    if swiglu_limit is not None:
        macros["SWIGLU_LIMIT"] = float(swiglu_limit)
    return compile_cubin(Path(__file__).with_suffix(".cu"), macros)


@cache
def _kernel(device: torch.device, variant: Variant) -> Kernel:
    cubin, _ = compile_variant(*variant)
    return Kernel(cubin, "multiply", device, THREADS, SHARED_BYTES[variant.tokens], overlaps=True)
