"""Hopper's matmul for few tokens. test_hopper.py compiles it without a GPU."""

import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch

from latentserve.kernels.activations import Activations
from latentserve.kernels.experts import expert_mlp
from latentserve.kernels.hopper import few_tokens
from latentserve.kernels.linear import linear
from latentserve.kernels.norms import residual_dtype
from latentserve.kernels.target import Backend
from latentserve.kernels.w4a8 import empty_w4a8
from tests.kernels.layer_cases import ROUNDING, error, make_weight, randn

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "kind", "out_dtype"), [(BF16, "ue8m0", BF16), (F16, "fp8", F32)])
def test_dense_layers_equal_the_reference_however_their_tiles_are_cut(hopper, dtype, kind, out_dtype):
    shapes = [(2240, 7168), (64, 7168), (7168, 1024), (264, 128), (1024, 640)]
    tolerance = 2 * ROUNDING[out_dtype] + 2.0**-11  # Hopper's FP8 tensor cores keep about 14 bits of a sum
    for (height, depth), tokens in itertools.product(shapes, [1, 8, 9, 16]):
        weight, x = make_weight("cuda", dtype, kind, height, depth), randn("cuda", dtype, tokens, depth)
        wanted = linear(replace(hopper, backend=Backend.TORCH), x, weight, out_dtype)
        for blocks in hopper.multiprocessors, 78, 5:
            got = few_tokens.linear(
                replace(hopper, multiprocessors=blocks), Activations(x), weight, out_dtype
            )
            assert error(got, wanted) <= tolerance, (height, depth, tokens, blocks)


def skewed_inputs(device, dtype, kind, tokens, experts, hidden, width):
    """The last expert has every token, and the others ever fewer, with long runs that have none."""
    merit = randn(device, F32, tokens, experts) - torch.linspace(3, 0, experts, device=device)
    merit[:, experts // 4 : experts // 2] = -torch.inf
    merit[:, -1] = 9
    weights, picks = merit.sigmoid().topk(4)
    picks[1:2] = -1
    gate_up = make_weight(device, dtype, kind, experts, 2 * width, hidden)
    down = make_weight(device, dtype, kind, experts, hidden, width)
    return randn(device, dtype, tokens, hidden), gate_up, down, picks.int(), weights


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "kind"), [(BF16, "ue8m0"), (F16, "fp8")])
@pytest.mark.parametrize("sizes", [(257, 1152, 128), (9, 2048, 768)], ids=str)
def test_experts_equal_the_portable_kernel_with_any_share_of_the_tokens(hopper, dtype, kind, sizes):
    for tokens, blocks in [(1, 132), (2, 78), (16, 132), (17, 7), (70, 132), (110, 78), (150, 132)]:
        target, portable = replace(hopper, multiprocessors=blocks), replace(hopper, backend=Backend.PORTABLE)
        x, gate_up, down, *routing = skewed_inputs("cuda", dtype, kind, tokens, *sizes)
        assert few_tokens.covers_experts(x, gate_up, down, tokens=128)
        got, wanted = (
            expert_mlp(t, x, gate_up, down, *routing, out_dtype=residual_dtype(dtype))
            for t in (target, portable)
        )
        # The two round at the same places. A different order of sums moves a rare value by one FP8 step.
        assert error(got, wanted) <= 2e-2, (tokens, blocks)


@pytest.mark.parametrize(
    ("is_fp4", "tokens", "hidden", "width", "is_covered"),
    [
        (True, 16, 4096, 512, True),
        (False, 16, 4096, 512, False),
        (True, 17, 4096, 512, False),
        (True, 16, 384, 512, False),
        (True, 16, 4096, 192, False),
    ],
)
def test_fp4_experts_must_fill_whole_tiles(is_fp4, tokens, hidden, width, is_covered):
    gate_up, down = (
        empty_w4a8((256, *shape), torch.device("meta"), is_fp4=is_fp4, ue8m0=True)
        for shape in ((2 * width, hidden), (hidden, width))
    )
    assert few_tokens.covers_fp4_experts(torch.empty(0, dtype=BF16), gate_up, down, tokens) == is_covered


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "limit"), [(BF16, 0.75), (F16, None)])
@pytest.mark.parametrize("sizes", [(40, 1280, 128), (32, 512, 768), (256, 4096, 512)], ids=str)
def test_fp4_experts_equal_the_portable_kernel_with_any_share_of_the_tokens(
    hopper, dtype, limit, sizes, monkeypatch
):
    monkeypatch.setattr(few_tokens, "expert_mlp", tuned := mock.Mock(wraps=few_tokens.expert_mlp))
    cases = [(1, 132), (2, 78), (16, 132), (17, 7), (70, 132)]
    for tokens, blocks in cases:
        inputs = skewed_inputs("cuda", dtype, "fp4", tokens, *sizes)
        got, wanted = (
            expert_mlp(target, *inputs, out_dtype=residual_dtype(dtype), swiglu_limit=limit)
            for target in (replace(hopper, multiprocessors=blocks), replace(hopper, backend=Backend.PORTABLE))
        )
        assert error(got, wanted) <= 2e-2, (tokens, blocks)  # as above
    assert tuned.call_count == len(cases)


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "tokens"), [("ue8m0", 3), ("ue8m0", 60), ("fp4", 3), ("fp4", 60)])
def test_overlapping_launches_give_the_same_bits_as_launches_that_wait(hopper, kind, tokens):
    x, *rest = skewed_inputs("cuda", BF16, kind, tokens, 33, 2048, 256)
    weight = make_weight("cuda", BF16, "ue8m0", 2048, 2048)

    def layers(between):
        out = x
        for _ in range(12):
            out = linear(hopper, out, weight)
            between()
            out = expert_mlp(hopper, x, *rest, add=out)
            between()
        return out

    wanted = layers(torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = layers(lambda: None)
    for _ in range(20):
        got.zero_()
        graph.replay()
        assert torch.equal(got, wanted)
