"""Keeps one server within reach of any thread or event loop, and connects again when it is lost.

Each connection has a thread and a loop to itself. So no tool that blocks a loop can stall it, and
no cancellation or Ctrl-C can interrupt the SDK while it stops a child process.
"""

import asyncio
import atexit
import math
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from threading import Lock, Thread
from typing import Any, TypeVar

import anyio
from mcp import Client, ConnectionClosedError, MCPError, SessionNotFoundError
from mcp.client.oauth import OAuthError
from pydantic import ValidationError

from agentloop.errors import describe
from agentloop_mcp.config import ServerConfig
from agentloop_mcp.errors import RequestFailed
from agentloop_mcp.session import Listing, Session
from agentloop_mcp.settings import ConnectionSettings
from agentloop_mcp.transports import Transports

T = TypeVar("T")

RETRY_SECONDS = 30.0
NOT_SENT = "The call was not sent, because the MCP server {} is unavailable: {}"
LOST = (
    "The connection to the MCP server {} was lost, so the outcome of this call is unknown. "
    "Another call would connect again, and what the server held in memory may be gone."
)


class Connection:
    """It starts when made. Once `first_attempt` is done, there is a `listing` or a `failure`."""

    def __init__(self, name: str, server: ServerConfig, settings: ConnectionSettings) -> None:
        self.name, self.server, self._settings = name, server, settings
        self.first_attempt: Future[None] = Future()
        self.listing: Listing | None = None
        self.failure = "it is still starting."
        self._transports = Transports(name, server)
        self.scrub = self._transports.scrub
        self._session: Session | None = None
        self._retry_at = math.inf
        self._lock, self._stopped = Lock(), False
        self._stopping = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._thread = Thread(target=self._run, name="agentloop-mcp", daemon=True)
        atexit.register(self.close)
        self._thread.start()

    def stop(self) -> None:
        """Begin to close, without waiting."""
        with self._lock:
            if self._is_open():
                self._stopped = True
                self._loop.call_soon_threadsafe(self._stopping.set)

    def close(self) -> None:
        """Stop, and wait until the server's process has ended."""
        self.stop()
        self._thread.join()
        atexit.unregister(self.close)

    def retry(self) -> None:
        """Try again, without waiting, to open a server that has never been open."""
        with self._lock:
            if self._is_open() and self.listing is None and time.monotonic() >= self._retry_at:
                self._retry_at = math.inf
                asyncio.run_coroutine_threadsafe(self._open(), self._loop)

    def request(self, send: Callable[[Client], Awaitable[T]]) -> Future[T]:
        """Send one request, and never repeat it. Cancelling the future tells the server to stop."""
        return self._submit(lambda: self._request(send))

    def refresh(self, seconds: float) -> Future[None]:
        """Bring `listing` up to date, waiting for this long at most."""

        async def refresh() -> None:
            if self._session and not self._session.ended.is_set():
                await self._session.refresh(seconds)

        return self._submit(refresh)

    def _submit(self, work: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
        with self._lock:
            if not self._is_open():
                raise RequestFailed(NOT_SENT.format(self.name, "it was closed."))
            return asyncio.run_coroutine_threadsafe(self._unless_stopped(work), self._loop)

    async def _unless_stopped(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        try:
            return await work()
        except asyncio.CancelledError:
            if not self._stopped:
                raise
        raise RequestFailed(LOST.format(self.name))

    def _is_open(self) -> bool:
        return not self._stopped and self._thread.is_alive()  # a forked child has no such thread

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        async with anyio.create_task_group() as self._tasks:
            self._tasks.start_soon(self._open)
            await self._stopping.wait()
            self._tasks.cancel_scope.cancel()

    async def _open(self) -> None:
        self.failure = (await self._connected()).failure
        self._retry_at = time.monotonic() + RETRY_SECONDS
        if not self.first_attempt.done():
            self.first_attempt.set_result(None)

    async def _connected(self) -> Session:
        session = self._session
        if session is None or session.ended.is_set():
            session = self._session = Session(
                self.name, self.server, self._settings, self._transports, self._publish
            )
            self._tasks.start_soon(session.run)
        await session.settled.wait()
        return session

    def _publish(self, listing: Listing) -> None:
        if listing != self.listing:  # readers tell a change by identity
            self.listing = listing

    async def _request(self, send: Callable[[Client], Awaitable[T]]) -> T:
        session = await self._connected()
        if session.client is None:
            raise RequestFailed(NOT_SENT.format(self.name, session.failure))
        try:
            return await send(session.client)
        except ConnectionClosedError:
            # Over streamable HTTP only this request failed, and others may still be running.
            if not session.is_streamable:
                session.ended.set()
            problem = LOST.format(self.name)
        except SessionNotFoundError:
            session.ended.set()
            problem = NOT_SENT.format(self.name, "it has ended the session. Call again.")
        except OAuthError as error:
            problem = NOT_SENT.format(self.name, self._transports.explain(error))
        except MCPError as error:
            problem = self.scrub(f"The MCP server {self.name} answered: {error}")
        except ValidationError as error:
            problem = f"The MCP server {self.name} sent a malformed answer: {describe(error)}"
        raise RequestFailed(problem)
