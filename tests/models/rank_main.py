"""One process of `test_parallel.py`: python -m tests.models.rank_main FOLDER RANK WORLD DEVICE.

It runs each case of FOLDER/cases.json that has a place for it, and saves the logits there.
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file

from latentserve.models.ranks import Ranks
from tests.models.driver import Driver


def place(rank, tensor, data, experts):
    """Every process takes part in making every group."""
    groups = [dist.new_group(range(i * tensor, (i + 1) * tensor)) for i in range(data)]
    world = dist.new_group(range(tensor * data))
    if rank >= tensor * data:
        return None
    group = groups[rank // tensor] if tensor > 1 else None
    return Ranks(rank % tensor, tensor, rank // tensor, data, experts, group, world)


def run(case, ranks, device):
    driver = Driver(case["folder"], device=device, ranks=ranks, draft=case["draft"], dummy=case["dummy"])
    tokens, chunks = case["prompts"][ranks.data_rank], case["chunks"]
    results = {"logits": driver.logits(tokens, chunks)}
    if case["draft"]:
        results["draft"] = driver.draft_logits(tokens, chunks, queries=2)
    # Then only the first group has work, and the others pad.
    step = driver.step([], padding=9) if ranks.data_rank else driver.step([(1, 0, tokens[:7])], padding=2)
    results["alone"] = driver.model.logits(driver.model.forward(step)[:7]).cpu()
    return results


def main(folder, rank, world, device):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=world)
    for number, case in enumerate(json.loads((folder / "cases.json").read_text())):
        if ranks := place(rank, *case["sizes"]):
            save_file(run(case, ranks, device), folder / f"{number}-{rank}.safetensors")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
