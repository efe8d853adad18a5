"""/v1/completions, /v1/chat/completions and /v1/models."""

import asyncio
import json
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

from aiohttp import web

from latentserve.errors import InvalidRequest
from latentserve.gateway import limits
from latentserve.gateway.core import Gateway, translate
from latentserve.gateway.failures import Kind, NotFound, TooLarge, explain
from latentserve.gateway.intake import Order
from latentserve.gateway.openai import bodies
from latentserve.gateway.openai.bodies import Ask
from latentserve.gateway.openai.choices import ChatChoice, CompletionChoice, Json, Spelling, total
from latentserve.gateway.openai.fields import Fields
from latentserve.gateway.query import Delta, Ending

Choice = ChatChoice | CompletionChoice


@dataclass(frozen=True)
class _Endpoint:
    read: Callable[[Fields, str], Ask]
    choice: type[Choice]
    id_prefix: str
    whole: str  # the `object` of a whole reply
    chunk: str


_CHAT = _Endpoint(bodies.chat, ChatChoice, "chatcmpl", "chat.completion", "chat.completion.chunk")
_COMPLETION = _Endpoint(bodies.completion, CompletionChoice, "cmpl", "text_completion", "text_completion")


class OpenAIRoutes:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._model = gateway.settings.served_model_name or gateway.settings.model
        self._spelling = Spelling(gateway.intake.vocabulary)
        self._started = int(time.time())
        self.routes = [
            web.post("/v1/chat/completions", self._chat),
            web.post("/v1/completions", self._completion),
            web.get("/v1/models", self._models),
            web.get("/v1/models/{name:.+}", self._one_model),
        ]

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        return await self._serve(request, _CHAT)

    async def _completion(self, request: web.Request) -> web.StreamResponse:
        return await self._serve(request, _COMPLETION)

    async def _models(self, request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [self._describe(self._model)]})

    async def _one_model(self, request: web.Request) -> web.Response:
        return web.json_response(self._describe(request.match_info["name"]))

    def _describe(self, name: str) -> Json:
        self._check_model(name)
        fixed = {"id": name, "object": "model", "created": self._started, "owned_by": "latentserve"}
        return fixed | {"max_model_len": self._gateway.context}

    def _check_model(self, name: str) -> None:
        if name != self._model:
            raise NotFound(f"The model {name[:200]!r} is not served here. Ask for {self._model!r}.")

    def _ask(self, endpoint: _Endpoint, body: bytes, request_id: str) -> Ask:
        limits.check_unicode("X-Request-Id", request_id)
        fields = Fields(limits.parse_object("The body", body))
        self._check_model(fields.take("model", str) or self._model)
        return endpoint.read(fields, request_id)

    async def _serve(self, request: web.Request, endpoint: _Endpoint) -> web.StreamResponse:
        arrived = time.monotonic()
        request_id = request.headers.get("X-Request-Id") or f"{endpoint.id_prefix}-{secrets.token_hex(12)}"
        with self._gateway.admit() as widen:
            body = await _read(request)
            ask = await translate(len(body), lambda: self._ask(endpoint, body, request_id))
            widen(len(ask.queries) * ask.n)
            accepted = await self._gateway.accept(ask.queries)
            orders = [_variant(order, index) for order in accepted for index in range(ask.n)]
            choices = [
                endpoint.choice(ask, i, o.request.prompt, self._spelling) for i, o in enumerate(orders)
            ]
            kind = endpoint.chunk if ask.stream else endpoint.whole
            head = {"id": request_id, "object": kind, "created": int(time.time()), "model": self._model}
            if ask.stream:
                return await self._stream(_Events(request), ask, head, orders, choices, arrived)
            deltas: list[list[Delta]] = [[] for _ in orders]

            async def keep(index: int, delta: Delta) -> None:
                deltas[index].append(delta)

            usage = _usage(ask, await self._run(orders, arrived, keep))
            whole = [choice.whole(total(own)) for choice, own in zip(choices, deltas, strict=True)]
            return web.json_response(head | {"choices": whole, "usage": usage})

    async def _stream(
        self,
        events: "_Events",
        ask: Ask,
        head: Json,
        orders: list[Order],
        choices: list[Choice],
        arrived: float,
    ) -> web.StreamResponse:
        async def send(index: int, delta: Delta) -> None:
            await events.send(json.dumps(head | {"choices": [choices[index].chunk(delta)]}))

        try:
            endings = await self._run(orders, arrived, send)
        except Exception as error:
            if not events.response.prepared or isinstance(error, ConnectionError):
                raise
            # The status has left, so the error is an event, and no [DONE] follows it.
            await events.send(json.dumps(error_body(*explain(error))))
            self._gateway.count_failure(error)
            return events.response
        if ask.include_usage:
            await events.send(json.dumps(head | {"choices": [], "usage": _usage(ask, endings)}))
        await events.send("[DONE]")
        return events.response

    async def _run(
        self, orders: Sequence[Order], arrived: float, take: Callable[[int, Delta], Awaitable[None]]
    ) -> list[Ending]:
        """Run all choices at once. The first failure ends the others."""

        async def run(index: int) -> Ending:
            async with aclosing(self._gateway.answer(orders[index], arrived)) as deltas:
                async for delta in deltas:
                    await take(index, delta)
            assert delta.ending
            return delta.ending

        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(run(index)) for index in range(len(orders))]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in tasks]


class _Events:
    """Server-sent events. The headers wait for the first one, so an early failure gets its own status."""

    def __init__(self, request: web.Request) -> None:
        self._request, self._turn = request, asyncio.Lock()
        headers = {
            "Content-Type": "text/event-stream",
            "Cache-Control": "no-cache",
            "X-Accel-Buffering": "no",
        }
        self.response = web.StreamResponse(headers=headers)

    async def send(self, data: str) -> None:
        async with self._turn:
            if not self.response.prepared:
                await self.response.prepare(self._request)
            await self.response.write(f"data: {data}\n\n".encode())


async def _read(request: web.Request) -> bytes:
    try:
        return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise TooLarge(f"The body has more than {limits.MAX_REQUEST_BYTES} bytes.") from None
    except web.RequestPayloadError:
        raise InvalidRequest("The body does not match its Content-Encoding or length.") from None


def error_body(kind: Kind, message: str) -> Json:
    return {"error": {"message": message, "type": kind.openai_type, "param": None, "code": kind.name}}


def _variant(order: Order, index: int) -> Order:
    """Choice `index` of a prompt has the seed plus `index`."""
    sampling = order.request.sampling
    seed = (sampling.seed + index + 2**63) % 2**64 - 2**63
    return replace(order, request=replace(order.request, sampling=replace(sampling, seed=seed)))


def _usage(ask: Ask, endings: Sequence[Ending]) -> Json:
    prompts = endings[:: ask.n]
    prompt_tokens = sum(ending.prompt_tokens for ending in prompts)
    completion_tokens = 0 if ask.echo_only else sum(ending.completion_tokens for ending in endings)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(ending.cached_tokens for ending in prompts)},
    }
