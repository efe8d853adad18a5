"""The start-up check's probes for DeepSeek-V4."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from latentserve.core.block_hash import PAGE_SIZE
from latentserve.kernels import compressor, hyper_connections, reference, windowed
from latentserve.kernels.compressor import SPARE_PLACES, Compressor, KeyCache, Places, Pooling, State
from latentserve.kernels.hyper_connections import Mixer, Residual
from latentserve.kernels.layout import KeyLayout
from latentserve.kernels.norms import residual_dtype
from latentserve.kernels.probe import CPU, Probe, normal
from latentserve.kernels.target import Target
from latentserve.kernels.windowed import Rotation, RowCache, SharedRowLayout, Visible

ROWS = 4 * PAGE_SIZE
EPS = 1e-6
FP32 = torch.float32


@dataclass(frozen=True)
class WindowedCalls:
    """The calls to `windowed.py`, `compressor.py` and `hyper_connections.py` that one rank makes."""

    layout: SharedRowLayout
    rotates: bool = True  # and stores rows, unlike a caller of attention alone
    poolings: tuple[Pooling, ...] = ()  # into rows
    key_pooling: Pooling | None = None
    streams: tuple[int, int] | None = None  # of the residual: how many, and how wide


def windowed_probes(calls: WindowedCalls, dtype: torch.dtype, heads: int) -> Iterator[tuple[str, Probe]]:
    if calls.rotates:
        yield "window row packing", partial(_store, calls.layout, dtype, heads)
    for window, compressed in ((16, 0), (64, 40)):  # in one piece, and in few
        name = f"attention to {window} + {compressed} rows"
        yield name, partial(_attend, calls, dtype, heads, window, compressed)
    long = partial(_attend, calls, dtype, heads, 128, 320)
    for multiprocessors in (1, 16, 256):  # Hopper's kernel whole and in pieces, and the portable one in many
        yield f"attention on {multiprocessors} SMs", partial(_with_multiprocessors, multiprocessors, long)
    for pooling in calls.poolings:
        yield f"compressor {pooling.ratio}", partial(_compress, pooling, calls.layout, dtype, False)
    if calls.key_pooling:
        name = "FP4 index keys" if calls.layout.quantised else "index keys"
        yield name, partial(_compress, calls.key_pooling, calls.layout, dtype, True)
    if calls.key_pooling and calls.layout.quantised:
        yield "FP4 index queries", partial(_round, dtype, calls.key_pooling.width, calls.layout.rope)
    if calls.streams:
        for tokens in (3, 130):  # the tiles of decode and of prefill
            yield f"streams, {tokens} tokens", partial(_mix, dtype, tokens, *calls.streams)


def _with_multiprocessors(
    count: int, probe: Probe, target: Target, device: torch.device
) -> tuple[Tensor, ...]:
    return probe(replace(target, multiprocessors=count), device)


def _rotation(positions: Tensor, rope: int) -> Rotation:
    angles = normal(FP32, CPU, ROWS, rope // 2)
    return Rotation(positions, torch.cat([angles.cos(), angles.sin()], 1).to(positions.device))


def _scattered(count: int, device: torch.device) -> Tensor:
    """Slots or positions. Each run of ROWS holds each once."""
    return torch.arange(count, dtype=torch.int32, device=device) * 37 % ROWS


def _cache(layout: SharedRowLayout, rows_per_page: int, device: torch.device) -> RowCache:
    size = -(-layout.page_bytes(rows_per_page) // 16) * 16
    pages = torch.zeros(ROWS // rows_per_page, size, dtype=torch.uint8, device=CPU)
    rows = normal(FP32, CPU, ROWS + rows_per_page, layout.width)[:ROWS]
    windowed.store_rows(Target(), RowCache(pages, rows_per_page, layout), _scattered(ROWS, CPU), rows)
    return RowCache(pages.to(device), rows_per_page, layout)


def _store(
    layout: SharedRowLayout, dtype: torch.dtype, heads: int, target: Target, device: torch.device
) -> tuple[Tensor, ...]:
    window = _cache(layout, PAGE_SIZE, device)
    compressed = _cache(layout, 2, device)
    slots = _scattered(20, device)
    q = normal(dtype, device, 20, heads, layout.width)
    kv = normal(dtype, device, 20, layout.width)
    norm = normal(dtype, device, layout.width)
    windowed.rotate_and_store(target, q, q, kv, norm, EPS, _rotation(slots, layout.rope), window, slots)
    windowed.store_rows(target, compressed, slots, kv)
    return q, *(reference.windowed.read_rows(cache, slots) for cache in (window, compressed))


def _attend(
    calls: WindowedCalls,
    dtype: torch.dtype,
    heads: int,
    window: int,
    compressed: int,
    target: Target,
    device: torch.device,
) -> tuple[Tensor, ...]:
    layout = calls.layout
    slots = _scattered(2 * (window + compressed), device).view(2, -1)
    slots[:, ::9] = -1
    near = Visible(_cache(layout, PAGE_SIZE, device), slots[:, :window])
    far = None
    if compressed:
        far = Visible(_cache(layout, 2, device), slots[:, window:], slots.new_tensor([compressed, 5]))
    q = normal(dtype, device, 2, heads, layout.width)
    sinks = normal(FP32, device, heads) + 3
    unrotate = _rotation(slots.new_tensor([3, 70]), layout.rope) if calls.rotates else None
    out = torch.empty_like(q)
    return out, windowed.attend(target, q, near, far, layout.width**-0.5, out, sinks=sinks, unrotate=unrotate)


def _compress(
    pooling: Pooling,
    layout: SharedRowLayout,
    dtype: torch.dtype,
    is_keys: bool,
    target: Target,
    device: torch.device,
) -> tuple[Tensor, ...]:
    """A decode that starts within a page's first block, so its first row reads the ring and a tail.

    Then a chunk.
    """
    positions = torch.arange(PAGE_SIZE + 1, ROWS, dtype=torch.int32, device=device)
    projected = normal(FP32, device, len(positions), pooling.projected_width)
    bias = normal(FP32, device, pooling.ratio, pooling.projected_width // 2)
    rings = normal(FP32, device, 2, pooling.ring_places, pooling.projected_width)
    tails = normal(FP32, device, ROWS // PAGE_SIZE, pooling.ratio, 2 * pooling.width)
    slots = (positions // pooling.ratio).where((positions + 1) % pooling.ratio == 0, -1)
    cache: RowCache | KeyCache = _cache(layout, 2, device)
    if is_keys:
        keys = KeyLayout(pooling.width, layout.storage)
        cache = KeyCache(torch.zeros(1, PAGE_SIZE * keys.key_bytes, dtype=torch.uint8, device=device), keys)
    weights = Compressor(pooling, bias, normal(dtype, device, pooling.width), EPS)
    state = State(rings, tails if pooling.overlaps else None)
    for tokens, is_decode in (slice(SPARE_PLACES), True), (slice(SPARE_PLACES, None), False):
        own = positions[tokens]
        places = Places(torch.ones_like(own), own, own // PAGE_SIZE - 1)
        compressor.compress(
            target, projected[tokens], weights, state, places, _rotation(own, layout.rope), cache,
            slots[tokens], is_decode=is_decode,
        )  # fmt: skip
    if isinstance(cache, KeyCache):
        return reference.indexer.read_keys(*cache, slots.new_zeros(1)), rings, tails
    return reference.windowed.read_rows(cache, slots[slots >= 0]), rings, tails


def _round(
    dtype: torch.dtype, width: int, rope: int, target: Target, device: torch.device
) -> tuple[Tensor, ...]:
    """The angles are right ones, so that rotating is exact and moves no value across a step of FP4."""
    q = normal(dtype, device, 7, 10, width)
    positions, table = _rotation(_scattered(7, device), rope)
    cos, sin = table.chunk(2, 1)
    is_nearer_cos = cos.abs() > sin.abs()
    table = torch.cat([cos.sign() * is_nearer_cos, sin.sign() * ~is_nearer_cos], 1)
    compressor.rotate_and_round(target, q, Rotation(positions, table))
    return (q,)


def random_mixer(dtype: torch.dtype, count: int, hidden: int, device: torch.device) -> Mixer:
    weights = count * (2 + count)
    weight = normal(FP32, device, weights, count * hidden) * (count * hidden) ** -0.5
    scale = normal(FP32, device, 3)
    base = normal(FP32, device, weights)
    return Mixer(weight, scale, base, normal(dtype, device, hidden), EPS, EPS, 20)


def _mix(
    dtype: torch.dtype, tokens: int, count: int, hidden: int, target: Target, device: torch.device
) -> tuple[Tensor, ...]:
    """Around two sublayers, and at the end of a model."""
    streams = normal(residual_dtype(dtype), device, tokens, count, hidden)
    mixer = random_mixer(dtype, count, hidden, device)
    last = mixer._replace(weight=mixer.weight[:count], scale=mixer.scale[:1], base=mixer.base[:count])
    first = hyper_connections.collapse(target, Residual(streams), mixer)
    second = hyper_connections.collapse(target, first.then(streams[:, 0].flip(1)), mixer)
    expanded = hyper_connections.expand(target, second.then(streams[:, 0].flip(0)))
    end = hyper_connections.collapse(target, Residual(streams), last)
    return first.x.values, first.mix, second.x.values, second.streams, second.mix, expanded, end.x.values
