"""Opens the servers of a config together, and closes them all however the block is left."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Self

from agentloop.errors import AgentLoopError, ConfigurationError
from agentloop.secret import forget_locals
from agentloop.tools import AnyTool
from agentloop.waiting import AsyncioWaiter, BlockingWaiter, Waiter, drive
from agentloop_mcp.config import Config, read_config

if TYPE_CHECKING:
    from agentloop_mcp.connection import Connection


class ServerUnavailable(AgentLoopError):
    """An MCP server could not be started or reached."""


class MCPServers:
    """The servers of a config. Inside `with` or `async with`, `tools` holds their tools.

    A tool is named SERVER_TOOL. Keywords that pick tools take True, False or shell-style patterns
    for that name or the tool's own. A pattern that matches no tool is an error.

    Args:
        config: The path of an `mcpServers` JSON file, or its content as a mapping.
        env: The values for `${NAME}` in the config. By default, `os.environ`.
        include: The tools to offer.
        exclude: The tools to leave out, even if included.
        needs_approval: The tools whose calls wait for a decision.
        idempotent: The tools whose interrupted calls may run again on resume.
        trust_hints: Believe what servers say of their tools. One marked read-only is then exempt
            from `needs_approval=True`, and one marked read-only or idempotent is idempotent.
        timeout_seconds: For each call. The run's deadline holds in any case.
        start_timeout_seconds: For a server to start and list its tools.
    """

    def __init__(
        self,
        config: Config,
        *,
        env: Mapping[str, str] | None = None,
        include: Iterable[str] | bool = True,
        exclude: Iterable[str] | bool = False,
        needs_approval: Iterable[str] | bool = False,
        idempotent: Iterable[str] | bool = False,
        trust_hints: bool = False,
        timeout_seconds: float | None = None,
        start_timeout_seconds: float = 60.0,
    ) -> None:
        try:
            self._servers = read_config(config, os.environ if env is None else env)
        except ConfigurationError as error:
            forget_locals(error)
            raise
        finally:
            del config, env  # so that no traceback shows their keys among our locals
        if not start_timeout_seconds > 0 or not (timeout_seconds is None or timeout_seconds > 0):
            raise ConfigurationError("timeout_seconds and start_timeout_seconds must be above 0.")
        self._patterns = {
            "include": _listed(include),
            "exclude": _listed(exclude),
            "needs_approval": _listed(needs_approval),
            "idempotent": _listed(idempotent),
        }
        self._trust_hints, self._timeout_seconds = trust_hints, timeout_seconds
        self._start_seconds = start_timeout_seconds
        self._connections: list[Connection] = []
        self._tools: list[AnyTool] | None = None

    @property
    def tools(self) -> list[AnyTool]:
        """The tools, for any number of sync and async agents."""
        if self._tools is None:
            raise ConfigurationError("MCPServers has tools only inside `with` or `async with`.")
        return list(self._tools)

    def __enter__(self) -> Self:
        return drive(self._open(BlockingWaiter()))

    def __exit__(self, *exception: object) -> None:
        drive(self._close(BlockingWaiter()))

    async def __aenter__(self) -> Self:
        return await self._open(AsyncioWaiter())

    async def __aexit__(self, *exception: object) -> None:
        await self._close(AsyncioWaiter())

    async def _open(self, waiter: Waiter) -> Self:
        from agentloop_mcp.connection import Connection
        from agentloop_mcp.offers import make_tools

        if self._connections:
            raise ConfigurationError("These MCP servers are open already.")
        try:
            for name, server in self._servers.items():
                self._connections.append(Connection(name, server, self._start_seconds))
            listings = {}
            for connection in self._connections:
                connection.first.add_done_callback(lambda _: waiter.wake())
                await waiter.until(connection.first.done)
                if isinstance(listed := connection.first.result(), str):
                    name = connection.name
                    raise ServerUnavailable(f"The MCP server {name!r} is unavailable: {listed}")
                listings[connection] = listed
            self._tools = make_tools(
                listings, self._patterns, self._trust_hints, self._timeout_seconds
            )
        except BaseException:
            await self._close(waiter)
            raise
        return self

    async def _close(self, waiter: Waiter) -> None:
        connections, self._connections, self._tools = self._connections, [], None
        for connection in connections:
            connection.stop()
        for connection in connections:
            await waiter.run(connection.close)


def _listed(patterns: Iterable[str] | bool) -> list[str] | bool:
    if isinstance(patterns, bool):
        return patterns
    return [patterns] if isinstance(patterns, str) else list(patterns)
