"""Time a model's forward passes on one GPU, without the engine, and show where the time goes.

    python -m benchmarks.model_passes benchmarks/shapes/deepseek-v2-lite --decode 1x1024 --prefill 8192
    python -m benchmarks.model_passes benchmarks/shapes/deepseek-v4-flash-tp4 --decode 1x8192 64x8192

Weights are dummy bf16 (or as the config quantises them) and pages FP8. Passes are replayed from CUDA graphs
as a worker's are, logits included. A decode's floor is the bytes that it must read, counting only the experts
that it picked, over the bandwidth of a plain read measured in the same run. A prefill is compared with the
time in which one of its kernels runs: the rest is launches.

DeepSeek-V4's sequences are up to 127 tokens short of the context, so that as many finish a compressor's block
in each step as would in a server.
"""

import argparse
import random
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from unittest import mock

import torch

from benchmarks.bare_model import BareModel
from benchmarks.model_caches import Attention, bytes_read, fill_cache
from latentserve.config.deepseek_v4 import HEAVY_RATIO
from latentserve.config.model_spec import read_spec
from latentserve.engine.kv_cache.pool import cache_specs
from latentserve.engine.runner.graphs import new_pool, step_stream
from latentserve.engine.runner.layout import StepLayout
from latentserve.engine.runner.piecewise import PiecewiseGraphs
from latentserve.engine.scheduler.batch import Batch, Chunk
from latentserve.kernels.target import find_target
from latentserve.models import mlp
from latentserve.models.decoder import Decoder
from latentserve.models.deepseek_v4.decoder import DeepseekV4
from latentserve.models.load import ModelOptions, load_model, measure_model
from latentserve.models.loader import weight_bytes

CHUNK = 8192


@dataclass(frozen=True)
class Case:
    name: str
    run: Callable[[], object]
    floor_bytes: int = 0
    tokens: int = 0


class Bench:
    def __init__(
        self, folder: Path, device: torch.device, sizes: list[tuple[int, int]], kernels: str, *, draft: bool
    ) -> None:
        """For the given (sequences, context) sizes."""
        self.device = device
        self.spec = read_spec(folder)
        target = find_target(device, kernels)
        options = ModelOptions(device, torch.bfloat16, "fp8", target, 0, dummy=True, draft=draft)
        model = load_model(folder, self.spec, options).model
        assert isinstance(model, Decoder | DeepseekV4)
        self.page_tokens = cache_specs(model.planes)[0].page_tokens
        pages = max(batch * self._pages_each(context) for batch, context in sizes)
        batch, context = map(max, zip(*sizes, strict=True))
        self.model = model
        self.pages = random.sample(range(pages), pages)
        self.bare = BareModel(model, device, pages, context, batch)
        self.weights = {
            drafts: measure_model(folder, self.spec, replace(options, draft=drafts)).weight_bytes
            for drafts in {False, draft}
        }
        self.attentions: list[Attention] = []
        for attention in [*model.attention_layers, *([model.draft_layer.attention] if draft else [])]:
            assert isinstance(attention, Attention), "this benchmark takes MLA models and DeepSeek-V4"
            self.attentions.append(attention)
            fill_cache(attention, self.bare.planes)

    def _pages_each(self, context: int) -> int:
        return -(-(context + 1) // self.page_tokens)

    def _fill_slots(self, batch: int, context: int) -> None:
        width = self._pages_each(context)
        for slot in range(batch):
            tokens = random.choices(range(self.spec.vocab_size), k=context + 1)
            self.bare.fill(slot, tokens, self.pages[slot * width : (slot + 1) * width])

    @cached_property
    def _piecewise(self) -> PiecewiseGraphs:
        graphs = PiecewiseGraphs(self.model, self.bare.builder, self.bare.limits)
        graphs.capture(new_pool(), list)
        return graphs

    def prefill(self, tokens: int) -> Case:
        graphs = self._piecewise
        builder = self.bare.builder
        self._fill_slots(1, self.bare.limits.max_model_len)  # every prefill case reads this slot
        chunks = [Chunk(0, start, min(tokens, start + CHUNK)) for start in range(0, tokens, CHUNK)]
        layouts = [StepLayout.of(Batch(chunks=[chunk]), self.bare.rules) for chunk in chunks]

        @step_stream(self.device)
        def run() -> None:
            for layout in layouts:
                inputs = builder.upload_inputs(layout, graphs.stretches.padded(layout.num_tokens))
                hidden = graphs.forward(layout, inputs, lambda num_planes: torch.cuda.Event().record())
                self.model.logits(hidden[: layout.num_tokens][-1:])

        return Case(f"prefill {tokens}", run, tokens=tokens)

    def decode(self, batch: int, context: int, *, draft: bool) -> Case:
        """With a draft, each sequence verifies two tokens and the MTP layer then runs on both."""
        model = self.model
        builder = self.bare.builder
        self._fill_slots(batch, context)
        period = min(HEAVY_RATIO, context - draft) if isinstance(model, DeepseekV4) else 1
        lengths = [context - (slot + 1) % period for slot in range(batch)]
        slots = torch.arange(batch, device=self.device)[:, None]
        positions = torch.tensor([range(end - 1 - draft, end) for end in lengths], device=self.device)
        step, draft_step = (builder.decode_step(slots, positions + skip, skip) for skip in (0, 1))

        def run() -> torch.Tensor:
            hidden = model.forward(step)
            logits = model.logits(hidden)
            return model.draft_logits(model.draft(draft_step, hidden)[1::2].contiguous()) if draft else logits

        attentions = self.attentions[: self.spec.layers + draft]
        cache = sum(bytes_read(attention, length) for attention in attentions for length in lengths)
        name = f"decode {batch} x {context}{' with a draft' * draft}"
        return Case(name, run, self._weights_read(run, draft) + cache)

    def _weights_read(self, run: Callable[[], object], draft: bool) -> int:
        """Tables of which a token reads one row count for nothing."""
        with (
            mock.patch.object(mlp, "expert_mlp", wraps=mlp.expert_mlp) as calls,
            mock.patch.object(mlp, "Given", wraps=mlp.Given) as lookups,
        ):
            run()
        embedding = self.model.embedding
        tables = {attention.rope_table for attention in self.attentions[: self.spec.layers + draft]}
        tables |= {call.args[0] for call in lookups.call_args_list}
        tables |= set() if self.spec.tied_embeddings else {embedding.weight}
        total = self.weights[draft] + draft * weight_bytes(embedding.head.weight)
        total -= sum(table.nbytes for table in tables)
        for _, _, gate_up, down, picks, _ in (call.args for call in calls.call_args_list):
            unused = 1 - len(picks[picks >= 0].unique()) / down.shape[0]
            total -= round(unused * (weight_bytes(gate_up) + weight_bytes(down)))
        return total


def captured(case: Case) -> Case:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        case.run()
    # The default argument keeps alive the tensors that the graph reads.
    return replace(case, run=lambda _=case: graph.replay())


def milliseconds(run: Callable[[], object], repeats: int) -> float:
    run()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    events[0].record()
    for event in events[1:]:
        run()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))


