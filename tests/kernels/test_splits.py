"""The plan covers every row once and shares rows evenly."""

import pytest
import torch

from latentserve.kernels.portable.splits import even_splits, plan_splits


def pieces_by_worker(target, device, lengths, workers):
    plan = plan_splits(torch.tensor(lengths, dtype=torch.int32, device=device), workers)
    pieces = [
        [
            (sequence, begin if sequence == first else 0, end if sequence == stop - 1 else lengths[sequence])
            for sequence in range(first, stop)
            if lengths[sequence]
        ]
        for first, stop, begin, end in plan.work.tolist()
    ]
    return pieces, plan.pieces.tolist()


@pytest.mark.parametrize(
    "lengths",
    [[0, 0], [1], [0, 100, 65_536, 0, 64, 1, 0, 9000], [70] * 300 + [40_000], [160_000]],
    ids=["padding", "one row", "ragged", "many short", "one long"],
)
def test_pieces_tile_each_sequence_and_no_worker_has_much_more_than_its_share(everywhere, lengths):
    by_worker, slots = everywhere(pieces_by_worker, lengths, 13)
    reached, used = [0] * len(lengths), [[] for _ in lengths]
    for worker, pieces in enumerate(by_worker):
        for sequence, begin, end in pieces:
            assert reached[sequence] == begin < end and begin % 64 == 0
            reached[sequence] = end
            used[sequence].append(worker + sequence)
    assert reached == lengths
    assert used == [list(range(first, first + count)) for first, count in slots]
    pages = [sum(-(-(end - begin) // 64) for _, begin, end in pieces) for pieces in by_worker]
    assert max(pages) <= 1.07 * (sum(pages) + 2 * len(lengths)) / 13 + 2


def test_equal_sequences_that_nearly_fill_the_grid_are_not_cut(everywhere):
    _, slots = everywhere(pieces_by_worker, [4096] * 20, 21)
    assert [count for _, count in slots] == [1] * 20


@pytest.mark.parametrize(
    ("tokens", "picks"), [(1, 2048), (4, 2048), (128, 2048), (4096, 2048), (3, 1), (5, 130)]
)
def test_even_pieces_cover_the_picks_and_none_is_empty(tokens, picks):
    pieces, rows = even_splits(tokens, picks, 132)
    assert (pieces - 1) * rows < picks <= pieces * rows and (pieces == 1 or tokens * pieces <= 132)
