"""Sends a provider's requests: with its credentials, through its redirects, and nowhere else.

httpx's timeouts hold for each read and write, so they measure silence and cannot keep a deadline.
An `Exchange` therefore runs in a thread or task of its own, which the run can stop waiting for.
"""

import re
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from urllib.parse import unquote_plus, urlsplit

import httpx

from agentloop.client import Call
from agentloop.config import Settings
from agentloop.errors import (
    AgentLoopError,
    AuthError,
    ConfigurationError,
    ProviderError,
    ProviderTimeout,
)
from agentloop.secret import chain_of, credentials_in
from agentloop.waiting import AsyncioWaiter
from agentloop.wire.http._credentials import Credentials, ask, secrets_within
from agentloop.wire.http._failures import network_error
from agentloop.wire.http._network import Network, parse_url, port_of
from agentloop.wire.http._pool import Pools
from agentloop.wire.http._response import HttpResponse
from agentloop.wire.http._transport import HttpRequest, HttpxTransport, Timeouts, Transport

MAX_REDIRECTS = 200
MAX_POSTS = 10
CONNECT_SECONDS = 10.0  # to connect, and as long again for the TLS handshake

_LEGAL_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_RESERVED_HEADERS = ("host", "content-length", "transfer-encoding")


def checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Headers by their lower-case names. Raises `ConfigurationError` for one that is unsafe."""
    for name, value in headers.items():
        if not _LEGAL_NAME.fullmatch(name) or name.lower() in _RESERVED_HEADERS:
            raise ConfigurationError(f"{name!r} cannot be set as a header.")
        if not (value.isascii() and value.isprintable()):
            raise ConfigurationError(f"The header {name} holds a line break or non-ASCII text.")
    return {name.lower(): value.strip() for name, value in headers.items()}


class Session:
    """The way to one origin: a transport of the user's, or else our pools."""

    def __init__(
        self,
        url: str,
        settings: Settings,
        transport: Transport | None,
        credentials: Credentials | None,
    ) -> None:
        try:
            self.url = parse_url(url)
        except ValueError as error:
            raise ConfigurationError(f"The provider's URL is not valid: {error}") from None
        self.credentials, self.silence_seconds = credentials, settings.timeout_seconds
        if transport is None and settings.http_client is not None:
            transport = HttpxTransport(settings.http_client)
        self._source = transport or Pools(Network(self.url, settings.env))
        if isinstance(self._source, Pools):  # for an agent that is dropped without being closed
            weakref.finalize(self, self._source.close)

    def exchange(self, call: Call) -> "Exchange":
        """Get ready for one attempt."""
        source = self._source
        transport = source.transport(call.waiter) if isinstance(source, Pools) else source
        return Exchange(self, transport, call)

    def close(self) -> None:
        """Close our own connections, and never a user's client."""
        if isinstance(self._source, Pools):
            self._source.close()

    async def aclose(self) -> None:
        """The same as `close`, but this event loop's connections are closed when it returns."""
        if isinstance(self._source, Pools):
            await self._source.close_on(AsyncioWaiter().event_loop())
        self.close()


@dataclass
class _AcceptedWork:
    """After a 303 the server is at work, so a retry asks for the result and does not post again."""

    posted: HttpRequest | None = None
    result_url: str = ""


