"""The seam between hand-offs and the ways that bytes travel.

Every pair of workers has a page channel, which carries the blocks' descriptions and checksums. Their
bytes follow on the channel too (`tcp.py`), unless the sender exports a staging buffer that the
receiver can open (`cuda_ipc.py`, `nixl.py`). No peer ever sees a pool.
"""

from contextlib import AbstractContextManager
from queue import SimpleQueue
from typing import Protocol

import torch
from torch import Tensor

from latentserve.errors import ConfigError
from latentserve.kvtransfer.channel import Channel
from latentserve.kvtransfer.copier import BLOCK_BYTES
from latentserve.kvtransfer.frames import Block

STAGING_BYTES = 4 * BLOCK_BYTES
"""The most GPU memory that one Sender or one Receiver takes, however many peers it has."""


def free_slots() -> "SimpleQueue[int]":
    """The offsets at which a staging buffer has room for a block."""
    slots: SimpleQueue[int] = SimpleQueue()
    for offset in range(0, STAGING_BYTES, BLOCK_BYTES):
        slots.put(offset)
    return slots


class Outlet(Protocol):
    """A sender's end of one link."""

    staging: Tensor
    block_bytes: int

    def room(self) -> int | None:
        """The offset in `staging` for the next block, or None if there is no room just now."""

    def send(self, block: Block, size: int) -> None:
        """Pass on the block that was gathered there."""

    def taken(self) -> None:
        """The receiver no longer reads the last block, or is gone."""

    def patience(self, has_work: bool) -> float:
        """Seconds for which the link may wait for the receiver before it asks again."""


class Inlet(Protocol):
    """A receiver's end of one link."""

    name: str

    def arrive(self, block: Block, size: int) -> AbstractContextManager[tuple[Tensor, int]]:
        """Where the block's bytes can be read: a buffer and an offset."""

    def close(self) -> None: ...


class Export(Protocol):
    """A sender's staging buffer that receivers read from."""

    staging: Tensor
    description: bytes  # starts with the transport's name and a colon

    def progress(self) -> bool:
        """Help a read along. Returns False if reads need no help."""

    def close(self) -> None: ...


class Importer(Protocol):
    name: str

    def open(self, description: bytes, channel: Channel) -> Inlet:
        """Open what follows the colon in an export's description, or raise TransferError."""

    def close(self) -> None: ...


def preferred(transport: str, device: torch.device) -> str:
    """The transport to try before TCP. NIXL opens ports of its own, so it has to be asked for."""
    if transport == "cuda_ipc" and device.type != "cuda":
        raise ConfigError(f"--transport cuda_ipc needs a GPU, and the device is {device}. Use auto or tcp.")
    if transport == "auto":
        return "cuda_ipc" if device.type == "cuda" else "tcp"
    return transport
