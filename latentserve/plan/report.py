"""A plan's figures and notes, as data and as text."""

import math
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from latentserve.core.block_hash import PAGE_SIZE, pages_for
from latentserve.engine.kv_cache.host_memory import GIB
from latentserve.plan import compose, hosts
from latentserve.plan.choice import Plan
from latentserve.plan.hosts import GBIT
from latentserve.plan.pools import Demand, Pool

# What one gateway process sends over HTTP, by benchmarks/gateway.py. Past it, tokens share messages.
GATEWAY_MESSAGES_PER_SECOND = 3000
# A cache that misses more of the recurring prefixes than this is worth a note.
NOTABLE_MISSES = 0.05
# So is a first token that can take longer than this, unless the user has set a target.
NOTABLE_FIRST_TOKEN_MS = 10_000

# Key: (label, format). Each figure is that of one deployment.
_ROWS = {
    "card": ("Card", "{}"),
    "deployments": ("Deployments", "{}"),
    "gpus": ("GPUs in each", "{}"),
    "tensor_parallel_size": ("--tensor-parallel-size", "{}"),
    "data_parallel_size": ("--data-parallel-size", "{}"),
    "pipeline_parallel_size": ("--pipeline-parallel-size", "{}"),
    "expert_parallel": ("--enable-expert-parallel", "{}"),
    "weights_gib": ("Weights, GiB a GPU", "{:,.1f}"),
    "pages_gib": ("Pages, GiB a GPU*", "{:,.1f}"),
    "kv_tokens": ("KV capacity, tokens*", "{:,}"),
    "batch": ("Step: tokens or streams in each attention group*", "{:,}"),
    "step_ms": ("Step: ms*", "{:,.1f}"),
    "request_ms": ("A request's time here, in full steps: ms*", "{:,.0f}"),
    "tokens_per_second": ("Tokens/s*", "{:,.0f}"),
    "requests_per_second": ("Requests/s*", "{:,.2f}"),
    "collective_bytes_per_token": ("Collectives: bytes a rank sends for each token", "{:,.0f}"),
    "collective_gbit": ("Collectives: Gbit/s out of each host*", "{:,.1f}"),
}
_CACHE_ROWS = {
    "kv_offloading_size": ("--kv-offloading-size", "{:,}"),
    "prefix_seconds_on_device": ("A prefix stays on the GPU: s*", "{:,.0f}"),
    "prefix_seconds_on_host": ("And then in host memory: s*", "{:,.0f}"),
    "hit_share_on_device": ("Prompt tokens found on the GPU*", "{:.0%}"),
    "hit_share_on_host": ("And in host memory*", "{:.0%}"),
}
_FLEET_LINES = (
    "Fleet*: {requests_per_second:,.2f} requests/s, {output_tokens_per_second:,.0f} output tokens/s, "
    "limited by {limited_by}.\n"
    "Hand-offs*: {handoff_bytes:,} bytes a request, {handoff_gbit:,.1f} Gbit/s between the pools.\n"
    "First token*: {first_token_ms:,.0f} ms for {first_token_len:,} tokens and "
    "{longest_first_token_ms:,.0f} ms for the longest prompt, in full steps and with no queue."
)
_HIT_LABELS = {"device": "from the GPU", "host": "from host memory", "mean": "on average, with the misses"}


def _figures(pool: Pool, demand: Demand) -> dict[str, Any]:
    layout = pool.layout
    memory = pool.memory
    tokens = demand.input_len if pool.role == "prefill" else demand.output_len
    each_step = pool.batch if pool.role == "prefill" else demand.tokens_per_step(pool.costs.drafts)
    steps = math.ceil(tokens / each_step) + pool.stages - 1
    return {
        "role": pool.role,
        "card": layout.card.name,
        "deployments": pool.copies,
        "gpus": pool.gpus,
        "tensor_parallel_size": layout.tensor,
        "data_parallel_size": layout.data,
        "pipeline_parallel_size": pool.stages,
        "expert_parallel": pool.expert_parallel,
        "weights_gib": memory.weights / GIB,
        "pages_gib": pool.pages * memory.page / GIB,
        "kv_tokens": pool.pages * PAGE_SIZE * layout.data,
        "batch": pool.batch,
        "step_ms": 1000 * pool.step.seconds,
        "request_ms": 1000 * pool.step.seconds * steps,
        "tokens_per_second": pool.requests_per_second * tokens,
        "requests_per_second": pool.requests_per_second,
        "collective_bytes_per_token": pool.costs.collective_bytes(),
        "collective_gbit": hosts.collective_gbit(pool),
    }


