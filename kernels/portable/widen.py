"""4-bit weights as plain matrices, for a matmul with so many tokens that each tile would redo the work."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.weights import Int4Weight, Weight

WORTHWHILE_TOKENS = 256
"""To a matrix. Writing and rereading a plain copy costs as much as about 140 tokens' slower products."""

RUNS = 128
"""Of 32 codes, to a program."""


@triton.jit(do_not_specialize=["runs"])
def _widen(
    words_ptr: tl.tensor, scales_ptr: tl.tensor, zeros_ptr: tl.tensor, out_ptr: tl.tensor, runs: tl.tensor,
    GROUP: tl.constexpr, RUNS: tl.constexpr,
) -> None:  # fmt: skip
    eight = (tl.program_id(0).to(tl.int64) * 4 * RUNS + tl.arange(0, 4 * RUNS))[:, None]
    run, nibble, word = eight // 4, (eight % 4).to(tl.int32), tl.arange(0, 8)[None, :]
    group, real = run // (GROUP // 32), run < runs
    codes = tl.load(words_ptr + run * 8 + word, real).to(tl.int32) >> 4 * nibble & 15
    zeros = 8 if zeros_ptr is None else tl.load(zeros_ptr + group, real).to(tl.int32)
    scales = tl.load(scales_ptr + group, real).to(tl.float32)
    tl.store(out_ptr + eight * 8 + word, (codes - zeros).to(tl.float32) * scales, real)


def widen(weight: Weight, dtype: torch.dtype) -> Tensor:
    assert isinstance(weight, Int4Weight)
    out = weight.packed.new_empty(weight.shape, dtype=dtype)
    runs = out.numel() // 32
    _widen[(triton.cdiv(runs, RUNS),)](
        weight.packed.view(torch.int16), weight.scales, weight.zeros, out, runs, weight.group, RUNS
    )
    return out
