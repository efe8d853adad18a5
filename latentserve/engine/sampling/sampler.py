"""Sampling on the device, for decodes and for the prompts that end in a step.

Each sequence has `queries` rows in every buffer: one for its last token, and one for each draft. A prompt
has no drafts yet, so only its first row counts. Penalties and masks change `logits` before `sample`.
"""

import numpy as np
import torch
from torch import Tensor

from latentserve.engine.limits import Limits
from latentserve.engine.runner.copies import upload_into
from latentserve.engine.runner.request_slots import RequestSlots
from latentserve.engine.sampling.output import SamplerOutput
from latentserve.kernels.sampling import sample, token_logprobs
from latentserve.kernels.target import Target


class Sampler:
    def __init__(
        self, target: Target, slots: RequestSlots, limits: Limits, vocab_size: int, dtype: torch.dtype
    ) -> None:
        self._target = target
        self._slots = slots
        self._queries = limits.queries
        device = slots.device
        rows = limits.max_num_seqs * limits.queries
        self._loaded = torch.full((2, limits.max_num_seqs, 1), slots.padding, device=device)
        self.request_slots, self.decode_slots = self._loaded  # the second has padding in place of prompts
        self._last_loaded: tuple[list[int], list[int]] = [], []
        self.row_slots: list[int] = []  # the request slot of each row that is not padding
        self.offsets = torch.arange(limits.queries, device=device)
        self.logits = torch.zeros(rows, vocab_size, device=device)
        self.positions = torch.zeros(rows, dtype=torch.int64, device=device)  # of the tokens to sample
        self.num_accepted = torch.zeros_like(self.request_slots)
        self._raw_logits = torch.zeros(rows, vocab_size, dtype=dtype, device=device)
        self._tokens = torch.zeros(rows, dtype=torch.int32, device=device)
        self._logprobs = torch.zeros(rows, device=device)

    def load(self, decodes: list[int], prompts: list[int]) -> None:
        """Most steps have the last one's rows, and so need not queue for the bus behind copies of pages."""
        if (decodes, prompts) == self._last_loaded:
            return
        self._last_loaded = decodes.copy(), prompts.copy()
        loaded = np.full(self._loaded.shape, self._slots.padding, np.int64)
        loaded[0, : len(decodes) + len(prompts), 0] = decodes + prompts
        loaded[1, : len(decodes), 0] = decodes
        upload_into(self._loaded, loaded)
        self.row_slots = [slot for slot in decodes + prompts for _ in range(self._queries)]

    def input_positions(self, size: int) -> Tensor:
        """[size, queries]: where each sequence's last token and its drafts are."""
        return self._slots.next_position[self.request_slots[:size]] + self.offsets

    def drafts(self, size: int) -> Tensor:
        return self._slots.tokens[self.request_slots[:size], self.input_positions(size)[:, 1:]]

    def set_logits(self, logits: Tensor, input_positions: Tensor) -> None:
        self._raw_logits[: len(logits)] = logits
        self.logits[: len(logits)] = logits
        torch.add(input_positions.flatten(), 1, out=self.positions[: len(logits)])

    def sample(self, size: int) -> None:
        """Sample every row, accept the drafts that equal the samples, and advance the slots."""
        slots = self._slots
        request_slots = self.request_slots[:size]
        rows = size * self._queries
        positions = self.positions[:rows].view(size, -1)
        tokens = self.draw(
            self.logits[:rows], request_slots.expand_as(positions).flatten(), positions.flatten()
        )
        self._logprobs[:rows] = token_logprobs(self._target, self._raw_logits[:rows], tokens)
        self._tokens[:rows] = tokens
        tokens = tokens.view(size, -1)
        last = positions
        if self._queries > 1:
            is_right = tokens[:, :-1] == slots.tokens[request_slots, positions[:, :-1]]
            is_right &= self.decode_slots[:size] != slots.padding
            accepted = torch.sum(is_right.cumprod(1), 1, keepdim=True, out=self.num_accepted[:size])
            self._tokens[:rows].view(size, -1).masked_fill_(self.offsets > accepted, -1)
            last = positions[:, :1] + accepted
        slots.tokens[request_slots, positions] = tokens
        slots.next_position[request_slots] = last * (request_slots != slots.padding)

    def draw(self, logits: Tensor, request_slots: Tensor, positions: Tensor) -> Tensor:
        """The int32 token for each (slot, position) [n], from logits [n, vocabulary]."""
        temperature, top_p, min_p = self._slots.floats.index_select(1, request_slots)
        top_k, seeds = self._slots.integers.index_select(1, request_slots)
        return sample(self._target, logits, temperature, top_k.int(), top_p, min_p, seeds, positions.int())

    def output(self) -> SamplerOutput:
        rows = len(self.row_slots)
        raw_logits = self._raw_logits[:rows]
        return self._output(self.row_slots, self._tokens[:rows], self._logprobs[:rows], raw_logits)

    def score(self, slot: int, tokens: Tensor, logits: Tensor) -> SamplerOutput:
        """The log-probabilities of given tokens of one request."""
        return self._output(
            [slot] * len(tokens), tokens, token_logprobs(self._target, logits, tokens), logits
        )

    def _output(
        self, row_slots: list[int], tokens: Tensor, logprobs: Tensor, logits: Tensor
    ) -> SamplerOutput:
        wanted = [self._slots.requests[slot].sampling.top_logprobs for slot in row_slots]
        return SamplerOutput(row_slots, tokens, logprobs, logits, wanted)
