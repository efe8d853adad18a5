"""DeepSeek-V4's attention on the Hopper kernels. A CPU can compile them, and see which calls they get."""

import re
from dataclasses import replace
from unittest import mock

import pytest
import torch

from latentserve.kernels import portable, windowed
from latentserve.kernels.hopper import attention as hopper_attention
from latentserve.kernels.hopper import windowed as hopper_windowed
from latentserve.kernels.reference.windowed import read_rows
from latentserve.kernels.target import Backend, Target
from latentserve.kernels.windowed import SharedRowLayout, Visible
from tests.kernels.attention_cases import BF16, E4M3, FP16, FP32, POISON, assert_right
from tests.kernels.harness import sample
from tests.kernels.test_windowed import check_attention, check_far_pages
from tests.kernels.windowed_cases import FP8_ROWS, TINY_FP8_ROWS, exact, ints, poisoned_cache, random_cache

H100 = Target(Backend.HOPPER, 90, 132)
SCALE = 512**-0.5


@pytest.mark.parametrize("dtype", sample([BF16, FP16]), ids=str)
@pytest.mark.parametrize("block", hopper_attention.BLOCKS)
def test_kernels_compile_without_spills_or_serialised_products(block, dtype):
    _, report = hopper_attention.compile_variant(block, dtype, E4M3, sparse=True, windowed=True)
    assert "Performance Loss" not in report
    assert re.search(r"(\d+) bytes stack frame", report)[1] == "0"


@pytest.mark.parametrize(
    ("rows", "target", "layout", "dtype", "offset", "is_tuned"),
    [
        (640, H100, FP8_ROWS, BF16, 0, True),
        (640, H100, FP8_ROWS, FP16, 8, True),
        (192, H100, FP8_ROWS, BF16, 0, False),
        (640, replace(H100, backend=Backend.PORTABLE), FP8_ROWS, BF16, 0, False),
        (640, H100, FP8_ROWS, BF16, 1, False),
        (640, H100, FP8_ROWS, FP32, 0, False),
        (640, H100, TINY_FP8_ROWS, BF16, 0, False),
        (640, H100, SharedRowLayout(512, 64, BF16), BF16, 0, False),
    ],
)
def test_small_calls_and_what_they_cannot_read_go_to_the_portable_kernel(
    rows, target, layout, dtype, offset, is_tuned, monkeypatch
):
    monkeypatch.setattr(hopper_windowed, "attend", lambda *arguments: True)
    monkeypatch.setattr(portable.windowed, "attend", lambda *arguments: False)
    q = torch.zeros(offset + 8 * 16 * layout.width, dtype=dtype)[offset:].view(8, 16, -1)
    window = Visible(poisoned_cache(layout, 1, 2, "cpu"), ints("cpu", [[0] * rows] * 8))
    assert windowed.attend(target, q, window, None, SCALE, torch.empty_like(q)) is is_tuned


@pytest.mark.parametrize(
    ("tokens", "heads", "block"),
    [(1, 8, 16), (4096, 16, 16), (4096, 32, 32), (66, 64, 32), (67, 64, 64), (33, 128, 32), (34, 128, 64)],
)
def test_blocks_are_narrow_while_the_gpu_holds_them_all(tokens, heads, block):
    assert hopper_windowed.choose_block(H100, tokens, heads) == block


@pytest.fixture(params=hopper_attention.BLOCKS, ids="block{}".format)
def block(request, monkeypatch):
    """The test repeats for each width of block, and must reach the Hopper kernels."""
    choose = mock.Mock(return_value=request.param)
    monkeypatch.setattr(windowed, "FEW_LOGITS", -1)
    monkeypatch.setattr(hopper_windowed, "choose_block", choose)
    yield request.param
    choose.assert_called()


@pytest.fixture(params=["whole", "split"])
def target(request, hopper):
    """On one multiprocessor, a block attends to every token in turn, and nothing is merged."""
    return replace(hopper, multiprocessors=1) if request.param == "whole" else hopper


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "heads", "window", "compressed", "is_plain"),
    [
        (BF16, 16, 128, None, False),
        (BF16, 64, 128, 512, False),
        (FP16, 9, 37, 300, True),
        (FP16, 72, 1, [64, 0, 5, 63, 31, 32, 0, 95, 128], False),
        (BF16, 8, 128, [8192, 0, 5, 64], False),
    ],
    ids=["window", "picks", "plain", "short", "long"],
)
def test_one_softmax_covers_both_caches_and_the_sink(
    target, block, dtype, heads, window, compressed, is_plain
):
    check_attention(target, "cuda", dtype, FP8_ROWS, heads, window, compressed, is_plain)


@pytest.mark.gpu
def test_more_tokens_than_multiprocessors(hopper, block):
    check_attention(hopper, "cuda", BF16, FP8_ROWS, block, 128, [0, 0, *range(400)])


