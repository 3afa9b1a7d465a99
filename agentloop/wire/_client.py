"""One attempt at a model call over HTTP, for any codec and endpoint, in every mode."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from pydantic_core import from_json

from agentloop.client import Call, Client, Steps, deltas_of
from agentloop.config import Settings
from agentloop.errors import AgentLoopError, AuthError, ProviderError, ResponseInvalid
from agentloop.provider import ModelRequest, ModelResponse, StopReason
from agentloop.secret import Secret, forget_locals, scrub
from agentloop.transcript import Origin, TextPart, checksum
from agentloop.wire._codec import Codec, StreamDecoder
from agentloop.wire._failures import retry_after
from agentloop.wire._history import BodyEncoder, listed
from agentloop.wire._sse import EventParser

if TYPE_CHECKING:
    from agentloop.wire.http.session import Reply, Session
    from agentloop.wire.http.transport import Transport

P = ParamSpec("P")
T = TypeVar("T")

MAX_MESSAGE_CHARACTERS = 1000


@dataclass(frozen=True)
class Endpoint:
    """A server that speaks a codec's API.

    Attributes:
        provider: The client's name.
        url: Where requests are posted.
        headers: Each `Secret` among their values is scrubbed from errors.
        key_variable: Named in an `AuthError`, as the thing to check.
        cold_start_seconds: How long a 503 may mean that the server is still starting.
        request_id_headers: Where a reply may give its id.
    """

    provider: str
    url: str = field(repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    key_variable: str | None = None
    hosted_tools: frozenset[str] = frozenset()
    reports_cost: bool = False
    cold_start_seconds: float = 0.0
    request_id_headers: tuple[str, ...] = ("x-request-id", "request-id")


def join_url(base: str, path: str) -> str:
    """Add `path` to a base URL, before its query, unless the URL ends in it already."""
    start, mark, query = base.partition("?")
    return f"{start.removesuffix(path)}{path}{mark}{query}"


class WireClient(Client):
    """A codec on an endpoint. It makes one attempt at each call, and opens nothing until then.

    Args:
        codec: The API.
        endpoint: The server.
        settings: For the timeout, `http_client`, and the proxy and CA variables.
        transport: Sends the requests instead, as an `SdkTransport` does.
    """

    def __init__(
        self,
        codec: Codec,
        endpoint: Endpoint,
        settings: Settings,
        transport: Transport | None = None,
    ) -> None:
        self.codec, self.endpoint = codec, endpoint
        self.name, self.model = endpoint.provider, codec.model
        self.hosted_tools, self.reports_cost = endpoint.hosted_tools, endpoint.reports_cost
        self._settings, self._transport = settings, transport
        self._tools: tuple[object, bytes] = (None, b"")

    @cached_property
    def _session(self) -> Session:
        from agentloop.wire.http.session import Session

        return Session(self.endpoint.url, self.endpoint.headers, self._settings, self._transport)

    def check(self, request: ModelRequest) -> None:
        """Raise `ConfigurationError` for a tool or option that the codec would refuse."""
        request = self.codec.adapt(request)
        self._encoded_tools(request)
        self.codec.encode_settings(request, stream=False)

    def close(self) -> None:
        """Close the idle connections. A later call opens new ones."""
        if "_session" in vars(self):
            self._session.close()

    def _encoded_tools(self, request: ModelRequest) -> bytes:
        offered, (known, encoded) = (request.tools, request.hosted_tools), self._tools
        if offered != known:
            super().check(request)
            encoded = bytes(listed(self.codec.encode_tools(request)))
            self._tools = offered, encoded
        return encoded

    async def exchange(self, request: ModelRequest, call: Call) -> Steps:
        """Make one attempt. No frame that an error leaves behind holds a header or a body."""
        try:
            async with aclosing(self._attempt(request, call)) as steps:
                async for step in steps:
                    yield step
            return
        except ProviderError as error:
            failure = self._sanitised(error, request)
        except BaseException as error:
            forget_locals(error)
            raise
        raise failure

    def _sanitised(self, error: ProviderError, request: ModelRequest) -> ProviderError:
        secrets = [v.split()[-1] for v in self.endpoint.headers.values() if isinstance(v, Secret)]
        secrets += [v.split()[-1] for v in request.extra_headers.values() if v.strip()]
        secrets += self._session.secrets if "_session" in vars(self) else ()
        message = " ".join(scrub(str(error), secrets)[:MAX_MESSAGE_CHARACTERS].split())
        status = f" (HTTP {error.status_code})" if error.phase == "status" else ""
        if isinstance(error, AuthError) and self.endpoint.key_variable:
            message = f"{message.rstrip('.')}. Check {self.endpoint.key_variable}."
        error.args = (f"{self.name}{status}: {message}",)
        error.provider = self.name
        error.request_id = error.request_id and scrub(error.request_id, secrets)
        error.__cause__ = error.__context__ = None
        return error.with_traceback(None)

    async def _attempt(self, request: ModelRequest, call: Call) -> Steps:
        codec, adapted = self.codec, self.codec.adapt(request)
        if (encoder := call.memo.get(self)) is None:
            encoder = call.memo[self] = BodyEncoder(codec, self.name)
        settings = codec.encode_settings(adapted, call.stream)
        body = encoder.encode(adapted, settings, self._encoded_tools(adapted))
        reply = await self._session.post(body, adapted.extra_headers, call)
        try:
            if not 200 <= reply.status < 300:
                raise await self._refusal(reply)
            kind = reply.headers.get("content-type", "")
            streamed = "event-stream" in kind or (settings.get("stream") and "json" not in kind)
            if streamed:
                decoder, parser = codec.stream_decoder(), EventParser()
                more = True
                while more and not decoder.ended:
                    more = bool(chunk := await reply.read())
                    for data in parser.feed(chunk) if more else parser.finish():
                        for delta in _decoding(self._feed, decoder, data):
                            if call.stream:
                                yield delta
                if (whole := _decoding(decoder.reply)) is None:
                    raise ResponseInvalid("The stream stopped before the reply was complete.")
                await reply.drain()
            else:
                whole = _decoding(from_json, await reply.read_all())
            response = _decoding(self._decode, whole, adapted, self._request_id(reply))
        except ProviderError as error:
            self._describe(error, reply)
            raise
        finally:
            await reply.close()
        for delta in deltas_of(response) if call.stream and not streamed else ():
            yield delta
        yield response

    def _feed(self, decoder: StreamDecoder, data: bytes) -> Any:
        if decoder.ended or data == self.codec.end_marker:
            decoder.ended = True
            return ()
        deltas = list(decoder.feed(from_json(data)))
        for delta in deltas:
            if not isinstance(delta.text, str):
                raise TypeError("a delta is not text")
        return deltas

    async def _refusal(self, reply: Reply) -> ProviderError:
        body: Any = ""
        try:
            body = (await reply.read_all()).decode(errors="replace")
            body = from_json(body)
        except (ValueError, ProviderError):
            pass  # the status says enough
        try:
            error = self.codec.error(body, reply.status)
        except Exception:
            error = Codec.error(self.codec, body, reply.status)
        error.phase = "status"
        if reply.status == 503:
            error.patience_seconds = max(error.patience_seconds, self.endpoint.cold_start_seconds)
        if (advice := reply.headers.get("x-should-retry")) in ("true", "false"):
            error.retryable = advice == "true"
        error.retry_after = (
            retry_after(reply.headers) if error.retry_after is None else error.retry_after
        )
        return error

    def _describe(self, error: ProviderError, reply: Reply) -> None:
        error.request_sent = True
        error.phase = error.phase or "body"
        error.status_code = error.status_code or reply.status
        error.request_id = error.request_id or self._request_id(reply)

    def _request_id(self, reply: Reply) -> str | None:
        for name in self.endpoint.request_id_headers:
            if found := reply.headers.get(name):
                return found
        return None

    def _decode(self, whole: Any, request: ModelRequest, request_id: str | None) -> ModelResponse:
        decoded = self.codec.decode(whole, request)
        content, origin = decoded.content, None
        if decoded.stop_reason in (StopReason.REFUSAL, StopReason.ERROR):
            content = [part for part in content if part.type != "tool_call"]
        if content and len(content) == len(decoded.content):
            origin = Origin(
                provider=self.name,
                api=self.codec.api,
                model=self.model,
                raw=decoded.raw,
                state=decoded.state or {},
                checksum=checksum(content),
            )
        if not content and decoded.stop_reason is not StopReason.MAX_TOKENS:
            content = [TextPart(text="")]
        return ModelResponse(
            content=tuple(content),
            origin=origin,
            stop_reason=decoded.stop_reason,
            raw_stop_reason=decoded.raw_stop_reason,
            usage=decoded.usage,
            model=decoded.model or self.model,
            provider=self.name,
            request_id=request_id,
        )


def _decoding(decode: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Whatever goes wrong with a server's bytes is the reply's fault."""
    try:
        return decode(*args, **kwargs)
    except AgentLoopError:
        raise
    except Exception as error:
        invalid = ResponseInvalid(f"The reply makes no sense ({type(error).__name__}: {error}).")
        if "recursion limit" in str(error):
            invalid = ResponseInvalid("The reply is nested more than 200 deep.")
            invalid.retryable = False
        raise invalid from None
