"""The experts' matmuls at prefill sizes on Hopper, in FP8 and 16 bits: `portable/matmul.py`'s job, in Gluon.

FP8 sums must be scaled into float32 after every 128 inputs, and in plain Triton the tensor cores
idle meanwhile. Here two warpgroups take 64 tokens each and drift apart, so one multiplies while the
other scales. A third fetches for both, and runs on into the next tile during their stores.
"""

import math
from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from latentserve.kernels.hopper import roles
from latentserve.kernels.portable.activations import quantise
from latentserve.kernels.portable.matmul import Groups
from latentserve.kernels.target import Target
from latentserve.kernels.weights import Fp8Weight, Weight

TOKENS = gl.constexpr(128)
ROWS = gl.constexpr(128)
"""A tile has two blocks of this many weight rows: a gate and its up, or two that follow each other."""

STEP_BYTES = 128
STAGES = gl.constexpr(4)
LOG2_E = gl.constexpr(math.log2(math.e))


class Sizes(NamedTuple):
    experts: int
    height: int
    depth: int
    gated: bool
    pairs_per_row: int


def covers(x: Tensor, weight: Weight, tokens: int) -> bool:
    """For about `tokens` tokens to an expert."""
    known = weight.block == (128, 128) if isinstance(weight, Fp8Weight) else isinstance(weight, Tensor)
    whole = weight.shape[1] % (2 * ROWS.value) == weight.shape[2] % 128 == 0
    return known and whole and tokens > TOKENS.value and x.itemsize == 2


