"""The one place where errors become gRPC and HTTP statuses, and the API key that guards both fronts."""

import asyncio
import hmac
import logging
from dataclasses import dataclass

from grpc import StatusCode

from latentserve.errors import InvalidRequest, LatentServeError, Overloaded, Unavailable

log = logging.getLogger(__name__)


class Unauthenticated(LatentServeError):
    """The API key is missing or wrong."""


class NotFound(LatentServeError):
    """No such model or route."""


class TooLarge(LatentServeError):
    """The request has more bytes than are read."""


@dataclass(frozen=True)
class Kind:
    name: str  # in metrics, and OpenAI's `code`
    grpc: StatusCode
    http: int
    openai_type: str


_CANCELLED = Kind("cancelled", StatusCode.CANCELLED, 499, "invalid_request_error")
_INTERNAL = Kind("internal", StatusCode.INTERNAL, 500, "server_error")
_KINDS: dict[type[BaseException], Kind] = {
    InvalidRequest: Kind("invalid_request", StatusCode.INVALID_ARGUMENT, 400, "invalid_request_error"),
    Unauthenticated: Kind("invalid_api_key", StatusCode.UNAUTHENTICATED, 401, "invalid_request_error"),
    NotFound: Kind("not_found", StatusCode.NOT_FOUND, 404, "invalid_request_error"),
    TooLarge: Kind("request_too_large", StatusCode.RESOURCE_EXHAUSTED, 413, "invalid_request_error"),
    Overloaded: Kind("overloaded", StatusCode.RESOURCE_EXHAUSTED, 429, "rate_limit_error"),
    Unavailable: Kind("unavailable", StatusCode.UNAVAILABLE, 503, "server_error"),
    asyncio.CancelledError: _CANCELLED,
    ConnectionError: _CANCELLED,
}
MAX_MESSAGE_LENGTH = 800  # gRPC drops a status whose escaped text passes 8 KiB


def classify(error: BaseException) -> Kind:
    return next((kind for type_, kind in _KINDS.items() if isinstance(error, type_)), _INTERNAL)


def explain(error: Exception) -> tuple[Kind, str]:
    """What to tell the client. A bug is logged here, and its details stay here."""
    if (kind := classify(error)) is _INTERNAL:
        log.error("A request met a bug.", exc_info=error)
        return kind, "The gateway met a bug. Its log has the details."
    return kind, str(error)[:MAX_MESSAGE_LENGTH].encode(errors="replace").decode()


def check_api_key(key: str, authorization: str) -> None:
    scheme, _, offered = authorization.partition(" ")
    right = hmac.compare_digest(offered.strip().encode(errors="replace"), key.encode())
    if key and not (right and scheme.lower() == "bearer"):
        raise Unauthenticated("The API key is missing or wrong. Send `authorization: Bearer KEY`.")
