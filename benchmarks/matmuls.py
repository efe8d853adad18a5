"""Check and time dense layers and experts in each weight format: `python -m benchmarks.matmuls [CELL ...]`.

Timing is as in `benchmarks.kernels`. A cell is the whole call that a model makes: quantising the
activations, and for experts also grouping the tokens and summing the results. The peer of an FP8 cell
is `torch._scaled_mm` on one matrix with as much arithmetic, given activations that are already quantised.
The exit status is 1 if a result is wrong.
"""

import argparse
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from benchmarks.kernels import CARDS, choose_cells, distance, measure
from benchmarks.kernels_cells import normal
from latentserve.errors import ConfigError
from latentserve.kernels.experts import expert_mlp
from latentserve.kernels.linear import linear
from latentserve.kernels.target import Backend, Target, find_target
from latentserve.kernels.w4a8 import W4A8Weight, empty_w4a8
from latentserve.kernels.weights import Fp8Weight, Int4Weight, Weight

CHECKED_TOKENS = 4
PROFILED_CALLS = 5
BOUND = 1e-2
REQUANTISED_BOUND = 3e-2
"""For experts with FP8 activations, where a rounding moves some inner activations by a whole FP8 step."""


@dataclass(frozen=True)
class Work:
    call: Callable[[Target, slice], Tensor]  # on these tokens
    weight_bytes: int  # of the matrices in use, with their scales
    flops: int
    bound: float = BOUND
    peer_shapes: tuple[tuple[int, int, int], ...] = ()  # tokens, out, in


