"""The host cache in a pipeline. Every stage copies its own layers, and a copy ends when all have."""

import threading

from latentserve.engine.distributed.exits import exit_for_failure
from latentserve.engine.distributed.stage_links import Mail, StageLinks
from latentserve.engine.kv_cache.host_memory import HostMemory
from latentserve.engine.kv_cache.offloading import Direction, HostCopy


def copy_in_every_stage(memory: HostMemory, links: StageLinks, num_stages: int, copy: HostCopy) -> None:
    """For the first stage."""
    for stage in range(1, num_stages):
        links.host_copies.send(stage, [copy.direction.name, copy.group, copy.pages, copy.host_pages])
    memory.copy(copy)
    for stage in range(1, num_stages):
        links.host_copies.receive(stage)


def follow_copies(memory: HostMemory, links: StageLinks) -> None:
    """For a later stage. Its thread runs until the first stage has exited."""
    threading.Thread(
        target=_follow, args=(memory, links.host_copies), name="host-copies", daemon=True
    ).start()


def _follow(memory: HostMemory, mail: Mail) -> None:
    try:
        mail.answer(0, lambda fields: memory.copy(HostCopy(Direction[fields[0]], *fields[1:])))
    except Exception as error:
        exit_for_failure("A copy to or from host memory", error)
