"""What sends a request: one of our connections, a user's httpx client, or a vendor SDK's client.

Each gives an httpx response, so all that follows the sending is the same for the three.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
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
    async def send(
        self, request: HttpRequest, timeouts: Timeouts, on_progress: Callable[[], None]
    ) -> httpx.Response:
        """Return a response of httpx or httpx2 once its headers are in.

        Args:
            request: What to send.
            timeouts: The limit on each wait.
            on_progress: To call, where that is possible, before each piece of the body is sent.
                It raises if nobody waits for the response any longer.
        """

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

    async def send(
        self, request: HttpRequest, timeouts: Timeouts, on_progress: Callable[[], None]
    ) -> httpx.Response:
        """Send a request, with its body in slices."""
        client, body = self._client, request.body
        built = client.build_request(
            request.method, request.url, headers=request.headers, content=body, timeout=timeouts
        )
        built.stream = _upload_class(built.stream.__class__)(body, on_progress)
        sending = client.send(built, stream=True, follow_redirects=False)
        response: httpx.Response = await sending if self.is_async else sending
        return response


def slices(content: bytes, size: int) -> Iterator[bytes]:
    """`content`, at most `size` bytes at a time."""
    return (content[start : start + size] for start in range(0, len(content), size))


class _Upload:
    """A body in slices. It can be read again, as an authentication flow may need.

    Given a whole body, async httpx allows one timeout for all of it, and sync httpx copies what is
    left after each partial write, which over TLS takes quadratic time.
    """

    def __init__(self, body: bytes, on_progress: Callable[[], None]) -> None:
        self._body, self._on_progress = body, on_progress

    def __iter__(self) -> Iterator[bytes]:
        for piece in slices(self._body, UPLOAD_SLICE_BYTES):
            self._on_progress()
            yield piece

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for piece in self:
            yield piece


@cache
def _upload_class(byte_stream: type) -> type[_Upload]:
    """httpx and httpx2 each accept only a stream of their own class."""
    return type("Upload", (_Upload, byte_stream), {})
