"""Opens the servers of a config together, and closes them all however the block is left."""

from __future__ import annotations

import asyncio
import logging
import math
import os
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from agentloop.errors import ConfigurationError
from agentloop.secret import forget_locals
from agentloop.tools import AnyTool
from agentloop.waiting import AsyncioWaiter, BlockingWaiter, Waiter, drive
from agentloop_mcp.config import Config, ServerConfig, read_config
from agentloop_mcp.errors import ServerUnavailable
from agentloop_mcp.handle import ServerHandle
from agentloop_mcp.questions import OnQuestion
from agentloop_mcp.settings import ConnectionSettings, SignIn

# The modules that import the SDK are imported on opening, because that takes most of a second.
if TYPE_CHECKING:
    import httpx2

    from agentloop_mcp.catalog import ToolCatalog
    from agentloop_mcp.connection import Connection

logger = logging.getLogger("agentloop.mcp")


class MCPServers:
    """The servers of a config. Inside `with` or `async with`, `tools` holds their tools.

    Put the object itself in an agent's list of tools to have changes picked up between turns.

    A tool is named SERVER_TOOL. Keywords that pick tools take True, False or shell-style patterns
    for that name or the tool's own. A pattern that matches no tool is an error, unless one may
    yet appear. If such a pattern is in `exclude` or `needs_approval`, the tools of its
    `fallback_pattern` wait for approval until then.

    Args:
        config: The path of an editor's MCP config, or its content as a mapping.
        env: The values for `${NAME}` in the config. By default, `os.environ`.
        include: The tools to offer.
        exclude: The tools to leave out, even if included.
        needs_approval: The tools whose calls wait for a decision.
        idempotent: The tools whose interrupted calls may run again on resume.
        defer: The tools that the model is told of only once it has searched for them.
        expected: The names of tools that appear later. A pattern that matches one is not doubted.
        trust_hints: Believe what servers say of their tools. One marked read-only is then exempt
            from `needs_approval=True`, and one marked read-only or idempotent is idempotent.
        timeout_seconds: For each call. The run's deadline holds in any case.
        start_timeout_seconds: For a server to start and list its tools.
        optional: The names of the servers that may be slow or down at the start, or True for all.
        optional_wait_seconds: How long opening waits for those.
        on_question: Answers a server's `Question` for the user. It may be sync or async.
        sign_in: Whether a server that wants a sign-in may open the browser. A function gets the
            URL to open. Tokens from an earlier sign-in are used in any case.
        auth: For each server's name, an `httpx2.Auth` to use in place of the user's own tokens.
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
        defer: Iterable[str] | bool = False,
        expected: Iterable[str] = (),
        trust_hints: bool = False,
        timeout_seconds: float | None = None,
        start_timeout_seconds: float = 60.0,
        optional: Iterable[str] | bool = False,
        optional_wait_seconds: float = 5.0,
        on_question: OnQuestion | None = None,
        sign_in: SignIn = False,
        auth: Mapping[str, httpx2.Auth] | None = None,
    ) -> None:
        try:
            self._servers = _read(config, env)
        finally:
            del config, env  # so that no traceback shows their keys among our locals
        if not start_timeout_seconds > 0 or not (timeout_seconds is None or timeout_seconds > 0):
            raise ConfigurationError("timeout_seconds and start_timeout_seconds must be above 0.")
        selections = {
            "include": include,
            "exclude": exclude,
            "needs_approval": needs_approval,
            "idempotent": idempotent,
            "defer": defer,
        }
        self._patterns = {
            keyword: value if isinstance(value, bool) else _as_list(value)
            for keyword, value in selections.items()
        }
        self._expected = _as_list(expected)
        if isinstance(optional, bool):
            optional = self._servers if optional else ()
        names = _as_list(optional)
        for name in (*names, *(auth or ())):
            _check_name(name, self._servers)
        self._optional = {*names, *(name for name, each in self._servers.items() if each.optional)}
        self._optional_wait_seconds = optional_wait_seconds
        self._trust_hints, self._timeout_seconds = trust_hints, timeout_seconds
        self._settings = ConnectionSettings(
            start_timeout_seconds, on_question, sign_in, dict(auth or {})
        )
        self._connections: dict[str, Connection] = {}
        self._catalog: ToolCatalog | None = None

    @property
    def tools(self) -> list[AnyTool]:
        """The tools as they are now, for any number of sync and async agents."""
        return self._opened().tools()

    def current_tools(self) -> list[AnyTool]:
        """What an agent asks before each turn. It never waits for a server."""
        catalog = self._opened()
        catalog.follows_changes = True
        for connection in list(self._connections.values()):
            connection.retry()
        return catalog.tools()

    @property
    def instructions(self) -> str:
        """What the servers say about using them, for a system prompt. It may be empty."""
        self._opened()
        return "\n\n".join(
            f"The MCP server {name} gives these instructions for its tools:\n{text}"
            for name, connection in self._connections.items()
            if connection.listing and (text := connection.listing.instructions.strip())
        )

    @property
    def unavailable(self) -> dict[str, str]:
        """The optional servers that have not been open yet, each with the reason."""
        self._opened()
        return {name: c.failure for name, c in self._connections.items() if c.listing is None}

    def fallback_pattern(self, pattern: str) -> str | None:
        """For a pattern that matches no tool, a wider one that covers all that it could mean.

        That is "SERVER_*" if `pattern` begins with a server's name, and else "*". It is None if
        those servers are open and their lists are fixed, so that `pattern` can never match.
        """
        return self._opened().fallback_pattern(pattern)

    def server(self, name: str) -> ServerHandle:
        """One server's resources and prompts."""
        self._opened()
        _check_name(name, self._servers)
        return ServerHandle(self._connections[name], self._timeout_seconds)

    def __enter__(self) -> Self:
        return drive(self._open(BlockingWaiter(), self._settings))

    def __exit__(self, *exception: object) -> None:
        drive(self._close(BlockingWaiter()))

    async def __aenter__(self) -> Self:
        settings = replace(self._settings, loop=asyncio.get_running_loop())
        return await self._open(AsyncioWaiter(), settings)

    async def __aexit__(self, *exception: object) -> None:
        await self._close(AsyncioWaiter())

    def _opened(self) -> ToolCatalog:
        if self._catalog is None:
            raise ConfigurationError("MCPServers has tools only inside `with` or `async with`.")
        return self._catalog

    async def _open(self, waiter: Waiter, settings: ConnectionSettings) -> Self:
        from agentloop_mcp.catalog import ToolCatalog
        from agentloop_mcp.connection import Connection

        if self._connections:
            raise ConfigurationError("These MCP servers are open already.")
        try:
            for name, server in self._servers.items():
                self._connections[name] = Connection(name, server, settings)
            await self._await_listings(waiter)
            connections = list(self._connections.values())
            catalog = ToolCatalog(
                connections, self._patterns, self._trust_hints, self._timeout_seconds
            )
            catalog.check_patterns(self._expected)
            self._catalog = catalog
        except BaseException:
            await self._close(waiter)
            raise
        for name, reason in self.unavailable.items():
            logger.warning("Going on without the optional MCP server %r: %s", name, reason)
        return self

    async def _await_listings(self, waiter: Waiter) -> None:
        give_up = time.monotonic() + self._optional_wait_seconds
        for name, connection in self._connections.items():
            is_optional = name in self._optional
            connection.first_attempt.add_done_callback(lambda _: waiter.wake())
            await waiter.until(connection.first_attempt.done, give_up if is_optional else math.inf)
            if connection.listing is None and not is_optional:
                reason = connection.failure
                raise ServerUnavailable(f"The MCP server {name!r} is unavailable: {reason}")

    async def _close(self, waiter: Waiter) -> None:
        connections, self._connections, self._catalog = self._connections, {}, None
        for connection in connections.values():
            connection.stop()
        for connection in connections.values():
            await waiter.run(connection.close)


