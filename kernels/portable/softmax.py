"""Constants of the attention kernels' softmax, which works in base 2."""

import math

import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
WEIGHT_BITS = tl.constexpr(14)
"""Weights reach 2^14 and not 1, so that float16 keeps the many small ones of a long context."""
