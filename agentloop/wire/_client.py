"""A model call over HTTP, for any codec and endpoint, in every mode."""

import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from threading import Lock
from typing import Any

from agentloop.client import Call, Client, Steps
from agentloop.config import Settings
from agentloop.errors import AuthError, ProviderError
from agentloop.provider import ModelRequest, ModelResponse
from agentloop.retry import Retry, attempts
from agentloop.secret import Secret, forget_locals, scrub
from agentloop.transcript import Message
from agentloop.waiting import Overdue
from agentloop.wire._codec import Codec
from agentloop.wire._declared import Declared
from agentloop.wire._deferred import for_hosted_search, without_stale_searches
from agentloop.wire._endpoint import Endpoint
from agentloop.wire._history import BodyEncoder, listed
from agentloop.wire._reply import Prepared, ReplyReader, decode_reply
from agentloop.wire.http import HttpRequest, Transport
from agentloop.wire.http._credentials import secrets_within
from agentloop.wire.http._session import Exchange, Session, checked_headers, timed_out
from agentloop.wire.media._refusals import CurrentFilter, LearnedLimits, MediaSearch
from agentloop.wire.schemas._translation import Translation

MAX_MESSAGE_CHARACTERS = 1000
MAX_REFUSALS_IN_A_CALL = 8
# Agents that share a client take turns with their own tools.
MAX_CACHED_OFFERS = 16
# How long the end of a stream's body may take to follow its last event, so that the connection
# can be used again.
DRAIN_SECONDS = 0.1

_STANDARD_HEADERS = {
    "content-type": "application/json",
    "accept-encoding": "gzip",
    "user-agent": "agentloop",
}


@dataclass
class _History:
    """A run's encoded messages, which hold until the codec learns something."""

    encoder: BodyEncoder | None = None
    revision: int = 0
    media: CurrentFilter = field(default_factory=CurrentFilter)


