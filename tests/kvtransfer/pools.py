"""Small pools, and a sender and receiver between two of them."""

import contextlib
from concurrent.futures import Future

import torch

from latentserve.kvtransfer.receiver import Receiver
from latentserve.kvtransfer.sender import Sender

PAGE_BYTES = (41_984, 8448, 41_984, 8448, 16)
IDENTITY = {"secret": "the-cluster-secret", "fingerprint": "model"}
POISON = 0xFF


def pool(pages, device="cpu", seed=None, page_bytes=PAGE_BYTES):
    """Planes of random bytes, or without a seed, of poison."""
    sizes = [pages * size for size in page_bytes]
    buffer = torch.full((sum(sizes),), POISON, dtype=torch.uint8)
    if seed is not None:
        buffer.view(torch.int64).random_(-(2**63), None, generator=torch.Generator().manual_seed(seed))
    return [plane.view(pages, -1) for plane in buffer.to(device).split(sizes)]


def withdrawn(offer):
    """Withdraws, and returns the bytes sent."""
    done = Future()
    offer.withdraw(done.set_result)
    return done.result(30)


class Pair(contextlib.ExitStack):
    def __init__(self, transport="tcp", device="cpu", pages=8, sender=None, receiver=None):
        super().__init__()
        self.transport = transport
        self.source, self.destination = pool(pages, device, seed=1), pool(pages, device)
        options = IDENTITY | {"transport": transport}
        self.sender = Sender(self.source, **{"host": "127.0.0.1", "port": 0} | options | (sender or {}))
        self.callback(self.sender.close)
        self.receiver = Receiver(self.destination, **options | (receiver or {}))
        self.callback(self.receiver.close)
        self.address = f"127.0.0.1:{self.sender.port}"

    def start(self, attempt, sources, destinations=None, published=True):
        offer = self.sender.offer(attempt, sources, self.address)
        if published:
            offer.publish(len(sources), len(self.source), None)
        return offer, self.receiver.fetch(attempt, offer.ticket, destinations or sources)

    def hand_off(self, attempt, sources, destinations=None):
        offer, fetch = self.start(attempt, sources, destinations)
        landed = fetch.result.result(30)
        assert withdrawn(offer) == landed.bytes == len(sources) * sum(PAGE_BYTES)
        assert self.arrived(sources, destinations)
        return landed

    def arrived(self, sources, destinations=None, planes=None):
        pairs = list(zip(self.source, self.destination, strict=True))[:planes]
        return all(
            torch.equal(ours[list(sources)], theirs[list(destinations or sources)]) for ours, theirs in pairs
        )

    def untouched(self, pages):
        return all((plane[list(pages)] == POISON).all() for plane in self.destination)
