"""The default way to send: a stack of httpx transports that hold one connection each.

httpx's own pool looks at every connection for each request, which collapses at hundreds. And an
`httpx.Client` would keep cookies between runs, and log each URL with any key in its query.
"""

import os
import socket
import ssl
import time
from collections import deque
from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from threading import Lock
from typing import TYPE_CHECKING, Any

import httpx

from agentloop.waiting import BlockingWaiter, Waiter, drive
from agentloop.wire.http._network import Network
from agentloop.wire.http._transport import HttpxTransport, Timeouts

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

IDLE_SECONDS = 30.0
# Async code tries a name's addresses side by side, but blocking code tries them in turn. This is
# long enough for TCP to send its opening three times.
CONNECT_SECONDS_PER_ADDRESS = 3.5
# Probes keep a gateway from dropping the connection while a model writes, and find a dead peer.
KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}


class Connection:
    """One connection, which opens when it is needed. It has the methods of an httpx client."""

    headers: Mapping[str, str] = {}

    def __init__(self, kind: type[Any], network: Network) -> None:
        # With a cap of one, a response that a wrapper of httpx leaves open would block the next.
        limits = httpx.Limits(max_keepalive_connections=1, keepalive_expiry=IDLE_SECONDS)
        self.transport = kind(verify=network.tls, proxy=network.proxy, limits=limits)
        self.idle_since = 0.0
        self.interrupted = False
        self.stream: Any = None
        self._url = "", httpx.URL()

    def build_request(self, method: str, url: str, timeout: Timeouts, **rest: Any) -> httpx.Request:
        """As `httpx.Client.build_request`. Parsing a URL is a tenth of a request's cost."""
        if self._url[0] != url:
            self._url = url, httpx.URL(url)
        extensions = {"timeout": timeout._asdict(), "trace": self.trace}
        return httpx.Request(method, self._url[1], extensions=extensions, **rest)

    def trace(self, event: str, facts: dict[str, Any]) -> Any:
        """Take hold of each new socket. `socket_options` would miss those that go to a proxy."""
        if event.endswith(("connect_tcp.complete", "start_tls.complete")):
            self.stream = facts["return_value"]
            _keep_alive(self.stream.get_extra_info("socket"))
            if self.interrupted:  # while it was connecting
                self.interrupt()

    def interrupt(self) -> None:
        """End the connection, so that the thread which waits on it fails and cleans up."""
        self.interrupted = True
        if self.stream is not None:
            held = self.stream.get_extra_info("socket")
            # An SSLSocket's own `shutdown` would stop encrypting what its thread still sends.
            plain: Any = super(ssl.SSLSocket, held) if isinstance(held, ssl.SSLSocket) else held
            with suppress(OSError):
                plain.shutdown(socket.SHUT_RDWR)


class _BlockingConnection(Connection):
    def send(self, request: httpx.Request, **options: bool) -> httpx.Response:
        response: httpx.Response = self.transport.handle_request(request)
        response.request = request
        return response

    def trace(self, event: str, facts: dict[str, Any]) -> None:
        # Set here, because httpx's `connect` timeout would shorten the TLS handshake too.
        if event == "connection.connect_tcp.started":
            facts["timeout"] = min(facts["timeout"], CONNECT_SECONDS_PER_ADDRESS)
        super().trace(event, facts)


class _AsyncConnection(Connection):
    async def send(self, request: httpx.Request, **options: bool) -> httpx.Response:
        try:
            response: httpx.Response = await self.transport.handle_async_request(request)
        except BaseException:
            if self.stream is not None:  # httpx leaves it open if cancelled in the TLS handshake
                await self.stream.aclose()
            raise
        response.request = request
        return response

    async def trace(self, event: str, facts: dict[str, Any]) -> None:
        super().trace(event, facts)


def _keep_alive(opened: socket.socket) -> None:
    with suppress(OSError):  # the peer has closed it already, as the request will find
        opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in KEEPALIVE.items():
            if hasattr(socket, name):  # each system has some of them
                opened.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