class Exchange:
    """One attempt's request and response. It runs in a thread or task of its own.

    Attributes:
        heard_at: When the server last showed a sign of life, or else when the attempt began.
    """

    def __init__(self, session: Session, transport: Transport, call: Call) -> None:
        self._session, self.transport, self._deadline = session, transport, call.deadline
        self._waiter = call.waiter
        self._accepted = call.state(session, _AcceptedWork)
        self._sent: list[tuple[Mapping[str, str], object]] = []
        self._minted: list[str] = []
        self._interrupted = self._has_renewed = self._may_have_sent = False
        self.heard_at = time.monotonic()

    def secrets(self) -> Iterator[str]:
        """Every credential that was sent, whoever added it."""
        yield from (*self.transport.secrets, *self._minted)
        for headers, url in self._sent:
            for name, value in headers.items():
                if any(credentials_in(value, name)):
                    yield from secrets_within(value)
            # A key in a query goes by many names, such as `code` and `sig`.
            for field in urlsplit(str(url)).query.split("&"):
                name, _, value = field.rpartition("=")
                if not name.lower().endswith("version"):
                    yield from (value, unquote_plus(value))

    def _remember(self, request: HttpRequest | httpx.Request) -> None:
        """Not the body: it refers back to us, and the cycle would keep it until a collection."""
        self._sent.append((request.headers, request.url))

    def interrupt(self) -> None:
        """Nobody waits for the response any longer."""
        self._interrupted = True
        self.transport.interrupt()

    def timeout_error(self) -> ProviderTimeout:
        """What took too long, once the exchange has been interrupted."""
        if self._session.credentials is None or self._may_have_sent:
            return timed_out()
        message = "Getting the credentials took too long."
        return ProviderTimeout(message, phase="connect", request_sent=False)

    async def send(self, request: HttpRequest) -> HttpResponse:
        """Send a request. Neither it nor its credentials follow a redirect to another origin."""
        accepted, first = self._accepted, request
        if accepted.posted == first:
            request = replace(request, method="GET", url=accepted.result_url, body=b"")
        for hop in range(MAX_REDIRECTS):
            accepted.posted = first if request.method != first.method else None
            accepted.result_url = request.url
            try:
                response = await self._send_once(request)
            except ProviderError as error:
                error.request_sent = error.request_sent or request is not first
                raise
            if not (300 <= response.status < 400 or response.status == 407):
                if response.status not in (429, 502, 503, 504):  # these leave the work where it is
                    accepted.posted = None
                return response
            try:
                if "content-length" in response.headers:  # then the connection can be used again
                    with suppress(ProviderError):
                        await response.read_all()
            finally:
                await response.aclose()
            request = self._redirected(request, response)
            if request.method == first.method and hop + 1 >= MAX_POSTS:
                break
        raise _bad_redirect(f"The server redirected {hop + 1} times.", response)

    async def _send_once(self, request: HttpRequest) -> HttpResponse:
        """After a 401, a source that can renew its credentials does so, once in an attempt."""
        self._remember(request)
        added = await self._credentials(request)
        response = await self._transmit(request, added)
        renew = getattr(self._session.credentials, "renew", None)
        if response.status != 401 or renew is None or self._has_renewed:
            return response
        self._has_renewed = True
        try:
            await self._ask(renew, added)
            renewed = await self._credentials(request)
        except AuthError:  # nothing better is to be had, so the server's own refusal stands
            return response
        except BaseException as error:
            if isinstance(error, ProviderError):
                error.request_sent = True
            await response.aclose()
            raise
        if renewed == added:
            return response
        await response.aclose()
        return await self._transmit(request, renewed)

    async def _transmit(self, request: HttpRequest, added: Mapping[str, str]) -> HttpResponse:
        if added:
            request = replace(request, headers={**request.headers, **added})
        self._may_have_sent = True  # before the check, so that `interrupt` cannot miss a request
        self._stop_if_interrupted()
        try:
            response = await self.transport.send(request, self._timeouts(), self._on_bytes)
        except AgentLoopError:
            raise
        except Exception as error:
            raise self._explain(error) from None
        self._remember(response.request)
        self.heard_at = time.monotonic()
        return HttpResponse(response, self.transport.is_async, self._on_bytes, self._explain)

    async def _credentials(self, request: HttpRequest) -> dict[str, str]:
        if self._session.credentials is None:
            return {}
        headers = await self._ask(self._session.credentials, request)
        if not (isinstance(headers, Mapping) and all(isinstance(v, str) for v in headers.values())):
            raise ConfigurationError("credentials must return headers: a mapping of names to text.")
        self._minted += [each for value in headers.values() for each in secrets_within(value)]
        return checked_headers(headers)

    async def _ask(self, function: Callable[[Any], object], argument: object) -> object:
        waiter = AsyncioWaiter() if self.transport.is_async else self._waiter.for_thread()
        return await ask(partial(function, argument), waiter, self._deadline)

    def _timeouts(self) -> Timeouts:
        # A little past the deadline, so that the run reports a deadline as one.
        seconds_left = max(self._deadline - time.monotonic(), 0) + 0.05
        silence = min(self._session.silence_seconds, seconds_left)
        connect = min(CONNECT_SECONDS, silence)
        return Timeouts(connect=connect, read=silence, write=silence, pool=silence)

    def _on_bytes(self) -> None:
        self.heard_at = time.monotonic()
        self._stop_if_interrupted()

    def _stop_if_interrupted(self) -> None:
        # The deadline too: an async reply that is all there gives its loop no turn to notice it.
        if self._interrupted or time.monotonic() >= self._deadline:
            raise timed_out()

    def _explain(self, error: Exception) -> ProviderError:
        for cause in chain_of(error):
            with suppress(AttributeError, RuntimeError):  # httpx's, for an error with no request
                self._remember(cause.request)  # type: ignore[attr-defined]
        return network_error(error, self._session.url.host, self.transport.proxy)

    def _redirected(self, request: HttpRequest, response: HttpResponse) -> HttpRequest:
        if response.status == 407:
            message = "The proxy refused the connection with HTTP 407."
            raise ProviderError(message, status_code=407, phase="proxy", request_sent=False)
        try:
            target = parse_url(response.headers["location"], request.url)
        except (KeyError, ValueError):
            raise _bad_redirect("The server redirected, but to no valid URL.", response) from None
        if _origin(target) != _origin(self._session.url):
            raise _bad_redirect(
                f"The server redirected to {target.scheme}://{target.netloc.decode()}, another "
                "origin. If you trust it with your key and prompts, use it as the base URL.",
                response,
            )
        request = replace(request, url=str(target.copy_with(userinfo=b"")))
        return replace(request, method="GET", body=b"") if response.status == 303 else request


def timed_out() -> ProviderTimeout:
    """The error of an attempt that the run has stopped waiting for."""
    return ProviderTimeout("The reply did not arrive in time.", phase="read", request_sent=True)


def _origin(url: httpx.URL) -> tuple[str, str, int]:
    return url.scheme, url.host, port_of(url)


def _bad_redirect(message: str, response: HttpResponse) -> ProviderError:
    return ProviderError(message, status_code=response.status, phase="redirect", request_sent=True)
