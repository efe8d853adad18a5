"""Compute-bound absorbed attention on Hopper, for 64 or more query rows."""

import torch

from latentserve.kernels.layout import RowLayout


def covers(layout: RowLayout, dtype: torch.dtype, heads: int, queries: int) -> bool:
    """No shape is covered until its kernel has agreed with the twin on a GPU."""
    return False