def sign_in(
    config: Config,
    server: str,
    *,
    env: Mapping[str, str] | None = None,
    open_url: Callable[[str], object] | None = None,
) -> None:
    """Sign in to a server in the browser, and keep its tokens for this user's later runs.

    Args:
        config: As for `MCPServers`.
        server: Its name in the config.
        env: As for `MCPServers`.
        open_url: Gets the URL to open, in place of the system's browser.
    """
    settings = ConnectionSettings(sign_in=open_url or True)
    _change_tokens(_read(config, env), server, settings, lambda auth: auth.authorize())


def sign_out(config: Config, server: str, *, env: Mapping[str, str] | None = None) -> None:
    """Erase this user's tokens for a server, and ask their issuer to revoke them."""
    _change_tokens(
        _read(config, env), server, ConnectionSettings(), lambda auth: auth.delete_tokens()
    )


def _change_tokens(
    servers: Mapping[str, ServerConfig],
    name: str,
    settings: ConnectionSettings,
    change: Callable[[Any], Awaitable[object]],
) -> None:
    from agentloop_mcp import oauth
    from agentloop_mcp.transports import Transports

    _check_name(name, servers)
    server = servers[name]
    if not oauth.uses_oauth(server) or server.oauth.grant_type == "client_credentials":
        raise ConfigurationError(
            f"The MCP server {name!r} has no sign-in: it is a program, or its entry has "
            "credentials of its own or switches OAuth off."
        )

    async def work() -> None:
        transports = Transports(name, server)
        async with AsyncExitStack() as stack:
            transports.scrub_logs(stack)
            try:
                await change(await oauth.auth_for(server, settings))
                return
            except Exception as error:
                reason = transports.explain(error)
        raise ServerUnavailable(f"The MCP server {name!r}: {reason}")

    drive(BlockingWaiter().resolve(work()))


def _read(config: Config, env: Mapping[str, str] | None) -> dict[str, ServerConfig]:
    try:
        return read_config(config, os.environ if env is None else env)
    except ConfigurationError as error:
        forget_locals(error)
        raise
    finally:
        del config, env


def _check_name(name: str, servers: Mapping[str, ServerConfig]) -> None:
    if name not in servers:
        known = ", ".join(servers) or "none"
        raise ConfigurationError(f"No MCP server {name!r} is switched on. They are: {known}.")


def _as_list(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
