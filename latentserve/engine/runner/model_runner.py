"""Runs batches on one rank's device. Nothing here waits for it, except swapping and grammars."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentserve.config.model_spec import ModelSpec
from latentserve.engine.kv_cache.pool import Pool
from latentserve.engine.limits import Limits
from latentserve.engine.runner.copies import download, mark, upload
from latentserve.engine.runner.expert_counts import ExpertCounts
from latentserve.engine.runner.graphs import Graphs, decode_sizes, new_pool, step_stream
from latentserve.engine.runner.layout import PlacedChunk, StepLayout
from latentserve.engine.runner.layout_rules import LayoutRules
from latentserve.engine.runner.metadata import TokenInputs
from latentserve.engine.runner.monitor import StepMonitor
from latentserve.engine.runner.piecewise import PiecewiseGraphs
from latentserve.engine.runner.profiler import StepProfiler
from latentserve.engine.runner.request_slots import RequestSlots
from latentserve.engine.runner.windowed_metadata import metadata_builder
from latentserve.engine.sampling import penalties
from latentserve.engine.sampling.drafter import Drafter
from latentserve.engine.sampling.grammar import Grammars
from latentserve.engine.sampling.output import PendingOutput, SamplerOutput
from latentserve.engine.sampling.sampler import Sampler
from latentserve.engine.scheduler.batch import Batch
from latentserve.models.interface import Model
from latentserve.models.load import ModelOptions

SCORED_AT_ONCE = 128
"""Prompt positions whose logits are in memory together."""

OnWritten = Callable[[int, torch.cuda.Event | None], None]
"""Called with n and an event, after which planes[:n] hold a step's chunks."""


class StepSize(NamedTuple):
    """Attention groups meet in the experts, so each pads its step to the largest of each of these."""

    num_decodes: int
    num_tokens: int
    has_chunks: bool


