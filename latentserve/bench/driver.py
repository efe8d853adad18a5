"""Sends a workload to a gateway, from several processes if need be, and times every message."""

import asyncio
import multiprocessing
import signal
import time
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from threading import Barrier
from typing import Any

import uvloop

from latentserve.bench.workload import Shape
from latentserve.client import AsyncClient, CallFailed


@dataclass(frozen=True)
class Load:
    client: dict[str, Any] = field(repr=False)  # arguments of `AsyncClient`
    vocab_size: int
    concurrency: int  # 0: no limit
    seed: int
    cache_salt: str
    temperature: float
    timeout: float


@dataclass
class Outcome:
    """Times are on the monotonic clock, which all processes of a machine share."""

    shape: Shape
    start: float  # when it was due, so that a slow server cannot hide its queue by holding up the sender
    end: float = 0.0
    times: array = field(default_factory=lambda: array("d"))  # of each message with tokens
    counts: array = field(default_factory=lambda: array("I"))  # and how many it had
    cached_tokens: int = 0
    pages_transferred: int = 0
    transport: str = ""
    error: str = ""


@dataclass(frozen=True)
class Run:
    outcomes: list[Outcome]
    client_busy: float  # the largest share of a core that a sending process used


def drive(load: Load, shapes: Sequence[Shape], processes: int = 1) -> Run:
    processes = min(processes, len(shapes), load.concurrency or processes)
    if processes == 1:
        return _drive_share(load, shapes, load.concurrency)
    context = multiprocessing.get_context("spawn")
    shares = [
        (load, shapes[i::processes], len(range(i, load.concurrency, processes))) for i in range(processes)
    ]
    with context.Pool(processes, _start_together, (context.Barrier(processes),)) as pool:
        runs = pool.starmap(_drive_share, shares, chunksize=1)
    outcomes = sorted((outcome for run in runs for outcome in run.outcomes), key=lambda o: o.shape.index)
    return Run(outcomes, max(run.client_busy for run in runs))


def _start_together(barrier: Barrier) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends the pool
    barrier.wait()


def _drive_share(load: Load, shapes: Sequence[Shape], concurrency: int) -> Run:
    return uvloop.run(_send_all(load, shapes, concurrency or len(shapes)))


async def _send_all(load: Load, shapes: Sequence[Shape], concurrency: int) -> Run:
    places = asyncio.Semaphore(concurrency)
    outcomes = []
    async with AsyncClient(**load.client) as client:
        await client.status()  # connects
        began, cpu = time.monotonic(), time.process_time()
        async with asyncio.TaskGroup() as streams:
            for shape in shapes:
                fields = shape.request(load.vocab_size, load.seed)
                due = None if shape.arrival is None else began + shape.arrival
                await asyncio.sleep(0 if due is None else due - time.monotonic())
                await places.acquire()
                now = time.monotonic()
                outcomes.append(Outcome(shape, min(now, due or now)))
                stream = streams.create_task(_send(client, load, fields, outcomes[-1]))
                stream.add_done_callback(lambda _: places.release())
                await asyncio.sleep(0)  # it is sent before the next prompt is made
        return Run(outcomes, (time.process_time() - cpu) / (time.monotonic() - began))


async def _send(client: AsyncClient, load: Load, fields: dict[str, Any], outcome: Outcome) -> None:
    options: dict[str, Any] = {"temperature": load.temperature, "cache_salt": load.cache_salt}
    try:
        async for delta in client.stream(timeout=load.timeout, **fields, **options):
            if count := len(delta.token_ids):
                outcome.times.append(time.monotonic())
                outcome.counts.append(count)
            if delta.finish_reason:
                outcome.cached_tokens = delta.usage.cached_tokens
                outcome.pages_transferred = delta.route.pages_transferred
                outcome.transport = delta.route.transport
        if sum(outcome.counts) != outcome.shape.output_len:
            outcome.error = "The stream ended with the wrong number of tokens."
    except CallFailed as error:
        outcome.error = str(error)
    outcome.end = time.monotonic()
