"""A request's tokens, from as many attempts as it takes. Each attempt goes on from the tokens so far."""

import asyncio
import logging
import time
from collections import Counter
from dataclasses import dataclass, replace

from latentserve.core import token_ids
from latentserve.core.request import Request, Token
from latentserve.errors import InvalidRequest, Overloaded, Unavailable
from latentserve.gateway.routing import spill
from latentserve.gateway.routing.attempt import Attempt, Cause, Failure
from latentserve.gateway.routing.fleet import Fleet
from latentserve.gateway.routing.rounds import Rounds
from latentserve.gateway.routing.router import Route, Router
from latentserve.gateway.routing.worker_client import WorkerClient
from latentserve.gateway.settings import GatewaySettings
from latentserve.kvtransfer.records import LEASE_SECONDS
from latentserve.runtime.logs import for_request
from latentserve.runtime.metrics import GatewayMetrics
from latentserve.runtime.tracing import Tracer, current_call

log = logging.getLogger(__name__)

MAX_UNREAD_TOKENS = 8192
MAX_UNREAD_LOGPROBS = 32_768  # with their alternatives
MAX_MOVES = 64  # a worker gives a request back unharmed when it drains, or when pages run short
TRANSFER_FAILURES_BEFORE_LOCAL = 2
REVOCATIONS_BEFORE_LOCAL = 8  # a worker that computes the prompt itself preempts it, and keeps it
PAUSE_SECONDS = 0.1  # before asking workers that have just refused
RECONNECT_WAIT_SECONDS = LEASE_SECONDS  # for lost workers to turn out alive, before a request is given up


@dataclass(frozen=True)
class Backend:
    """What all of a gateway's generations share."""

    settings: GatewaySettings
    fleet: Fleet
    router: Router
    rounds: Rounds
    metrics: GatewayMetrics
    tracer: Tracer