def matmul(target: Target, x: Tensor, weight: Weight, out: Tensor, groups: Groups) -> None:
    experts, height, depth = weight.shape
    sizes = Sizes(experts, height, depth, out.shape[2] < height, len(out) // len(x))
    x_scales, scales = None, None
    if isinstance(weight, Fp8Weight):
        x, x_scales = quantise(x, weight.block[1], weight.ue8m0)
        scales, weight = weight.scales, weight.values
    assert isinstance(weight, Tensor)
    layout = gl.NVMMASharedLayout(STEP_BYTES, 8 * x.itemsize)
    blocks = TensorDescriptor.from_tensor(
        weight.flatten(0, 1), [ROWS.value, STEP_BYTES // x.itemsize], layout
    )
    _matmul[(target.multiprocessors,)](
        x, x_scales, blocks, scales, groups.pairs, groups.counts, out, len(x), groups.pairs.shape[1], sizes,
        num_warps=4, maxnreg=168,
    )  # fmt: skip


@gluon.jit(do_not_specialize=["x_rows", "tokens"], do_not_specialize_on_alignment=["pairs_ptr", "counts_ptr"])
def _matmul(
    x_ptr: gl.tensor, x_scales_ptr: gl.tensor, blocks: tma.tensor_descriptor, scales_ptr: gl.tensor,
    pairs_ptr: gl.tensor, counts_ptr: gl.tensor, out_ptr: gl.tensor, x_rows: gl.tensor, tokens: gl.tensor,
    SIZES: gl.constexpr,
) -> None:  # fmt: skip
    DEPTH: gl.constexpr = blocks.block_type.shape[1]
    xs = gl.allocate_shared_memory(blocks.dtype, [STAGES, TOKENS, DEPTH], blocks.layout)
    weights = gl.allocate_shared_memory(blocks.dtype, [2 * STAGES, ROWS, DEPTH], blocks.layout)
    x_scales = gl.allocate_shared_memory(gl.float32, [STAGES, TOKENS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    ring, groups = (xs, weights, x_scales, full, empty), (pairs_ptr, counts_ptr, tokens)
    gl.warp_specialize(
        [
            (_multiply, (ring, groups, scales_ptr, out_ptr, 0, SIZES)),
            (_multiply, (ring, groups, scales_ptr, out_ptr, 64, SIZES)),
            (_fetch, (ring, groups, x_ptr, x_scales_ptr, x_rows, blocks, SIZES)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[224, 56],
    )


# Programs take the tiles of one expert after another, in turn. A walk is where a program has got to:
# the expert, its count of pairs, and a tile's number within it.


@gluon.jit
def _start_walk(groups: gl.tuple, SIZES: gl.constexpr) -> gl.tuple:
    return _advance(
        groups, (gl.to_tensor(0), gl.load(groups[1]), gl.program_id(0) - gl.num_programs(0)), SIZES
    )


@gluon.jit
def _advance(groups: gl.tuple, walk: gl.tuple, SIZES: gl.constexpr) -> gl.tuple:
    COLUMN_TILES: gl.constexpr = SIZES.height // ROWS.value // 2
    expert, count, tile = walk
    tile += gl.num_programs(0)
    while (tile >= gl.cdiv(count, TOKENS) * COLUMN_TILES) & (expert < SIZES.experts):
        tile -= gl.cdiv(count, TOKENS) * COLUMN_TILES
        expert += 1
        count = gl.load(groups[1] + expert, expert < SIZES.experts, 0)
    return expert, count, tile


@gluon.jit
def _place(walk: gl.tuple, SIZES: gl.constexpr) -> gl.tuple:
    """A tile's first place in its expert's list, its first column, and its two blocks' first rows."""
    expert, count, tile = walk
    token_tiles = gl.cdiv(count, TOKENS)
    column = tile // token_tiles * (ROWS if SIZES.gated else 2 * ROWS)
    row = expert * SIZES.height + column
    return tile % token_tiles * TOKENS, column, (row, row + (SIZES.height // 2 if SIZES.gated else ROWS))


@gluon.jit
def _pairs(groups: gl.tuple, walk: gl.tuple, places: gl.tensor) -> gl.tensor:
    """The pairs at `places` in the expert's list, and -1 past its end."""
    pairs_ptr, _, tokens = groups
    return gl.load(pairs_ptr + walk[0] * tokens + places, places < walk[1], -1)


@gluon.jit
def _fetch(
    ring: gl.tuple, groups: gl.tuple, x_ptr: gl.tensor, x_scales_ptr: gl.tensor, x_rows: gl.tensor,
    blocks: tma.tensor_descriptor, SIZES: gl.constexpr,
) -> None:  # fmt: skip
    xs, weights, x_scales, full, empty = ring
    DEPTH: gl.constexpr = xs.shape[2]
    CHUNKS: gl.constexpr = gl.BlockedLayout([1, DEPTH // 8], [4, 8], [4, 1], [1, 0])
    EACH: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    for i in gl.static_range(STAGES):
        mbarrier.init(full.index(i), 128 + 1)  # each fetching thread's copies, and the weights
        mbarrier.init(empty.index(i), 2)
    roles.meet()
    turn, walk = 0, _start_walk(groups, SIZES)
    while walk[0] < SIZES.experts:
        first, _, rows = _place(walk, SIZES)
        pairs = _pairs(groups, walk, first + gl.arange(0, TOKENS, gl.SliceLayout(1, CHUNKS)))[:, None]
        x_ptrs = x_ptr + (pairs // SIZES.pairs_per_row).to(gl.int64) * SIZES.depth
        x_ptrs += gl.arange(0, DEPTH, gl.SliceLayout(0, CHUNKS))[None, :]
        sources = (
            gl.maximum(_pairs(groups, walk, first + gl.arange(0, TOKENS, EACH)), 0) // SIZES.pairs_per_row
        )
        for step in range(SIZES.depth // xs.shape[2]):
            stage = turn % STAGES
            mbarrier.wait(empty.index(stage), turn // STAGES & 1 ^ 1)
            mbarrier.expect(full.index(stage), 2 * blocks.block_type.nbytes)
            for half in gl.static_range(2):
                to = weights.index(2 * stage + half)
                tma.async_copy_global_to_shared(blocks, [rows[half], step * DEPTH], full.index(stage), to)
            async_copy.async_copy_global_to_shared(xs.index(stage), x_ptrs + step * DEPTH, pairs >= 0)
            if x_scales_ptr is not None:
                scale_ptrs = x_scales_ptr + step * x_rows + sources
                async_copy.async_copy_global_to_shared(x_scales.index(stage), scale_ptrs)
            async_copy.mbarrier_arrive(full.index(stage), increment_count=False)
            turn += 1
        walk = _advance(groups, walk, SIZES)


@gluon.jit
def _multiply(
    ring: gl.tuple, groups: gl.tuple, scales_ptr: gl.tensor, out_ptr: gl.tensor,
    START: gl.constexpr, SIZES: gl.constexpr,
) -> None:  # fmt: skip
    """Tokens START to START + 64 of every tile."""
    xs, _, _, full, empty = ring
    STEPS: gl.constexpr = SIZES.depth // xs.shape[2]
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, xs.shape[2] // 4])
    roles.meet()
    turn, walk = 0, _start_walk(groups, SIZES)
    while walk[0] < SIZES.experts:
        first, column, rows = _place(walk, SIZES)
        if first + START >= walk[1]:
            for step in range(turn, turn + STEPS):
                mbarrier.wait(full.index(step % STAGES), step // STAGES & 1)
                _release(empty, step)
        else:
            if scales_ptr is None:
                a, b = _sum_plain(ring, turn, START, STEPS, SUMS)
            else:
                a, b = _sum_scaled(ring, turn, scales_ptr, rows, START, STEPS, SUMS)
            _store(groups, walk, first + START, out_ptr + column, a, b, SIZES)
        turn += STEPS
        walk = _advance(groups, walk, SIZES)


@gluon.jit
def _release(empty: gl.shared_memory_descriptor, turn: gl.tensor, really: gl.tensor = True) -> None:
    gl.thread_barrier()  # one thread arrives for the four warps
    mbarrier.arrive(empty.index(turn % STAGES), pred=really)


@gluon.jit
def _sum_plain(
    ring: gl.tuple, turn: gl.tensor, START: gl.constexpr, STEPS: gl.constexpr, SUMS: gl.constexpr
) -> gl.tuple:
    """Both blocks in one instruction, which stays in flight while the next is issued."""
    xs, weights, _, full, empty = ring
    BOTH: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 2 * ROWS, 16])
    both = weights._reinterpret(weights.dtype, [STAGES, 2 * ROWS, weights.shape[2]], weights.layout)
    pending = hopper.warpgroup_mma_init(gl.zeros([64, 2 * ROWS], gl.float32, BOTH))
    for step in range(turn, turn + STEPS):
        mbarrier.wait(full.index(step % STAGES), step // STAGES & 1)
        hopper.fence_async_shared()
        x, block = xs.index(step % STAGES).slice(START, 64), both.index(step % STAGES).permute((1, 0))
        pending = hopper.warpgroup_mma(x, block, pending, is_async=True)
        pending = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, (pending,)))
        _release(empty, step + STAGES - 1, step > turn)
    sums = hopper.warpgroup_mma_wait(0, (pending,))
    _release(empty, turn + STEPS - 1)
    a, b = gl.split(gl.permute(gl.reshape(sums, [64, 2, ROWS]), (0, 2, 1)))
    return gl.convert_layout(a, SUMS, assert_trivial=True), gl.convert_layout(b, SUMS, assert_trivial=True)


@gluon.jit
def _sum_scaled(
    ring: gl.tuple, turn: gl.tensor, scales_ptr: gl.tensor, rows: gl.tuple,
    START: gl.constexpr, STEPS: gl.constexpr, SUMS: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    xs, weights, x_scales, full, empty = ring
    a, b = gl.zeros([64, ROWS], gl.float32, SUMS), gl.zeros([64, ROWS], gl.float32, SUMS)
    for step in range(STEPS):
        stage = (turn + step) % STAGES
        a_scale = gl.load(scales_ptr + rows[0] // ROWS * STEPS + step)
        b_scale = gl.load(scales_ptr + rows[1] // ROWS * STEPS + step)
        mbarrier.wait(full.index(stage), (turn + step) // STAGES & 1)
        hopper.fence_async_shared()
        x = xs.index(stage).slice(START, 64)
        x_scale = x_scales.index(stage).slice(START, 64).load(gl.SliceLayout(1, SUMS))
        a += _product(x, weights.index(2 * stage).permute((1, 0)), SUMS) * (x_scale * a_scale)[:, None]
        last = _product(x, weights.index(2 * stage + 1).permute((1, 0)), SUMS)
        _release(empty, stage)
        b += last * (x_scale * b_scale)[:, None]
    return a, b


@gluon.jit
def _product(
    x: gl.shared_memory_descriptor, block: gl.shared_memory_descriptor, SUMS: gl.constexpr
) -> gl.tensor:
    unused = gl.zeros([64, ROWS], gl.float32, SUMS)
    return hopper.warpgroup_mma_wait(
        0, (hopper.warpgroup_mma(x, block, unused, use_acc=False, is_async=True),)
    )


@gluon.jit
def _store(
    groups: gl.tuple, walk: gl.tuple, first: gl.tensor, out_ptr: gl.tensor, a: gl.tensor, b: gl.tensor,
    SIZES: gl.constexpr,
) -> None:  # fmt: skip
    LINES: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])
    pairs = _pairs(groups, walk, first + gl.arange(0, 64, gl.SliceLayout(1, LINES)))[:, None]
    to = out_ptr + pairs.to(gl.int64) * (SIZES.height // 2 if SIZES.gated else SIZES.height)
    to += gl.arange(0, ROWS, gl.SliceLayout(0, LINES))[None, :]
    if SIZES.gated:  # a sigmoid without the checks for subnormal numbers, which double its instructions
        code: gl.constexpr = "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;"
        a = a * gl.inline_asm_elementwise(code, "=f,f", [a * -LOG2_E], gl.float32, is_pure=True, pack=1) * b
    gl.store(to, gl.convert_layout(a.to(out_ptr.dtype.element_ty), LINES), pairs >= 0)
    if not SIZES.gated:
        gl.store(to + ROWS, gl.convert_layout(b.to(out_ptr.dtype.element_ty), LINES), pairs >= 0)
