"""Exact top-k by bisection. Shapes are in `kernels/indexer.py`.

A program keeps a block of scores in registers and bisects for a threshold that exactly k of them reach,
so clustered scores only cost a few more rounds. A row longer than a block is picked from block by block,
and the winners, still in order of position, are the candidates of another launch.
"""

import triton
import triton.language as tl
from torch import Tensor

from latentserve import page_hash
from latentserve.errors import ConfigError
from latentserve.kernels.target import Target

PAGE = tl.constexpr(page_hash.PAGE_SIZE)
WORD = tl.constexpr(32)
"""Scores per thread, and so flags per word."""
BLOCKS = (8192, 32768)
"""Few sizes, because each is compiled. The larger takes half of a multiprocessor's registers."""


def select(
    target: Target, scores: Tensor, page_table: Tensor, lengths: Tensor, top_k: int, skip: int
) -> Tensor:
    batch, queries, width = scores.shape
    if top_k > BLOCKS[-1] // 2:
        raise ConfigError(
            f"index_topk is {top_k}, and a GPU can pick {BLOCKS[-1] // 2} at most. Use --device cpu."
        )
    scores, lengths = scores.contiguous(), lengths.contiguous()
    slots = page_table.new_empty(batch, queries, top_k)
    candidates, counts, most = None, None, width
    while most:
        block = BLOCKS[most > BLOCKS[0]]
        blocks = triton.cdiv(most, block)
        winners = slots.new_empty(batch * queries, blocks * top_k)
        winner_counts = slots.new_empty(batch * queries)
        _select[(batch * queries, blocks)](
            scores, page_table, lengths, candidates, counts, winners, winner_counts, slots,
            width // page_hash.PAGE_SIZE, most, page_table.stride(0), queries, skip,
            top_k, triton.next_power_of_2(top_k), block, num_warps=block // WORD.value // 32,
        )  # fmt: skip
        candidates, counts, most = winners, winner_counts, blocks * top_k if blocks > 1 else 0
    return slots


@triton.jit(
    do_not_specialize=["pages", "most", "table_stride", "queries", "skip"],
    do_not_specialize_on_alignment=["page_table", "lengths"],
)
def _select(
    scores: tl.tensor, page_table: tl.tensor, lengths: tl.tensor, candidates: tl.tensor, counts: tl.tensor,
    winners: tl.tensor, winner_counts: tl.tensor, slots: tl.tensor,
    pages: tl.tensor, most: tl.tensor, table_stride: tl.tensor, queries: tl.tensor, skip: tl.tensor,
    K: tl.constexpr, K_TILE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A row that fits one block gets its slots here, and a winner count of -1: later launches pass it by."""
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    scores += row * pages * PAGE
    if candidates is None:
        seen = tl.load(lengths + row // queries) - (queries - 1 - tl.program_id(0) % queries)
        count, low = tl.minimum(tl.maximum(seen, 0), most), tl.where(block == 0, skip, 0)
    else:
        count, low = tl.load(counts + row), 0
        candidates += row * most + block * BLOCK
    high = tl.minimum(count - block * BLOCK, BLOCK)
    if block == 0:
        tl.store(
            winner_counts + row,
            tl.where(count > BLOCK, count // BLOCK * K + tl.minimum(count % BLOCK, K), -1),
        )
    if (high > 0) | ((block == 0) & (count == 0)):
        winners += (row * tl.num_programs(1) + block) * K
        rank = tl.arange(0, K_TILE)
        real = rank < tl.minimum(high - low, K)
        if high - low > K:
            at = tl.arange(0, BLOCK)
            if candidates is None:
                values = tl.load(scores + block * BLOCK + at, at < tl.cdiv(high, PAGE) * PAGE)
            else:
                values = tl.load(scores + tl.load(candidates + at, at < high, 0), at < high)
            # NaN reaches no threshold, so it marks what is absent, and a NaN score counts as the lowest.
            values = tl.where(
                (at >= low) & (at < high), tl.where(values == values, values, -float("inf")), float("nan")
            )
            _list_flags(_flag_best(values, at, K), winners)
            tl.debug_barrier()
            chosen = tl.load(winners + rank, real, 0)
            tl.debug_barrier()
        else:
            chosen = low + rank
        position = block * BLOCK + chosen if candidates is None else tl.load(candidates + chosen, real, 0)
        if count > BLOCK:
            tl.store(winners + rank, position, real)
        else:
            page = tl.load(page_table + row // queries * table_stride + position // PAGE, real, 0)
            tl.store(slots + row * K + rank, tl.where(real, page * PAGE + position % PAGE, -1), rank < K)


@triton.jit
def _number(order: tl.tensor) -> tl.tensor:
    """The float32 numbers in order, counted from zero: -0x7F800000 is -inf."""
    return tl.where(order < 0, -order | -0x80000000, order).to(tl.float32, bitcast=True)


@triton.jit
def _count(flags: tl.tensor) -> tl.tensor:
    """A thread adds its own flags as floats, at twice the rate of integers. Warps add integers faster."""
    own = tl.where(flags, 1.0, 0.0).reshape(WORD // 4, flags.shape[0] // WORD, 4)
    return tl.sum(tl.sum(tl.sum(own, 0), 1).to(tl.int32), 0)


@triton.jit
def _flag_best(values: tl.tensor, at: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Flags on exactly K of more than K values."""
    low, high = tl.full([], -0x7F800000, tl.int32), tl.full([], 0x7F800001, tl.int32)
    reach_low, reach_high = tl.full([], K + 1, tl.int32), tl.full([], 0, tl.int32)
    while (reach_low != K) & (low + 1 < high):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        reach = _count(values >= _number(middle))
        low, reach_low = tl.where(reach >= K, middle, low), tl.where(reach >= K, reach, reach_low)
        high, reach_high = tl.where(reach >= K, high, middle), tl.where(reach >= K, reach_high, reach)
    threshold, last = _number(low), tl.full([], values.shape[0], tl.int32)
    if reach_low != K:  # a tie at the threshold: find how far along it still wins
        last, step = last * 0, last // 2
        while step > 0:
            tied = _count((values == threshold) & (at < last + step))
            last, step = tl.where(reach_high + tied < K, last + step, last), step // 2
    return (values > threshold) | ((values == threshold) & (at <= last))


@triton.jit
def _list_flags(flags: tl.tensor, out: tl.tensor) -> None:
    """Store the indices of the flags, in order. Packing them into words shortens the scan 32 times."""
    WORDS: tl.constexpr = flags.shape[0] // WORD
    word = tl.sum(flags.reshape(WORDS, WORD).to(tl.uint32) << tl.arange(0, WORD).to(tl.uint32)[None, :], 1)
    ones = _ones(word)
    out += tl.cumsum(ones, 0) - ones
    for done in range(tl.max(ones, 0)):
        tl.store(out + done, tl.arange(0, WORDS) * WORD + _ones(word ^ (word - 1)) - 1, done < ones)
        word &= word - 1


@triton.jit
def _ones(word: tl.tensor) -> tl.tensor:
    """The number of set bits, in a form that the compiler turns into one instruction."""
    word -= (word >> 1) & 0x55555555
    word = (word & 0x33333333) + ((word >> 2) & 0x33333333)
    return ((((word + (word >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)
