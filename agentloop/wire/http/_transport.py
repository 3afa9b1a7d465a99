"""What sends a request: one of our connections, a user's httpx client, or a vendor SDK's client.

Each gives an httpx response, so all that follows the sending is the same for the three.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import httpx

from agentloop.errors import ConfigurationError
from agentloop.secret import credentials_in

UPLOAD_SLICE_BYTES = 2**18


@dataclass(frozen=True)
class HttpRequest:
    """A whole request. Header names are in lower case."""

    method: str
    url: str = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)
    body: bytes = field(repr=False)


class Timeouts(NamedTuple):
    """The seconds that each wait may take, in the order in which httpx takes them."""

    connect: float
    read: float
    write: float
    pool: float


class Transport(ABC):
    """Sends requests. It neither retries nor follows redirects.

    Attributes:
        is_async: Whether `send` needs an event loop. Otherwise it blocks, and never suspends.
        secrets: The credentials that it adds, to be scrubbed from errors.
        proxy: The address of the proxy that it connects to, if that is known.
    """

    is_async: bool
    secrets: tuple[str, ...] = ()
    proxy: str | None = None

    @abstractmethod
    async def send(self, request: HttpRequest, timeouts: Timeouts) -> httpx.Response:
        """Return a response of httpx or httpx2 once its headers are in."""

    async def release(self) -> None:  # noqa: B027
        """An attempt has finished with this transport."""

    def interrupt(self) -> None:  # noqa: B027
        """Make a blocked attempt fail, if that is possible. Another thread calls this."""


class HttpxTransport(Transport):
    """Sends through a `Client` or `AsyncClient` of httpx or httpx2."""

    def __init__(self, client: Any) -> None:
        if not (hasattr(client, "build_request") and hasattr(client, "send")):
            raise ConfigurationError(
                f"This provider cannot send through a {type(client).__name__}: "
                "http_client must be an httpx Client or AsyncClient."
            )
        self._client = client
        self.is_async = inspect.iscoroutinefunction(client.send)
        self.secrets = tuple(credentials_in(client.headers))

    async def send(self, request: HttpRequest, timeouts: Timeouts) -> httpx.Response:
        """Send a request. A large body goes in slices, because httpx times each write whole."""
        client, method, url = self._client, request.method, request.url
        built = client.build_request(
            method, url, headers=request.headers, content=request.body, timeout=timeouts
        )
        if self.is_async and len(request.body) > UPLOAD_SLICE_BYTES:
            built.stream = type(built)(method, url, content=_Slices(request.body)).stream
        sending = client.send(built, stream=True, follow_redirects=False)
        response: httpx.Response = await sending if self.is_async else sending
        return response


def slices(content: bytes, size: int) -> Iterator[bytes]:
    """`content`, at most `size` bytes at a time."""
    return (content[start : start + size] for start in range(0, len(content), size))


class _Slices:
    """A body that can be read again, as an authentication flow may need."""

    def __init__(self, body: bytes) -> None:
        self._body = body

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for piece in slices(self._body, UPLOAD_SLICE_BYTES):
            yield piece
