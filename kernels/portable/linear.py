"""Dense layers, each by the kernel that suits its size and format. Shapes are in `kernels/linear.py`."""

import math
from dataclasses import replace
from functools import cache

import torch
import triton
from torch import Tensor

from latentserve.kernels import hopper
from latentserve.kernels.activations import Activations, Fp8Form
from latentserve.kernels.portable import heads
from latentserve.kernels.portable.activations import combine, gate, quantise
from latentserve.kernels.portable.matmul import matmul
from latentserve.kernels.portable.matmul_tiles import MatmulTile, choose_tile
from latentserve.kernels.portable.widen import WORTHWHILE_TOKENS, widen
from latentserve.kernels.routing import ExpertGroups
from latentserve.kernels.target import Target
from latentserve.kernels.weights import Fp8Weight, Int4Weight, Weight, select_experts

MAX_SPLITS = 8
PROGRAMS_AT_ONCE = 3
"""On a multiprocessor."""
MIN_SPLIT_STEPS = 4
DEEP_ROWS = 2048
DEEP_INPUTS = 4096
TALL_TILE_ROWS = 128
CUBLAS_FP8_TOKENS, CUBLAS_SPLIT_TOKENS = 32, 128
"""Above the first, cuBLAS is the quicker at FP8. Above the second, also for a weight that needs splitting."""
SHORT_ROWS = 512
SHORT_TOKENS = 64
PART_DEPTH = 256
PRELOADED_WEIGHTS = 1 << 24
"""So many fit the GPU's registers, and are loaded while the kernels before them still run."""
GROUPED_TOKENS = 64
"""With more, the lists of a grouped matmul would overflow its registers."""


def _cublas_has(target: Target, weight: Fp8Weight) -> bool:
    """It takes DeepSeek's block scales on Hopper alone, from CUDA 12.9, in rows of four."""
    cuda = tuple(map(int, (torch.version.cuda or "0").split(".")))
    whole = weight.block == (128, 128) and weight.shape[0] % 16 == 0 and weight.shape[1] % 512 == 0
    return target.is_hopper and cuda >= (12, 9) and whole


def _splits(target: Target, weight: Weight, tile: MatmulTile, tokens: int) -> int:
    """With few tokens, a short weight gives too few programs to keep the memory busy."""
    *matrices, height, depth = weight.shape
    programs = math.prod(matrices) * triton.cdiv(height, tile.rows) * triton.cdiv(tokens, tile.tokens)
    most = min(
        MAX_SPLITS,
        depth // (tile.depth * MIN_SPLIT_STEPS),
        PROGRAMS_AT_ONCE * target.multiprocessors // programs,
    )
    return 1 << max(most.bit_length() - 1, 0)


