"""What every transport is given and gives, and its errors for when the network lets it down.

A transport waits only through its request's `Patience`, so one serves blocking and async calls.
"""

import time
from collections.abc import Mapping
from typing import NamedTuple, Protocol, Self
from urllib.parse import quote, urlsplit

from agentloop.errors import Phase, ProviderError, ProviderTimeout, ProviderUnavailable
from agentloop.waiting import Waiter
from agentloop.wire._history import Body

CONNECT_SECONDS = 10.0

_PORTS = {"http": 80, "https": 443}


class Url(NamedTuple):
    """An http or https URL, in ASCII. `target` is its path and query."""

    scheme: str
    host: str
    port: int
    target: str

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raise `ValueError` unless `text` is such a URL. A login in it is left out."""
        parts = urlsplit(text)
        host = parts.hostname or ""
        if parts.scheme not in _PORTS or not host or not host.isprintable() or " " in host:
            raise ValueError("it must start with http:// or https://, and name a host")
        host = host if host.isascii() else host.encode("idna").decode()
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        port = parts.port or _PORTS[parts.scheme]
        return cls(parts.scheme, host, port, quote(target, "%/?:@!$&'()*+,;=[]"))

    def authority(self, *, always_port: bool = False) -> str:
        """The host and port, as in a Host header."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{host}:{self.port}" if always_port or self.port != _PORTS[self.scheme] else host

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority()}{self.target}"


class Patience:
    """A limit on each silence, under a hard deadline that no dripping server can move."""

    def __init__(self, waiter: Waiter, deadline: float, silence_seconds: float) -> None:
        self.waiter, self.deadline, self.silence_seconds = waiter, deadline, silence_seconds

    def until(self) -> float:
        """When a wait that begins now must end."""
        return min(self.deadline, time.monotonic() + self.silence_seconds)

    def until_connected(self) -> float:
        """The same, for setting up a connection."""
        return min(self.until(), time.monotonic() + CONNECT_SECONDS)


class Request(NamedTuple):
    """One request. Header names are in lower case."""

    method: str
    url: Url
    headers: Mapping[str, str]
    body: Body
    patience: Patience


class Response(Protocol):
    """A status and headers, and a body that is still to be read, as it came."""

    status: int
    headers: list[tuple[bytes, bytes]]

    async def read(self) -> bytes | None:
        """The next bytes of the body, or None at its end."""

    async def close(self) -> None:
        """Free the connection."""


class Transport(Protocol):
    """Sends requests. It neither retries nor follows redirects, and raises `ProviderError`s."""

    async def send(self, request: Request) -> Response:
        """Send a request, and return once the response's headers are in."""


def network_error(phase: Phase, host: str, cause: BaseException) -> ProviderError:
    """A typed error for a failure below HTTP."""
    sent = phase not in ("connect", "tls", "proxy")
    kinds = " ".join(kind.__name__ for kind in type(cause).__mro__)
    if "Timeout" in kinds:
        return ProviderTimeout(f"{host} timed out ({phase}).", phase=phase, request_sent=sent)
    message = f"The connection to {host} failed ({phase}): {str(cause) or type(cause).__name__}"
    if untrusted := "SSLCertVerificationError" in kinds:
        message += ". To trust another authority, name its certificate in SSL_CERT_FILE."
    error = ProviderUnavailable(message, phase=phase, request_sent=sent)
    error.retryable = not untrusted
    return error


def proxy_refusal(status: int) -> ProviderError:
    """A typed error for a proxy that would not pass the request on."""
    kind = ProviderUnavailable if status >= 500 else ProviderError
    message = f"The proxy refused the connection with HTTP {status}."
    return kind(message, status_code=status, phase="proxy", request_sent=False)
