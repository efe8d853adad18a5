"""DeepSeek-V4's workloads for `benchmarks/kernels.py`, in V4-Flash's geometry."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from benchmarks.kernels_cells import REFERENCE, Call, Work, normal, padded, shuffled, with_flash_mla
from latentserve.kernels import flash_mla, hyper_connections, windowed
from latentserve.kernels.target import Target
from latentserve.kernels.windowed import RowCache, SharedRowLayout, Visible

ROWS = SharedRowLayout(512, 64, torch.float8_e4m3fn)
CONTEXT = 8192
WINDOW = 128
PICKS = 512
STREAMS = 4
HIDDEN = 4096


def visible(batch: int, rows: int, rows_per_page: int, picks: int, queries: int) -> Visible:
    """Each sequence has `rows` on shuffled pages, and `queries` tokens. Fewer picks are in no order."""
    table = shuffled(batch, rows // rows_per_page)
    size = -(-ROWS.page_bytes(rows_per_page) // ROWS.value_bytes) * ROWS.value_bytes  # as FlashMLA pads pages
    cache = RowCache(torch.zeros(table.numel(), size, dtype=torch.uint8, device="cuda"), rows_per_page, ROWS)
    windowed.store_rows(REFERENCE, cache, shuffled(batch * rows), normal(batch * rows, ROWS.width))
    slots = (table[:, :, None] * rows_per_page + torch.arange(rows_per_page, device="cuda")).flatten(1).int()
    slots = slots.repeat_interleave(queries, 0)
    if picks < rows:
        slots = slots.gather(1, torch.rand(slots.shape, device="cuda").topk(picks).indices)
    return Visible(cache, slots)


def k_cache(cache: RowCache) -> Tensor:
    return cache.pages[:, : ROWS.page_bytes(cache.rows_per_page)].unflatten(1, (cache.rows_per_page, 1, -1))


def attention(batch: int, heads: int, ratio: int, queries: int = 1) -> Work:
    """One layer's attention: to the window, and to the picks or all of its compressed rows."""
    window = visible(batch, max(WINDOW, queries), 64, WINDOW, queries)
    compressed = visible(batch, CONTEXT // ratio, 256 // ratio, PICKS, queries)
    q = normal(batch * queries, heads, ROWS.width)
    sinks = normal(heads).float() + 4

    def on(target: Target, q: Tensor = q) -> Call:
        def call() -> Tensor:
            out = torch.empty_like(q)
            windowed.attend(target, q, window, compressed, ROWS.width**-0.5, out, sinks=sinks)
            return out

        return call

    def through(library: Any, q: Tensor) -> Call:
        call = partial(
            library.flash_mla_with_kvcache, q[:, None], k_cache(window.cache), None, None, ROWS.width,
            library.get_mla_metadata()[0], is_fp8_kvcache=True, indices=window.slots[:, None],
            attn_sink=pad(sinks, (0, q.shape[1] - heads)), extra_k_cache=k_cache(compressed.cache),
            extra_indices_in_kvcache=compressed.slots[:, None],
        )  # fmt: skip
        return lambda: call()[0]

    rows = window.slots.numel() + compressed.slots.numel()
    distinct_rows = len(window.slots.unique()) + len(compressed.slots.unique())
    return Work(
        on,
        on(REFERENCE, q.float()),
        ROWS.page_bytes(distinct_rows) + 4 * rows + q.nbytes,
        rows * heads * 4 * ROWS.width,
        drop_in=through(flash_mla, q),
        peer=with_flash_mla(lambda library: through(library, padded(q))),
    )


def mix_streams(tokens: int) -> Work:
    """Hyper-connections from one sublayer to the next."""
    streams = normal(tokens, STREAMS, HIDDEN)
    weights = STREAMS * (2 + STREAMS)
    weight = torch.randn(weights, STREAMS * HIDDEN, device="cuda") * (STREAMS * HIDDEN) ** -0.5
    scale = weight.new_ones(3)
    base = normal(weights).float()
    norm = streams.new_ones(HIDDEN)
    mixer = hyper_connections.Mixer(weight, scale, base, norm, 1e-6, 1e-6, 20)

    output = normal(tokens, HIDDEN)
    mix = torch.rand(tokens, weights - STREAMS, device="cuda")

    def on(target: Target, streams: Tensor = streams) -> Call:
        residual = hyper_connections.Residual(streams, output, mix)
        own = mixer._replace(norm=norm.to(streams))
        return lambda: hyper_connections.collapse(target, residual, own).x.values

    return Work(on, on(REFERENCE, streams.float()), streams.nbytes + weight.nbytes)


V4_CELLS: dict[str, Callable[[], Work]] = {
    "v4-16": partial(attention, 64, 16, 4),
    "v4-16-one": partial(attention, 1, 16, 4),
    "v4-16-full": partial(attention, 128, 16, 4),
    "v4-16-ratio-128": partial(attention, 64, 16, 128),
    "v4-16-prefill": partial(attention, 1, 16, 4, 2048),
    "v4-64": partial(attention, 64, 64, 4),
    "v4-64-one": partial(attention, 1, 64, 4),
    "v4-64-full": partial(attention, 128, 64, 4),
    "v4-64-prefill": partial(attention, 1, 64, 4, 2048),
    "v4-streams-one": partial(mix_streams, 1),
    "v4-streams": partial(mix_streams, 64),
    "v4-streams-prefill": partial(mix_streams, 8192),
}
