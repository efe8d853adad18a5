"""The experts as two grouped matmuls. Shapes are in `kernels/experts.py`.

Tokens are never copied into expert order: the matmuls gather and scatter rows through a list.
"""

from collections.abc import Callable
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels import hopper
from latentserve.kernels.activations import Activations
from latentserve.kernels.portable.activations import combine
from latentserve.kernels.portable.matmul import matmul
from latentserve.kernels.portable.matmul_tiles import choose_tile
from latentserve.kernels.portable.overlap import follow
from latentserve.kernels.portable.widen import WORTHWHILE_TOKENS, widen
from latentserve.kernels.routing import ExpertGroups
from latentserve.kernels.target import Target
from latentserve.kernels.w4a8 import W4A8Weight
from latentserve.kernels.weights import Fp8Weight, Int4Weight, Weight, select_experts

GROUP_BLOCKS = {32: 1, 128: 4, 512: 8}
"""Tokens that grouping looks through at a time, and the warps for that."""
WIDENED_VALUES = 1 << 28
"""Of 4-bit experts, how many weights are held in 16 bits at a time."""


@triton.jit(do_not_specialize=["tokens", "first"])
def _group(
    picks_ptr: tl.tensor,
    pairs_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    tokens: tl.tensor,
    first: tl.tensor,
    PICKS: tl.constexpr,
    PICK_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program lists one expert's pairs. A token picks an expert at most once."""
    expert, pick = tl.program_id(0), tl.arange(0, PICK_BLOCK)[None, :]
    count = 0
    follow()
    for start in range(0, tokens, BLOCK):
        token = start + tl.arange(0, BLOCK)[:, None]
        pairs = token * PICKS + pick
        picks = tl.load(picks_ptr + pairs, (token < tokens) & (pick < PICKS), -1)
        pair = tl.max(tl.where(picks == first + expert, pairs, -1), 1)
        found = (pair >= 0).to(tl.int32)
        tl.store(pairs_ptr + expert * tokens + count + tl.cumsum(found, 0) - 1, pair, pair >= 0)
        count += tl.sum(found)
    tl.store(counts_ptr + expert, count)


def group_pairs(target: Target, picks: Tensor, held: range) -> ExpertGroups:
    tokens, count = picks.shape
    groups = ExpertGroups.empty(held, tokens, picks.device)
    block = next((size for size in GROUP_BLOCKS if size >= tokens), max(GROUP_BLOCKS))
    _group[(len(held),)](
        picks, groups.pairs, groups.counts, tokens, held.start, count, triton.next_power_of_2(count), block,
        num_warps=GROUP_BLOCKS[block], launch_pdl=target.is_hopper,
    )  # fmt: skip
    return groups


def expert_mlp(
    target: Target,
    source: Activations,
    gate_up: Weight,
    down: Weight,
    picks: Tensor,
    weights: Tensor,
    first: int,
    among: int,
    add: Tensor | None,
    out_dtype: torch.dtype,
    swiglu_limit: float | None,
    groups: ExpertGroups | None,
) -> Tensor:
    x = source.values
    experts, hidden, width = down.shape
    pairs = picks.numel()
    held = range(first, first + experts)
    if not pairs:
        return x.to(out_dtype)
    groups = groups or group_pairs(target, picks, held)
    # Half as many again as the mean, since a second tile would read the weights again.
    busy = min(len(x), triton.cdiv(3 * pairs, 2 * among))
    parts = x.new_empty(pairs, 1, hidden, dtype=out_dtype)
    if multiply := _on_hopper(target, x, gate_up, down, busy):
        multiply(source, parts, groups, swiglu_limit)
    else:
        inner = x.new_empty(pairs, 1, width)
        _multiply(target, source, gate_up, inner, groups, busy, swiglu_limit)
        _multiply(target, Activations(inner[:, 0]), down, parts, groups, busy)
    return combine(target, parts.view(*picks.shape, hidden), out_dtype, picks, weights, held, add)


def _on_hopper(
    target: Target, x: Tensor, gate_up: Weight, down: Weight, busy: int
) -> Callable[[Activations, Tensor, ExpertGroups, float | None], None] | None:
    """A tuned kernel for both matmuls, if one covers them."""
    if target.is_hopper and isinstance(gate_up, W4A8Weight) and isinstance(down, W4A8Weight):
        is_covered = hopper.few_tokens.covers_fp4_experts(x, gate_up, down, busy)
        return partial(hopper.few_tokens.expert_mlp, target, gate_up, down, busy=busy) if is_covered else None
    if not (target.is_hopper and isinstance(gate_up, Fp8Weight) and isinstance(down, Fp8Weight)):
        return None
    if hopper.few_tokens.covers_experts(x, gate_up, down, busy):
        return partial(hopper.few_tokens.expert_mlp, target, gate_up, down, busy=busy)
    if hopper.grouped_matmul.covers(x, (gate_up, down), busy):
        return partial(hopper.grouped_matmul.fp8_mlp, target, gate_up, down)
    return None


def _multiply(
    target: Target, source: Activations, weight: Weight, out: Tensor, groups: ExpertGroups, busy: int,
    swiglu_limit: float | None = None,
) -> None:  # fmt: skip
    """For about `busy` tokens to an expert."""
    x = source.values
    if isinstance(weight, Int4Weight) and busy > WORTHWHILE_TOKENS:
        experts, height, depth = weight.shape
        step = max(1, WIDENED_VALUES // (height * depth))
        for some in (slice(start, start + step) for start in range(0, experts, step)):
            theirs = ExpertGroups(groups.pairs[some], groups.counts[some])
            widened = widen(select_experts(weight, some), x.dtype)
            _multiply(target, source, widened, out, theirs, busy, swiglu_limit)
    elif isinstance(weight, Tensor) and target.is_hopper and hopper.grouped_matmul.covers(x, (weight,), busy):
        hopper.grouped_matmul.matmul(target, x, weight, out, groups, swiglu_limit)
    else:
        tile = choose_tile(target, weight, x.itemsize, busy, min(len(out), len(groups.counts)))
        matmul(target, source, weight, out, tile, groups, swiglu_limit)
