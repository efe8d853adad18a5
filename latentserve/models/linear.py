"""A dense layer, over a weight in any format."""

import platform
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from latentserve.kernels.linear import gated_linear, linear
from latentserve.kernels.target import Target
from latentserve.kernels.weights import Weight


@dataclass
class Linear:
    target: Target
    weight: Weight
    out_dtype: torch.dtype
    _halved: Any = None

    def __call__(self, x: Tensor) -> Tensor:
        if self._halved is not None:
            return torch.ops.quantized.linear_dynamic_fp16(x, self._halved)
        return linear(self.target, x, self.weight, self.out_dtype)

    def gated(self, x: Tensor) -> Tensor:
        """silu(gate) * up, for a weight with the gate's rows first."""
        if self._halved is not None:
            gate, up = self(x).chunk(2, -1)
            return F.silu(gate).mul_(up)
        return gated_linear(self.target, x, self.weight)

    def halve(self) -> None:
        """On an x86 CPU, hold a float32 weight that came from 16 bits in fp16, with float32 arithmetic.

        Decode is bound by reading weights, so this speeds it up. bf16 values change by 3e-8 at most.
        """
        weight = self.weight
        assert isinstance(weight, Tensor)
        supported = platform.machine() == "x86_64" and torch.backends.quantized.engine in ("x86", "fbgemm")
        if not supported or not hasattr(torch.ops.quantized, "linear_prepack_fp16"):
            return
        if max(-weight.min(), weight.max()) <= torch.finfo(torch.float16).max:
            self._halved = torch.ops.quantized.linear_prepack_fp16(weight, None)
            self.weight = weight.to("meta")
