"""What the engine asks of a model, and what it hands over for one forward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True)
class Plane:
    """One kind of per-token state in one layer. The pool holds uint8 [pages, page_bytes] for it."""

    name: str
    page_bytes: int


@dataclass(frozen=True)
class Decodes:
    """Sequences that each add the same few tokens. Nothing here is known to the host."""

    queries: int
    page_table: Tensor  # int32 [batch, max pages]
    lengths: Tensor  # int32 [batch], counting this step's tokens; 0 for padding


@dataclass(frozen=True)
class Span:
    """A run of one prompt's tokens. They attend to the rows at positions below `end`."""

    tokens: int
    end: int
    pages: Tensor  # int32 [pages], enough for `end` tokens


@dataclass(frozen=True)
class Step:
    """The tokens of one forward pass, sequence after sequence.

    A decode pass waits for nothing and is captured in a CUDA graph. In a prefill pass, tokens past
    the last span are padding (with no span, all are), so that attention groups agree on a size.
    """

    token_ids: Tensor  # int32 [tokens]
    positions: Tensor  # int32 [tokens]
    slots: Tensor  # int32 [tokens], page * 64 + offset, or -1 to store nothing
    sequences: Decodes | tuple[Span, ...]
    planes: Sequence[Tensor]  # in the order of `Model.planes`
    written: Callable[[int], None]  # call with n once the writes to planes[:n] are queued


class Model(Protocol):
    planes: tuple[Plane, ...]

    def forward(self, step: Step) -> Tensor:
        """Store the tokens' rows, and return their states [tokens, hidden] after the final norm."""

    def logits(self, hidden: Tensor) -> Tensor:
        """[n, hidden] to [n, vocabulary] in the model's dtype, the same on every rank of the group."""

    def draft(self, step: Step, hidden: Tensor) -> Tensor:
        """Run the MTP layer, whose planes come last, and return states for `draft_logits`.

        Entry i pairs the token at position p with `hidden[i]`, the state at p - 1. Its row goes in
        position p's slot, so that a page depends on its own tokens only. Position 0 has no row.
        """

    def draft_logits(self, hidden: Tensor) -> Tensor:
        """Like `logits`, for the token at position p + 1."""