def _cache_figures(plan: Plan, pool: Pool, demand: Demand) -> dict[str, Any]:
    """At the fleet's rate."""
    tiers = pool.tiers(plan.load(pool))
    recurring = demand.recurring(demand.input_len) / demand.input_len
    return {
        "kv_offloading_size": pool.offloading_gib,
        "prefix_seconds_on_device": tiers.device_seconds,
        "prefix_seconds_on_host": tiers.host_seconds,
        "hit_share_on_device": tiers.device_hits * recurring,
        "hit_share_on_host": tiers.host_hits * recurring,
    }


def _first_token_with_hits(plan: Plan, pool: Pool, demand: Demand) -> dict[str, float]:
    """Milliseconds for the long prompt: by the tier that has its prefix, and over hits and misses."""
    cached = demand.recurring(demand.long_prompt)
    tiers = pool.tiers(plan.load(pool))
    device = pool.prefill_seconds(demand.long_prompt, cached)
    host = device + pool.load_seconds(cached)
    mean = tiers.device_hits * device + tiers.host_hits * host + (1 - tiers.hits) * pool.first_token
    times = {"device": 1000 * device, "mean": 1000 * mean}
    if pool.offloading_gib:
        times["host"] = 1000 * host
    return times


def _handoff_bytes(plan: Plan, demand: Demand) -> int:
    """Of an average request. What its decode worker holds is not sent."""
    decoders = [pool for pool in plan.pools if pool.role == "decode"]
    if not decoders:
        return 0
    hits_a_second = sum(pool.copies * plan.load(pool) * pool.tiers(plan.load(pool)).hits for pool in decoders)
    held = hits_a_second / plan.requests_per_second * demand.recurring(demand.input_len) / PAGE_SIZE
    memory = decoders[0].memory
    return round((pages_for(demand.input_len) - held) * memory.page) + memory.last_window


def summarise(plan: Plan, demand: Demand, parts: list[compose.Part], gpus: int) -> dict[str, Any]:
    split = plan.pools[0].role != "both"
    rate = plan.requests_per_second
    prefills = [pool for pool in plan.pools if pool.role != "decode"]
    slowest = max(prefills, key=lambda pool: pool.first_token)
    with_hits = _first_token_with_hits(plan, slowest, demand) if demand.prefix_share else {}
    handoff = _handoff_bytes(plan, demand)
    summary = {
        "estimate": True,
        "pools": [_figures(pool, demand) | _cache_figures(plan, pool, demand) for pool in plan.pools],
        "requests_per_second": rate,
        "output_tokens_per_second": rate * demand.output_len,
        "limited_by": ("prefill" if plan.prefill_rate < plan.decode_rate else "decode") if split else "both",
        "first_token_len": demand.long_prompt,
        "first_token_ms": 1000 * slowest.first_token,
        "first_token_ms_with_hits": with_hits,
        "longest_first_token_ms": 1000 * max(pool.longest_first_token for pool in prefills),
        "handoff_bytes": handoff,
        "handoff_gbit": handoff * rate / GBIT,
        "gateway_processes": math.ceil(plan.decode_rate * demand.output_len / GATEWAY_MESSAGES_PER_SECOND),
        "requests_per_second_without_host": hosts.rates_without_each_host(plan, parts),
        "pinned_gib": hosts.pinned_gib(parts),
    }
    return summary | {"notes": _notes(plan, demand, summary, gpus) + _cache_notes(plan, demand, summary)}


