"""Split-KV attention: sharing rows among a fixed grid of workers, and merging their pieces.

A piece is the part of one sequence that one worker attends to. A piece that is its whole sequence goes
straight to the output. Any other goes, normalised, to a slot of `Partials`, and `merge` combines them.
Log-sum-exps are natural logs throughout; a piece that saw no row holds zeros and -inf.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from latentserve.core.block_hash import PAGE_SIZE
from latentserve.kernels.decode_plan import SplitPlan

SHORT_PAGES = 48
SETUP_PAGES = 2
"""Starting a piece costs about this many pages of time, which matters for sequences under SHORT_PAGES."""


@dataclass(frozen=True)
class Partials:
    """out: float32 [slots, columns, latent]. lse: float32 [slots, columns]. A column is a (query, head)."""

    out: Tensor
    lse: Tensor


def new_partials(slots: int, columns: int, latent: int, device: torch.device) -> Partials:
    out = torch.empty(slots, columns, latent, dtype=torch.float32, device=device)
    return Partials(out, out.new_empty(slots, columns))


def plan_splits(lengths: Tensor, workers: int, least_pages: int = 2) -> SplitPlan:
    """Give each worker an equal run of the batch's pages, `least_pages` or more, with no host sync."""
    plan = SplitPlan(lengths.new_empty(workers, 4), lengths.new_empty(len(lengths), 2))
    block = max(256, triton.next_power_of_2(len(lengths)))
    _plan[(workers,)](
        lengths, plan.work, plan.pieces, len(lengths), lengths.stride(0), workers, least_pages,
        PAGE_SIZE, SHORT_PAGES, SETUP_PAGES, block,
    )  # fmt: skip
    return plan


