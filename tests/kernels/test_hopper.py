"""What is particular to the Hopper kernels. They have no interpreter, so a CPU can only compile them."""

import re
from dataclasses import replace

import pytest
import torch

from latentserve.kernels import attention, prefill
from latentserve.kernels.experts import expert_mlp
from latentserve.kernels.hopper import attention as hopper_attention
from latentserve.kernels.hopper import grouped_matmul
from latentserve.kernels.hopper import prefill as hopper_prefill
from latentserve.kernels.hopper.nvrtc import compile_cubin
from latentserve.kernels.layout import RowLayout
from latentserve.kernels.target import Path, Target, find_target
from tests.kernels import test_attention, test_matmuls, test_prefill
from tests.kernels.attention_cases import BF16, E4M3, E5M2, FP8_ROWS, FP16, FP32
from tests.kernels.harness import compiling, sample

VARIANTS = [
    (block, dtype, storage or dtype, sparse)
    for dtype in (BF16, FP16)
    for storage in (E4M3, None, E5M2)
    for sparse in (False, True)
    for block in hopper_attention.BLOCKS
]


@pytest.fixture
def hopper():
    target = find_target(torch.device("cuda"))
    if target.path is not Path.HOPPER:
        pytest.skip("needs Hopper")
    torch.manual_seed(0)
    return target


@pytest.mark.parametrize("variant", sample(VARIANTS, 3), ids=str)
def test_attention_compiles_with_its_accumulators_in_registers(variant):
    cubin, report = hopper_attention.compile_variant(*variant)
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
    assert (attention.choose(Target(Path.HOPPER, 90), layout, dtype) is hopper_attention) == covered


@pytest.mark.parametrize("widths", sample([(192, 128), (64, 64), (128, 128)]), ids=str)
def test_prefill_compiles_and_fits_shared_memory(widths):
    q, k, v = test_prefill.inputs("cpu", BF16, 200, 300, 4, 2, *widths)
    assert hopper_prefill.covers(q, k, v)
    with compiling(90) as target:
        prefill.attend(replace(target, path=Path.HOPPER), q, k, v, 0.1, causal=True)


@pytest.mark.parametrize("kind", sample(["fp8", "plain"]))
def test_experts_compile_and_fit_shared_memory(kind):
    x, gate_up, *rest = test_matmuls.expert_inputs("cpu", BF16, kind, 400, 256, 128)
    assert grouped_matmul.covers(x, gate_up, len(x))
    with compiling(90) as target:
        expert_mlp(replace(target, path=Path.HOPPER), x, gate_up, *rest)


@pytest.mark.gpu
@pytest.mark.parametrize("block", [32, 64])
@pytest.mark.parametrize(
    "case",
    [
        (test_attention.check_options, BF16, True, 1),
        (test_attention.check_options, BF16, False, 0),
        (test_attention.check_holes, BF16, E4M3, 37),
        (test_attention.check_holes, BF16, E4M3, 1500),
        (test_attention.check_holes, BF16, None, 1500),
        (test_attention.check_uneven_queries,),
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
def test_prefill_equals_the_twin(hopper, case):
    test_prefill.check_attend(hopper, "cuda", *case)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "kind"), [(BF16, "plain"), (BF16, "ue8m0"), (FP16, "fp8"), (FP16, "awq-128")], ids=str
)
def test_experts_equal_the_twin(hopper, dtype, kind):
    test_matmuls.check_chain(hopper, "cuda", test_matmuls.mixture, dtype, kind, 1701, 2048, 1408, 8, 10)
