"""What is particular to the Hopper kernels. They have no interpreter, so a CPU can only compile them."""

import re
from dataclasses import replace

import pytest
import torch

from latentserve.kernels import attention, prefill
from latentserve.kernels.experts import expert_mlp
from latentserve.kernels.hopper import attention as hopper_attention
from latentserve.kernels.hopper import few_tokens, grouped_matmul, top_k
from latentserve.kernels.hopper import prefill as hopper_prefill
from latentserve.kernels.hopper.nvrtc import compile_cubin
from latentserve.kernels.layout import RowLayout
from latentserve.kernels.target import Backend, Target
from tests.kernels import test_attention, test_attention_ranges, test_matmuls, test_prefill, test_top_k
from tests.kernels.attention_cases import BF16, E4M3, E5M2, FP8_ROWS, FP16, FP32
from tests.kernels.harness import compiling, sample

VARIANTS = [
    (block, dtype, storage or dtype, sparse)
    for dtype in (BF16, FP16)
    for sparse in (False, True)
    for storage in (E4M3, None, E5M2)
    for block in hopper_attention.BLOCKS
]
FEW_TOKENS = [
    (out, tokens, True, gated) for out in (BF16, FP16) for tokens in (16, 96, 128) for gated in (True, False)
]
FEW_TOKENS += [(BF16, tokens, True, True, 10.0) for tokens in (16, 96, 128)]
FEW_TOKENS += [(FP32, tokens, True, False) for tokens in (96, 128)]
FEW_TOKENS += [(FP32, 16, False, False), (BF16, 16, False, False)]
FP4_FEW_TOKENS = [(BF16, 16, True, True, 10.0, True), (FP16, 16, True, True, None, True)]
FP4_FEW_TOKENS += [(out, 16, True, False, None, True) for out in (BF16, FP32)]
MATMULS = [(dtype, out, gated) for gated in (True, False) for out in (BF16, FP16) for dtype in (E4M3, out)]
MATMULS += [(dtype, FP32, False) for dtype in (E4M3, BF16, FP16)]
MATMULS += [(dtype, BF16, True, 10.0) for dtype in (E4M3, BF16)]


@pytest.mark.parametrize(
    ("module", "variant"),
    [
        *(
            pytest.param(hopper_attention, variant, id=f"attention{variant}")
            for variant in sample(VARIANTS, 6)
        ),
        *(pytest.param(grouped_matmul, variant, id=f"matmul{variant}") for variant in sample(MATMULS, 2)),
        *(pytest.param(few_tokens, variant, id=f"few tokens{variant}") for variant in sample(FEW_TOKENS)),
        *(pytest.param(few_tokens, variant, id=f"FP4{variant}") for variant in sample(FP4_FEW_TOKENS)),
        *(pytest.param(top_k, (first,), id=f"top-k({first})") for first in sample([True, False])),
    ],
)
def test_kernels_compile_with_their_accumulators_in_registers(module, variant):
    cubin, report = module.compile_variant(*variant)
    assert cubin.startswith(b"\x7fELF")
    # ptxas only remarks on serialised matrix instructions or an ignored register split, and carries on.
    assert "Performance Loss" not in report
    assert int(re.search(r"(\d+) bytes stack frame", report)[1]) <= 32


def test_a_compile_error_carries_the_compilers_message(tmp_path):
    source = tmp_path / "broken.cu"
    source.write_text("__global__ void kernel() { undeclared(); }")
    with pytest.raises(RuntimeError, match=r"(?s)broken\.cu did not compile.*undeclared"):
        compile_cubin(source, {})


@pytest.mark.parametrize(
    ("layout", "dtype", "covered"),
    [
        (FP8_ROWS, BF16, True),
        (RowLayout(512, 64, E5M2), FP16, True),
        (RowLayout(512, 64, FP16), FP16, True),
        (FP8_ROWS, FP32, False),
        (RowLayout(512, 64, FP16), BF16, False),
        (RowLayout(256, 32, E4M3), BF16, False),
    ],
)
def test_attention_leaves_rows_that_it_cannot_read_to_the_portable_kernel(layout, dtype, covered):
    assert (attention.choose(Target(Backend.HOPPER, 90), layout, dtype) is hopper_attention) == covered


@pytest.mark.parametrize(
    ("tokens", "picks", "wanted"),
    [(96, 2048, [66, 30]), (133, 2048, [132, 1]), (100, 2048, [100]), (132, 2048, [132]), (30, 2048, [30]),
     (96, 512, [96]), (4096, 2048, [4096])],
)  # fmt: skip
def test_only_a_mostly_idle_last_round_of_tokens_gets_its_own_launch(tokens, picks, wanted):
    parts = [range(tokens)[part] for part in hopper_attention.split_last_round(tokens, picks, workers=66)]
    assert [len(part) for part in parts] == wanted
    assert [token for part in parts for token in part] == list(range(tokens))


@pytest.mark.gpu
@pytest.mark.parametrize("storage", [E4M3, None], ids=str)
@pytest.mark.parametrize(("heads", "multiprocessors"), [(16, 4), (16, 5), (128, 8)])
def test_six_tokens_in_a_whole_round_and_a_split_one(hopper, heads, multiprocessors, storage):
    target = replace(hopper, multiprocessors=multiprocessors)
    test_attention.check_invalid_indices(target, "cuda", BF16, storage, 1500, heads)