class Pool:
    """The idle connections of one event loop, or of all threads. The newest is last."""

    def __init__(self, network: Network, loop: "AbstractEventLoop | None") -> None:
        self.network, self.loop = network, loop
        self._idle: deque[Connection] = deque()  # a deque needs no lock for this
        self._closed = False
        self._closer: AsyncGenerator[None, None] | None = None

    def take(self) -> Connection:
        """The newest idle connection, or a new one."""
        with suppress(IndexError):
            return self._idle.pop()
        if self.loop is None:
            return _BlockingConnection(httpx.HTTPTransport, self.network)
        return _AsyncConnection(httpx.AsyncHTTPTransport, self.network)

    async def give_back(self, connection: Connection) -> None:
        """Keep a connection for the next attempt, and close those that have idled too long."""
        if self.loop and self._closer is None:
            self._closer = self._close_with_loop(os.getpid())
            await anext(self._closer)
        connection.idle_since = time.monotonic()
        self._idle.append(connection)
        await self._close_idle(0.0 if self._closed else IDLE_SECONDS)

    async def close(self) -> None:
        """Close the idle connections, and each busy one when it comes back."""
        self._closed = True
        await self._close_idle(0.0)

    async def _close_idle(self, seconds: float) -> None:
        with suppress(IndexError):
            while self._idle[0].idle_since <= time.monotonic() - seconds:
                await self.discard(self._idle.popleft())

    async def discard(self, connection: Connection) -> None:
        """Close a connection."""
        if self.loop is None:
            connection.transport.close()
        else:
            await connection.transport.aclose()

    async def _close_with_loop(self, process_id: int) -> AsyncGenerator[None, None]:
        """asyncio closes unfinished generators as a loop ends, which is our last chance."""
        try:
            yield
        finally:
            if os.getpid() == process_id:
                await self.close()


class PooledTransport(HttpxTransport):
    """One attempt's use of a pooled connection."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self._connection = pool, pool.take()
        self._client, self.is_async = self._connection, pool.loop is not None
        self.secrets, self.proxy = pool.network.secrets, pool.network.proxy_address
        self._released = False
        self._lock = Lock()  # no interruption may reach the connection's next user

    async def release(self) -> None:
        """Give the connection back, unless it was interrupted."""
        with self._lock:
            self._released = True
        if self._connection.interrupted:
            await self._pool.discard(self._connection)
        else:
            await self._pool.give_back(self._connection)

    def interrupt(self) -> None:
        """End a blocking connection. An async one ends as its task is cancelled."""
        with self._lock:
            if not (self._released or self.is_async):
                self._connection.interrupt()


class Pools:
    """A pool for each process and event loop. A forked child leaves its parent's alone."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._pools: dict[tuple[int, AbstractEventLoop | None], Pool] = {}

    def transport(self, waiter: Waiter) -> PooledTransport:
        """A transport for one attempt of the run that has this waiter."""
        key = os.getpid(), None if waiter.blocking else waiter.event_loop()
        if (pool := self._pools.get(key)) is None:
            for process_id, loop in list(self._pools):
                if loop is not None and loop.is_closed():
                    self._pools.pop((process_id, loop), None)
            pool = self._pools.setdefault(key, Pool(self._network, key[1]))
        return PooledTransport(pool)

    async def close_on(self, loop: "AbstractEventLoop") -> None:
        """Close the pool of the running event loop."""
        if pool := self._pools.pop((os.getpid(), loop), None):
            await pool.close()

    def close(self) -> None:
        """Close this process's pools, each on its own event loop. Later attempts get new ones."""
        for key in list(self._pools):
            if key[0] == os.getpid() and (pool := self._pools.pop(key, None)):
                if pool.loop is None:
                    drive(pool.close())
                elif not pool.loop.is_closed():
                    BlockingWaiter(pool.loop).start_task(pool.close)
