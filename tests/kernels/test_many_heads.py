"""What is particular to the many-heads kernel. Its results are tested with every other attention kernel's."""

import re

import pytest
import torch

from latentserve.kernels.hopper import many_heads
from latentserve.kernels.hopper.nvrtc import compile_cubin
from latentserve.kernels.layout import FP8_DTYPES, RowLayout
from latentserve.kernels.target import find_target
from tests.kernels import test_attention as shared
from tests.kernels.harness import sample

FP8 = RowLayout(512, 64, torch.float8_e4m3fn)
VARIANTS = [
    (dtype, storage, sparse)
    for dtype in (torch.bfloat16, torch.float16)
    for storage in (FP8_DTYPES[0], dtype, FP8_DTYPES[1])
    for sparse in (False, True)
]


@pytest.mark.parametrize(("dtype", "storage", "sparse"), sample(VARIANTS, 4), ids=str)
def test_it_compiles_with_its_accumulators_in_registers(dtype, storage, sparse):
    cubin, report = compile_cubin(many_heads.SOURCE, many_heads.macros(dtype, storage, sparse))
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
    ("layout", "dtype", "heads", "queries", "covered"),
    [
        (FP8, torch.bfloat16, 128, 1, True),
        (FP8, torch.float16, 20, 2, True),
        (RowLayout(512, 64, torch.float8_e5m2, one_scale=False), torch.bfloat16, 64, 1, True),
        (RowLayout(512, 64, torch.float16), torch.float16, 64, 1, True),
        (FP8, torch.bfloat16, 16, 2, False),
        (FP8, torch.float32, 128, 1, False),
        (RowLayout(512, 64, torch.float16), torch.bfloat16, 128, 1, False),
        (RowLayout(256, 32, torch.float8_e4m3fn), torch.bfloat16, 128, 1, False),
    ],
)
def test_it_takes_only_calls_that_it_can_read_and_fill(layout, dtype, heads, queries, covered):
    assert many_heads.covers(layout, dtype, heads, queries) is covered


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        (shared.check_options, torch.bfloat16, True, 1),
        (shared.check_options, torch.bfloat16, False, 0),
        (shared.check_holes, torch.bfloat16, FP8.storage, 37),
        (shared.check_holes, torch.bfloat16, FP8.storage, 1500),
        (shared.check_holes, torch.bfloat16, None, 1500),
        (shared.check_uneven_queries,),
        (shared.check_strided,),
        (shared.check_recycling,),
    ],
    ids=lambda case: "-".join([case[0].__name__, *map(str, case[1:])]),
)
def test_it_passes_the_checks_that_are_written_for_few_heads(case, monkeypatch):
    target = find_target(torch.device("cuda"))
    if target.arch != 90:
        pytest.skip("needs Hopper")
    monkeypatch.setattr(many_heads, "covers", lambda *call: True)
    torch.manual_seed(0)
    case[0](target, "cuda", *case[1:])
