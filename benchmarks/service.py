"""Start `latentserve serve`, and time each phase alone at a gRPC client.

    python -m benchmarks.service --decode 1x1024 --prefill 8192 --handoff 8192 -- \\
        benchmarks/shapes/deepseek-v2-lite --load-format dummy --max-model-len 16384

What follows `--` goes to `serve`. Prompts are random token ids, so none shares a page with another.

`--host-cache TOKENS` needs `--kv-offloading-size` and a `--max-num-seqs` of 9 or more. It overfills the pool,
so give `--num-pages` too.
"""

import argparse
import asyncio
import itertools
import math
import random
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from latentserve.client import AsyncClient
from latentserve.core.block_hash import PAGE_SIZE
from latentserve.proto.inference_pb2 import GenerateResponse

REPEATS = 3
HITS = 9
SETTLE_SECONDS = 0.1
"""After a hit on the host, in which the worker copies out as many pages as it loaded."""
GREEDY: dict[str, Any] = {"temperature": 0, "ignore_eos": True, "logprobs": True}


@dataclass
class Stream:
    times: list[float] = field(default_factory=list)  # of each token, in ms from the request
    last: GenerateResponse = field(default_factory=GenerateResponse)
    started: float = field(default_factory=time.perf_counter)

    def elapsed(self) -> float:
        return 1e3 * (time.perf_counter() - self.started)


class Hit(NamedTuple):
    """In ms: a cached prompt's first token, and other streams' steps before it was sent and meanwhile."""

    first_token: float
    before: list[float]
    during: list[float]


def describe_hits(hits: list[Hit]) -> str:
    step = statistics.mean(gap for hit in hits for gap in hit.before)
    during = [gap for hit in hits for gap in hit.during]
    lost = (sum(during) - step * len(during)) / len(hits)
    return (
        f"first token in {statistics.median(hit.first_token for hit in hits):.1f} ms. A step takes "
        f"{step:.2f} ms, and meanwhile a median of {statistics.median(during):.2f} and a mean of "
        f"{statistics.mean(during):.2f}, so a stream loses {lost:.1f} ms"
    )


async def until(condition: Callable[[], bool], streams: list[asyncio.Task[Stream]]) -> None:
    while not condition():
        if ended := [task for task in streams if task.done()]:
            ended[0].result()
            raise SystemExit("A stream filled its context too soon. Raise --max-model-len.")
        await asyncio.sleep(0.002)


async def cancel(streams: list[asyncio.Task[Stream]]) -> None:
    for task in streams:
        task.cancel()
    await asyncio.gather(*streams, return_exceptions=True)