def _notes(plan: Plan, demand: Demand, summary: dict[str, Any], gpus: int) -> list[str]:
    costs = plan.pools[0].costs
    tokens = demand.tokens_per_step(costs.drafts)
    notes = [
        "* Estimates: a roofline fitted to one H200, with assumed links. Check with `latentserve bench`."
    ]
    if published := sorted({pool.layout.card.name for pool in plan.pools if not pool.layout.card.measured}):
        notes.append(f"The speeds of {', '.join(published)} are published peaks, not measurements.")
    if any(pool.stages > 1 for pool in plan.pools):
        notes.append(
            "A pipeline's step is its slowest stage's, with every stage busy. None has been timed: "
            "--max-pipeline-stages 1 plans without."
        )
    if costs.drafts:
        notes.append(f"A decode step gives {tokens:.2f} tokens a request, if --draft-acceptance holds.")
    elif costs.spec.has_dspark:
        notes.append("The model's draft layers are DSpark, so it is served without drafts.")
    elif costs.spec.draft_layers:
        notes.append("The model has an MTP layer. Add --speculative-config to plan with drafts.")
    if summary["limited_by"] == "both":
        quick = " that is as quick to the first token" if demand.first_token < math.inf else ""
        notes.append(
            f"There is room for only one copy of the model{quick}, so it does both prefill and decode."
        )
    if any(pool.role != "prefill" and pool.step.seconds > demand.token_gap * tokens for pool in plan.pools):
        notes.append("Even one request at a time misses --token-gap-slo.")
    if summary["first_token_ms"] > 1000 * demand.first_token:
        notes.append("No layout meets --first-token-slo. This one comes closest.")
    if demand.first_token == math.inf and summary["longest_first_token_ms"] > NOTABLE_FIRST_TOKEN_MS:
        notes.append(
            "Long prompts are slow here. If you serve them, set --first-token-slo and --first-token-len."
        )
    if summary["handoff_gbit"] * GBIT > demand.network:
        notes.append("Hand-offs need more than one host's network, and may be the limit.")
    if (gateways := summary["gateway_processes"]) > 1:
        notes.append(f"To keep up with decode at full load, the gateway needs --api-server-count {gateways}.")
    if unused := gpus - sum(pool.copies * pool.gpus for pool in plan.pools):
        notes.append(f"{unused} GPU(s) stay unused.")
    return notes


def _cache_notes(plan: Plan, demand: Demand, summary: dict[str, Any]) -> list[str]:
    if not demand.prefix_share:
        return []
    if not demand.recurring(demand.input_len):
        return [
            f"--prefix-share of --input-len is less than a page of {PAGE_SIZE} tokens, so nothing is hit."
        ]
    notes = ["Hits are at the fleet's rate, if every conversation returns to its workers."]
    if pinned := max(summary["pinned_gib"].values()):
        notes.append(f"Host caches pin up to {pinned:,.0f} GiB on a host.")
    for pool in plan.pools:
        if (misses := 1 - pool.tiers(plan.load(pool)).hits) > NOTABLE_MISSES:
            remedy = "More --host-memory" if demand.host_memory else "A host cache (--host-memory)"
            notes.append(
                f"{misses:.0%} of conversations return after the {pool.layout.card.name} pool ({pool.role}) "
                f"has lost their prefix. {remedy} would keep it longer."
            )
    return notes


def show(summary: dict[str, Any]) -> None:
    with_hits = summary["first_token_ms_with_hits"]
    table = Table("For each deployment", box=box.SIMPLE_HEAD, pad_edge=False)
    for pool in summary["pools"]:
        table.add_column(pool["role"], justify="right")
    for key, (label, layout) in (_ROWS | _CACHE_ROWS if with_hits else _ROWS).items():
        table.add_row(label, *(layout.format(pool[key]) for pool in summary["pools"]))
    Console(width=120).print(table)
    print(_FLEET_LINES.format(**summary))
    if with_hits:
        times = (
            f"{with_hits[key]:,.0f} ms {label}" for key, label in _HIT_LABELS.items() if key in with_hits
        )
        print(f"First token with hits*: {', '.join(times)}.")
    left = summary["requests_per_second_without_host"]
    worst = min(left, key=left.__getitem__)
    print(f"After losing a host*: at least {left[worst]:,.2f} requests/s, which is without {worst}.\n")
    print(*summary["notes"], sep="\n")
