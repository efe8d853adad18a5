"""The feed-forward half of a layer: one gated MLP, or a mixture of experts."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.errors import ConfigError
from latentserve.kernels.activations import Activations
from latentserve.kernels.branches import in_parallel
from latentserve.kernels.experts import expert_mlp
from latentserve.kernels.linear import partial_sums
from latentserve.kernels.routing import ExpertGroups, Given, Routing, route
from latentserve.kernels.weights import Weight
from latentserve.models.dispatch import AllGatherDispatcher, Routed
from latentserve.models.formats.parts import Part, part
from latentserve.models.interface import Step
from latentserve.models.loader import Loader
from latentserve.models.ranks import Ranks, cut


class Names(NamedTuple):
    """What a checkpoint calls an MLP's matrices."""

    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"


USUAL_NAMES = Names()


class Mlp:
    """Cut across the attention group."""

    def __init__(self, loader: Loader, name: str, width: int, names: Names = USUAL_NAMES) -> None:
        self.ranks = loader.ranks
        self.swiglu_limit = loader.spec.experts.swiglu_limit if loader.spec.experts else None
        held = _cut_width(name, width, loader.ranks.tensor_rank, loader.ranks.tensor_size)
        gate, up, down = _parts(name, names, loader.spec.hidden_size, width, held)
        self.gate_up = loader.linear(gate, up)
        self.down = loader.linear(down, out_dtype=loader.residual_dtype)

    @property
    def first_weight(self) -> Weight:
        return self.gate_up.weight

    def partial_sum(self, x: Activations) -> Tensor:
        return self.down(self.gate_up.gated(x, self.swiglu_limit, self.down.weight))

    def __call__(self, x: Activations, step: Step) -> Tensor:
        return self.ranks.all_reduce(self.partial_sum(x))


class Experts:
    """Spread over the whole world: a rank has some whole experts, or a slice of every one."""

    def __init__(
        self, loader: Loader, name: str, names: Names = USUAL_NAMES, *, is_hashed: bool = False
    ) -> None:
        spec = loader.spec.experts
        hidden = loader.spec.hidden_size
        ranks = loader.ranks
        assert spec is not None
        self.name = name
        self.target = loader.target
        self.ranks = ranks
        self.out_dtype = loader.residual_dtype
        self.dispatcher = AllGatherDispatcher(ranks) if ranks.gathers_tokens else None
        self.router = loader.plain(part(f"{name}.gate", spec.count, hidden))
        self.token_counts = torch.zeros(spec.count, dtype=torch.int64, device=loader.device)
        self.swiglu_limit = spec.swiglu_limit
        self.bias = self.picks_by_token = None
        if is_hashed:
            shape = loader.spec.vocab_size, spec.active
            self.picks_by_token = loader.tensor(f"{name}.gate.tid2eid", shape, torch.int64)
        elif spec.scoring != "softmax":
            self.bias = loader.vector(f"{name}.gate.e_score_correction_bias", spec.count, torch.float32)
        whole = ranks.expert_parallel and ranks.world_size > 1
        if whole and ranks.world_size > spec.count:
            raise ConfigError(f"{spec.count} experts cannot fill {ranks.world_size} ranks. Use fewer ranks.")
        self.held = held_experts(spec.count, ranks, ranks.world_rank)
        width = (
            range(spec.width) if whole else _cut_width(name, spec.width, ranks.world_rank, ranks.world_size)
        )
        experts = [_parts(f"{name}.experts.{index}", names, hidden, spec.width, width) for index in self.held]
        # Stored after the routed experts, shared ones cost no launch of their own.
        shared_name = f"{name}.shared_experts"
        shared_width = spec.shared * spec.width
        shared = [
            _parts(shared_name, names, hidden, shared_width, range(start + width.start, start + width.stop))
            for start in range(0, shared_width, spec.width)
        ]
        self.shared = None
        if shared and (whole or list(map(loader.format, shared[0])) != list(map(loader.format, experts[0]))):
            self.shared = Mlp(loader, shared_name, shared_width, names)
            shared = []
        self.gate_up = loader.stack([parts[:2] for parts in experts + shared])
        self.down = loader.stack([parts[2:] for parts in experts + shared])
        self.routing = Routing(
            spec.active,
            spec.scoring,
            spec.groups,
            spec.kept_groups,
            spec.renormalise,
            spec.scale,
            len(shared),
        )

    @property
    def first_weight(self) -> Weight:
        return self.gate_up

    def __call__(self, x: Activations, step: Step) -> Tensor:
        routing = partial(self._route, x, step)
        shared: Tensor | None = None
        if self.shared:
            shared, routes = in_parallel(partial(self.shared.partial_sum, x), routing)
        else:
            routes = routing()
        routed, groups = routes
        if not self.dispatcher:
            return self.ranks.all_reduce(self._partial_sum(routed, shared, groups))
        summed = self._partial_sum(self.dispatcher.dispatch(routed), None, None)
        return self.dispatcher.combine(summed, len(x), shared)

    def _route(self, x: Activations, step: Step) -> tuple[Routed, ExpertGroups | None]:
        logits = partial_sums(self.target, x, self.router)
        given = None if self.picks_by_token is None else Given(self.picks_by_token, step.token_ids)
        groups = None
        if len(x) == 1 and not self.dispatcher and not self.target.is_reference:
            stored = range(self.held.start, self.held.start + self.down.shape[0])  # with the shared ones
            groups = ExpertGroups.empty(stored, 1, logits.device)
        picks, weights = route(
            self.target,
            logits,
            self.bias,
            self.routing,
            step.expert_padding,
            given,
            self.token_counts,
            groups,
        )
        return Routed(x, picks, weights), groups

    def _partial_sum(self, routed: Routed, add: Tensor | None, groups: ExpertGroups | None) -> Tensor:
        return expert_mlp(
            self.target, routed.x, self.gate_up, self.down, routed.picks, routed.weights,
            first=self.held.start, among=len(self.router), add=add, out_dtype=self.out_dtype,
            swiglu_limit=self.swiglu_limit, groups=groups,
        )  # fmt: skip


def held_experts(count: int, ranks: Ranks, world_rank: int) -> range:
    return cut(count, world_rank, ranks.world_size) if ranks.expert_parallel else range(count)


def _parts(name: str, names: Names, hidden: int, width: int, held: range) -> tuple[Part, Part, Part]:
    return (
        part(f"{name}.{names.gate}", width, hidden, held),
        part(f"{name}.{names.up}", width, hidden, held),
        part(f"{name}.{names.down}", hidden, width, columns=held),
    )


def _cut_width(name: str, width: int, rank: int, size: int) -> range:
    """Cuts fall on the edges of quantisation blocks if each rank can have one, even if that is uneven."""
    for unit in (128, 64, 32, 16, 1):
        if width // unit >= size:
            return cut(width, rank, size, unit)
    raise ConfigError(f"{name} is {width} wide, and cannot be cut for {size} ranks. Use fewer ranks.")