def _tile_and_splits(target: Target, weight: Weight, itemsize: int, tokens: int) -> tuple[MatmulTile, int]:
    """Hopper reads a deep FP8 weight best in tall tiles, two to a multiprocessor or else one."""
    tile = choose_tile(target, weight, itemsize, tokens)
    height, depth = weight.shape
    is_hoppers_fp8 = target.is_hopper and isinstance(weight, Fp8Weight) and itemsize == 2
    is_deep = height >= DEEP_ROWS and depth >= DEEP_INPUTS
    if not (is_hoppers_fp8 and is_deep and tokens <= CUBLAS_SPLIT_TOKENS):
        return tile, _splits(target, weight, tile, tokens)
    tile = replace(tile, rows=TALL_TILE_ROWS)
    tiles = triton.cdiv(height, tile.rows) * triton.cdiv(tokens, tile.tokens)
    splits = 2 * target.multiprocessors // tiles
    if splits > MAX_SPLITS:
        splits = min(target.multiprocessors // tiles, MAX_SPLITS)
    return tile, max(splits, 1)


def _goes_in_parts(target: Target, x: Tensor, weight: Tensor) -> bool:
    """A router's few rows would keep few multiprocessors busy. On Hopper, parts also load early."""
    height, depth = weight.shape
    readable = x.itemsize == 2 and weight.dtype == x.dtype and depth % PART_DEPTH == 0
    is_short = height <= SHORT_ROWS and len(x) <= SHORT_TOKENS
    is_preloaded = target.is_hopper and len(x) <= heads.TOKENS and weight.numel() <= PRELOADED_WEIGHTS
    return readable and (is_short or is_preloaded)


def _in_parts(target: Target, x: Tensor, weight: Tensor) -> Tensor:
    """Each run of inputs is multiplied as if it were a head."""
    runs = x.unflatten(1, (-1, PART_DEPTH))
    parts = x.new_empty(*runs.shape[:2], len(weight), dtype=torch.float32)
    heads.launch(target, runs, weight.T.unflatten(0, (-1, PART_DEPTH)), parts)
    return parts


def partial_sums(target: Target, source: Activations, weight: Weight) -> Tensor:
    if isinstance(weight, Tensor) and _goes_in_parts(target, source.values, weight):
        return _in_parts(target, source.values, weight)
    return linear(target, source, weight, torch.float32)[:, None]


def linear(target: Target, source: Activations, weight: Weight, out_dtype: torch.dtype) -> Tensor:
    x = source.values
    tokens = len(source)
    if not tokens:
        return x.new_empty(0, weight.shape[0], dtype=out_dtype)
    if isinstance(weight, Tensor) and _goes_in_parts(target, x, weight):
        return combine(target, _in_parts(target, x, weight), out_dtype)
    if target.is_hopper and isinstance(weight, Fp8Weight) and hopper.few_tokens.covers_layer(x, weight):
        return hopper.few_tokens.linear(target, source, weight, out_dtype)
    if isinstance(weight, Int4Weight) and tokens > WORTHWHILE_TOKENS:
        weight = widen(weight, x.dtype)
    if isinstance(weight, Tensor):
        if out_dtype == weight.dtype:
            return torch.mm(x.to(out_dtype), weight.T)
        return torch.mm(x, weight.T, out_dtype=out_dtype)
    tile, splits = _tile_and_splits(target, weight, x.itemsize, tokens)
    most = CUBLAS_SPLIT_TOKENS if splits >= 4 else CUBLAS_FP8_TOKENS
    if isinstance(weight, Fp8Weight) and tokens > most and _cublas_has(target, weight):
        codes, scales, _ = quantise(target, source, Fp8Form(weight.block[1], weight.ue8m0))
        return torch._scaled_mm(codes, weight.values.T, scales, weight.scales.T, out_dtype=out_dtype)[:tokens]
    out = x.new_empty(tokens, splits, weight.shape[0], dtype=out_dtype if splits == 1 else torch.float32)
    matmul(target, source, weight, out, tile)
    return out[:, 0] if splits == 1 else combine(target, out, out_dtype)


@cache
def _fixed_groups(device: torch.device, count: int) -> list[ExpertGroups]:
    """For each number of tokens, of which every group has them all.

    One copy brings them all, in the pass that comes before any capture.
    """
    sizes = range(GROUPED_TOKENS + 1)
    group = torch.arange(count, device="cpu")[:, None]
    pairs = [(torch.arange(tokens, device="cpu") * count + group).flatten() for tokens in sizes]
    counts = torch.arange(len(sizes), device="cpu").repeat_interleave(count)
    counts, *pairs = torch.cat([counts, *pairs]).int().to(device).split([len(counts), *map(len, pairs)])
    return [
        ExpertGroups(pairs[tokens].view(count, tokens), counts.view(-1, count)[tokens]) for tokens in sizes
    ]


def grouped_linear(target: Target, x: Tensor, weight: Weight) -> Tensor:
    """With few tokens and FP8, the groups are multiplied as experts are, in one launch."""
    tokens, count, _ = x.shape
    if count == 1 or not isinstance(weight, Fp8Weight) or not 0 < tokens <= GROUPED_TOKENS:
        each = [
            linear(target, Activations(x[:, g]), select_experts(weight, g), x.dtype) for g in range(count)
        ]
        return each[0] if count == 1 else torch.cat(each, 1)
    source = Activations(x.flatten(0, 1))
    groups = _fixed_groups(x.device, count)[tokens]
    if target.is_hopper and hopper.few_tokens.covers_layer(x, weight):
        return hopper.few_tokens.grouped_linear(target, source, weight, groups).view(tokens, -1)
    tile = choose_tile(target, weight, x.itemsize, tokens)
    splits = _splits(target, weight, tile, tokens)
    out = x.new_empty(len(source), splits, weight.shape[1], dtype=x.dtype if splits == 1 else torch.float32)
    matmul(target, source, weight, out, tile, groups)
    return (out if splits == 1 else combine(target, out, x.dtype)).view(tokens, -1)


def gated_linear(
    target: Target, source: Activations, gate_up: Weight, swiglu_limit: float | None, form: Fp8Form | None
) -> Activations:
    return gate(target, linear(target, source, gate_up, source.values.dtype), swiglu_limit, form)
