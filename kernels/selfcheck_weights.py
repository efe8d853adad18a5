"""The start-up check's probes for dense layers, routing and experts, in each weight format."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Literal

import torch
from torch import Tensor

from latentserve.kernels import experts, hyper_connections, linear, norms, routing
from latentserve.kernels.activations import Activations
from latentserve.kernels.norms import residual_dtype
from latentserve.kernels.probe import CPU, Probe, normal
from latentserve.kernels.selfcheck_windowed import random_mixer
from latentserve.kernels.target import Target
from latentserve.kernels.w4a8 import pack_fp4, pack_signed_int4
from latentserve.kernels.weights import Fp8Weight, Int4Weight, Weight, pack_int4, select_experts

WeightFormat = Literal["plain", "FP8", "4-bit", "FP4", "W4A8"]


def weight_probes(
    formats: tuple[WeightFormat, ...], dtype: torch.dtype, *, is_v4: bool
) -> Iterator[tuple[str, Probe]]:
    if formats:
        yield "routing", partial(_route, dtype)
    for kind, tokens in product(formats, (8, 70, 300)):  # the tiles of two sizes of decode, and of prefill
        yield f"{kind} experts, {tokens} tokens", partial(_experts, dtype, kind, tokens)
        if kind in ("FP8", "4-bit"):
            yield f"{kind} layer, {tokens} tokens", partial(_layer, dtype, kind, tokens)
    if "FP8" in formats:
        yield "FP8 experts, 120 tokens", partial(_experts, dtype, "FP8", 120)  # Hopper has a tile for those
        yield "FP8 MLP", partial(_mlp, dtype, 8)
    if "FP8" in formats and is_v4:
        yield "FP8 layer behind streams", partial(_layer_behind_streams, dtype)
        for tokens in (8, 40, 70):  # Hopper's kernel, the portable one, and a launch for each group
            yield f"FP8 groups, {tokens} tokens", partial(_groups, dtype, tokens)


def _route(dtype: torch.dtype, target: Target, device: torch.device) -> tuple[Tensor, ...]:
    """The logits are exact in any order of summing, so that no near tie can change a pick."""
    x, router = (normal(dtype, device, rows, 512).round() / 8 for rows in (3, 64))
    logits = linear.partial_sums(target, Activations(x), router)
    table = torch.arange(24, device=device).view(4, 6) * 5 % 64
    rule = routing.Routing(6, shared=1)
    given = routing.Given(table, table.new_tensor([3, 0, 2], dtype=torch.int32))
    groups = routing.ExpertGroups.empty(range(8, 65), 1, device)
    routing.route(target, logits[:1], None, rule, groups=groups)
    return (
        *routing.route(target, logits, None, rule),
        *routing.route(target, logits, None, rule, given=given),
        groups.counts,
        groups.pairs[:, 0] * groups.counts,
    )


def _two_matrices(
    dtype: torch.dtype, kind: WeightFormat, device: torch.device, height: int, depth: int
) -> Weight:
    values = normal(dtype, CPU, 2, height, depth)
    if kind == "FP8":
        scales = normal(torch.float32, device, 2, height // 128, depth // 128).abs() / 16
        return Fp8Weight(values.to(torch.float8_e4m3fn).to(device), scales)
    codes = (3 * values + 8).clamp(0, 15).to(device, torch.uint8)
    if kind == "FP4":
        return pack_fp4(codes, 116 + codes[..., ::32] // 2, ue8m0=True)
    if kind == "W4A8":
        return pack_signed_int4(codes, normal(dtype, device, 2, height, depth // 128).abs() / 64)
    if kind == "4-bit":
        scales = normal(dtype, device, 2, height, depth // 64).abs() / 64
        return Int4Weight(pack_int4(codes), scales, codes[..., ::64].contiguous(), 64)
    return values.to(device) / 16


def _layer(
    dtype: torch.dtype, kind: WeightFormat, tokens: int, target: Target, device: torch.device
) -> tuple[Tensor, ...]:
    weight = select_experts(_two_matrices(dtype, kind, device, 256, 512), 0)
    x = normal(dtype, device, tokens, 512)
    normed = norms.rms_norm(target, x, x[0], 1e-6, reader=weight)
    return (linear.linear(target, normed, weight),)


def _layer_behind_streams(dtype: torch.dtype, target: Target, device: torch.device) -> tuple[Tensor, ...]:
    """In a decode, hyper-connections quantise the layer's input themselves."""
    weight = select_experts(_two_matrices(dtype, "FP8", device, 256, 512), 0)
    residual = hyper_connections.Residual(normal(residual_dtype(dtype), device, 8, 4, 512))
    read = hyper_connections.collapse(target, residual, random_mixer(dtype, 4, 512, device), reader=weight)
    return (linear.linear(target, read.x, weight),)


def _mlp(dtype: torch.dtype, tokens: int, target: Target, device: torch.device) -> tuple[Tensor, ...]:
    gate_up, down = (select_experts(_two_matrices(dtype, "FP8", device, 512, n), 0) for n in (512, 256))
    inner = linear.gated_linear(target, normal(dtype, device, tokens, 512), gate_up, reader=down)
    return (linear.linear(target, inner, down),)


def _groups(dtype: torch.dtype, tokens: int, target: Target, device: torch.device) -> tuple[Tensor, ...]:
    weight = _two_matrices(dtype, "FP8", device, 256, 1024)
    return (linear.grouped_linear(target, normal(dtype, device, tokens, 2, 1024), weight),)


def _experts(
    dtype: torch.dtype, kind: WeightFormat, tokens: int, target: Target, device: torch.device
) -> tuple[Tensor, ...]:
    """Every token picks both of two experts."""
    x = normal(dtype, device, tokens, 256)
    shares = normal(torch.float32, device, tokens, 2)
    gate_up, down = (_two_matrices(dtype, kind, device, 256, depth) for depth in (256, 128))
    picks = torch.arange(2, dtype=torch.int32, device=device).repeat(tokens, 1)
    return (experts.expert_mlp(target, x, gate_up, down, picks, shares, out_dtype=residual_dtype(dtype)),)