class Generation:
    """Starts at once. Call `take` until the last token, and `close` in any case."""

    def __init__(self, backend: Backend, request: Request, cache_salt: str) -> None:
        self.attempt: Attempt | None = None  # the latest
        self.first: Attempt | None = None  # the one that gave the first token
        self.attempts = 0
        self._backend = backend
        self._request = request
        self._salt = cache_salt
        self._log = for_request(log, request.id)
        self._output: list[int] = []
        self._unread: list[Token] = []
        self._most_unread = min(MAX_UNREAD_TOKENS, MAX_UNREAD_LOGPROBS // (1 + request.sampling.top_logprobs))
        self._error: BaseException | None = None
        self._news = asyncio.Event()
        self._failures: Counter[Cause] = Counter()
        self._senders: list[WorkerClient] = []  # of the transfers that failed
        self._lost: list[WorkerClient] = []
        self._cut_off: set[str] = set()  # workers whose connections ended under an attempt
        self._excluded: set[str] = set()
        self._refused: set[str] = set()  # by workers with a full queue
        self._num_revocations = 0
        self._span = current_call.get().child("llm_request")
        self._task = asyncio.create_task(self._run())

    async def take(self) -> list[Token]:
        """All unread tokens, at least one. A reader that falls behind gets fewer and longer messages."""
        while not self._error:
            await self._news.wait()
            self._news.clear()
            if self._unread:
                break
        if self._error and not self._unread:
            raise self._error
        tokens, self._unread = self._unread, []
        return tokens

    def close(self, error: BaseException | None = None) -> None:
        """Free the workers. The reader gets `error` after the unread tokens."""
        self._error = self._error or error
        self._news.set()
        self._task.cancel()
        if self.attempt:
            self.attempt.end()
        if self._span.is_recording:
            self._end_span()

    def _end_span(self) -> None:
        self._span.set(
            {
                "gen_ai.request.id": self._request.id,
                "gen_ai.usage.prompt_tokens": len(self._request.prompt),
                "gen_ai.usage.completion_tokens": len(self._output),
                "latentserve.cached_tokens": self.first.cached_tokens if self.first else 0,
            }
        )
        self._span.end(type(self._error).__name__ if self._error else "")

    def _deliver(self, token: Token) -> None:
        self.first = self.first or self.attempt
        self._output.append(token.id)
        self._unread.append(token)
        self._backend.rounds.wake(self._news)
        if len(self._unread) > self._most_unread:
            self._unread = []
            self.close(
                Overloaded(f"The client fell {self._most_unread} tokens behind. Read the stream sooner.")
            )

    async def _run(self) -> None:
        try:
            while failure := await self._try():
                await self._classify_failure(failure)
        except Exception as error:
            self.close(error)

    async def _try(self) -> Failure | None:
        route = await self._place()
        sampling = self._request.sampling
        request = replace(
            self._request,
            output=tuple(self._output),
            sampling=replace(sampling, prompt_logprobs=False) if self._output else sampling,
            chain_root=self._backend.router.root(route.worker, self._salt),
        )
        self.attempts += 1
        self.attempt = Attempt(
            request,
            route,
            self._deliver,
            self._backend.router,
            self._backend.metrics,
            self._span.child("attempt"),
        )
        return await self.attempt.ended

    async def _place(self) -> Route:
        fleet = self._backend.fleet
        router = self._backend.router
        tokens = token_ids.pack(self._request.prompt) + token_ids.pack(self._output)
        is_scored = self._request.sampling.prompt_logprobs and not self._output
        deadline = time.monotonic() + self._backend.settings.worker_wait
        while True:
            if workers := self._candidates():
                prompt = await router.match(workers, tokens, self._salt, is_scored=is_scored)
                if workers := self._candidates():  # which may have changed during the look-up
                    break
            if (left := deadline - time.monotonic()) <= 0:
                raise Unavailable("No worker left can go on." if fleet.ready() else fleet.why_none())
            await fleet.changed(left)
        return router.route(
            workers,
            prompt,
            self._excluded | self._refused,
            one_token=self._request.sampling.max_tokens - len(self._output) == 1,
            hand_off=self._may_hand_off(),
        )

    def _may_hand_off(self) -> bool:
        transfers_fail = self._failures[Cause.TRANSFER] >= TRANSFER_FAILURES_BEFORE_LOCAL
        return not transfers_fail and self._num_revocations < REVOCATIONS_BEFORE_LOCAL

    def _candidates(self) -> list[WorkerClient]:
        length = len(self._request.prompt) + self._request.sampling.max_tokens
        workers = [worker for worker in self._backend.fleet.ready() if worker.report.max_model_len >= length]
        if self.first:  # an answer is never finished by other weights
            weights = self.first.worker.report.traits.get("weights")
            workers = [worker for worker in workers if worker.report.traits.get("weights") == weights]
        return workers

    async def _classify_failure(self, failure: Failure) -> None:
        """Raise unless the failure is worth another attempt."""
        assert self.attempt
        cause = failure.cause
        said = f"worker {failure.worker_id}: {failure.message}"
        if cause is Cause.INVALID:
            raise InvalidRequest(failure.message)
        self._failures[cause] += 1
        if cause is Cause.OVERLOADED:
            return await self._on_refusal(failure)
        if cause is Cause.MOVED and self.attempt.reserved_at is not None:
            self._num_revocations += 1
        if cause is Cause.TRANSFER and self.attempt.prefill:
            self._backend.metrics.transfer_failures.inc()
            self._excluded.add(self.attempt.prefill.id)
            self._senders.append(self.attempt.prefill)
        else:
            self._excluded.add(failure.worker_id)
        if cause is Cause.LOST:
            self._on_loss(self._worker_of(failure))
        if await self._broke_too_many() or self._failures[Cause.MOVED] > MAX_MOVES:
            raise Unavailable(f"Gave up after {self.attempts} attempts. The last ended on {said}")
        self._backend.metrics.moves.labels(cause.value).inc()
        self._log.warning("Trying again after %d tokens (%s) on %s", len(self._output), cause.value, said)
        if cause is Cause.MOVED and self._failures[cause] > 1:
            await asyncio.sleep(PAUSE_SECONDS)

    def _worker_of(self, failure: Failure) -> WorkerClient:
        assert self.attempt
        worker = self.attempt.worker if self.attempt.worker.id == failure.worker_id else self.attempt.prefill
        assert worker
        return worker

    def _on_loss(self, worker: WorkerClient) -> None:
        """Count one death once, however many attempts it ends."""
        assert self.attempt
        gone = self._lost + [sender for sender in self._senders if not sender.connected]
        self._lost.append(worker)
        # A deployment's attention groups exit one after another, and a retry can reach the next in time.
        deployment = worker.report.deployment
        if deployment and worker not in gone and any(other.report.deployment == deployment for other in gone):
            self._failures[Cause.LOST] -= 1
        elif not worker.connected:
            self._cut_off.add(worker.id)
        if worker in self._senders and not self.attempt.offered:
            # It has not answered since its transfer failed, so that was the first sign of this same loss.
            self._senders.remove(worker)
            self._failures[Cause.TRANSFER] -= 1

    async def _broke_too_many(self) -> bool:
        """The request may be what breaks its workers, so it gets to break only a few.

        A failed transfer whose sender lives broke nothing. Nor, once for each worker, did a lost
        connection that comes back: a gateway that was paused finds all of its connections gone.
        """
        fleet = self._backend.fleet
        deadline = time.monotonic() + RECONNECT_WAIT_SECONDS
        while True:
            absent = self._cut_off - {worker.id for worker in fleet.ready()}
            harmful = sum(self._failures[kind] for kind in (Cause.LOST, Cause.INTERNAL, Cause.TRANSFER))
            harmful -= sum(sender.connected for sender in self._senders) + len(self._cut_off - absent)
            if harmful < self._backend.settings.max_attempts:
                return False
            if not absent or (left := deadline - time.monotonic()) <= 0:
                return True
            await fleet.changed(left)

    async def _on_refusal(self, failure: Failure) -> None:
        assert self.attempt
        self._refused.add(failure.worker_id)
        refuser = self._worker_of(failure)
        pool = {
            worker.id
            for worker in self._candidates()
            if worker.role == refuser.role or spill.has_room(worker, self.attempt.prompt)
        }
        if pool - self._refused and self._failures[Cause.OVERLOADED] <= len(self._backend.fleet.workers):
            return
        # A new request is refused at once. One that has begun, or had to give up its pages, waits for room.
        is_new = not self._output and not self._num_revocations
        waited = self._failures[Cause.OVERLOADED] * PAUSE_SECONDS
        if is_new or waited > self._backend.settings.worker_wait:
            raise Overloaded(f"The workers' queues are full. Try again later. {failure.message}")
        self._refused.clear()
        await asyncio.sleep(PAUSE_SECONDS)
