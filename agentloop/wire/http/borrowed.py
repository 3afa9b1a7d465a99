"""Sends through a client that belongs to the user, sync or async, from a run of either kind.

The exchange runs in a thread or task of its own, because such a client's timeouts hold for each
read alone and so cannot keep a deadline.
"""

import inspect
import time
from collections.abc import AsyncGenerator, Callable, Generator, Iterable
from typing import Any, Self

from agentloop.errors import AgentLoopError, ConfigurationError, Phase
from agentloop.secret import chain_of, credentials_in
from agentloop.wire.http.transport import Request, Response, network_error

# Stops a body that arrives while its reader is paused. The reader refuses a smaller one.
_MAX_BYTES = 101 * 2**20

# By name, since the classes of httpx, httpcore and their forks are unrelated.
_PHASES: dict[str, Phase] = {
    "ProxyError": "proxy",
    "ConnectError": "connect",
    "ConnectTimeout": "connect",
    "PoolTimeout": "connect",
    "WriteError": "send",
    "WriteTimeout": "send",
}

Send = Callable[[Request, float], Any]


class BorrowedTransport:
    """A transport made of a function.

    Args:
        send: Takes the request and a timeout in seconds. It returns, or if it is async
            resolves to, a response like httpx's. It must not retry or follow redirects.
        secrets: The credentials that `send` adds, to be scrubbed from errors.
    """

    def __init__(self, send: Send, secrets: Iterable[str] = ()) -> None:
        self._send, self.secrets = send, tuple(secrets)

    @classmethod
    def of(cls, client: Any) -> Self:
        """The transport for an httpx `Client` or `AsyncClient`."""
        if not (hasattr(client, "build_request") and hasattr(client, "send")):
            raise ConfigurationError(
                f"This provider cannot send through a {type(client).__name__}: "
                "http_client must be an httpx Client or AsyncClient."
            )

        def send(request: Request, seconds: float) -> Any:
            method, url, headers = request.method, str(request.url), request.headers
            built = client.build_request(
                method, url, headers=headers, content=b"".join(request.body), timeout=seconds
            )
            return client.send(built, stream=True, follow_redirects=False)

        async def send_async(request: Request, seconds: float) -> Any:
            return await send(request, seconds)

        is_async = inspect.iscoroutinefunction(client.send)
        return cls(send_async if is_async else send, credentials_in(client.headers))

    async def send(self, request: Request) -> Response:
        """Send the request, and return once the headers are in."""
        patience = request.patience
        # A little longer than our own wait, so that a deadline is reported as one.
        seconds = max(patience.until() - time.monotonic(), 0) + 0.05
        flow = self._async if inspect.iscoroutinefunction(self._send) else self._blocking
        source = flow(request, seconds)
        response = _Response(patience.waiter.iterate(source, patience.until), request.url.host)
        response.status, response.headers = await response.read()
        return response

    def _blocking(self, *arguments: Any) -> Generator[Any, None, None]:
        response = self._send(*arguments)
        try:
            yield _head(response)
            for chunk in [response.content] if response.is_stream_consumed else response.iter_raw():
                yield chunk
                if response.num_bytes_downloaded > _MAX_BYTES:
                    return
        finally:
            response.close()

    async def _async(self, *arguments: Any) -> AsyncGenerator[Any, None]:
        response = await self._send(*arguments)
        try:
            yield _head(response)
            if response.is_stream_consumed:
                yield response.content
                return
            async for chunk in response.aiter_raw():
                yield chunk
                if response.num_bytes_downloaded > _MAX_BYTES:
                    return
        finally:
            await response.aclose()


def _head(response: Any) -> tuple[int, list[tuple[bytes, bytes]]]:
    """The status and headers. A body that has been read is already decompressed."""
    stale = b"content-encoding" if response.is_stream_consumed else None
    return response.status_code, [(k, v) for k, v in response.headers.raw if k.lower() != stale]


class _Response:
    """Its first item is the status and headers, and the others are the body."""

    status: int
    headers: list[tuple[bytes, bytes]]

    def __init__(self, items: AsyncGenerator[Any, None], host: str) -> None:
        self._items, self._host = items, host

    async def read(self) -> Any:
        try:
            return await anext(self._items, None)
        except AgentLoopError:
            raise
        except Exception as error:
            causes = chain_of(error)
            phases = [_PHASES[name] for c in causes if (name := type(c).__name__) in _PHASES]
            phase = phases[0] if phases else "read"
            tls = [cause for cause in causes if type(cause).__module__ == "ssl"]
            if tls and phase == "connect":
                raise network_error("tls", self._host, tls[0]) from None
            raise network_error(phase, self._host, error) from None

    async def close(self) -> None:
        await self._items.aclose()
