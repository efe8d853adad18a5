"""Estimated step times: a roofline for each part of a step, plus its launches and collectives."""

import math
from dataclasses import dataclass
from functools import cached_property

from latentserve.config.layer_specs import CompressedSpec, LatentSpec
from latentserve.config.model_spec import ModelSpec
from latentserve.core.block_hash import PAGE_SIZE
from latentserve.engine.runner.layout_rules import EXPANSION_COST, LayoutRules
from latentserve.engine.scheduler.batch import Chunk
from latentserve.kernels.target import Backend, Target
from latentserve.models.ranks import Ranks
from latentserve.models.stages import stage_layers
from latentserve.plan.cards import Card
from latentserve.plan.memory import Memory
from latentserve.plan.work import Work


@dataclass(frozen=True)
class Fit:
    read: float  # the share of a card's bandwidth that a step reaches
    arithmetic: float  # and of its FLOP/s
    launch_seconds: float  # for each kernel, however little it does
    piece_seconds: float  # for each layer of a step with prompt chunks, which runs as piecewise graphs


# From `python -m benchmarks.plan_estimates --fit`, which also checks it on other shapes.
FIT = Fit(read=0.88, arithmetic=0.68, launch_seconds=2e-6, piece_seconds=60e-6)

# The dense-prefill cell of benchmarks/kernels.py reaches this on an H100, and a little more on an H200.
FLASH_EFFICIENCY = 0.9

# What one multiprocessor of an H200 does in the cells v4-16-prefill and fp4-experts-8192.
WINDOWED_ROWS = 32e6  # fetched a second by DeepSeek-V4's attention
FOUR_BIT_FLOPS = 3.1e12  # with weights that are turned into FP8 on the way

# Assumed: no collective across several GPUs has been measured.
LINK_EFFICIENCY = 0.7
COLLECTIVE_SECONDS = {"nvlink": 15e-6, "network": 50e-6}

ACTIVATION_BYTES = 2
FP8_BYTES = 1 + 4 / 128  # with a float32 scale for each 128 values
PICK_BYTES = 8  # an expert's index and its weight
SCORE_BYTES = 8  # an indexer's float32 score, written and read back for top-k
# Each of a layer's two norms reads two hidden states and writes two. What follows reads one and writes one.
STATES_MOVED = 12
STATES_MOVED_PER_STREAM = 16  # in their place: hyper-connections take as long, in the v4-streams-prefill cell
MOST_CHUNKS = 64  # of one prompt, that are costed. The others are taken to be like them


@dataclass(frozen=True)
class Layout:
    """One deployment, or one stage of a pipeline: `data` attention groups of `tensor` ranks each."""

    card: Card
    tensor: int
    data: int
    gpus_per_host: int
    network: float  # bytes a second of one host, in each direction

    @property
    def ranks(self) -> int:
        return self.tensor * self.data

    def link_speed(self, ranks: int) -> float:
        """Bytes a second that a ring of so many ranks carries."""
        spans_hosts = ranks > self.gpus_per_host
        return LINK_EFFICIENCY * (min(self.card.nvlink, self.network) if spans_hosts else self.card.nvlink)


@dataclass(frozen=True)
class Step:
    seconds: float
    network_bytes: float  # that each host sends for collectives


