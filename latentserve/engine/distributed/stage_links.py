"""What joins a rank to those in the same place of the other pipeline stages."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from latentserve.engine.distributed.exits import lost_rank
from latentserve.models.ranks import Ranks

NEVER = timedelta(days=3650)
"""A stage may wait any time for a message. A dead peer ends the wait, by its closed connection."""


class Mail:
    """Messages between stages, over gloo. A send returns when the other end has taken the message."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group

    def send(self, stage: int, fields: Any, data: bytes = b"") -> None:
        """`fields` is anything that JSON can hold."""
        text = json.dumps(fields).encode()
        dist.send(torch.tensor([len(text), len(data)]), group=self._group, group_dst=stage)
        body = torch.frombuffer(bytearray(text + data), dtype=torch.uint8)
        dist.send(body, group=self._group, group_dst=stage)

    def receive(self, stage: int) -> tuple[Any, bytes]:
        lengths = torch.empty(2, dtype=torch.int64)
        dist.recv(lengths, group=self._group, group_src=stage)
        text_bytes, data_bytes = lengths.tolist()
        body = torch.empty(text_bytes + data_bytes, dtype=torch.uint8)
        dist.recv(body, group=self._group, group_src=stage)
        return json.loads(body[:text_bytes].numpy().tobytes()), body[text_bytes:].numpy().tobytes()

    def answer(self, stage: int, reply_to: Callable[[Any], Any]) -> None:
        """Each message from `stage`, until its process has ended."""
        try:
            while True:
                fields, _ = self.receive(stage)
                self.send(stage, reply_to(fields))
        except RuntimeError as error:
            if not lost_rank(error):
                raise


class StateLink:
    """Hidden states, from each stage to the next. Tensor-parallel ranks each carry a share of the tokens."""

    def __init__(self, group: dist.ProcessGroup, ranks: Ranks, device: torch.device) -> None:
        """`device` is where the group's backend can send from."""
        self._group = group
        self._ranks = ranks
        self._device = device
        self._sending: tuple[dist.Work | None, Tensor] | None = None

    def send(self, states: Tensor) -> None:
        """Sends a copy, so that the next step can run meanwhile."""
        own = self._ranks.share(len(states))
        share = self._new_share(states)
        share[: len(own)] = states[own.start : own.stop]
        self.flush()
        self._sending = dist.isend(share, group=self._group, group_dst=self._ranks.stage + 1), share
        if torch.autograd._profiler_enabled():  # a send that outlives its profile writes to freed memory
            self.flush()

    def receive(self, states: Tensor) -> None:
        share = self._new_share(states)
        dist.recv(share, group=self._group, group_src=self._ranks.stage - 1)
        states.copy_(self._ranks.all_gather(share.to(states.device), len(states)))

    def flush(self) -> None:
        """With NCCL it is the stream that waits, and not the host."""
        if self._sending and (work := self._sending[0]):
            work.wait()
        self._sending = None

    def _new_share(self, states: Tensor) -> Tensor:
        return states.new_empty(self._ranks.share_size(len(states)), states.shape[1], device=self._device)


@dataclass(frozen=True)
class StageLinks:
    """Different threads use these, so each has a group of its own."""

    stage_group: dist.ProcessGroup  # this stage's ranks, over gloo
    states: StateLink
    steps: Mail  # to the next stage
    outputs: Mail  # from the last stage to the first
    offers: Mail  # between the first stage and each other
    host_copies: Mail  # likewise


def link_stages(ranks: Ranks, device: torch.device, backend: str) -> StageLinks:
    """Every rank calls this."""
    chains = [list(range(rank, ranks.num_ranks, ranks.world_size)) for rank in range(ranks.world_size)]

    def mail() -> Mail:
        return Mail(dist.new_subgroups_by_enumeration(chains, NEVER, "gloo")[0])

    group, _ = dist.new_subgroups_by_enumeration(chains, backend=backend)
    states = StateLink(group, ranks, device if backend == "nccl" else torch.device("cpu"))
    # NCCL connects, and takes its memory, at the first call: so before the pool is sized.
    probe = torch.zeros(ranks.tensor_size, 8, device=device)
    if ranks.stage:
        states.receive(probe)
    if not ranks.is_last_stage:
        states.send(probe)
        states.flush()
    stage_group, _ = dist.new_subgroups(ranks.world_size, timeout=NEVER, backend="gloo")
    return StageLinks(stage_group, states, mail(), mail(), mail(), mail())
