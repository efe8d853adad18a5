"""Weight formats, dense layers and experts."""

import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from latentserve.kernels.experts import expert_mlp
from latentserve.kernels.linear import gated_linear, grouped_linear, linear
from latentserve.kernels.reference.linear import round_activations
from latentserve.kernels.target import Backend, Target, find_target
from latentserve.kernels.weights import Int4Weight, dequantise, pack_int4, select_experts
from tests.kernels.harness import sample
from tests.kernels.layer_cases import ROUNDING, agrees, check_fp8_copy, error, make_weight, randn, with_fp8

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
FORMATS = ("awq-128", "fp8", "plain", "int4-32", "fp4", "w4a8")
FP8_INPUTS = ("fp8", "ue8m0", "fp4", "w4a8")


def dense(target, device, dtype, kind, tokens, height, depth, out_dtype=None):
    x = randn(device, dtype, tokens, depth + 16)[:, :depth]
    return (linear(target, x, make_weight(device, dtype, kind, height, depth), out_dtype),)


def gated(target, device, dtype, kind, tokens, width, depth):
    weight = make_weight(device, dtype, kind, 2 * width, depth)
    return (gated_linear(target, randn(device, dtype, tokens, depth), weight).values,)


def grouped(target, device, dtype, kind, tokens, groups, height, depth):
    weight = make_weight(device, dtype, kind, groups, height, depth)
    return (grouped_linear(target, randn(device, dtype, tokens, groups, depth), weight),)


def expert_inputs(device, dtype, kind, tokens, hidden, width, held=4, total=6):
    """Three picks of `total` experts, and the second token is padding."""
    weights, picks = randn(device, F32, tokens, total).softmax(1).topk(3)
    picks[1:2] = -1
    gate_up = make_weight(device, dtype, kind, held, 2 * width, hidden)
    down = make_weight(device, dtype, kind, held, hidden, width)
    return randn(device, dtype, tokens, hidden), gate_up, down, picks.int(), weights


def mixture(target, device, dtype, *args):
    x, *rest = expert_inputs(device, dtype, *args)
    return expert_mlp(target, x, *rest, first=1), expert_mlp(target, x, *rest, add=x / 8, out_dtype=F32)


def limited(target, device, dtype, kind, *args):
    """A third of the gates and ups are past the limit."""
    x, gate_up, *rest = expert_inputs(device, dtype, kind, *args)
    return (
        expert_mlp(target, x, gate_up, *rest, swiglu_limit=0.75),
        gated_linear(target, x, select_experts(gate_up, 0), 0.75).values,
    )


def check_chain(target, device, case, dtype, kind, *args):
    """For results that pass through several roundings.

    Where the inner activations are quantised, a rounding moves some of them by a whole FP8 step.
    """
    requantised = case is not gated and kind.startswith(FP8_INPUTS) and target.native_fp8
    agrees(target, device, case, dtype, kind, *args, tolerance=4e-2 if requantised else 4 * ROUNDING[dtype])


