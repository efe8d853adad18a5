"""Attention on values, scales, queries and scores far from the usual size."""

from dataclasses import replace

import pytest
import torch

from latentserve.kernels.layout import RowLayout
from tests.kernels.attention_cases import (
    BF16,
    E4M3,
    E5M2,
    FP8_ROWS,
    FP32,
    as_bytes,
    check_both,
    fill_cache,
    random_query,
    scale_of,
)


def check_scales(target, device, dtype, one_scale, heads, power, spread):
    """Rows of size 2^power, and queries that make up for it."""
    torch.manual_seed(0)
    cache = fill_cache(FP8_ROWS, [70, 300], device, size=2.0**power, spread=spread, one_scale=one_scale)
    q = random_query(FP8_ROWS, FP32, device, 2, 1, heads)
    q[..., :512] *= 2.0 ** -(power + spread - 1)
    check_both(target, q.to(dtype), cache)


def test_four_arbitrary_scales_are_read(anywhere):
    anywhere(check_scales, BF16, False, 16, 0, 2)


@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize(
    "one_scale", [True, False, 0.98], ids=["one scale", "four scales", "a few with four"]
)
@pytest.mark.parametrize(("power", "spread"), [(-40, 2), (40, 2), (0, 20)])
def test_tiny_and_huge_values_keep_their_accuracy(natively, one_scale, heads, power, spread):
    natively(check_scales, BF16, one_scale, heads, power, spread)


def check_extreme_codes(target, device, storage, heads):
    """Codes up to the format's largest, under scales of either sign and zero."""
    layout = RowLayout(512, 64, storage)
    cache, largest = fill_cache(layout, [70, 300], device), torch.finfo(storage).max
    for slots, values in zip(cache.slots, cache.values, strict=True):
        codes = (
            (torch.randn(len(slots), 512, device=device) * largest / 2).clamp(-largest, largest).to(storage)
        )
        scales = (torch.randint(-4, 5, (len(slots), 4), device=device) * 0.49 / largest).float()
        cache.rows.flatten(0, 1)[slots, :528] = torch.cat([as_bytes(codes), as_bytes(scales)], 1)
        values[:, :512] = codes.double() * scales.double().repeat_interleave(128, 1)
    check_both(target, random_query(layout, BF16, device, 2, 1, heads), cache)


@pytest.mark.parametrize("storage", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize("heads", [16, 128])
def test_the_largest_codes_are_read_under_any_scale(natively, storage, heads):
    natively(check_extreme_codes, storage, heads)


def check_rising_scores(target, device, storage, heads):
    """Half of the heads' scores climb from page to page and half fall, past float32's range of weights."""
    cache = fill_cache(RowLayout(512, 64, storage or BF16), [900, 64, 30, 1500, 129], device)
    layout, rows = cache.layout, cache.rows.flatten(0, 1)
    for slots, values in zip(cache.slots, cache.values, strict=True):
        values[:, 512] = torch.arange(len(slots), device=device) // 16
        rows[slots, layout.rope_offset :] = as_bytes(values[:, 512:].to(BF16))
    q = random_query(layout, BF16, device, 5, 1, heads)
    q[..., 512] = torch.linspace(-2, 2, heads, device=device) / scale_of(layout)
    check_both(replace(target, multiprocessors=3), q, cache)


@pytest.mark.parametrize("storage", [E4M3, None], ids=str)
@pytest.mark.parametrize("heads", [16, 128])
def test_earlier_rows_fade_as_scores_rise(natively, storage, heads):
    natively(check_rising_scores, storage, heads)


def check_uneven_queries(target, device):
    q = random_query(FP8_ROWS, BF16, device, 2, 1, 16)
    q *= torch.logspace(-12, 3, 16, base=2, device=device).to(BF16)[:, None]
    q[:, :, 0] = 0
    check_both(target, q, fill_cache(FP8_ROWS, [70, 900], device, spread=0))


def test_heads_of_very_different_sizes_share_a_call(natively):
    natively(check_uneven_queries)