class Probe:
    def __init__(self, client: AsyncClient, vocab_size: int, steps: int) -> None:
        self._client = client
        self._vocab_size = vocab_size
        self._steps = steps

    def _prompt(self, length: int) -> list[int]:
        return random.choices(range(self._vocab_size), k=length)

    async def _read(self, prompt: list[int], max_tokens: int | None, stream: Stream) -> Stream:
        stream.started = time.perf_counter()
        async for stream.last in self._client.stream(token_ids=prompt, max_tokens=max_tokens, **GREEDY):
            if not all(-math.inf < logprob <= 0 for logprob in stream.last.logprobs):
                raise SystemExit("The server returned a log-probability that is not one.")
            stream.times += [stream.elapsed()] * len(stream.last.token_ids)
        return stream

    async def decode(self, batch: int, context: int) -> str:
        """The mean step, from when every stream is past its prompt."""
        prompts = [self._prompt(context) for _ in range(batch)]
        streams = [Stream() for _ in range(batch)]
        for prompt in prompts:  # into the cache, so that no stream runs far ahead of the last prompt
            await self._read(prompt, 2, Stream())
        tasks = [asyncio.create_task(self._read(p, None, s)) for p, s in zip(prompts, streams, strict=True)]

        async def count_when(condition: Callable[[], bool]) -> tuple[float, int]:
            await until(condition, tasks)
            return time.perf_counter(), sum(len(stream.times) for stream in streams)

        start, before = await count_when(lambda: min(len(stream.times) for stream in streams) > 8)
        wanted = len(streams[0].times) + self._steps
        end, after = await count_when(lambda: len(streams[0].times) >= wanted)
        await cancel(tasks)
        rate = (after - before) / (end - start)
        return f"decode {batch} x {context}: {1e3 * batch / rate:.2f} ms a token, {rate:,.0f} tokens/s"

    async def prefill(self, length: int) -> str:
        streams = [await self._read(self._prompt(length), 1, Stream()) for _ in range(1 + REPEATS)]
        first = statistics.median(stream.times[0] for stream in streams[1:])
        return f"prefill {length}: first token in {first:.1f} ms, {1e3 * length / first:,.0f} tokens/s"

    async def handoff(self, length: int) -> str:
        """A prompt, and then the same one again."""
        prompts = [self._prompt(length) for _ in range(1 + REPEATS)]
        runs = [[await self._read(prompt, 24, Stream()) for _ in range(2)] for prompt in prompts][1:]
        lines = []
        for name, streams in zip(("cold", "again"), zip(*runs, strict=True), strict=True):
            first, second, step = (
                statistics.median(map(measure, (stream.times for stream in streams)))
                for measure in (lambda t: t[0], lambda t: t[1] - t[0], lambda t: (t[-1] - t[3]) / 20)
            )
            route = streams[-1].last.route
            lines.append(
                f"hand-off {length}, {name}: first token in {first:.1f} ms, second {second:.1f} ms later, "
                f"then {step:.2f} ms a token; {route.pages_transferred} pages by {route.transport or 'none'}"
            )
        return "\n".join(lines)

    async def _ask_again(self, prompt: list[int]) -> float:
        stream = await self._read(prompt, 1, Stream())
        if stream.last.usage.cached_tokens < 0.9 * len(prompt):
            raise SystemExit("The prompt had left the host cache. Raise --kv-offloading-size.")
        await asyncio.sleep(SETTLE_SECONDS)
        return stream.times[0]

    async def host_cache(self, length: int) -> str:
        """Takes turns among more prompts than the device holds, so that each comes back from host memory."""
        pages = max(worker["pages"]["total"] for worker in (await self._client.status())["workers"])
        prompts = [self._prompt(length) for _ in range(math.ceil(pages * PAGE_SIZE / length) + 1)]
        cold = statistics.median([(await self._read(prompt, 1, Stream())).times[0] for prompt in prompts])
        turns = itertools.cycle(prompts)
        again = statistics.median([await self._ask_again(next(turns)) for _ in range(HITS)])
        lines = [
            f"host cache {length}: first token in {cold:.1f} ms cold and {again:.1f} ms from the host, "
            f"{cold / again:.1f} x sooner"
        ]
        for batch in 1, 8:
            on_host = [next(turns) for _ in range(HITS)]
            for tier, asked in ("host", on_host), ("device", on_host[-1:] * HITS):
                hits = [await self._hit_beside(prompt, batch) for prompt in asked]
                lines.append(f"  from the {tier}, beside {batch}: {describe_hits(hits)}")
        return "\n".join(lines)

    async def _hit_beside(self, prompt: list[int], batch: int) -> Hit:
        stream, *others = (Stream() for _ in range(batch))
        tasks = [asyncio.create_task(self._read(self._prompt(32), None, s)) for s in (stream, *others)]
        await until(lambda: len(stream.times) > 8 + self._steps, tasks)
        sent = stream.elapsed()
        answered = sent + await self._ask_again(prompt)
        await until(lambda: stream.times[-1] > answered, tasks)
        await cancel(tasks)
        gaps = list(itertools.pairwise(stream.times[8:]))
        before = [end - start for start, end in gaps if end <= sent]
        during = [end - start for start, end in gaps if end > sent and start < answered]
        return Hit(answered - sent, before, during)


async def measure(target: str, args: argparse.Namespace) -> None:
    async with AsyncClient(target) as client:
        status = await client.status()
        for worker in status["workers"]:
            print(
                *(f"{key}={worker[key]}" for key in ("role", "device", "kernels", "cuda_graphs")), flush=True
            )
        probe = Probe(client, status["vocab_size"], args.steps)
        for length in args.prefill:
            print(await probe.prefill(length), flush=True)
        for length in args.handoff:
            print(await probe.handoff(length), flush=True)
        for length in args.host_cache:
            print(await probe.host_cache(length), flush=True)
        for size in args.decode:
            print(await probe.decode(*map(int, size.split("x"))), flush=True)


@contextmanager
def serving(words: list[str], env: dict[str, str] | None = None) -> Iterator[str]:
    """Yields the gRPC address of `latentserve serve`, once it is ready."""
    command = [sys.executable, "-m", "latentserve", "serve", *words, "--port=0", "--grpc-port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as serve:
        try:
            assert serve.stdout
            if not (ready := re.search(r"gRPC on (\S+),", serve.stdout.readline())):
                raise SystemExit("The server did not start.")
            yield ready[1]
        finally:
            serve.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--decode", nargs="*", default=[], metavar="BATCHxCONTEXT")
    parser.add_argument("--prefill", type=int, nargs="*", default=[], metavar="TOKENS")
    parser.add_argument("--handoff", type=int, nargs="*", default=[], metavar="TOKENS")
    parser.add_argument("--host-cache", type=int, nargs="*", default=[], metavar="TOKENS")
    parser.add_argument("--steps", type=int, default=100, help="decode steps to time")
    parser.add_argument("serve", nargs="+", help="the model and flags")
    args = parser.parse_args()
    started = time.perf_counter()
    with serving(args.serve) as target:
        print(f"start to ready: {time.perf_counter() - started:.1f} s", flush=True)
        asyncio.run(measure(target, args))


if __name__ == "__main__":
    main()
