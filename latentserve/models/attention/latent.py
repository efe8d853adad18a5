"""Multi-head latent attention, dense or token-sparse.

A token's keys and values are linear in its latent, so attention can run two ways. Expanding every
row into heads needs the least arithmetic for many queries. Absorbing the expansion into the query and
the output reads rows in place, which suits few queries, and a few picks from a long context.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from latentserve.config.layer_specs import LatentSpec
from latentserve.core.block_hash import PAGE_SIZE
from latentserve.kernels.activations import Activations
from latentserve.kernels.attention import dense_decode, plan_decode, sparse_attention
from latentserve.kernels.branches import in_parallel
from latentserve.kernels.heads import project_heads
from latentserve.kernels.indexer import HeadWeights
from latentserve.kernels.layout import RowLayout
from latentserve.kernels.linear import partial_sums
from latentserve.kernels.norms import rms_norm
from latentserve.kernels.prefill import attend_masked
from latentserve.kernels.rope import rotate_and_write
from latentserve.kernels.rows import read_rows
from latentserve.models.attention.expanded import attend_expanded
from latentserve.models.attention.indexer import Indexer
from latentserve.models.attention.metadata import AttentionRange, LongContext, Masked, Paged, Ragged, Sparse
from latentserve.models.formats.floats import Plain
from latentserve.models.formats.parts import part
from latentserve.models.interface import Plane, Queries, Step
from latentserve.models.loader import Loader, Projections
from latentserve.models.ranks import cut

LATENT_EPS = 1e-6
"""Of the two latent norms, whatever the config says of the others."""


class LatentAttention:
    """An `interface.Attention`."""

    def __init__(
        self, loader: Loader, layer: int, plane: int, storage: torch.dtype, rope_table: Tensor
    ) -> None:
        spec = loader.spec
        name = f"model.layers.{layer}.self_attn"
        assert isinstance(spec.attention, LatentSpec)
        self.widths = spec.attention
        self.target = loader.target
        self.ranks = loader.ranks
        self.dtype = loader.dtype
        self.rope_table = rope_table
        self.scale = spec.softmax_scale
        self.layout = RowLayout(self.widths.latent, spec.rope.width, storage)
        self.first_plane = plane
        self.planes = [Plane(f"rows.{layer}", PAGE_SIZE * self.layout.row_bytes)]
        self.top_k = spec.indexer.top_k if spec.indexer else 0
        self.indexer = None
        if spec.indexer and layer not in spec.indexer.shared_layers:
            self.indexer = Indexer(loader, f"{name}.indexer", plane + 1, storage, rope_table)
            self.planes.append(Plane(f"keys.{layer}", PAGE_SIZE * self.indexer.layout.key_bytes))
        own_heads = cut(spec.heads, self.ranks.tensor_rank, self.ranks.tensor_size)
        self.heads = len(own_heads)
        self.key_width = self.widths.nope + spec.rope.width
        self.expanded_width = self.heads * (self.key_width + self.widths.value)
        self._load(loader, name, own_heads)

    def _load(self, loader: Loader, name: str, own_heads: range) -> None:
        def by_head(width: int) -> range:
            return range(own_heads.start * width, own_heads.stop * width)

        widths = self.widths
        key = self.key_width
        hidden = loader.spec.hidden_size
        heads = loader.spec.heads
        if widths.query_rank:
            inputs = [part(f"{name}.q_a_proj", widths.query_rank, hidden)]
            self.query_norm = loader.vector(f"{name}.q_a_layernorm.weight", widths.query_rank)
            query = part(f"{name}.q_b_proj", heads * key, widths.query_rank, by_head(key))
            if self.indexer:
                self.both_queries = Projections(loader, self.indexer.query_part, query, separable=True)
                self.indexer.query, self.query = self.both_queries.apart
            else:
                self.query = loader.linear(query)
        else:
            inputs = [part(f"{name}.q_proj", heads * key, hidden, by_head(key))]
        inputs.append(part(f"{name}.kv_a_proj_with_mqa", widths.latent + self.layout.rope, hidden))
        self.index_weights = None
        if self.indexer:
            # In this order, FP8 blocks line up: only the latent's projection ends in a partial one.
            inputs = [inputs[0], self.indexer.key_part, inputs[1], self.indexer.weights_part]
            if loader.format(inputs[-2]) != loader.format(inputs[-1]) == Plain(self.dtype):
                self.index_weights = loader.plain(inputs.pop())  # it can share no launch with the others
        self.inputs = Projections(loader, *inputs)
        self.latent_norm = loader.vector(f"{name}.kv_a_layernorm.weight", widths.latent)
        both = widths.nope + widths.value
        expansion = loader.plain(part(f"{name}.kv_b_proj", heads * both, widths.latent, by_head(both)))
        self.to_keys, to_values = expansion.view(self.heads, both, -1).split([widths.nope, widths.value], 1)
        self.to_values = to_values.transpose(1, 2)
        self.output = loader.linear(
            part(f"{name}.o_proj", hidden, heads * widths.value, columns=by_head(widths.value)),
            out_dtype=loader.residual_dtype,
        )

    def __call__(self, x: Activations, step: Step) -> Tensor:
        out = step.attend(self, self._project(x, step))
        return self.ranks.all_reduce(self.output(out.flatten(1)))

    def _project(self, x: Activations, step: Step) -> Queries:
        """Also writes the tokens' rows and index keys to the cache."""
        index_weights = index_q = unsummed = None
        if self.index_weights is not None:
            query_latent, index_key, kv = self.inputs(x)
            index_weights = self._new(len(x), len(self.index_weights))
            unsummed = HeadWeights(partial_sums(self.target, x, self.index_weights), index_weights)
        elif self.indexer:
            query_latent, index_key, kv, index_weights = self.inputs(x)
        else:
            query_latent, kv = self.inputs(x)
        q = query_latent
        if self.widths.query_rank:
            normed = rms_norm(self.target, q, self.query_norm, LATENT_EPS, reader=self.query.weight)
            query_latent = normed.values
            if self.indexer and step.is_all_paged:
                index_q, q = self.both_queries(normed)
                index_q = index_q.unflatten(1, (self.indexer.spec.heads, -1))
            else:
                q = self.query(normed)
        q = q.unflatten(1, (self.heads, -1))
        absorbed = self._new_absorbed(len(x)) if step.is_all_paged else None  # saves a decode step a copy
        rotated = (q if absorbed is None else absorbed)[..., -self.layout.rope :]
        rotate_and_write(
            self.target, q[..., self.widths.nope :], rotated, kv, self.latent_norm, LATENT_EPS,
            step.positions, self.rope_table, self._rows(step.planes), self.layout, step.slot_mapping,
        )  # fmt: skip
        if self.indexer:
            self.indexer.write(index_key, step, index_q, unsummed)
        return Queries(q, query_latent if self.indexer else None, index_weights, absorbed, index_q)

    def attend(self, queries: Queries, tokens: AttentionRange, planes: Sequence[Tensor], out: Tensor) -> None:
        rows = self._rows(planes)
        if isinstance(tokens, Ragged | LongContext):
            attend_expanded(self.target, queries.q, tokens, partial(self._expand, rows), self.scale, out)
            return
        assert isinstance(tokens, Paged | Sparse)
        if isinstance(tokens, Masked):
            if self.indexer:
                tokens.picks = self.indexer.pick(queries, tokens, planes)
            self._attend_masked(queries.q[tokens.tokens], tokens, rows, out[tokens.tokens])
            return
        absorb = partial(self._absorb, queries, tokens.tokens)
        if self.indexer:
            tokens.picks, query = in_parallel(partial(self.indexer.pick, queries, tokens, planes), absorb)
        else:
            query = absorb()
        if tokens.picks is not None:
            mixed, _ = sparse_attention(self.target, query, rows, self.layout, tokens.picks, self.scale)
        else:
            assert isinstance(tokens, Paged) and tokens.plan is not None
            mixed, _ = dense_decode(
                self.target, query.unflatten(0, (-1, tokens.queries)), rows, self.layout,
                tokens.block_table, tokens.lengths, tokens.plan, self.scale, skip=tokens.skip,
            )  # fmt: skip
            mixed = mixed.flatten(0, 1)
        project_heads(self.target, mixed, self.to_values, out[tokens.tokens])

    def _attend_masked(self, q: Tensor, masked: Masked, rows: Tensor, out: Tensor) -> None:
        assert masked.picks is not None
        latent, rope = read_rows(self.target, rows, self.layout, masked.context_slots, self.dtype)
        turns = -(-len(latent) // masked.piece)
        at_once = -(-self.heads // turns)
        for heads in (slice(first, first + at_once) for first in range(0, self.heads, at_once)):
            keys, values = self._expand_heads(latent, rope, heads)
            attend_masked(self.target, q[:, heads], keys, values, masked.picks, self.scale, out[:, heads])
            del keys, values  # or two sets would be alive at once

    def _absorb(self, queries: Queries, tokens: slice) -> Tensor:
        nope, rope = queries.q[tokens].split([self.widths.nope, self.layout.rope], -1)
        if (absorbed := queries.absorbed) is None:
            absorbed = self._new_absorbed(len(nope))
            absorbed[..., self.widths.latent :] = rope
        project_heads(self.target, nope, self.to_keys, absorbed[..., : self.widths.latent])
        return absorbed

    def _expand(self, rows: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        return self._expand_heads(*read_rows(self.target, rows, self.layout, slots, self.dtype), slice(None))

    def _expand_heads(self, latent: Tensor, rope: Tensor, heads: slice) -> tuple[Tensor, Tensor]:
        to_keys = self.to_keys[heads]
        to_values = self.to_values[heads]
        nope = self.widths.nope
        latents = latent.expand(len(to_keys), -1, -1)
        keys = self._new(len(latent), len(to_keys), self.key_width)
        values = self._new(len(latent), len(to_keys), self.widths.value)
        torch.bmm(latents, to_keys.transpose(1, 2), out=keys[..., :nope].transpose(0, 1))
        torch.bmm(latents, to_values, out=values.transpose(0, 1))
        keys[..., nope:] = rope[:, None]
        return keys, values

    def map_slots(self, slot_mapping: Tensor) -> Tensor:
        return slot_mapping

    def prepare(self, paged: Paged) -> Paged:
        if self.top_k:
            return paged
        plan = plan_decode(self.target, self.layout, self.dtype, self.heads, paged.queries, paged.lengths)
        return replace(paged, plan=plan)

    def new_queries(self, tokens: int) -> Queries:
        q = self._new(tokens, self.heads, self.key_width)
        if not self.indexer:
            return Queries(q)
        return Queries(
            q, self._new(tokens, self.widths.query_rank), self._new(tokens, self.indexer.spec.heads)
        )

    def new_output(self, tokens: int) -> Tensor:
        return self._new(tokens, self.heads, self.widths.value)

    def _new_absorbed(self, tokens: int) -> Tensor:
        return self._new(tokens, self.heads, self.widths.latent + self.layout.rope)

    def _new(self, *shape: int) -> Tensor:
        return self.rope_table.new_empty(shape, dtype=self.dtype)

    def _rows(self, planes: Sequence[Tensor]) -> Tensor:
        return planes[self.first_plane].view(-1, PAGE_SIZE, self.layout.row_bytes)
