"""Time running servers at an HTTP client, one after another, with the same requests.

    python -m benchmarks.side_by_side FOLDER latentserve=http://127.0.0.1:8000 vllm=http://127.0.0.1:8001

Each serves FOLDER under that name, and has a context of 33,024 tokens. Prompts are random token ids, and an
answer that comes short is an error. `benchmarks.random_checkpoint` writes a FOLDER from a shape.
"""

import argparse
import asyncio
import json
import random
import re
import statistics
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import aiohttp
import uvloop

DECODED_TOKENS = 160
EDGE_TOKENS = 8
"""At each end of a timed decode, while streams join and leave."""
LEAST_STEPS = 40
"""That all streams must share. A fast server can all but end the first stream while the others arrive."""
TRIES = 5


@dataclass(frozen=True)
class Answer:
    sent: float
    arrivals: list[float]  # of each token


class Server:
    def __init__(self, http: aiohttp.ClientSession, folder: str, seed: str) -> None:
        self._http = http
        self._folder = folder
        self.random = random.Random(seed)
        self._ids = range(3, json.loads(Path(folder, "config.json").read_text())["vocab_size"])

    def prompt(self, length: int) -> list[int]:
        return self.random.choices(self._ids, k=length)

    async def ask(self, prompt: list[int], tokens: int, **sampling: float) -> Answer:
        body = {"model": self._folder, "prompt": prompt, "max_tokens": tokens, "temperature": 0, **sampling}
        body |= {"stream": True, "ignore_eos": True}
        answer = Answer(time.perf_counter(), [])
        async with self._http.post("/v1/completions", json=body) as reply:
            if not reply.ok:
                raise SystemExit(f"{reply.url} answered {reply.status}: {await reply.text()}")
            async for line in reply.content:
                if line.startswith(b"data: {"):  # each word of the vocabulary has one t
                    count = json.loads(line.removeprefix(b"data: "))["choices"][0]["text"].count("t")
                    answer.arrivals.extend([time.perf_counter()] * count)
        if len(answer.arrivals) != tokens:
            raise SystemExit(f"{reply.url} sent {len(answer.arrivals)} tokens of {tokens}.")
        return answer


async def first_token(length: int, server: Server) -> str:
    _, *answers = [await server.ask(server.prompt(length), 1) for _ in range(3 if length > 9000 else 7)]
    return f"{1e3 * statistics.median(a.arrivals[0] - a.sent for a in answers):.1f} ms"


async def shared_prefix(requests: int, length: int, server: Server) -> str:
    prefix = server.prompt(length)
    began = time.perf_counter()
    await asyncio.gather(*(server.ask(prefix + server.prompt(64), 1) for _ in range(requests)))
    return f"{1e3 * (time.perf_counter() - began):.0f} ms"


async def decode(batch: int, context: int, server: Server, **sampling: float) -> str:
    """The mean step while all streams run. Their prompts are cached first, so that they start together."""
    prompts = [server.prompt(context) for _ in range(batch)]
    await asyncio.gather(*(server.ask(prompt, 2, **sampling) for prompt in prompts))
    for _ in range(TRIES):
        answers = await asyncio.gather(*(server.ask(p, DECODED_TOKENS, **sampling) for p in prompts))
        start = max(answer.arrivals[EDGE_TOKENS] for answer in answers)
        end = min(answer.arrivals[-EDGE_TOKENS] for answer in answers)
        steps = sum(start < arrival <= end for answer in answers for arrival in answer.arrivals) / batch
        if steps >= LEAST_STEPS:
            return f"{1e3 * (end - start) / steps:.2f} ms"
    raise SystemExit(f"The {batch} streams hardly ran together. Give the server more KV cache.")


async def load(users: int, requests: int, prompt: int, answer: int, server: Server) -> str:
    """Lengths vary by half either way. The second of two rounds counts, as the first may compile."""

    def around(length: int) -> int:
        return server.random.randint(length // 2, 3 * length // 2)

    async def user(todo: list[tuple[list[int], int]]) -> None:
        while todo:
            await server.ask(*todo.pop())

    for _ in range(2):
        todo = [(server.prompt(around(prompt)), around(answer)) for _ in range(requests)]
        tokens = sum(count for _, count in todo)
        began = time.perf_counter()
        await asyncio.gather(*(user(todo) for _ in range(users)))
    return f"{tokens / (time.perf_counter() - began):,.0f} tokens/s"


CELLS: dict[str, Callable[[Server], Awaitable[str]]] = {
    "warm-up": partial(load, 64, 96, 768, 24),
    **{f"first token, {n:,}": partial(first_token, n) for n in (100, 256, 1024, 8192, 32000)},
    "16 share a cold 8,192": partial(shared_prefix, 16, 8192),
    **{
        f"decode {b} x {n:,}": partial(decode, b, n)
        for b, n in [(1, 1024), (1, 16384), (16, 4096), (128, 2048)]
    },
    "decode 128 x 256, top-p": partial(decode, 128, 256, temperature=0.6, top_p=0.95),
    "16 users, 1,024 in, 128 out": partial(load, 16, 64, 1024, 128),
    "128 users, 1,024 in, 128 out": partial(load, 128, 384, 1024, 128),
    "32 users, 6,144 in, 64 out": partial(load, 32, 64, 6144, 64),
}


async def compare(folder: str, urls: dict[str, str], pattern: str) -> None:
    for name in filter(re.compile(pattern).search, CELLS):
        results = []
        for label, url in urls.items():
            connector = aiohttp.TCPConnector(limit=0, force_close=True)
            async with aiohttp.ClientSession(url, connector=connector) as http:
                results.append(f"{label} {await CELLS[name](Server(http, folder, seed=name))}")
        print(f"{name:30}", "   ".join(results), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("servers", nargs="+", metavar="NAME=URL")
    parser.add_argument("--cells", default="", metavar="REGEX", help="only the cells whose names match")
    args = parser.parse_args()
    if not all("=" in server for server in args.servers):
        parser.error("give each server as NAME=URL")
    uvloop.run(compare(args.folder, dict(server.split("=", 1) for server in args.servers), args.cells))


if __name__ == "__main__":
    main()