@pytest.mark.gpu
def test_pages_past_4_gib(hopper, block):
    check_far_pages(hopper, "cuda")


def attend(target, q, window, compressed=None, **options):
    out = torch.full_like(q, torch.nan)
    return out, windowed.attend(target, q, window, compressed, SCALE, out, **options)


@pytest.mark.gpu
def test_lengths_are_clamped_and_whole_tiles_may_be_invalid(target, block):
    (near, near_slots, near_values), (far, far_slots, far_values) = (
        random_cache(FP8_ROWS, rows, rows_per_page, "cuda") for rows, rows_per_page in ((100, 7), (500, 1))
    )
    lengths = [(100, 500), (0, 500), (-5, 3), (2**31 - 1, 2**31 - 1), (0, 0), (33, -1), (0, 300), (64, 320)]
    is_valid = torch.ones(len(lengths), 500, dtype=torch.bool, device="cuda")
    is_valid[:, 20:290] = is_valid[0, 290:] = is_valid[6, :20] = False
    near_lengths, far_lengths = ints("cuda", lengths).unbind(1)
    window = Visible(near, near_slots.expand(len(lengths), -1), near_lengths)
    compressed = Visible(far, far_slots.where(is_valid, -1).T.contiguous().T, far_lengths)
    q = torch.randn(len(lengths), block, 512, device="cuda").bfloat16()
    seen = [
        torch.cat([near_values[: max(n, 0)], far_values[: max(f, 0)][valid[: max(f, 0)]]])
        for (n, f), valid in zip(lengths, is_valid, strict=True)
    ]
    wanted = [exact(query, rows, SCALE) for query, rows in zip(q, seen, strict=True)]
    assert_right(attend(target, q, window, compressed), wanted)


@pytest.mark.gpu
def test_no_slots_give_zeros_and_the_empty_value(hopper, block):
    window = Visible(poisoned_cache(FP8_ROWS, 1, 2, "cuda"), ints("cuda", [[], []]))
    q = torch.ones(2, block, 512, dtype=BF16, device="cuda")
    out, lse = attend(hopper, q, window, window, sinks=torch.zeros(block, device="cuda"), empty=torch.inf)
    assert not out.any() and lse.isposinf().all()


def powers_of_two(least, most, *shape):
    return 2.0 ** torch.randint(least, most + 1, shape, device="cuda")


SIZES = {
    "huge": lambda: torch.full((1, 8), 2.0**40, device="cuda"),
    "tiny": lambda: torch.full((1, 8), 2.0**-20, device="cuda"),
    "by row": lambda: powers_of_two(-12, 12, 300, 1),
    "by group": lambda: powers_of_two(-12, 12, 300, 8),
    "rising": lambda: torch.logspace(-3, 6, 300, device="cuda")[:, None],
    "large RoPE": lambda: torch.tensor([[1.0] * 7 + [2.0**20]], device="cuda"),
    "no RoPE": lambda: torch.tensor([[1.0] * 7 + [0.0]], device="cuda"),
    "rows of zeros": lambda: (torch.arange(300, device="cuda") % 3).float()[:, None],
}
"""Of the 64-channel groups of 300 rows. The eighth group is the RoPE part."""


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", SIZES)
def test_rows_of_any_size_stay_within_the_bound(target, block, sizes):
    rows = (torch.randn(300, 8, 64, device="cuda") * SIZES[sizes]()[..., None]).flatten(1)
    cache, slots = poisoned_cache(FP8_ROWS, 5, 64, "cuda"), ints("cuda", range(300))
    windowed.store_rows(Target(), cache, slots, rows)
    cache.pages[:, 64 * FP8_ROWS.value_bytes + 7 :: 8] = POISON  # other writers leave the padding unset
    values = read_rows(cache, slots).double()
    q = (torch.randn(1, block, 512, device="cuda") * 4 / values.square().mean(1).max().sqrt()).bfloat16()
    sinks = torch.randn(block, device="cuda") + 6
    sinks[:3] = torch.tensor([-torch.inf, -200, 200])
    got = attend(target, q, Visible(cache, slots[None]), sinks=sinks)
    assert_right(got, [exact(q[0], values, SCALE, sinks)])


@pytest.mark.gpu
def test_a_graph_replays_with_other_lengths(hopper, block):
    cache, slots, values = random_cache(FP8_ROWS, 1000, 2, "cuda")
    window = Visible(cache, slots.expand(2, -1), ints("cuda", [1, 1]))
    q = torch.randn(2, block, 512, device="cuda").bfloat16()
    attend(hopper, q, window)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = attend(hopper, q, window)
    for lengths in ([1000, 65], [0, 513]):
        window.lengths.copy_(ints("cuda", lengths))
        graph.replay()
        assert_right(got, [exact(query, values[:n], SCALE) for query, n in zip(q, lengths, strict=True)])
