"""Compute-bound multi-head attention over keys and values that were expanded from rows.

A state is an output and its float32 natural log-sum-exp; a query that sees no key has zeros and -inf.
A long prefix is attended piece by piece, in bounded memory, by merging the pieces' states.
"""

from torch import Tensor

from latentserve.kernels.dispatch import implementation, tuned
from latentserve.kernels.target import Target

State = tuple[Tensor, Tensor]


def attend(target: Target, q: Tensor, k: Tensor, v: Tensor, scale: float, *, causal: bool) -> State:
    """Attend one sequence's queries to n keys.

    q: [tokens, heads, dk]. k: [n, kv heads, dk]. v: [n, kv heads, dv]. All have one dtype and may be
    strided in all but the last dimension. Consecutive heads share a kv head. With `causal`, query i
    sees the keys up to `n - tokens + i`. Returns [tokens, heads, dv] and [tokens, heads].
    """
    module = tuned(target, "prefill", q, k, v) or implementation(target, "prefill")
    return module.attend(target, q, k, v, scale, causal)


def merge(target: Target, first: State, second: State) -> State:
    """The state over both states' keys, in `first`'s dtype: pass float32 there to merge many pieces."""
    return implementation(target, "prefill").merge(target, first, second)