def test_an_fp8_value_takes_the_scale_of_its_block_at_the_edges_too():
    weight = make_weight("cpu", F32, "fp8", 2, 200, 130)
    plain = dequantise(weight, F32)
    for e, i, j in itertools.product([0, 1], [0, 127, 128, 199], [0, 127, 128, 129]):
        assert plain[e, i, j] == weight.values[e, i, j].float() * weight.scales[e, i // 128, j // 128]


def test_int4_codes_survive_packing_and_cutting():
    codes, zeros = torch.randint(16, (3, 128)), torch.randint(16, (3, 2), dtype=torch.uint8)
    scales = randn("cpu", F32, 3, 2)
    expected = (codes - zeros.repeat_interleave(64, 1)) * scales.repeat_interleave(64, 1)
    packed = pack_int4(codes)
    assert torch.equal(dequantise(Int4Weight(packed, scales, zeros, 64), F32), expected)
    cut = Int4Weight(packed[:, 32:], scales[:, 1:], None, 64)
    assert torch.equal(dequantise(cut, F32), (codes[:, 64:] - 8) * scales[:, 1:])


def test_activations_are_scaled_per_token_and_block():
    x = torch.tensor([[448.0, 17.0, 0.0, 0.0, 3e-4], [7.5, 1.0, 0.0, 0.0, 0.0]])
    torch.testing.assert_close(round_activations(x, 2, False)[0], torch.tensor([448, 16, 0, 0, 3e-4]))
    assert round_activations(x, 2, False)[1, 1] != 1
    assert round_activations(x, 2, True)[1].tolist() == [7.5, 1, 0, 0, 0]


@pytest.mark.parametrize("kind", FORMATS)
def test_the_reference_sums_the_picked_experts_that_it_holds(kind):
    x, gate_up, down, picks, weights = expert_inputs("cpu", F32, kind, 7, 128, 128)
    gates, ups = torch.einsum("th,eoh->teo", x, dequantise(gate_up, F32)).chunk(2, -1)
    every = torch.einsum("tew,ehw->teh", F.silu(gates) * ups, dequantise(down, F32))
    shares = ((picks[..., None] == torch.arange(1, 5)) * weights[..., None]).sum(1)
    got = expert_mlp(Target(), x, gate_up, down, picks, weights, first=1, add=x)
    torch.testing.assert_close(got, x + torch.einsum("te,teh->th", shares, every))


@pytest.mark.parametrize(
    ("dtype", "kind", "tokens", "height", "depth"),
    [
        (F16, "fp8", 3, 200, 1100),
        (F16, "plain", 19, 72, 768),
        (F32, "fp8-24-32", 70, 72, 80),
        (F16, "awq-128", 17, 72, 1024),
        (F16, "int4-32", 130, 40, 160),
        (F32, "awq-96", 1, 24, 192),
        (F16, "awq-96", 260, 50, 192),
        (F32, "int4-32", 260, 24, 64),
    ],
)
def test_dense_layers_agree_with_the_reference(everywhere, dtype, kind, tokens, height, depth):
    everywhere(check_dense, dtype, kind, tokens, height, depth)


def check_dense(target, device, dtype, kind, *args, case=dense):
    # Hopper's FP8 tensor cores keep about 14 bits of a sum.
    short = 2.0**-11 * (kind.startswith(FP8_INPUTS) and target.native_fp8)
    agrees(target, device, case, dtype, kind, *args, tolerance=2 * ROUNDING[dtype] + short)


def test_the_reference_gives_each_group_its_own_matrix():
    x, weight = randn("cpu", F32, 3, 2, 8), randn("cpu", F32, 2, 5, 8)
    wanted = torch.einsum("tgi,goi->tgo", x, weight).flatten(1)
    torch.testing.assert_close(grouped_linear(Target(), x, weight), wanted)


def check_grouped(*args):
    check_dense(*args, case=grouped)


@pytest.mark.parametrize(
    "case",
    [("fp8", 1, 2, 24, 1024), ("fp8", 40, 3, 40, 128), ("fp8", 3, 1, 24, 128), ("plain", 3, 2, 24, 40)],
    ids=["split", "three groups", "one group", "plain"],
)
def test_grouped_layers_agree_with_the_reference(everywhere, case):
    everywhere(check_grouped, F16, *case)


@pytest.mark.parametrize(("tokens", "groups"), [(1, 2), (9, 8), (16, 2), (17, 2), (64, 8), (300, 2)])
def test_the_output_groups_of_v4_flash_on_the_gpu(on_device, tokens, groups):
    on_device(check_grouped, BF16, "ue8m0", tokens, groups, 1024, 4096)


def test_gating_agrees_with_the_reference(everywhere):
    everywhere(check_chain, gated, F16, "plain", 3, 1100, 32)


def gated_for(target, device, dtype, kind, width):
    gate_up, down = (
        make_weight(device, dtype, "plain", 2 * width, 32),
        make_weight(device, dtype, kind, 8, width),
    )
    return gated_linear(target, randn(device, dtype, 3, 32), gate_up, 0.75, reader=down)


def check_gated_copy(target, device, *args):
    target = with_fp8(target, device)
    check_fp8_copy(target, gated_for(target, device, *args))


@pytest.mark.parametrize(("kind", "width"), [("ue8m0", 1152), ("fp8-128-32", 80)])
def test_gating_quantises_its_result_for_its_reader(everywhere, kind, width):
    everywhere(check_gated_copy, F16, kind, width)


@pytest.mark.parametrize(
    ("dtype", "kind", "tokens", "hidden", "width"),
    [
        (F32, "plain", 1, 40, 20),
        (F16, "plain", 530, 32, 24),
        (F16, "fp8", 5, 160, 72),
        (F16, "awq-64", 30, 64, 64),
        (F32, "int4-32", 4, 64, 32),
    ],
)
def test_experts_agree_with_the_reference(everywhere, dtype, kind, tokens, hidden, width):
    everywhere(check_chain, mixture, dtype, kind, tokens, hidden, width)


def test_the_limit_caps_the_gate_from_above_and_the_up_from_both_sides():
    x = torch.tensor([[5.0, 5.0], [-5.0, -5.0], [1.0, -1.5]])
    wanted = F.silu(torch.tensor([[2.0], [-5.0], [1.0]])) * torch.tensor([[2.0], [-2.0], [-1.5]])
    torch.testing.assert_close(gated_linear(Target(), x, torch.eye(2), 2.0).values, wanted)
    picks, shares = torch.zeros(3, 1, dtype=torch.int32), torch.ones(3, 1)
    got = expert_mlp(Target(), x, torch.eye(2)[None], torch.ones(1, 2, 1), picks, shares, swiglu_limit=2.0)
    torch.testing.assert_close(got, wanted.expand(3, 2))


def test_limited_activations_agree_with_the_reference(everywhere):
    everywhere(check_chain, limited, F16, "plain", 5, 64, 64)


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "tokens"), [("ue8m0", 5), ("ue8m0", 60), ("ue8m0", 400), ("plain", 400)])
def test_hoppers_epilogues_apply_the_limit(hopper, kind, tokens):
    check_chain(hopper, "cuda", limited, BF16, kind, tokens, 512, 256)


