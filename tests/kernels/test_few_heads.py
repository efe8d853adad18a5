"""Gluon has no interpreter, so without a GPU the few-heads kernel can only be compiled."""

from dataclasses import replace

import pytest
import torch

from latentserve.kernels import attention
from latentserve.kernels.hopper import few_heads
from latentserve.kernels.layout import RowLayout
from latentserve.kernels.target import Path
from tests.kernels.attention_cases import BF16, E4M3, FP16
from tests.kernels.harness import compiling, sample

VARIANTS = [
    (heads, storage or dtype, dtype)
    for dtype in (BF16, FP16)
    for storage in (E4M3, None)
    for heads in (32, 16)
]


@pytest.mark.parametrize(("heads", "storage", "dtype"), sample(VARIANTS), ids=str)
def test_it_compiles_and_fits_shared_memory(heads, storage, dtype):
    layout, q = RowLayout(512, 64, storage), torch.empty(2, 1, heads, 576, dtype=dtype)
    rows, index = (
        torch.empty(1, 64, layout.row_bytes, dtype=torch.uint8),
        torch.zeros(2, 64, dtype=torch.int32),
    )
    with compiling(90) as portable:
        target = replace(portable, path=Path.HOPPER)
        assert attention.choose(target, layout, dtype, heads, 1) is few_heads
        plan = attention.plan_decode(target, layout, dtype, heads, 1, index[0, :2])
        attention.dense_decode(target, q, rows, layout, index, index[0, :2], plan, 0.1)
        peaks = None if layout.quantised else torch.empty(2, heads)
        attention.sparse_attention(target, q[:, 0], rows, layout, index, 0.1, peaks=peaks)