@dataclass(frozen=True)
class Costs:
    """Sizes are those of one rank, and `tokens` those of one attention group."""

    spec: ModelSpec
    layout: Layout
    memory: Memory
    drafts: int = 0  # a step
    fit: Fit = FIT

    def decode(self, batch: int, context: float) -> Step:
        """A step for `batch` requests, which verifies their drafts and proposes the next."""
        step = self._decode_pass(batch, 1 + self.drafts, context)
        if not self.drafts:
            return step
        # The draft layer runs once in that pass, and again for each further draft, as an average layer.
        again = self._decode_pass(batch, 1, context)
        share = (self.drafts - 1) / self._work.layers
        head = self._work.head_parameters
        heads = self.drafts * self._time(2 * head, 2 * batch * head)
        return Step(
            step.seconds + share * again.seconds + heads, step.network_bytes + share * again.network_bytes
        )

    def prefill(self, tokens: int, prompt: int, cached: int = 0) -> Step:
        """An average step of `tokens` tokens, from prompts of length `prompt` past their first `cached`."""
        starts = range(cached, prompt, tokens)
        stride = math.ceil(len(starts) / MOST_CHUNKS)
        chunks = [Chunk(0, start, min(prompt, start + tokens)) for start in starts[stride // 2 :: stride]]
        attention = sum(map(self._chunk_attention, chunks)) / sum(chunk.num_tokens for chunk in chunks)
        return self._step(tokens, tokens * attention + self._work.layers * self.fit.piece_seconds)

    def in_stages(self, step: Step, tokens: int, num_stages: int) -> Step:
        """The part of a whole model's step that its slowest pipeline stage takes, with its hidden states.

        Layers count alike, and sending is not hidden behind the next step.
        """
        if num_stages == 1:
            return step
        spec = self.spec
        layout = self.layout
        share = self.stage_share(num_stages)
        streams = spec.hyper_connections.streams if spec.hyper_connections else 1
        states = tokens * layout.data * streams * spec.hidden_size * ACTIVATION_BYTES
        spans_hosts = layout.ranks * num_stages > layout.gpus_per_host
        speed = LINK_EFFICIENCY * (layout.network if spans_hosts else layout.card.nvlink)
        seconds = COLLECTIVE_SECONDS["network" if spans_hosts else "nvlink"] + states / speed
        return Step(share * step.seconds + seconds, share * step.network_bytes + states * spans_hosts)

    def stage_share(self, num_stages: int) -> float:
        """Of the layers, in the stage that has most."""
        stages = (Ranks(stage=stage, num_stages=num_stages) for stage in range(num_stages))
        counts = [len(stage_layers(self.spec, ranks)) for ranks in stages]
        counts[-1] += min(1, self.drafts)
        return max(counts) / self._work.layers

    def collective_bytes(self) -> float:
        """That one rank sends for each token of its group."""
        return sum(sent for _, _, sent in self._collectives())

    def _decode_pass(self, batch: int, queries: int, context: float) -> Step:
        work = self._work
        tokens = batch * queries
        keys = work.keys(context)
        readers = tokens if self.spec.indexer else batch  # each query of a sparse model reads its own picks
        read = readers * keys * work.row_bytes(self.memory.page / PAGE_SIZE)
        attention = self._time(read, 2 * tokens * keys * work.head_values(absorbed=True))
        attention += self._head_traffic(tokens, absorbed=True)
        logits = self._time(0, 2 * tokens * work.head_parameters)
        scoring = self._scoring(tokens, context, key_bytes=batch * context * work.index_bytes)
        return self._step(tokens, attention + scoring + logits)

    def _chunk_attention(self, chunk: Chunk) -> float:
        """Seconds, in the way that the engine chooses for this chunk."""
        work = self._work
        rules = self._rules
        tokens = chunk.num_tokens
        context = (chunk.start + chunk.end) / 2
        if isinstance(self.spec.attention, CompressedSpec):
            rows = tokens * work.keys(context)
            fetching = rows * work.layers / (WINDOWED_ROWS * self.layout.card.multiprocessors)
            seconds = max(fetching, self._time(0, 2 * rows * work.head_values(absorbed=True)))
            return seconds + self._scoring(tokens / self.layout.tensor, context)
        # For one query and one key, in every head and layer.
        pair = 2 * work.head_values(absorbed=False) / (self.layout.card.bf16 * FLASH_EFFICIENCY)
        scoring = self._scoring(tokens / self.layout.tensor, context) if rules.is_sparse(chunk) else 0
        if rules.is_sparse(chunk) and not rules.is_masked(chunk):
            gathering = tokens * work.keys(context) * pair * rules.pick_cost / work.heads
            return scoring + gathering + self._head_traffic(tokens, absorbed=True)
        expanding = EXPANSION_COST * chunk.end if isinstance(self.spec.attention, LatentSpec) else 0
        return scoring + (tokens * context + expanding) * pair

    def _scoring(self, queries: float, context: float, key_bytes: float = 0) -> float:
        """The indexer's seconds."""
        work = self._work
        pairs = queries * context
        projection = self._time(0, 2 * queries * work.index_query_parameters, self._is_fp8)
        top_k = self._time(pairs * work.index_keys * SCORE_BYTES, 0)
        return projection + self._time(key_bytes, pairs * work.index_flops, fp8=True) + top_k

    def _head_traffic(self, tokens: int, absorbed: bool) -> float:
        """Seconds to write queries and attention's outputs, and to read them back."""
        return self._time(2 * ACTIVATION_BYTES * tokens * self._work.head_values(absorbed), 0)

    def _step(self, tokens: int, attention: float) -> Step:
        spec = self.spec
        work = self._work
        embedding = 0 if spec.tied_embeddings else 2 * work.head_parameters
        dense_bytes = self.memory.weights - self._routed_bytes - embedding
        seconds = attention + work.launches * self.fit.launch_seconds + self._routed_experts(tokens)
        seconds += self._time(dense_bytes, 2 * work.dense_parameters * tokens, self._is_fp8)
        states = STATES_MOVED
        if spec.hyper_connections:
            states = STATES_MOVED_PER_STREAM * spec.hyper_connections.streams
        seconds += self._time(states * work.layers * tokens * spec.hidden_size * ACTIVATION_BYTES, 0)
        seconds += self._head_traffic(tokens, absorbed=False)
        crossing = 0.0
        for size, count, sent in self._collectives():
            link = "network" if size > self.layout.gpus_per_host else "nvlink"
            seconds += count * COLLECTIVE_SECONDS[link] + tokens * sent / self.layout.link_speed(size)
            crossing += tokens * sent * (link == "network")  # a ring leaves each host once
        return Step(seconds, crossing)

    def _routed_experts(self, tokens: int) -> float:
        """Seconds. Each pick's result is written, and read back for the sum."""
        spec = self.spec
        layout = self.layout
        experts = self.spec.experts
        if not experts:
            return 0
        touched = 1 - (1 - experts.active / experts.count) ** (tokens * layout.data)
        picks = self._work.expert_layers * tokens * experts.active / layout.tensor
        flops = 2 * 3 * spec.hidden_size * experts.width * picks
        results = self._time(2 * picks * spec.hidden_size * ACTIVATION_BYTES, 0)
        seconds = self._time(self._routed_bytes * touched, flops, self._experts_take_fp8)
        if spec.quantisation and spec.quantisation.w4a8:
            seconds = max(seconds, flops / (FOUR_BIT_FLOPS * layout.card.multiprocessors))
        return seconds + results

    def _time(self, moved: float, flops: float, fp8: bool = False) -> float:
        card = self.layout.card
        arithmetic = (card.fp8 if fp8 else card.bf16) * self.fit.arithmetic
        return max(moved / (card.read * self.fit.read), flops / arithmetic)

    def _collectives(self) -> list[tuple[int, int, float]]:
        """(ranks, calls a step, bytes that a rank sends for each token), as rings."""
        tensor = self.layout.tensor
        data = self.layout.data
        ranks = self.layout.ranks
        state = ACTIVATION_BYTES * self.spec.hidden_size
        pooled = self._work.expert_layers if data > 1 else 0
        sums = 1 + 2 * self._work.layers - pooled
        in_group = (tensor, sums + pooled, (2 * sums + pooled) * state * (tensor - 1) / tensor)
        there_and_back = self._dispatch_bytes + state
        in_world = (ranks, 2 * pooled, pooled * data * there_and_back * (ranks - 1) / ranks)
        return [kind for kind in (in_group, in_world) if kind[0] > 1]

    @cached_property
    def _work(self) -> Work:
        return Work(self.spec, self.layout.tensor, has_draft_layer=self.drafts > 0)

    @cached_property
    def _rules(self) -> LayoutRules:
        target = Target(Backend.PORTABLE, multiprocessors=self.layout.card.multiprocessors)
        top_k = self.spec.indexer.top_k if self.spec.indexer else 0
        return LayoutRules.on(target, 1 + self.drafts, top_k, math.ceil(self._work.heads))

    @cached_property
    def _routed_bytes(self) -> float:
        spec = self.spec
        experts = self.spec.experts
        if not experts:
            return 0
        each = 2 if not spec.quantisation else 0.53 if spec.quantisation.has_4_bit_experts else 1
        parameters = 3 * spec.hidden_size * experts.width * experts.count * self._work.expert_layers
        return each * parameters / self.layout.ranks

    @property
    def _dispatch_bytes(self) -> float:
        """Of a token on its way to the experts, already routed."""
        in_fp8 = self._experts_take_fp8 and self.layout.card.has_fp8
        picks = self.spec.experts.active if self.spec.experts else 0
        return self.spec.hidden_size * (FP8_BYTES if in_fp8 else ACTIVATION_BYTES) + picks * PICK_BYTES

    @property
    def _is_fp8(self) -> bool:
        return self.spec.quantisation is not None and self.spec.quantisation.method == "fp8"

    @property
    def _experts_take_fp8(self) -> bool:
        quant = self.spec.quantisation
        return quant is not None and (quant.w4a8 is not None or not quant.has_4_bit_experts)