class WireClient(Client):
    """A codec on an endpoint. It opens nothing until its first call.

    It makes one attempt at each call, and another only when it has learned from a refusal.

    Args:
        codec: The API.
        endpoint: The server.
        settings: For the timeout, `http_client`, and the proxy and CA variables.
        transport: Sends the requests instead, as an `SdkTransport` does.

    Attributes:
        host: What `Usage.host` will be, so that a price can be looked up before the first call.
        settings: As given.
    """

    searches_tools = True  # or else its codec is given the found tools alone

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
        self.host = endpoint.other_host
        self.settings, self._transport = settings, transport
        self._tools: tuple[object, bytes] = (None, b"")
        self._revision = 0  # counts what the codec has learned, which outdates encoded bytes
        self._learning = Lock()
        self._media_limits = LearnedLimits()
        self._translations: tuple[Translation, ...] = ()

    @cached_property
    def _session(self) -> Session:
        endpoint = self.endpoint
        return Session(endpoint.url, self.settings, self._transport, endpoint.credentials)

    def check(self, request: ModelRequest) -> None:
        """Raise `ConfigurationError` for a tool or option that the codec would refuse."""
        request = self._prepare(request).request
        self._encoded_tools(request)
        self.codec.encode_settings(request, stream=False)

    def close(self) -> None:
        """Close the idle connections. A later call opens new ones."""
        if "_session" in vars(self):
            self._session.close()

    async def aclose(self) -> None:
        """The same as `close`. It waits for this event loop's connections, as the loop may end."""
        if "_session" in vars(self):
            await self._session.aclose()

    def encode(self, request: ModelRequest, *, stream: bool = False) -> HttpRequest:
        """The HTTP request for a call, without the endpoint's `credentials`. Nothing is sent."""
        history = _History()
        request = self._with_fitting_media(request, history, self._media_limits)
        return self._encode(self._prepare(request).request, stream, history)[0]

    def decode(self, reply: Any, request: ModelRequest) -> ModelResponse:
        """The response that a reply's JSON stands for, however that reply was fetched."""
        return decode_reply(self.codec, self.endpoint, reply, self._prepare(request))

    def exchange(self, request: ModelRequest, call: Call) -> Steps:
        """Make the call."""
        search = MediaSearch(self._media_limits)
        attempt = partial(self._attempt, request, call, search)
        known, retries, last_refusal = self._revision, 0, ""

        def after_refusal(error: ProviderError) -> Retry | None:
            nonlocal known, retries, last_refusal
            if retries >= MAX_REFUSALS_IN_A_CALL:
                return None
            with self._learning:
                # Another run may have learned from the same refusal while this one waited.
                # A codec that is told of it twice would give up more than it needs to.
                current = known == self._revision or str(error) == last_refusal
                if current and self.codec.learn(error, request):
                    self._revision += 1
            if known == self._revision:
                refused = call.state(self, _History).media.filter
                if not search.advance(error, request.messages, self.codec.media, refused):
                    return None
            known, retries, last_refusal = self._revision, retries + 1, str(error)
            return Retry(attempt, 0.0)

        return attempts(attempt(), after_refusal, call)

    def _with_fitting_media(
        self, request: ModelRequest, history: _History, limits: LearnedLimits
    ) -> ModelRequest:
        messages = history.media.apply(request.messages, self.codec.media, limits)
        unchanged = messages is request.messages
        return request if unchanged else request.model_copy(update={"messages": messages})

    def _replays(self, message: Message) -> bool:
        origin, author = message.intact_origin(), (self.name, self.codec.api, self.model)
        return origin is not None and origin.author == author and self.codec.can_replay(origin)

    def _prepare(self, request: ModelRequest) -> Prepared:
        if not (self.codec.searches_tools and any(tool.deferred for tool in request.tools)):
            return self._adapted(without_stale_searches(request.without_deferred()))
        sent = self._adapted(without_stale_searches(for_hosted_search(request, self._replays)))
        searchable = tuple(tool.name for tool in sent.request.tools if tool.deferred)
        return sent._replace(searchable_tools=searchable)

    def _adapted(self, request: ModelRequest) -> Prepared:
        rules = self.codec.schemas
        if rules is None or not (request.tools or request.output_schema):
            return Prepared(self.codec.adapt(request), None)
        source, known = (request.tools, request.output_schema, rules), self._translations
        translation = next((each for each in known if each.source == source), None)
        if translation is None:
            translation = Translation(request, rules)
            self._translations = (translation, *known)[:MAX_CACHED_OFFERS]
        return Prepared(self.codec.adapt(translation.apply(request)), translation)

    def _encoded_tools(self, request: ModelRequest) -> bytes:
        offered = request.tools, request.hosted_tools, self._revision
        known, encoded = self._tools
        if offered != known:
            declared = Declared(request, self.name, self.codec.api)
            request = request.model_copy(update={"hosted_tools": declared.others})
            super().check(request)
            entries = [each.tool for each in declared if each.tool is not None]
            encoded = listed([*self.codec.encode_tools(request), *entries])
            self._tools = offered, encoded
        return encoded

    def _encode(
        self, request: ModelRequest, stream: bool, history: _History
    ) -> tuple[HttpRequest, bool]:
        """The HTTP request, and whether it asks for a stream."""
        if history.encoder is None or history.revision != self._revision:
            history.encoder, history.revision = BodyEncoder(self.codec, self.name), self._revision
        declared = Declared(request, self.name, self.codec.api)
        settings = declared.added_to_fields(self.codec.encode_settings(request, stream))
        target = self.codec.target(request, settings, stream)
        body = history.encoder.encode(request, settings, self._encoded_tools(request))
        headers = declared.added_to_headers({**self.endpoint.headers, **request.extra_headers})
        headers = checked_headers(headers)
        url = self.endpoint.url_of(target)
        return HttpRequest("POST", url, _STANDARD_HEADERS | headers, body), target.streamed

    async def _attempt(self, request: ModelRequest, call: Call, search: MediaSearch) -> Steps:
        """Wait for an exchange. No frame that an error leaves behind holds a header or a body."""
        exchange, response, answered_at = None, None, 0.0
        failure: ProviderError | None = None

        def until() -> float:
            if response or not exchange:
                return min(call.deadline, answered_at + DRAIN_SECONDS)
            return call.give_up_at(exchange.heard_at)

        try:
            history = call.state(self, _History)
            sent = self._prepare(self._with_fitting_media(request, history, search.limits))
            request = sent.request
            encoded, streamed = self._encode(request, call.stream, history)
            if call.send:
                flow = self._fetch(partial(call.send, encoded.body, encoded.headers), sent)
            else:
                exchange = self._session.exchange(call)
                work = self._transfer(exchange, sent, encoded, streamed, call.stream)
                flow = call.waiter.iterate(work, until, blocking=not exchange.transport.is_async)
            async with aclosing(flow) as steps:
                async for step in steps:
                    if isinstance(step, ModelResponse):
                        response, answered_at = step, time.monotonic()
                    else:
                        yield step
        except Overdue:
            pass
        except ProviderError as error:
            failure = error
        except BaseException as error:
            forget_locals(error)
            raise
        finally:
            if exchange:
                exchange.interrupt()
        if response is None:
            failure = failure or (exchange.timeout_error() if exchange else timed_out())
            raise self._sanitised(failure, request, exchange.secrets() if exchange else ())
        if search.limits is not search.known:
            self._media_limits = search.limits
        yield response

    async def _fetch(self, fetch: Callable[[], Awaitable[Any]], sent: Prepared) -> Steps:
        yield decode_reply(self.codec, self.endpoint, await fetch(), sent)

    async def _transfer(
        self,
        exchange: Exchange,
        sent: Prepared,
        encoded: HttpRequest,
        streamed: bool,
        deltas: bool,
    ) -> Steps:
        """Send and read, in a thread or task of its own."""
        try:
            async with aclosing(await exchange.send(encoded)) as response:
                reader = ReplyReader(self.codec, self.endpoint, sent, response)
                async with aclosing(reader.steps(streamed, deltas)) as steps:
                    async for step in steps:
                        yield step
                with suppress(ProviderError):
                    while await response.read():
                        pass
        finally:
            await exchange.transport.release()

    def _sanitised(
        self, error: ProviderError, request: ModelRequest, sent: Iterable[str]
    ) -> ProviderError:
        marked = [value for value in self.endpoint.headers.values() if isinstance(value, Secret)]
        values = [*marked, *request.extra_headers.values()]
        secrets = [*sent, *(piece for value in values for piece in secrets_within(value))]
        secrets += [secret for tool in request.hosted_tools for secret in tool.credentials()]
        message = " ".join(scrub(str(error), secrets)[:MAX_MESSAGE_CHARACTERS].split())
        status = f" (HTTP {error.status_code})" if error.phase == "status" else ""
        if isinstance(error, AuthError) and self.endpoint.key_variable:
            message = f"{message.rstrip('.')}. Check {self.endpoint.key_variable}."
        error.args = (f"{self.name}{status}: {message}",)
        error.provider, error.model = self.name, self.model
        error.request_id = error.request_id and scrub(error.request_id, secrets)
        error.__cause__ = error.__context__ = None
        return error.with_traceback(None)
