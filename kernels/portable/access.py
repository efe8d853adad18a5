"""Loading and storing tiles whose rows lie anywhere and have any width."""

import triton
import triton.language as tl


def tile(width: int) -> int:
    """Triton's blocks are powers of two, and its matrix products need 16."""
    return max(16, triton.next_power_of_2(width))


@triton.jit
def load_tile(starts: tl.tensor, present: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """[n, TILE] from n pointers, with zeros past WIDTH and in absent rows, which may hold anything."""
    channel = tl.arange(0, TILE)[None, :]
    return tl.load(starts[:, None] + channel, present[:, None] & (channel < WIDTH), 0)


@triton.jit
def store_tile(starts: tl.tensor, present: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr) -> None:
    channel = tl.arange(0, values.shape[1])[None, :]
    tl.store(starts[:, None] + channel, values, present[:, None] & (channel < WIDTH))
