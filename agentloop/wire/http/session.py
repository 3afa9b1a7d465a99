"""Posts to one URL through any transport, follows its redirects, and bounds what comes back."""

import re
import time
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urljoin

from agentloop.client import Call
from agentloop.config import Settings
from agentloop.errors import ConfigurationError, ProviderError, ResponseInvalid
from agentloop.wire._history import Body
from agentloop.wire.http.pool import PooledTransport
from agentloop.wire.http.route import Route
from agentloop.wire.http.transport import (
    Patience,
    Request,
    Response,
    Transport,
    Url,
    network_error,
    proxy_refusal,
)

MAX_REPLY = 100 * 2**20
MAX_PIECE = 2**17
MAX_REDIRECTS = 200
MAX_POSTS = 10
DRAIN_SECONDS = 0.1

_STANDARD = {
    "content-type": "application/json",
    "accept-encoding": "gzip",
    "user-agent": "agentloop",
}
_LEGAL_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_OURS = ("host", "content-length", "transfer-encoding")


class Reply:
    """A response whose body is still to be read. Header names are in lower case."""

    def __init__(self, response: Response, patience: Patience) -> None:
        self.status = response.status
        self.headers = {
            name.decode("latin-1").lower(): value.decode("latin-1").strip()
            for name, value in response.headers
        }
        self._next_chunk, self.close = response.read, response.close
        self._patience, self._room = patience, MAX_REPLY
        compressed = self.headers.get("content-encoding", "identity").lower() != "identity"
        self._inflater: Any = zlib.decompressobj(zlib.MAX_WBITS | 32) if compressed else None
        self._more_to_inflate = False

    async def read(self) -> bytes:
        """The next piece of the body, or nothing at its end."""
        while True:
            # Bytes that have arrived need no wait, so no transport checks the time for them.
            if time.monotonic() >= self._patience.deadline:
                raise network_error("read", "The reply", TimeoutError())
            if self._more_to_inflate:
                piece = self._inflated(self._inflater.unconsumed_tail)
                self._room -= len(piece)
            elif (chunk := await self._next_chunk()) is None:
                return b""
            else:
                piece = self._inflated(chunk) if self._inflater and chunk else chunk
                # Bytes that inflate to nothing still count, or such a body could be endless.
                self._room -= max(len(chunk), len(piece))
            if self._room < 0:
                refusal = ResponseInvalid(f"The reply is larger than {MAX_REPLY >> 20} MiB.")
                refusal.retryable = False
                raise refusal
            if piece:
                return piece

    def _inflated(self, chunk: bytes) -> bytes:
        """A little at a time, since a few bytes can stand for a great many."""
        if self._inflater.eof:  # zlib would hoard the rest, in quadratic time
            raise ResponseInvalid("The compressed reply goes on after its end.")
        try:
            piece: bytes = self._inflater.decompress(chunk, MAX_PIECE)
        except zlib.error as error:
            raise ResponseInvalid(f"The reply cannot be decompressed: {error}") from None
        self._more_to_inflate = len(piece) == MAX_PIECE and not self._inflater.eof
        return piece

    async def read_all(self) -> bytes:
        """The whole body."""
        chunks = []
        while chunk := await self.read():
            chunks.append(chunk)
        return b"".join(chunks)

    async def drain(self) -> None:
        """Give the end of the body a moment to arrive, so that the connection can be reused."""
        self._patience.deadline = min(self._patience.deadline, time.monotonic() + DRAIN_SECONDS)
        with suppress(ProviderError):
            while await self.read():
                pass


class Session:
    """One endpoint's URL, headers and transport."""

    def __init__(
        self,
        url: str,
        headers: Mapping[str, str],
        settings: Settings,
        transport: Transport | None,
    ) -> None:
        try:
            self._url = Url.parse(url)
        except ValueError as error:
            raise ConfigurationError(f"The provider's URL is not valid: {error}") from None
        self._headers = {"host": self._url.authority(), **_STANDARD, **_checked(headers)}
        self._silence_seconds = settings.timeout_seconds
        self._transport = transport or _transport_for(self._url, settings)

    @property
    def secrets(self) -> tuple[str, ...]:
        """The credentials that the transport adds."""
        return getattr(self._transport, "secrets", ())

    def close(self) -> None:
        """Close our own connections, and never a borrowed client."""
        if isinstance(self._transport, PooledTransport):
            self._transport.close()

    async def post(self, body: Body, extra_headers: Mapping[str, str], call: Call) -> Reply:
        """Send a request. Neither it nor its credentials follow a redirect to another origin.

        After a 303 the server is already at work, so a retry asks for the result again and
        does not post again.
        """
        headers = self._headers | _checked(extra_headers) if extra_headers else self._headers
        posted, url = call.memo.pop(self, (None, None))
        method, url = ("GET", url) if posted == body else ("POST", self._url)
        for hop in range(MAX_REDIRECTS):
            patience = Patience(call.waiter, call.deadline, self._silence_seconds)
            request = Request(method, url, headers, body if method == "POST" else [], patience)
            if method == "GET":
                call.memo[self] = body, url
            try:
                reply = Reply(await self._transport.send(request), patience)
            except ProviderError as error:
                error.request_sent = error.request_sent or hop > 0 or method == "GET"
                raise
            if reply.status == 407:
                await reply.close()
                raise proxy_refusal(reply.status)
            if not 300 <= reply.status < 400:
                if reply.status not in (429, 502, 503, 504):  # these leave the work where it is
                    call.memo.pop(self, None)
                return reply
            try:
                await reply.drain()
            finally:
                await reply.close()
            url = self._target(url, reply)
            method = "GET" if reply.status == 303 else method
            if method == "POST" and hop + 1 >= MAX_POSTS:
                break
        raise _bad_redirect(f"The server redirected {hop + 1} times.", reply)

    def _target(self, url: Url, reply: Reply) -> Url:
        try:
            target = Url.parse(urljoin(str(url), reply.headers["location"]))
        except (KeyError, ValueError):
            raise _bad_redirect("The server redirected, but to no valid URL.", reply) from None
        if target._replace(target=self._url.target) != self._url:
            raise _bad_redirect(
                f"The server redirected to {target.scheme}://{target.authority()}, another "
                "origin. If you trust it with your key and prompts, use it as the base URL.",
                reply,
            )
        return target


def _transport_for(url: Url, settings: Settings) -> Transport:
    client = settings.http_client
    if client is None:
        if (route := Route(url, settings.env)).secure_proxy is None:
            return PooledTransport(route)
        import httpx  # it does TLS inside TLS. With no connection kept, there is none to close.

        tls, limits = route.tls_context(), httpx.Limits(max_keepalive_connections=0)
        proxy = httpx.Proxy(str(route.secure_proxy), ssl_context=tls, headers=route.proxy_headers)
        client = httpx.Client(proxy=proxy, verify=tls, limits=limits, trust_env=False)
    from agentloop.wire.http.borrowed import BorrowedTransport

    return BorrowedTransport.of(client)


def _bad_redirect(message: str, reply: Reply) -> ProviderError:
    return ProviderError(message, status_code=reply.status, phase="redirect", request_sent=True)


def _checked(headers: Mapping[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not _LEGAL_NAME.fullmatch(name) or name.lower() in _OURS:
            raise ConfigurationError(f"{name!r} cannot be set as a header.")
        if not (value.isascii() and value.isprintable()):
            raise ConfigurationError(f"The header {name} holds a line break or non-ASCII text.")
    return {name.lower(): value for name, value in headers.items()}