def kernel_times(run: Callable[[], object]) -> dict[str, list[float]]:
    """Each launch's ms, by name. A kernel that starts early is timed from the end of the one before it."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    launches = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    times = defaultdict(list)
    ended = 0.0
    for launch in sorted(launches, key=lambda event: event.time_range.end):
        times[launch.name].append((launch.time_range.end - max(ended, launch.time_range.start)) / 1e3)
        ended = launch.time_range.end
    return times


def report(cases: list[Case], kernels: int) -> None:
    data = torch.ones(1 << 29, device="cuda")
    bandwidth = data.nbytes / milliseconds(data.sum, 10)
    print(f"{torch.cuda.get_device_name()}, reading {bandwidth / 1e6:.0f} GB/s")
    # All before the first profile, which slows every later launch.
    times = [milliseconds(case.run, 5 if case.tokens else 15) for case in cases]
    for case, time in zip(cases, times, strict=True):
        profiled = sorted(kernel_times(case.run).items(), key=lambda kernel: -sum(kernel[1]))
        if case.tokens:
            busy = sum(sum(launches) for _, launches in profiled)
            rate = f"{1e3 * case.tokens / time:,.0f} tokens/s"
            print(f"{case.name}: {time:.1f} ms, {time / busy:.2f} x its kernels' {busy:.1f} ms, {rate}")
        else:
            floor = case.floor_bytes / bandwidth
            print(f"{case.name}: {time:.2f} ms, {time / floor:.2f} x its floor of {floor:.2f} ms")
        for name, launches in profiled[:kernels]:
            print(f"  {sum(launches):8.3f} ms {len(launches):4} x {name[:60]}")


def main() -> None:
    def batch_by_context(text: str) -> tuple[int, int]:
        batch, context = map(int, text.split("x"))
        return batch, context

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path, help="folder with a config.json")
    parser.add_argument("--decode", type=batch_by_context, nargs="*", default=[], metavar="BATCHxCONTEXT")
    parser.add_argument("--prefill", type=int, nargs="*", default=[], metavar="TOKENS")
    parser.add_argument("--draft", action="store_true", help="also decode with one MTP draft")
    parser.add_argument("--kernels", default="auto", help="auto, portable, or a variant such as sm_80")
    parser.add_argument("--profile", type=int, default=0, metavar="N", help="list the N slowest kernels")
    args = parser.parse_args()
    if not torch.cuda.is_available() or not args.decode + args.prefill:
        parser.error("this needs a CUDA device, and --decode or --prefill")
    sizes = args.decode + [(1, tokens) for tokens in args.prefill]
    bench = Bench(args.model, torch.device("cuda"), sizes, args.kernels, draft=args.draft)
    drafts = sorted({False, args.draft})
    decodes = (captured(bench.decode(*size, draft=draft)) for size in args.decode for draft in drafts)
    report([*decodes, *map(bench.prefill, args.prefill)], args.profile)


if __name__ == "__main__":
    main()