def even_splits(tokens: int, picks: int, workers: int, least_pages: int = 2) -> tuple[int, int]:
    """For tokens that all read `picks` rows: pieces per token, and rows per piece (a multiple of 64).

    Piece i of token t has slot t * pieces + i. With one piece there is nothing to merge.
    """
    pages = max(1, triton.cdiv(picks, PAGE_SIZE))
    share = max(least_pages, triton.cdiv(pages, max(1, workers // max(1, tokens))))
    return triton.cdiv(pages, share), share * PAGE_SIZE


def merge(
    partials: Partials,
    split: SplitPlan | int,
    out: Tensor,
    lse: Tensor,
    empty: float = -torch.inf,
    early: bool = False,
) -> None:
    """Finish contiguous out [batch, ..., latent] and lse [batch, ...], given a plan or the pieces per token.

    Sequences of length 0 get zeros and `empty` here, so workers skip them. With `early` (sm_90 and
    later) the merge is launched while the attention kernel still runs, and waits for it on the device.
    """
    if split == 1 or not out.numel():
        return
    _, columns, latent = partials.out.shape
    table, even = (split.pieces, 0) if isinstance(split, SplitPlan) else (None, split)
    typical = split.workers // len(out) if isinstance(split, SplitPlan) else split
    # With many columns in few pieces, the time goes on starting programs and on pieces that are not there.
    block = 2 if columns > 32 and typical <= 4 else 1
    at_once = min(128, max(8 // block, triton.next_power_of_2(typical)))
    channels = min(4096 // (block * at_once), triton.next_power_of_2(latent))
    _merge[(len(out) * triton.cdiv(columns, block), triton.cdiv(latent, channels))](
        partials.out, partials.lse, table, out, lse, empty, even, columns, latent, at_once, block, channels,
        early, launch_pdl=early,
    )  # fmt: skip


@triton.jit
def sequences_of(work: tl.tensor, worker: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The range of sequences that a worker loops over."""
    return tl.load(work + worker * 4), tl.load(work + worker * 4 + 1)


@triton.jit
def piece_of(
    work: tl.tensor, worker: tl.tensor, sequence: tl.tensor, length: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A worker's rows of a sequence: none if begin >= end, and all if begin == 0 and end == length."""
    first, stop = sequences_of(work, worker)
    begin = tl.where(sequence == first, tl.load(work + worker * 4 + 2), 0)
    return begin, tl.where(sequence == stop - 1, tl.load(work + worker * 4 + 3), length)


@triton.jit(do_not_specialize=["batch", "stride", "workers", "least_pages"])
def _plan(
    lengths: tl.tensor, work: tl.tensor, pieces: tl.tensor,
    batch: tl.tensor, stride: tl.tensor, workers: tl.tensor, least_pages: tl.tensor,
    PAGE: tl.constexpr, SHORT: tl.constexpr, SETUP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    worker = tl.program_id(0)
    sequence = tl.arange(0, BLOCK)
    length = tl.maximum(tl.load(lengths + sequence * stride, sequence < batch, 0), 0)
    pages = tl.cdiv(length, PAGE)
    cost = pages + tl.where((pages > 0) & (pages < SHORT), SETUP, 0)
    start = tl.cumsum(cost, 0) - cost
    share = tl.maximum(tl.cdiv(tl.sum(cost, 0), workers), least_pages)
    # A slightly larger share is better if it cuts the longest sequences evenly, and so into fewer pieces.
    longest = tl.max(cost, 0)
    aligned = tl.cdiv(longest, tl.maximum(longest // share, 1))
    share = tl.where((aligned > share) & (aligned <= share + share // 16), aligned, share)

    begin = tl.maximum(worker * share - start, 0)
    end = tl.minimum((worker + 1) * share - start, pages)
    stop = tl.max(tl.where(begin < end, sequence + 1, 0), 0)
    first = tl.min(tl.where(begin < end, sequence, stop), 0)
    tl.store(work + worker * 4, first)
    tl.store(work + worker * 4 + 1, stop)
    tl.store(work + worker * 4 + 2, tl.sum(tl.where(sequence == first, begin * PAGE, 0), 0))
    tl.store(
        work + worker * 4 + 3, tl.sum(tl.where(sequence == stop - 1, tl.minimum(end * PAGE, length), 0), 0)
    )
    if worker == 0:
        count = tl.where(pages > 0, (start + pages - 1) // share - start // share + 1, 0)
        tl.store(pieces + sequence * 2, start // share + sequence, sequence < batch)
        tl.store(pieces + sequence * 2 + 1, count, sequence < batch)


@triton.jit(do_not_specialize=["even", "columns"], do_not_specialize_on_alignment=["lse"])
def _merge(
    parts: tl.tensor, part_lse: tl.tensor, pieces: tl.tensor, out: tl.tensor, lse: tl.tensor,
    empty: tl.tensor, even: tl.tensor, columns: tl.tensor,
    LATENT: tl.constexpr, AT_ONCE: tl.constexpr, COLUMNS: tl.constexpr, CHANNELS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(columns, COLUMNS)
    sequence = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    if pieces is None:
        first, count = sequence * even, even
    else:
        first, count = tl.load(pieces + sequence * 2).to(tl.int64), tl.load(pieces + sequence * 2 + 1)
    if EARLY:
        gdc_launch_dependents()
    # One program always waits, or this launch could end before the one that it follows.
    if EARLY and (count > 1) | (tl.program_id(0) == 0):
        gdc_wait()
    if count != 1:
        channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
        real = column < columns
        wanted = real & (channel < LATENT)
        # A finite floor keeps two empty states from giving -inf minus -inf.
        top = tl.full([COLUMNS, 1], -3e38, tl.float32)
        total = tl.zeros([COLUMNS, 1], tl.float32)
        acc = tl.zeros([COLUMNS, CHANNELS], tl.float32)
        for done in range(0, count, AT_ONCE):
            piece = done + tl.arange(0, AT_ONCE)[:, None, None]
            at = (first + piece) * columns + column
            logs = tl.load(part_lse + at, (piece < count) & real, -float("inf"))
            values = tl.load(parts + at * LATENT + channel, (piece < count) & wanted, 0.0)
            new_top = tl.maximum(top, tl.max(logs, 0))
            weight, decay = tl.exp(logs - new_top), tl.exp(top - new_top)
            acc = acc * decay + tl.sum(values * weight, 0)
            total = total * decay + tl.sum(weight, 0)
            top = new_top
        row, norm = sequence * columns + column, tl.where(total == 0, 1.0, total)
        tl.store(out + row * LATENT + channel, acc * (1 / norm), wanted)
        if tl.program_id(1) == 0:
            tl.store(lse + row, tl.where(total == 0, empty, top + tl.log(norm)), real)
