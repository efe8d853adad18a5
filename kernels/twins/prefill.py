"""Multi-head attention in float32. Shapes are in `kernels/prefill.py`."""

import torch
from torch import Tensor

from latentserve.kernels.prefill import State
from latentserve.kernels.target import Target

SCORES_AT_ONCE = 1 << 22
"""Bounds the memory that scores take."""

LOWEST = torch.finfo(torch.float32).min
"""Stands in for an empty state's -inf where it is subtracted."""


def attend(target: Target, q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> State:
    (tokens, heads, _), (n, groups, width) = q.shape, v.shape
    out = q.new_empty(tokens, heads, width)
    lse = q.new_empty(tokens, heads, dtype=torch.float32)
    keys, values = k.float().permute(1, 2, 0), v.float().transpose(0, 1)
    step = max(1, SCORES_AT_ONCE // max(1, heads * n))
    for start in range(0, tokens, step):
        stop = min(start + step, tokens)
        seen = max(0, n - tokens + stop) if causal else n
        queries = (q[start:stop].float() * scale).transpose(0, 1).reshape(groups, -1, q.shape[2])
        scores = (queries @ keys[..., :seen]).view(heads, stop - start, seen)
        if causal:
            last = torch.arange(start, stop, device=q.device)[:, None] + n - tokens
            scores.masked_fill_(torch.arange(seen, device=q.device) > last, -torch.inf)
        total = scores.logsumexp(-1)
        weights = scores.sub_(total.clamp_min(LOWEST)[..., None]).exp_()
        mixed = weights.view(groups, queries.shape[1], seen) @ values[:, :seen]
        out[start:stop], lse[start:stop] = mixed.view(heads, -1, width).transpose(0, 1), total.T
    return out, lse


def merge(target: Target, first: State, second: State) -> State:
    lse = torch.logaddexp(first[1], second[1])
    a, b = (out.float() * (part - lse.clamp_min(LOWEST)).exp()[..., None] for out, part in (first, second))
    return (a + b).to(first[0].dtype), lse