class ModelRunner:
    idle_wait: float | None = None

    def __init__(
        self, model: Model, spec: ModelSpec, options: ModelOptions, limits: Limits, grammars: Grammars
    ) -> None:
        self.limits = limits
        self.device = options.device
        self.vocab_size = spec.vocab_size
        self.pool = Pool(model.planes, limits, self.device)
        layer = model.attention_layers[0]
        most_heads = options.ranks.share_size(spec.heads)
        self.rules = LayoutRules.on(
            options.target, limits.queries, layer.top_k, most_heads, layer.expanded_width > 0
        )
        self.progress: Callable[[], None] = lambda: None  # called for each layer that a grammar waits for
        self._model = model
        self._ranks = options.ranks
        self.grammars = grammars
        self._slots = RequestSlots(limits, self.device)
        self._builder = metadata_builder(model, self._slots, self.pool.planes)
        self._sampler = Sampler(options.target, self._slots, limits, spec.vocab_size, options.dtype)
        states = model.new_states(limits.max_num_seqs * limits.queries)
        self._drafter = Drafter(model, self._builder, self._slots, self._sampler, states)
        self._piecewise: PiecewiseGraphs | None = None
        timer = options.ranks.timer
        self._decode_graphs = Graphs(timer)
        self._sample_graphs = Graphs()
        self._draft_graphs = Graphs(timer)
        self._propose_graphs = Graphs(timer)
        self._previous = PendingOutput()
        self.last_size = StepSize(0, 0, False)
        self.monitor = StepMonitor(StepProfiler(self.device), ExpertCounts(model.expert_layers), timer)

    @torch.no_grad()
    def capture_graphs(self, select: Callable[[list[int]], list[int]] = list) -> None:
        """`select` chooses among the sizes of each set of graphs."""
        pool = new_pool()
        sizes = select(decode_sizes(self.limits.max_num_seqs))
        self._piecewise = PiecewiseGraphs(self._model, self._builder, self.limits, self._ranks.timer)
        self._piecewise.capture(pool, select)
        self._sampler.load([], [])
        self._decode_graphs.capture(self._forward_decodes, sizes, pool)
        self._capture_sampling(sizes, pool)

    def _capture_sampling(self, sizes: list[int], pool: tuple[int, int]) -> None:
        self._sample_graphs.capture(self._sampler.sample, sizes, pool)
        if self.limits.drafts:
            self._draft_graphs.capture(self._drafter.run_layer, sizes, pool)
            self._propose_graphs.capture(self._drafter.propose, sizes, pool)

    def size_of(self, batch: Batch) -> StepSize:
        return StepSize(len(batch.decodes), StepLayout.of(batch, self.rules).num_tokens, bool(batch.chunks))

    def launch(self, batch: Batch, written: OnWritten) -> PendingOutput | None:
        if not batch:
            self.monitor.idle()
            self.monitor.experts.refresh(min_age=0)  # a single rank may now sleep until the next request
            return None
        self.monitor.profiler.agreed = self.monitor.profiler.requested
        return self.run(batch, self.size_of(batch), written)

    def leave(self) -> None:
        """A single rank has nobody to wait for."""

    @torch.no_grad()
    def run(self, batch: Batch, size: StepSize, written: OnWritten) -> PendingOutput:
        """Queue `batch`, padded to `size`."""
        with step_stream(self.device):
            return self._run(batch, size, written)

    def _run(self, batch: Batch, size: StepSize, written: OnWritten) -> PendingOutput:
        self.last_size = size
        if size.num_tokens and self.monitor.begin_step():
            size = size._replace(has_chunks=True)  # a full graph would not show a profile its layers
        self._update_state(batch)
        output = PendingOutput()
        if size.has_chunks:
            self._run_ragged(batch, size, output, partial(self._after_layer, output, written))
        elif size.num_decodes:
            self._run_decodes(batch.decodes, self._decode_graphs.padded(size.num_decodes), output)
        if size.num_decodes and self.limits.drafts:
            self._propose(size.num_decodes)
        self._mark(output)
        self._advance_grammars()
        self._previous = output
        if size.num_tokens:
            num_tokens = len(batch.decodes) * self.limits.queries + batch.num_prompt_tokens
            self.monitor.end_launch(output, num_tokens, self._num_padded_tokens(size))
        return output

    def _propose(self, num_decodes: int) -> None:
        self._propose_graphs.run(self._drafter.propose, self._propose_graphs.padded(num_decodes))

    def _num_padded_tokens(self, size: StepSize) -> int:
        if not size.has_chunks:
            return self._decode_graphs.padded(size.num_decodes) * self.limits.queries
        return self._piecewise.stretches.padded(size.num_tokens) if self._piecewise else size.num_tokens

    def _update_state(self, batch: Batch) -> None:
        if batch.swap_out:
            self.pool.swap_out(batch.swap_out)
        if batch.swap_in:
            self.pool.swap_in(batch.swap_in)
        if batch.landed and self._ranks.tensor_group:
            self.pool.broadcast(batch.landed, self._ranks.tensor_group)
        for request in batch.new_requests:
            self._slots.fill(request)
            self.grammars.fill(request)
        if batch.new_pages:
            self._slots.add_pages(batch.new_pages)
        self._slots.count_decodes(batch.decodes)

    def _run_decodes(self, decodes: list[int], size: int, output: PendingOutput) -> None:
        """With no chunk, the forward pass is one graph."""
        self._sampler.load(decodes, [])
        drafts = self._download_drafts(decodes)
        self._decode_graphs.run(self._forward_decodes, size)
        self._sample(size, drafts, output)
        if self.limits.drafts:
            self._draft_graphs.run(self._drafter.run_layer, size)

    def _forward_decodes(self, size: int) -> None:
        positions = self._sampler.input_positions(size)
        hidden = self._model.forward(self._builder.decode_step(self._sampler.request_slots[:size], positions))
        self._sampler.set_logits(self._model.logits(hidden), positions)
        if self.limits.drafts:
            self._drafter.states[: len(hidden)] = hidden

    def _run_ragged(
        self, batch: Batch, size: StepSize, output: PendingOutput, written: Callable[[int], None]
    ) -> None:
        layout = StepLayout.of(batch, self.rules)
        ending = [placed for placed in layout.chunks if placed.chunk.samples]
        self._sampler.load(batch.decodes, [chunk.slot for chunk, _ in ending])
        drafts = self._download_drafts(batch.decodes)
        inputs, hidden = self._forward_ragged(layout, size, written)
        output.scores += self._score_prompts(layout, hidden)
        if batch.decodes or ending:
            count = self._sample_graphs.padded(len(batch.decodes) + len(ending))
            logits = self._model.logits(hidden[self._sampled_rows(layout, ending, count)])
            self._sampler.set_logits(logits, self._sampler.input_positions(count))
            self._sample(count, drafts, output)
        if self.limits.drafts:  # after sampling, since each sequence's last draft row needs its new token
            shifted = TokenInputs(*inputs)._replace(positions=inputs[1] + 1)
            step = self._builder.eager_step(layout.shifted(), shifted, written, skip=1)
            states = self._model.draft(step, hidden)
            self._drafter.states[: layout.num_decode_tokens] = states[: layout.num_decode_tokens]

    def _forward_ragged(
        self, layout: StepLayout, size: StepSize, written: Callable[[int], None]
    ) -> tuple[Tensor, Tensor]:
        """The rows of `TokenInputs`, and the model's states."""
        if self._piecewise and self._piecewise.stretches.holds(size.num_tokens):
            inputs = self._builder.upload_inputs(layout, self._piecewise.stretches.padded(size.num_tokens))
            return inputs, self._piecewise.forward(layout, inputs, written)
        inputs = self._builder.upload_inputs(layout, size.num_tokens)
        return inputs, self._model.forward(self._builder.eager_step(layout, TokenInputs(*inputs), written))

    def _sampled_rows(self, layout: StepLayout, ending: list[PlacedChunk], count: int) -> Tensor:
        """The step's token for each of the sampler's rows."""
        rows = np.zeros((count, layout.queries), np.int64)
        rows.flat[: layout.num_decode_tokens] = np.arange(layout.num_decode_tokens)
        for index, (_, tokens) in enumerate(ending, len(layout.decodes)):
            rows[index] = tokens.stop - 1
        return upload(rows.flatten(), self.device, np.int64)

    def _score_prompts(self, layout: StepLayout, hidden: Tensor) -> Iterator[SamplerOutput]:
        """The log-probability of each prompt token that follows one of the step's, where it is asked for."""
        for chunk, tokens in layout.chunks:
            if not chunk.scores:
                continue
            end = chunk.end if chunk.samples else chunk.end + 1
            following = self._slots.tokens[chunk.slot, chunk.start + 1 : end]
            states = hidden[tokens][: len(following)]
            for first in range(0, len(following), SCORED_AT_ONCE):
                part = slice(first, first + SCORED_AT_ONCE)
                yield self._sampler.score(
                    chunk.slot, following[part].clone(), self._model.logits(states[part])
                )

    def _download_drafts(self, decodes: list[int]) -> Callable[[], list[list[int]]]:
        """A reader of each decode's drafts, if a grammar needs them. It does not wait for this step."""
        if not self.limits.drafts or not self.grammars.hold(decodes):
            return list
        drafts = download(self._sampler.drafts(len(decodes)))
        copied = mark(self.device)

        def read() -> list[list[int]]:
            if copied:
                copied.synchronize()
            return drafts.tolist()

        return read

    def _sample(self, size: int, drafts: Callable[[], list[list[int]]], output: PendingOutput) -> None:
        sampler = self._sampler
        request_slots = sampler.row_slots[:: self.limits.queries]
        penalties.adjust(sampler.logits, sampler.row_slots, sampler.positions, self._slots)
        self._advance_grammars()
        if self.grammars.hold(request_slots):
            output.matchers = self.grammars.mask(
                sampler.logits, request_slots, self.limits.queries, drafts(), self._ranks.tensor_group
            )
        self._sample_graphs.run(sampler.sample, size)
        if request_slots:
            output.tokens.append(sampler.output())

    def _after_layer(self, output: PendingOutput, written: OnWritten, num_planes: int) -> None:
        written(num_planes, self._mark(output))

    def _mark(self, output: PendingOutput) -> torch.cuda.Event | None:
        if event := mark(self.device):
            output.events.append(event)
        return event

    def _advance_grammars(self) -> None:
        """A mask depends on the last step's tokens. The wait overlaps this step's forward pass."""
        if self._previous.matchers:
            self._previous.collect(self.progress)
