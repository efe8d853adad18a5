"""Attention over a sliding window and, in most layers, over rows that each stand for a block of tokens.

A compressed-sparse layer (ratio 4) attends to its indexer's picks among them, and a heavily compressed one
(ratio 128) to them all. There is one way to attend, in place, for prompts and decodes alike.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from latentserve.config.deepseek_v4 import SPARSE_RATIO
from latentserve.config.layer_specs import CompressedSpec
from latentserve.kernels.activations import Activations
from latentserve.kernels.branches import in_parallel
from latentserve.kernels.linear import grouped_linear
from latentserve.kernels.norms import rms_norm
from latentserve.kernels.windowed import Rotation, Visible, attend, rotate_and_store
from latentserve.models.attention.metadata import AttentionRange, Paged, Windowed
from latentserve.models.deepseek_v4.cache import COMPRESSED, LayerCache
from latentserve.models.deepseek_v4.compressor import Compressor
from latentserve.models.deepseek_v4.indexer import Indexer
from latentserve.models.formats.parts import Part, part
from latentserve.models.interface import Queries, Step
from latentserve.models.loader import Loader, Projections
from latentserve.models.ranks import cut


class CompressedAttention:
    """An `interface.Attention`. Ranks divide the output's groups of heads."""

    expanded_width = 0

    def __init__(self, loader: Loader, name: str, layer: int, plane: int, storage: torch.dtype) -> None:
        spec = loader.spec.attention
        indexer = loader.spec.indexer
        assert isinstance(spec, CompressedSpec) and indexer is not None
        self.spec = spec
        self.top_k = indexer.top_k
        self.index_heads = indexer.heads
        self.target = loader.target
        self.ranks = loader.ranks
        self.dtype = loader.dtype
        self.scale = loader.spec.softmax_scale
        self.eps = loader.spec.norm_eps
        self.ratio = spec.ratios[layer] if layer < len(spec.ratios) else 0
        self.rope_table = loader.rope_table(spec.rope if self.ratio else loader.spec.rope)
        cache = LayerCache(spec, layer, plane, storage)
        self.first_plane = plane
        self.planes = cache.planes
        self.layout = cache.layout
        self.window = cache.add_rows("window", cache.window)
        self.compressor = self.indexer = None
        if self.ratio:
            self.compressed = cache.add_rows("rows", COMPRESSED, self.ratio)
            self.compressor = Compressor(loader, f"{name}.compressor", self.ratio, spec.width, cache, "row")
        if self.ratio == SPARSE_RATIO:
            self.indexer = Indexer(loader, f"{name}.indexer", spec.query_rank, cache, self.rope_table)
        self.compressor_inputs = Projections(loader, *self._compressor_parts(), out_dtype=torch.float32)
        self._load(loader, name, cut(spec.output_groups, self.ranks.tensor_rank, self.ranks.tensor_size))

    def _compressor_parts(self) -> list[Part | tuple[Part, ...]]:
        if not self.compressor:
            return []
        if not self.indexer:
            return [self.compressor.parts]
        return [self.compressor.parts, self.indexer.compressor.parts, self.indexer.weights_part]

    def _load(self, loader: Loader, name: str, groups: range) -> None:
        def by_group(size: int) -> range:
            return range(groups.start * size, groups.stop * size)

        spec = self.spec
        hidden = loader.spec.hidden_size
        all_heads = loader.spec.heads
        heads = by_group(all_heads // spec.output_groups)
        group_width = all_heads * spec.width // spec.output_groups
        rank = spec.output_rank
        all_ranks = spec.output_groups * spec.output_rank
        self.heads = len(heads)
        self.inputs = Projections(
            loader, part(f"{name}.wq_a", spec.query_rank, hidden), part(f"{name}.wkv", spec.width, hidden)
        )
        self.query_norm = loader.vector(f"{name}.q_norm.weight", spec.query_rank)
        self.row_norm = loader.vector(f"{name}.kv_norm.weight", spec.width)
        query = part(f"{name}.wq_b", all_heads * spec.width, spec.query_rank, by_group(group_width))
        if self.indexer:
            self.both_queries = Projections(loader, self.indexer.query_part, query, separable=True)
            self.indexer.query, self.query = self.both_queries.apart
        else:
            self.query = loader.linear(query)
        self.sinks = loader.vector(f"{name}.attn_sink", all_heads, torch.float32)[heads.start : heads.stop]
        self.group_outputs = loader.stack(
            [[part(f"{name}.wo_a", all_ranks, group_width, range(g * rank, (g + 1) * rank))] for g in groups]
        )
        self.output = loader.linear(
            part(f"{name}.wo_b", hidden, all_ranks, columns=by_group(rank)), out_dtype=loader.residual_dtype
        )

    def __call__(self, x: Activations, step: Step) -> Tensor:
        groups = step.attend(self, self._project(x, step)).view(len(x), -1, self.group_outputs.shape[2])
        return self.ranks.all_reduce(self.output(grouped_linear(self.target, groups, self.group_outputs)))

    def _project(self, x: Activations, step: Step) -> Queries:
        """Also writes all that the tokens add to the cache."""
        rotation = Rotation(step.positions, self.rope_table)
        query = partial(self._query, x, step, rotation)
        if not self.compressor:
            return query()
        # Their matmuls differ in output type, as `in_parallel` needs: the compressors' is float32.
        queries, head_weights = in_parallel(query, partial(self._compress, x, step, rotation))
        return queries._replace(index_weights=head_weights)

    def _query(self, x: Activations, step: Step, rotation: Rotation) -> Queries:
        """Also stores the tokens' rows in the window."""
        assert step.compression is not None
        latent, kv = self.inputs(x)
        normed = rms_norm(self.target, latent, self.query_norm, self.eps, reader=self.query.weight)
        if self.indexer and step.is_all_paged:
            index_q, projected = self.both_queries(normed)
            index_q = self.indexer.rotated(index_q, rotation)
            q = projected.new_empty(projected.shape)  # attention takes no strides
        else:
            index_q = None
            q = self.query(normed)
            projected = q
        projected, q = (each.unflatten(1, (self.heads, -1)) for each in (projected, q))
        window = self.window.of(step.planes)
        slots = step.compression.places.window_slots
        rotate_and_store(self.target, projected, q, kv, self.row_norm, self.eps, rotation, window, slots)
        return Queries(q, normed.values if self.indexer else None, index_q=index_q)

    def _compress(self, x: Activations, step: Step, rotation: Rotation) -> Tensor | None:
        """Stores compressed rows and index keys. Returns the indexer's head weights."""
        assert self.compressor is not None
        for_rows, *for_index = self.compressor_inputs(x)
        self.compressor(for_rows, step, rotation, self.compressed.of(step.planes))
        if not self.indexer:
            return None
        for_keys, head_weights = for_index
        self.indexer.write(for_keys, step, rotation)
        return head_weights

    def attend(self, queries: Queries, tokens: AttentionRange, planes: Sequence[Tensor], out: Tensor) -> None:
        assert isinstance(tokens, Windowed)
        compressed = None
        if self.ratio in tokens.all_slots:
            slots = tokens.all_slots[self.ratio]
            lengths = tokens.num_rows[self.ratio]
            compressed = Visible(self.compressed.of(planes), slots, lengths)
        elif self.indexer:
            picks = self.indexer.pick(queries, tokens, planes)
            compressed = Visible(self.compressed.of(planes), picks, tokens.num_rows[self.ratio])
        window = Visible(self.window.of(planes), tokens.window_slots)
        attend(
            self.target, queries.q[tokens.tokens], window, compressed, self.scale, out[tokens.tokens],
            sinks=self.sinks, unrotate=Rotation(tokens.positions, self.rope_table),
        )  # fmt: skip

    def map_slots(self, slot_mapping: Tensor) -> Tensor:
        return slot_mapping

    def prepare(self, paged: Paged) -> Paged:
        return paged

    def new_queries(self, tokens: int) -> Queries:
        head_weights = self.rope_table.new_empty(tokens, self.index_heads, dtype=torch.float32)
        return Queries(self.new_output(tokens), self._new(tokens, self.spec.query_rank), head_weights)

    def new_output(self, tokens: int) -> Tensor:
        return self._new(tokens, self.heads, self.spec.width)

    def _new(self, *shape: int) -> Tensor:
        return self.rope_table.new_empty(shape, dtype=self.dtype)
