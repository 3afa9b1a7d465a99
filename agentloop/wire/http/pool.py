"""The default transport: a stack of idle connections for each process and event loop.

httpx's own pool looks at every connection for each request, which collapses at hundreds, and its
timeouts cannot keep a deadline. Here a request takes the newest idle link or opens one.
"""

import os
import time
from collections import deque
from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from typing import Any

from agentloop.errors import Phase, ProviderError
from agentloop.waiting import Waiter
from agentloop.wire.http.connection import Exchange, opening
from agentloop.wire.http.links import BlockingLink, Link
from agentloop.wire.http.route import Route
from agentloop.wire.http.transport import Patience, Request, network_error, proxy_refusal

IDLE_SECONDS = 30.0


class _Idle:
    """Links that wait to be used again, the newest last. Deques need no lock for this."""

    def __init__(self) -> None:
        self.links: deque[tuple[Link, float]] = deque()
        self.closed = False
        self.guard: AsyncGenerator[None, None] | None = None

    def take(self) -> Link | None:
        with suppress(IndexError):
            while self.links[0][1] < time.monotonic():
                self.links.popleft()[0].close()
            while not (link := self.links.pop()[0]).is_quiet():
                link.close()
            return link
        return None

    def put(self, link: Link) -> None:
        self.links.append((link, time.monotonic() + IDLE_SECONDS))
        if self.closed:
            self.close()

    def close(self) -> None:
        self.closed = True
        _close_all(self.links)


def _close_all(links: deque[tuple[Link, float]]) -> None:
    with suppress(IndexError):
        while True:
            links.pop()[0].close()


async def _guard(links: deque[tuple[Link, float]], process_id: int) -> AsyncGenerator[None, None]:
    """asyncio closes unfinished generators as a loop ends, which lets us close its links."""
    try:
        yield
    finally:
        if os.getpid() == process_id:
            _close_all(links)


class PooledTransport:
    """HTTP/1.1 to one origin, directly or through a proxy."""

    def __init__(self, route: Route) -> None:
        self._route = route
        self._idle: dict[tuple[int, Any], _Idle] = {}
        self._last_opening: tuple[object, bytes] = None, b""

    async def send(self, request: Request) -> Exchange:
        """Send the request, and return once the headers are in."""
        route, patience = self._route, request.patience
        idle = await self._idle_for(patience.waiter)
        link = idle.take() or await self._connect(patience)
        exchange = Exchange(link, route.host, patience, idle.put)
        try:
            await exchange.start(self._opening(request), request.body)
        except BaseException:
            await exchange.close()
            raise
        return exchange

    def close(self) -> None:
        """Close the idle links, and each busy one when it is done."""
        pools, self._idle = self._idle, {}
        for (process_id, _), idle in list(pools.items()):
            if process_id == os.getpid():
                idle.close()

    def _opening(self, request: Request) -> bytes:
        """Most requests open as the last one did. Nobody changes headers once they are sent."""
        route, (known, written) = self._route, self._last_opening
        method, url, headers = wanted = request.method, request.url, request.headers
        if wanted != known:
            if route.proxy_headers is not None and route.tls is None:
                written = opening(method, str(url), {**headers, **route.proxy_headers})
            else:
                written = opening(method, url.target, headers)
            self._last_opening = wanted, written
        return written

    async def _idle_for(self, waiter: Waiter) -> _Idle:
        key = os.getpid(), None if waiter.blocking else waiter.event_loop()
        if key not in self._idle:
            for process_id, loop in list(self._idle):
                if loop is not None and loop.is_closed():
                    self._idle.pop((process_id, loop), None)
            idle = self._idle.setdefault(key, _Idle())
            if not waiter.blocking:
                idle.guard = _guard(idle.links, key[0])
                await anext(idle.guard)
            return idle
        return self._idle.get(key) or _Idle()

    async def _connect(self, patience: Patience) -> Link:
        route, waiter, link = self._route, patience.waiter, None
        phase: Phase = "connect" if route.proxy_headers is None else "proxy"
        try:
            link = await _kind(waiter).open(*route.first_hop, waiter, patience.until_connected())
            if route.tls:
                if route.proxy_headers is not None:
                    await self._tunnel(link, route.proxy_headers, patience)
                phase = "tls"
                await link.start_tls(route.tls, route.host, patience.until_connected())
        except BaseException as error:
            if link:
                link.close()
            if isinstance(error, OSError | UnicodeError):
                host = route.host if phase == "tls" else "{}:{}".format(*route.first_hop)
                raise network_error(phase, host, error) from None
            raise
        connected: Link = link
        return connected

    async def _tunnel(self, link: Link, headers: Mapping[str, str], patience: Patience) -> None:
        authority = self._route.url.authority(always_port=True)
        brief = Patience(patience.waiter, patience.until_connected(), patience.silence_seconds)
        exchange = Exchange(link, self._route.first_hop[0], brief, release=lambda link: None)
        try:
            await exchange.start(opening("CONNECT", authority, {"host": authority, **headers}), [])
        except ProviderError as error:
            error.phase, error.request_sent = "proxy", False
            raise
        if exchange.status != 200:
            raise proxy_refusal(exchange.status)


def _kind(waiter: Waiter) -> Any:
    if waiter.blocking:
        return BlockingLink
    from agentloop.wire.http.asyncio_link import AsyncioLink

    return AsyncioLink