def check_widened_in_parts(target, device):
    with mock.patch("latentserve.kernels.portable.experts.WIDENED_VALUES", 3 * 64 * 64):
        check_chain(target, device, mixture, F32, "awq-32", 300, 64, 32)


def test_4_bit_experts_with_many_tokens_are_widened_a_few_at_a_time(everywhere):
    everywhere(check_widened_in_parts)


def check_large_sums(target, device, kind):
    x, weight = randn(device, F16, 2, 128).sign() * 6e4, make_weight(device, F16, kind, 64, 128)
    got = linear(target, x, weight, F32)
    assert got.abs().max() > torch.finfo(F16).max
    assert error(got, x.float() @ dequantise(weight, F32).T) < 1e-3


@pytest.mark.parametrize("kind", ["fp8", "awq-128"])
def test_fp16_inputs_may_sum_past_the_range_of_fp16(everywhere, kind):
    everywhere(check_large_sums, kind)


@pytest.mark.parametrize(
    ("dtype", "kind", "tokens"),
    [
        (BF16, "plain", 701),
        (BF16, "fp8", 2),
        (BF16, "ue8m0", 701),
        (BF16, "awq-128", 2),
        (BF16, "int4-32", 16),
        (BF16, "int4-32", 100),
        (BF16, "awq-128", 701),
    ],
)
def test_real_widths_on_the_gpu(on_gpu, dtype, kind, tokens):
    on_gpu(check_dense, dtype, kind, tokens, 2112, 7168)
    on_gpu(check_chain, mixture, dtype, kind, tokens, 2048, 1408, 8, 10)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "kind", "out_dtype"),
    [(BF16, "fp8", None), (F16, "fp8", None), (F16, "ue8m0", F32), (BF16, "plain", F32)],
)
def test_the_default_path_with_its_library_calls(dtype, kind, out_dtype):
    target = find_target(torch.device("cuda"))
    check_dense(target, "cuda", dtype, kind, 301, 576, 1536, out_dtype)
    for tokens in 5, 30, 100:
        check_dense(target, "cuda", dtype, kind, tokens, 256, 1536, out_dtype)
        check_chain(target, "cuda", mixture, dtype, kind, tokens, 2048, 1408, 8, 10)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "tokens", "height", "depth"),
    [("plain", 1, 3648, 2048), ("plain", 16, 1000, 256), ("plain", 17, 3648, 2048), ("fp8", 17, 2240, 7168),
     ("ue8m0", 128, 2240, 7168), ("fp8", 64, 7168, 4224), ("fp8", 20, 40000, 4096)],
)  # fmt: skip
def test_hoppers_preloaded_and_deep_weights(hopper, kind, tokens, height, depth):
    check_dense(hopper, "cuda", BF16, kind, tokens, height, depth)


def check_graph(target, device, kind):
    x, gate_up, down, picks, weights = expert_inputs(device, torch.bfloat16, kind, 9, 256, 128)
    expert_mlp(target, x, gate_up, down, picks, weights)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = expert_mlp(target, x, gate_up, down, picks, weights)
    picks.copy_(picks.roll(4, 0))
    graph.replay()
    assert torch.equal(out, expert_mlp(target, x, gate_up, down, picks, weights))
    assert (
        error(out, expert_mlp(replace(target, backend=Backend.TORCH), x, gate_up, down, picks, weights))
        < 4e-2
    )


def test_one_graph_serves_any_picks(on_gpu):
    on_gpu(check_graph, "fp8")


@pytest.mark.parametrize(
    ("dtype", "kind", "tokens"),
    sample(
        [
            *itertools.product([BF16], FORMATS, [400, 200, 40, 2]),
            *itertools.product([F16], FORMATS, [12]),
            (F32, "fp4", 12),
        ]
    ),
    ids=str,
)
def test_compiles(compile_target, dtype, kind, tokens):
    expert_mlp(compile_target, *expert_inputs("cpu", dtype, kind, tokens, 1024, 1024, 2, 3))
    if dtype == F16:
        limited(compile_target, "cpu", dtype, kind, tokens, 256, 256)
    if tokens <= 16:
        gated(compile_target, "cpu", dtype, kind, tokens, 64, 2048)
    if kind == "fp8":
        gated_for(compile_target, "cpu", dtype, kind, 512)
        grouped(compile_target, "cpu", dtype, kind, tokens, 2, 128, 1024)
