"""Finding this process's device and its place among the ranks, from torchrun's variables."""

import hashlib
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from latentserve.config.settings import WorkerSettings, draft_count
from latentserve.engine.distributed.gpus import usable_gpus
from latentserve.engine.distributed.link_check import check_link_speed
from latentserve.engine.distributed.rendezvous import rendezvous, spans_hosts
from latentserve.engine.distributed.stage_links import StageLinks, link_stages
from latentserve.errors import ConfigError
from latentserve.kernels.device import select_device
from latentserve.models.ranks import Ranks

RENDEZVOUS_TIMEOUT = timedelta(minutes=60)
"""Also how much longer than another one rank may take to load its weights."""

COMMON_SETTINGS = (
    *("tensor_parallel_size", "data_parallel_size", "pipeline_parallel_size"),
    *("enable_expert_parallel", "distributed_backend"),
    *("dtype", "kv_cache_dtype", "load_format", "kernels", "enforce_eager"),
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "num_pages", "min_link_gbit"),
    *("kv_offloading_size", "collective_timing_interval"),
)
"""Ranks that differed in one of these would hang in a collective, or add up unlike numbers."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Placement:
    device: torch.device
    ranks: Ranks
    batch_group: dist.ProcessGroup | None = None  # the tensor-parallel group again, over gloo
    capturable: bool = True  # gloo's collectives cannot sit in a CUDA graph
    links: StageLinks | None = None  # in a pipeline


def global_rank(settings: WorkerSettings) -> int:
    """This process's rank. Ranks are numbered stage by stage, and in a stage group by group."""
    stages = settings.pipeline_parallel_size
    size = settings.tensor_parallel_size * settings.data_parallel_size * stages
    if (started := int(os.environ.get("WORLD_SIZE", 1))) != size:
        factors = "--data-parallel-size" + (" times --pipeline-parallel-size" if stages > 1 else "")
        raise ConfigError(
            f"--tensor-parallel-size times {factors} is {size}, but WORLD_SIZE is {started}. "
            "Make torchrun's --nnodes times --nproc-per-node the same."
        )
    return int(os.environ.get("RANK", 0)) if size > 1 else 0


def choose_device(name: str, share: bool = False) -> torch.device:
    """`name` is the first local rank's device. With `share`, ranks may outnumber the GPUs."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise ConfigError(f"--device {name!r} is unknown. Use auto, cpu, cuda or cuda:N.")
    if not (count := usable_gpus(name)):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0) + int(os.environ.get("LOCAL_RANK", 0))
    if index >= count and not share:
        raise ConfigError(
            f"This needs GPU {index}, but torch sees {count}. Check the driver, CUDA_VISIBLE_DEVICES and "
            "the parallel sizes, or use --device cpu."
        )
    return torch.device("cuda", index % count)


def place(settings: WorkerSettings) -> Placement:
    """Select the device for the calling thread and, with several ranks, wait for the others."""
    device = choose_device(settings.device, share=settings.distributed_backend == "gloo")
    select_device(device)
    tensor_size = settings.tensor_parallel_size
    data_size = settings.data_parallel_size
    rank = global_rank(settings)
    stage_size = tensor_size * data_size
    num_stages = settings.pipeline_parallel_size
    if stage_size * num_stages == 1:
        return Placement(device, Ranks())
    backend = "nccl" if device.type == "cuda" and settings.distributed_backend == "auto" else "gloo"
    rendezvous(rank, stage_size * num_stages, RENDEZVOUS_TIMEOUT)
    flags = {f"--{name.replace('_', '-')}": getattr(settings, name) for name in COMMON_SETTINGS}
    require_equal(flags | {"--device": device.type, "--speculative-config": draft_count(settings)})
    batch_group, _ = dist.new_subgroups(tensor_size, timeout=RENDEZVOUS_TIMEOUT, backend="gloo")
    ranks = Ranks(
        tensor_rank=rank % tensor_size,
        tensor_size=tensor_size,
        data_rank=rank % stage_size // tensor_size,
        data_size=data_size,
        expert_parallel=settings.enable_expert_parallel,
        tensor_group=dist.new_subgroups(tensor_size, backend=backend)[0] if tensor_size > 1 else None,
        world_group=_world_group(stage_size, num_stages, backend),
        stage=rank // stage_size,
        num_stages=num_stages,
    )
    if num_stages > 1:
        if settings.min_link_gbit:  # only then, as no layer uses a group of all ranks
            log.info("%s", check_link_speed(device, dist.new_group(backend=backend), settings.min_link_gbit))
        links = link_stages(ranks, device, backend)
        return Placement(device, ranks, batch_group, backend == "nccl", links)
    on_one_host = least(int(not spans_hosts()))  # agreed, since what follows is a collective
    if settings.min_link_gbit or not on_one_host:
        # The group that the layers use, since each of NCCL's takes GPU memory at its first call.
        group = ranks.world_group if data_size > 1 else ranks.tensor_group
        log.info("%s", check_link_speed(device, group, settings.min_link_gbit))
    return Placement(device, ranks, batch_group, capturable=backend == "nccl")


def _world_group(stage_size: int, num_stages: int, backend: str) -> dist.ProcessGroup | None:
    """The ranks that share the experts."""
    if num_stages == 1:
        return dist.new_group(backend=backend)
    return dist.new_subgroups(stage_size, backend=backend)[0] if stage_size > 1 else None


def require_equal(values: Mapping[str, object]) -> None:
    """Waits for every rank. If they differ in one of the named values, they all refuse to go on."""
    if not dist.is_initialized():
        return
    mine = torch.tensor([list(hashlib.sha256(str(value).encode()).digest()) for value in values.values()])
    everyone = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, mine)
    for rank, theirs in enumerate(everyone):
        for (name, value), differs in zip(values.items(), (theirs != mine).any(1), strict=True):
            if differs:
                raise ConfigError(
                    f"Ranks {dist.get_rank()} and {rank} differ in {name}, which is {value} here. "
                    "Give every host of a deployment the same flags and the same checkpoint."
                )


def least(value: int) -> int:
    """The least of every rank's `value`."""
    if not dist.is_initialized():
        return value
    tensor = torch.tensor(value)
    dist.all_reduce(tensor, dist.ReduceOp.MIN)
    return int(tensor)
