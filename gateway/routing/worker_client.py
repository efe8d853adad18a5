"""A gateway's connection to one worker: batched commands out, events in, and heartbeats both ways."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Protocol

import grpc

from latentserve.config.settings import ServiceSettings
from latentserve.core.block_hash import pages_for
from latentserve.core.request import Token
from latentserve.errors import ConfigError, Unavailable
from latentserve.gateway.routing.routed_prompts import RoutedPrompts
from latentserve.kvtransfer.records import LEASE_SECONDS, WorkerRecord
from latentserve.proto import worker_pb2 as pb
from latentserve.proto.worker_pb2_grpc import WorkerStub
from latentserve.runtime import security

log = logging.getLogger(__name__)

BEAT_SECONDS = 0.25
QUIET_BEATS = 6  # after this much silence, new requests prefer other workers
RECONNECT_SECONDS = (0.05, 1.0)  # first and longest wait
COMMANDS_PER_MESSAGE = 64
MESSAGE_BYTES = 4 << 20  # no command is added past this, so long prompts stay below a worker's limit
DESCRIBE_SECONDS = 1.0


class Listener(Protocol):
    def on_event(self, worker: "WorkerClient", event: pb.Event) -> None: ...

    def on_token(self, position: int, token: Token) -> None: ...

    def on_lost(self, worker: "WorkerClient", reason: str) -> None: ...


class WorkerClient:
    def __init__(self, settings: ServiceSettings, record: WorkerRecord, changed: Callable[[], None]) -> None:
        self.record = record
        self.id = record.id
        self.report = pb.Report()
        self.state = "connecting"  # then as in inference.proto's WorkerStatus
        self.problem = ""
        self.listeners: dict[int, Listener] = {}  # by attempt
        self.routed = RoutedPrompts()
        self._others_requests = self._others_queued_tokens = 0
        self._settings = settings
        self._changed = changed
        self._metadata = security.cluster_metadata(settings)
        self._stub: Any = None  # while connected
        self._outbox: deque[pb.Command] = deque()
        self._wake = asyncio.Event()
        self._silent_beats = 0

    @property
    def role(self) -> str:
        return self.report.role or self.record.role

    @property
    def connected(self) -> bool:
        return self.state not in ("connecting", "unreachable")

    @property
    def quiet(self) -> bool:
        return self._silent_beats >= QUIET_BEATS

    # A report is up to half a second old, so it only supplies the other gateways' share of the load.
    @property
    def requests(self) -> int:
        return self._others_requests + len(self.listeners)

    @property
    def queued_tokens(self) -> int:
        return self._others_queued_tokens + self.routed.queued_tokens

    def lacks_pages(self, num_tokens: int) -> bool:
        return self.report.pages_free + self.report.pages_cached < pages_for(num_tokens)

    def send(self, command: pb.Command) -> None:
        if self.connected:  # otherwise the worker has ended all our attempts
            self._outbox.append(command)
            self._wake.set()

    async def describe(self) -> pb.Report:
        """A fresh report, or the last one if the worker does not answer."""
        if not self.connected:
            return self.report
        call = self._stub.Describe(pb.Empty(), timeout=DESCRIBE_SECONDS, metadata=self._metadata)
        # A connection that ends meanwhile cancels the call, which must not cancel the caller.
        (report,) = await asyncio.gather(call, return_exceptions=True)
        return report if isinstance(report, pb.Report) else self.report

    async def run(self) -> None:
        """Stay connected until cancelled."""
        pause, longest = RECONNECT_SECONDS
        while True:
            try:
                async with security.cluster_channel(self._settings, self.record.address) as channel:
                    self._stub = WorkerStub(channel)
                    reason = await self._attach()
                    pause = RECONNECT_SECONDS[0] if self.connected else min(2 * pause, longest)
                    self._outbox.clear()
                    self._set_state("unreachable", reason)
            except ConfigError as error:  # the TLS files are read each time, and may be in mid-renewal
                pause = longest
                self._set_state("unreachable", str(error))
            await asyncio.sleep(pause)

    async def _attach(self) -> str:
        """One connection. Returns why it ended."""
        self._silent_beats = 0
        call = self._stub.Attach(metadata=self._metadata)
        enders = [asyncio.create_task(self._read(call)), asyncio.create_task(self._watch())]
        writer = asyncio.create_task(self._write(call))
        try:
            done, _ = await asyncio.wait(enders, return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()
        finally:
            call.cancel()
            for task in (*enders, writer):
                task.cancel()

    async def _watch(self) -> str:
        # Silence is counted in beats, not read from a clock: a stall of this loop is not the worker's.
        while self._silent_beats * BEAT_SECONDS < LEASE_SECONDS:
            await asyncio.sleep(BEAT_SECONDS)
            self._silent_beats += 1
            self._wake.set()
        return f"it was silent for {LEASE_SECONDS:g} s"

    async def _write(self, call: grpc.aio.StreamStreamCall) -> None:
        with suppress(grpc.RpcError, asyncio.InvalidStateError):  # the reader learns why
            while True:
                self._wake.clear()
                commands: list[pb.Command] = []
                size = 0
                while self._outbox and len(commands) < COMMANDS_PER_MESSAGE and size < MESSAGE_BYTES:
                    commands.append(self._outbox.popleft())
                    size += commands[-1].ByteSize()
                await call.write(pb.Commands(commands=commands))
                if not self._outbox:
                    await self._wake.wait()

    async def _read(self, call: grpc.aio.StreamStreamCall) -> str:
        """Raises nothing: gRPC can answer a cancel with the call's error, which nobody would then collect."""
        try:
            async for message in call:
                self._take_events(message)
        except grpc.aio.AioRpcError as error:
            return f"{error.code().name}: {error.details()}"
        except Unavailable as error:
            return str(error)
        except Exception:
            log.exception("Could not handle a message from worker %s.", self.id)
            return "it sent a message that could not be handled"
        return "it closed the connection"

    def _take_events(self, message: pb.Events) -> None:
        self._silent_beats = 0
        if message.HasField("report"):
            self._take_report(message.report)
        for event in message.events:
            if listener := self.listeners.get(event.attempt):
                listener.on_event(self, event)
        tokens = message.tokens
        for attempt, position, token in zip(tokens.attempts, tokens.positions, unpack(tokens), strict=True):
            if listener := self.listeners.get(attempt):
                listener.on_token(position, token)

    def _take_report(self, report: pb.Report) -> None:
        if report.worker_id != self.id:
            raise Unavailable(f"worker {report.worker_id} has taken its address")
        role_before = self.role
        self.report = report
        if self.role != role_before:
            log.info("Worker %s is now in the %s pool.", self.id, self.role)
        self._others_requests = max(0, report.requests - len(self.listeners))
        self._others_queued_tokens = max(0, report.queued_tokens - self.routed.queued_tokens)
        state = pb.Report.State.Name(report.state).removeprefix("STATE_").lower()
        self._set_state(state, "its engine stopped making progress" if state == "stuck" else "")

    def _set_state(self, state: str, problem: str) -> None:
        before, self.state, self.problem = self.state, state, problem
        if state == before:
            return
        if problem:
            expected = before == "draining"
            level = logging.INFO if expected else logging.WARNING
            log.log(level, "Lost %s worker %s: %s", self.role, self.id, problem)
            for listener in list(self.listeners.values()):
                listener.on_lost(self, problem)
        elif state == "ready":
            log.info("Using %s worker %s at %s.", self.role, self.id, self.record.address)
        self._changed()


def unpack(tokens: pb.Tokens) -> Iterator[Token]:
    if not tokens.top:
        return map(Token, tokens.ids, tokens.logprobs)
    top = {entry: tuple(zip(t.ids, t.logprobs, strict=True)) for entry, t in tokens.top.items()}
    return map(Token, tokens.ids, tokens.logprobs, (top.get(entry, ()) for entry in range(len(tokens.ids))))