def random_weight(kind: str, *shape: int) -> Weight:
    *lead, height, depth = shape
    if kind == "bf16":
        return normal(*shape).mul_(depth**-0.5)
    if kind == "fp8":
        values = torch.empty(shape, dtype=torch.float8_e4m3fn, device="cuda")
        for matrix in values.view(-1, height, depth):
            matrix.copy_(normal(height, depth))
        scales = torch.rand(*lead, -(-height // 128), depth // 128, device="cuda") + 0.5
        return Fp8Weight(values, scales * depth**-0.5)
    if kind in ("fp4", "w4a8"):
        return random_w4a8(kind, *shape)
    group = 128 if kind == "awq" else 32
    codes = partial(torch.randint, dtype=torch.uint8, device="cuda")
    scales = (normal(*lead, height, depth // group).abs() + 0.5) * (depth**-0.5 / 8)
    zeros = codes(16, scales.shape) if kind == "awq" else None
    return Int4Weight(codes(256, (*lead, height, depth // 2)), scales, zeros, group)


def random_w4a8(kind: str, *shape: int) -> W4A8Weight:
    """Any word is eight codes. For FP4, each group gets one of the four largest shifts."""
    weight = empty_w4a8(shape, torch.device("cuda"), is_fp4=kind == "fp4", ue8m0=kind == "fp4")
    weight.words.view(torch.uint8).random_(256)
    if kind == "w4a8":
        weight.scales.uniform_(0.5, 1.5).mul_(shape[-1] ** -0.5 / 4)
    else:
        weight.scales.fill_(2.0 ** round(math.log2(shape[-1] ** -0.5 / 64)))
        bits = weight.scales.view(torch.int32)
        bits |= torch.randint_like(bits, 1 << 16) & 0x3333 | 0x8888
    return weight


def size(weight: Weight) -> int:
    parts = [weight] if isinstance(weight, Tensor) else vars(weight).values()
    return sum(part.nbytes for part in parts if isinstance(part, Tensor))


def dense(kind: str, tokens: int, height: int, depth: int) -> Work:
    x = normal(tokens, depth)
    weight = random_weight(kind, height, depth)
    peer = ((tokens, height, depth),) if kind == "fp8" else ()
    return Work(
        lambda on, part: linear(on, x[part], weight), size(weight), 2 * x.numel() * height, BOUND, peer
    )


def experts(kind: str, tokens: int, count: int, hidden: int, width: int, active: int = 8) -> Work:
    x = normal(tokens, hidden)
    weights, picks = normal(tokens, count).float().softmax(1).topk(active)
    gate_up = random_weight(kind, count, 2 * width, hidden)
    down = random_weight(kind, count, hidden, width)
    picks = picks.int()
    pairs = tokens * active
    work = Work(
        lambda on, part: expert_mlp(on, x[part], gate_up, down, picks[part], weights[part]),
        (size(gate_up) + size(down)) * len(picks.unique()) // count,
        2 * pairs * 3 * hidden * width,
    )
    if kind not in ("fp8", "fp4", "w4a8"):
        return work
    has_peer = kind == "fp8" and tokens > count
    peer = ((pairs, 2 * width, hidden), (pairs, hidden, width)) if has_peer else ()
    return replace(work, bound=REQUANTISED_BOUND, peer_shapes=peer)


def scaled_mm(tokens: int, height: int, depth: int) -> Callable[[], Tensor]:
    x = normal(tokens, depth).to(torch.float8_e4m3fn)
    weight = random_weight("fp8", height, depth)
    assert isinstance(weight, Fp8Weight)
    scales = torch.ones(depth // 128, tokens, device="cuda").T
    return partial(torch._scaled_mm, x, weight.values.T, scales, weight.scales.T, out_dtype=torch.bfloat16)


V3_EXPERTS = 32, 7168, 2048  # as many as one of eight ranks holds
FLASH_EXPERTS = 256, 4096, 512, 6  # V4-Flash, on one of four tensor-parallel ranks
LITE_EXPERTS = 64, 2048, 1408
V3_MATRICES = {"input": (2112, 7168), "query": (24576, 1536), "output": (7168, 16384)}
CELLS: dict[str, Callable[[], Work]] = {
    **{f"fp8-{name}-4096": partial(dense, "fp8", 4096, *shape) for name, shape in V3_MATRICES.items()},
    **{
        f"{kind}-output-{tokens}": partial(dense, kind, tokens, *V3_MATRICES["output"])
        for kind, tokens in [("fp8", 16), ("awq", 16), ("awq", 4096)]
    },
    **{
        f"{kind}-experts-{tokens}": partial(experts, kind, tokens, *V3_EXPERTS)
        for kind in ("fp8", "awq", "int4", "w4a8")
        for tokens in (1, 16, 1024, 4096)
    },
    **{
        f"fp4-experts-{tokens}": partial(experts, "fp4", tokens, *FLASH_EXPERTS)
        for tokens in (1, 16, 64, 8192)
    },
    **{
        f"bf16-experts-{tokens}": partial(experts, "bf16", tokens, *LITE_EXPERTS) for tokens in (1, 128, 8192)
    },
}


def launches(call: Callable[[], object]) -> str:
    """Each kernel's mean time over a few calls in a row."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(PROFILED_CALLS):
            call()
        torch.cuda.synchronize()
    kernels = (kernel for kernel in profile.key_averages() if kernel.device_time_total)
    return ", ".join(f"{k.key[:16]} {k.device_time_total / PROFILED_CALLS:.1f}" for k in kernels)


def report(name: str, target: Target, milliseconds: float, profile: bool) -> bool:
    """Print a cell's line, and return whether its result was within its bound."""
    torch.manual_seed(0)
    work = CELLS[name]()
    checked = slice(-CHECKED_TOKENS, None)
    micros, result = measure(partial(work.call, target, slice(None)), milliseconds)
    error = distance(result[checked], work.call(replace(target, backend=Backend.TORCH), checked))
    gb_s = work.weight_bytes / micros / 1e3
    card = CARDS.get(torch.cuda.get_device_name().removeprefix("NVIDIA "))
    share = f"{gb_s / card.read_gb_s:.0%}" if card else "-"
    shapes = work.peer_shapes if target.backend is Backend.HOPPER else ()
    peers = [scaled_mm(*shape) for shape in shapes]
    peer = sum(measure(call, milliseconds)[0] for call in peers)
    versus = f"{peer / micros:.0%}" if peer else "-"
    verdict = "" if error <= work.bound else "  WRONG"
    print(
        f"{name:<19}{micros:>9.1f}{gb_s:>7.0f}{share:>9}{work.flops / micros / 1e6:>9.0f}"
        f"{versus:>9}{error:>10.1e}{verdict}",
        flush=True,
    )
    if profile and peers:
        print(f"  ours: {launches(partial(work.call, target, slice(None)))}")
        print(f"  peer: {launches(lambda: [call() for call in peers])}")
    return error <= work.bound


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cells", nargs="*", default=["*"], help=f"Names or patterns: {', '.join(CELLS)}.")
    parser.add_argument("--kernels", default="auto", help="auto, portable, or a GPU's variant such as sm_80.")
    parser.add_argument("--milliseconds", type=float, default=100, help="Time spent on each measurement.")
    parser.add_argument("--profile", action="store_true", help="Where there is a peer, time each kernel too.")
    args = parser.parse_args(argv)
    chosen = choose_cells(parser, args.cells, CELLS)
    try:
        target = find_target(torch.device("cuda"), args.kernels)
    except ConfigError as error:
        parser.error(str(error))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, kernels {args.kernels}.")
    print(f"{'cell':<19}{'µs':>9}{'GB/s':>7}{'ceiling':>9}{'TFLOP/s':>9}{'of peer':>9}{'error':>10}")
    results = [report(name, target, args.milliseconds, args.profile) for name in chosen]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
