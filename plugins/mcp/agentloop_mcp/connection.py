"""Keeps one server within reach of any thread or event loop, and connects again when it is lost.

Each connection has a thread and a loop to itself. So no tool that blocks a loop can stall it, and
no cancellation or Ctrl-C can interrupt the SDK while it stops a child process.
"""

import asyncio
import atexit
from concurrent.futures import Future
from threading import Lock, Thread

import anyio
from mcp import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp.types import CallToolResult, Tool

from agentloop.errors import ToolError
from agentloop.record import Json
from agentloop_mcp.config import Server
from agentloop_mcp.session import Session

NOT_SENT = "The call was not sent, because the MCP server {} is unavailable: {}"
LOST = (
    "The connection to the MCP server {} was lost, so the outcome of this call is unknown. "
    "Another call would connect again, and what the server held in memory may be gone."
)


class Connection:
    """It starts when made. `first` then gives the tools, or else the reason that there are none."""

    def __init__(self, name: str, server: Server, start_seconds: float) -> None:
        self.name, self.server, self._start_seconds = name, server, start_seconds
        self.first: Future[list[Tool] | str] = Future()
        self._session: Session | None = None
        self._lock, self._stopped, self._stopping = Lock(), False, asyncio.Event()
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

    async def call(self, tool: str, arguments: Json) -> CallToolResult:
        """Send one call, and never repeat it. Cancelling this tells the server to stop."""
        with self._lock:
            if not self._is_open():
                raise ToolError(NOT_SENT.format(self.name, "it was closed."))
            sent = asyncio.run_coroutine_threadsafe(self._call(tool, arguments), self._loop)
        return await asyncio.wrap_future(sent)

    def _is_open(self) -> bool:
        return not self._stopped and self._thread.is_alive()  # a forked child has no such thread

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        async with anyio.create_task_group() as self._tasks:
            self._tasks.start_soon(self._announce)
            await self._stopping.wait()
            self._tasks.cancel_scope.cancel()

    async def _announce(self) -> None:
        session = await self._connected()
        self.first.set_result(session.tools if session.client else session.failure)

    async def _connected(self) -> Session:
        session = self._session
        if session is None or session.ended.is_set():
            session = self._session = Session(self.name, self.server)
            self._tasks.start_soon(session.hold, self._start_seconds)
        await session.settled.wait()
        return session

    async def _call(self, tool: str, arguments: Json) -> CallToolResult:
        session = await self._connected()
        if session.client is None:
            raise ToolError(NOT_SENT.format(self.name, session.failure))
        try:
            return await session.client.call_tool(tool, arguments)
        except asyncio.CancelledError:
            if not self._stopped:
                raise
            problem = LOST.format(self.name)
        except ConnectionClosedError:
            # Over streamable HTTP only this request failed, and others may still be running.
            if self.server.command or self.server.type == "sse":
                session.ended.set()
            problem = LOST.format(self.name)
        except SessionNotFoundError:
            session.ended.set()
            problem = NOT_SENT.format(self.name, "it has ended the session. Call again.")
        except MCPError as error:
            problem = self.server.scrub(f"The MCP server {self.name} answered: {error}")
        raise ToolError(problem)
