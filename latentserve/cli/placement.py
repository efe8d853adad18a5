"""Decides which device, and how much of it, each of `serve`'s workers gets."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from importlib import metadata

from latentserve.cli.processes import rank_count, usable_cores
from latentserve.errors import ConfigError
from latentserve.settings import WorkerSettings


@dataclass(frozen=True)
class Worker:
    role: str
    settings: WorkerSettings
    threads: int


def visible_gpus(device: str) -> list[int]:
    """Bytes of memory of each GPU. Empty when the workers will run on the CPU."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise ConfigError(f"--device must be auto, cpu, cuda or cuda:N, not {device!r}.")
    memory = []
    if device != "cpu" and not metadata.version("torch").endswith("+cpu"):
        import torch

        memory = [torch.cuda.get_device_properties(i).total_memory for i in range(torch.cuda.device_count())]
    if device.startswith("cuda") and not memory:
        raise ConfigError(
            f"--device {device} needs a GPU, and torch {metadata.version('torch')} sees none. "
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu."
        )
    return memory


def place(settings: WorkerSettings, roles: list[str], gpus: list[int]) -> list[Worker]:
    ranks = rank_count(settings)
    if not gpus:
        # A request is in one pool at a time, so each pool may use every core.
        pool = Counter(roles)
        on_cpu = replace(settings, device="cpu")
        return [Worker(role, on_cpu, usable_cores() // (pool[role] * ranks)) for role in roles]
    starts = _first_gpus(settings, len(gpus))
    chosen = [starts[index % len(starts)] for index in range(len(roles))]
    threads = usable_cores() // (len(roles) * ranks)
    workers = []
    for role, first in zip(roles, chosen, strict=True):
        share = settings.gpu_memory_utilization / chosen.count(first)
        workers.append(
            Worker(role, replace(settings, device=f"cuda:{first}", gpu_memory_utilization=share), threads)
        )
    return workers


def _first_gpus(settings: WorkerSettings, count: int) -> list[int]:
    """The GPUs at which a worker's ranks can start without overlapping another's."""
    ranks = rank_count(settings)
    _, pinned, first = settings.device.partition(":")
    starts = [int(first)] if pinned else list(range(0, max(1, count - ranks + 1), ranks))
    if starts[0] + ranks > count:
        raise ConfigError(
            f"A worker needs {ranks} GPU(s) from cuda:{starts[0]} on, and {count} are visible. Lower "
            "--tensor-parallel-size or --data-parallel-size, or check --device and CUDA_VISIBLE_DEVICES."
        )
    return starts
