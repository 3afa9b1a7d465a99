"""What every route shares: who may call it, how a body is read, and how it answers."""

import time
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from agentloop.errors import Blocked, StoreError
from agentloop_web.runs import HEARTBEAT_SECONDS, ShuttingDown, logger
from agentloop_web.state import ChatState
from agentloop_web.stream import ChatStream

PRIVATE = {"cache-control": "no-store, no-transform", "x-content-type-options": "nosniff"}

Post = TypeVar("Post")


def refuse_other_sites(request: Request, allowed_origins: Collection[str]) -> None:
    """A browser sends the user's cookies with a request from any page, and says whose it is."""
    origin, site = request.headers.get("origin"), request.headers.get("sec-fetch-site")
    if site is not None:
        is_own = site in ("same-origin", "none")
    else:  # browsers leave it out on plain HTTP, and other programs send neither
        is_own = origin is None or origin.partition("://")[2] == request.headers.get("host")
    if not (is_own or origin in allowed_origins):
        raise HTTPException(403, "Requests from other sites are refused.")


async def read_post(request: Request, parse: Callable[[Any], Post]) -> Post:
    """A request's JSON, in one protocol's terms."""
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type != "application/json":
        raise HTTPException(415, "The body must be application/json.")
    try:
        data = from_json(await request.body(), allow_inf_nan=False)
    except (ValueError, ClientDisconnect):
        raise HTTPException(400, "The body is not valid JSON.") from None
    try:
        return parse(data)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        field = next((key for key in reversed(first["loc"]) if isinstance(key, str)), "the body")
        problem = "is missing" if first["type"] == "missing" else "is not valid"
        raise HTTPException(400, f"The request does not fit: {field[:100]} {problem}.") from None


def event_stream(
    stream: ChatStream, states: AsyncIterator[ChatState], headers: Mapping[str, str]
) -> Response:
    """Server-sent events. A comment now and then keeps proxies from closing a quiet stream."""

    async def events() -> AsyncIterator[str]:
        sent_at = time.monotonic()
        while not stream.has_ended:
            text = stream.update(await anext(states))
            if text or time.monotonic() - sent_at >= HEARTBEAT_SECONDS:
                sent_at = time.monotonic()
                yield text or ": waiting\n\n"

    headers = {**PRIVATE, "x-accel-buffering": "no", **headers}
    return StreamingResponse(events(), media_type="text/event-stream", headers=headers)


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, Blocked):
        return JSONResponse({"error": "The message was blocked."}, 422)
    if isinstance(error, StoreError):
        logger.error("The store failed.", exc_info=error)
    return JSONResponse({"error": "The server is unavailable."}, 503, {"retry-after": "1"})


# Starlette answers any other exception with a bare 500.
EXCEPTION_HANDLERS = dict.fromkeys((HTTPException, Blocked, StoreError, ShuttingDown), _refusal)