@pytest.mark.parametrize("widths", sample([(192, 128), (64, 64), (128, 128)]), ids=str)
def test_prefill_compiles_and_fits_shared_memory(widths):
    q, k, v = test_prefill.inputs("cpu", BF16, 200, 300, 4, 2, *widths)
    assert hopper_prefill.covers(q, k, v)
    with compiling(90) as target:
        target = replace(target, backend=Backend.HOPPER)
        out, _ = prefill.attend(target, q, k, v, 0.1, causal=True)
        prefill.attend_ragged(target, q, k, v, torch.zeros(3, 4, dtype=torch.int32), 0.1, out)
        prefill.attend_masked(target, q, k, v, torch.zeros(200, 12, dtype=torch.int32), 0.1, out)


@pytest.mark.parametrize(
    ("dtype", "kind", "tokens", "hidden", "covered"),
    [
        (BF16, "fp8", 400, 256, True),
        (FP16, "plain", 400, 256, True),
        (BF16, "plain", 128, 256, False),
        (BF16, "fp8", 400, 384, False),
        (FP32, "plain", 400, 256, False),
        (BF16, "awq-128", 400, 256, False),
    ],
)
def test_experts_leave_what_they_cannot_tile_to_the_portable_kernel(dtype, kind, tokens, hidden, covered):
    x, gate_up, down, *_ = test_matmuls.expert_inputs("cpu", dtype, kind, tokens, hidden, 128)
    assert grouped_matmul.covers(x, (gate_up, down), tokens) == covered


@pytest.mark.gpu
@pytest.mark.parametrize("block", [32, 64])
@pytest.mark.parametrize(
    "case",
    [
        (test_attention.check_options, BF16, E4M3, True, 1),
        (test_attention.check_options, BF16, E4M3, False, 0),
        (test_attention.check_options, BF16, None, True, 1),
        (test_attention.check_invalid_indices, BF16, E4M3, 37),
        (test_attention.check_invalid_indices, BF16, E4M3, 1500),
        (test_attention.check_invalid_indices, BF16, None, 1500),
        (test_attention_ranges.check_uneven_queries,),
        (test_attention.check_strided,),
        (test_attention.check_recycling,),
        (test_attention.check_many_sequences, 16),
    ],
    ids=lambda case: "-".join([case[0].__name__, *map(str, case[1:])]),
)
def test_wider_blocks_pass_the_checks_that_are_written_for_16_heads(hopper, block, case, monkeypatch):
    monkeypatch.setattr(hopper_attention, "_block", lambda columns: block)
    case[0](hopper, "cuda", *case[1:])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        *((test_attention.check_shape, FP16, storage) for storage in (E4M3, E5M2, None)),
        *((test_attention_ranges.check_extreme_codes, storage) for storage in (E4M3, E5M2)),
        *((test_attention_ranges.check_rising_scores, storage) for storage in (E4M3, None)),
        (test_attention.check_invalid_indices, BF16, E4M3, 1500),
        (test_attention.check_long,),
    ],
    ids=lambda case: "-".join([case[0].__name__, *map(str, case[1:])]),
)
def test_a_full_block_of_32_columns(hopper, case):
    case[0](hopper, "cuda", *case[1:], 32)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        (BF16, True, 1, 1, 1, 1, 192, 128),
        (BF16, True, 2048, 6144, 3, 3, 192, 128),
        (BF16, False, 300, 4097, 8, 8, 192, 128),
        (BF16, True, 777, 5001, 128, 128, 192, 128),
        (BF16, True, 300, 4, 2, 2, 192, 128),
        (BF16, True, 1000, 1000, 32, 8, 128, 128),
        (FP16, True, 150, 300, 9, 3, 64, 64),
    ],
    ids=str,
)
def test_prefill_equals_the_reference(hopper, case):
    test_prefill.check_attend(hopper, "cuda", *case)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "kind"), [(BF16, "plain"), (BF16, "ue8m0"), (FP16, "fp8"), (FP16, "awq-128")], ids=str
)
def test_experts_equal_the_reference(hopper, dtype, kind):
    test_matmuls.check_chain(hopper, "cuda", test_matmuls.mixture, dtype, kind, 1701, 2048, 1408, 8, 10)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", test_top_k.SCORES)
def test_top_k_is_exact_at_every_length(hopper, kind):
    for skip in 0, 1:
        test_top_k.check_select(hopper, "cuda", kind, [0, 1, 11, 12, 13, 700], 2, 11, skip)
        test_top_k.check_select(hopper, "cuda", kind, [2048, 2049, 4097, 32768, 32769, 65537], 3, 2048, skip)
    test_top_k.check_select(hopper, "cuda", kind, [2**20, 163840, 0], 1, 2048, 1)
    test_top_k.check_select(hopper, "cuda", kind, [100000, 16385], 1, 16384, 0)


def uneven_mixture(target, device, dtype, kind):
    """Experts with no token, one, whole tiles and an odd number of them. Three strips leave a tile over."""
    counts = torch.tensor([0, 1, 128, 0, 0, 129, 65, 640, 700, 0], device=device)
    x, gate_up, down, _, weights = test_matmuls.expert_inputs(device, dtype, kind, 700, 768, 384, len(counts))
    chosen = torch.rand(700, len(counts), generator=torch.Generator().manual_seed(0)).argsort(0).to(device)
    picks = torch.arange(len(counts), device=device).where(chosen < counts, -1).int()
    assert grouped_matmul.covers(x, (gate_up, down), len(x))
    return (expert_mlp(target, x, gate_up, down, picks, weights[:, :1].repeat(1, len(counts))),)


@pytest.mark.gpu
@pytest.mark.parametrize("multiprocessors", [3, 78])
@pytest.mark.parametrize("kind", ["plain", "fp8"])
def test_experts_may_have_any_share_of_the_tokens(hopper, multiprocessors, kind):
    target = replace(hopper, multiprocessors=multiprocessors)
    test_matmuls.check_chain(target, "cuda", uneven_mixture, BF16, kind)
