"""One life of a connection: it opens the server, keeps its list of tools fresh, or says why not."""

import logging
import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import anyio
from mcp import Client, types
from mcp.client import Transport

from agentloop_mcp import oauth
from agentloop_mcp.config import ServerConfig
from agentloop_mcp.elicitation import elicit
from agentloop_mcp.errors import RequestFailed
from agentloop_mcp.repairs import repair
from agentloop_mcp.settings import ConnectionSettings
from agentloop_mcp.transports import Transports

logger = logging.getLogger("agentloop.mcp")

# How a server that has only the older transport answers a POST to its URL.
_NOT_STREAMABLE = (400, 404, 405)
_LISTEN_AGAIN_SECONDS = 5.0


class Listing(NamedTuple):
    """What a server offers at one time."""

    tools: list[types.Tool]
    instructions: str
    has_resources: bool
    may_change: bool


class Session:
    """Once `settled` is set, there is a `client` or a `failure`. Setting `ended` closes it."""

    def __init__(
        self,
        name: str,
        server: ServerConfig,
        settings: ConnectionSettings,
        transports: Transports,
        publish: Callable[[Listing], None],
    ) -> None:
        self._name, self._server, self._settings = name, server, settings
        self._transports, self._publish = transports, publish
        self._start_seconds = server.startup_timeout_sec or settings.start_seconds
        self.settled, self.ended = anyio.Event(), anyio.Event()
        self.client: Client | None = None
        self.failure, self.is_streamable = "it was closed.", False
        self._start_limit = anyio.CancelScope()
        self._stale, self._relisted = anyio.Event(), anyio.Event()

    async def run(self) -> None:
        """Keep the session open. The SDK must be entered and left in one task, which is this."""
        try:
            self._start_limit.deadline = anyio.current_time() + self._start_seconds
            with self._start_limit:
                async with AsyncExitStack() as stack:
                    await self._serve(await self._connect(stack))
            if self._start_limit.cancelled_caught:
                raise TimeoutError(
                    f"it did not list its tools within {self._start_seconds:g} seconds."
                )
        except Exception as error:
            self.failure = self._transports.explain(error)
        finally:
            self.ended.set()
            self.settled.set()

    async def refresh(self, seconds: float) -> None:
        """List the tools again if the server says that they can change, and wait a while for it."""
        if self.client and _tools_can_change(self.client):
            self._stale.set()
            with anyio.move_on_after(seconds):
                await self._relisted.wait()

    async def _serve(self, client: Client) -> None:
        await self._list(client)
        self.client, self._start_limit.deadline = client, math.inf
        self.settled.set()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._relist, client)
            if _tools_can_change(client) and client.session.discover_result:
                tasks.start_soon(self._listen, client)
            await self.ended.wait()
            tasks.cancel_scope.cancel()

    async def _connect(self, stack: AsyncExitStack) -> Client:
        server, transports = self._server, self._transports
        if server.command:
            return await stack.enter_async_context(self._client(transports.stdio(stack)))
        transports.scrub_logs(stack)
        auth = self._settings.auth.get(self._name)
        if auth is None and oauth.uses_oauth(server):
            auth = await oauth.auth_for(server, self._settings, self._start_timeout_paused)

        async def connect(sse: bool) -> Client:
            self.is_streamable = not sse
            transport = await transports.http(stack, auth, sse)
            return await stack.enter_async_context(self._client(transport))

        try:
            return await connect(sse=server.type == "sse")
        except Exception:
            if server.type or (error_status := transports.error_status) not in _NOT_STREAMABLE:
                raise
            with suppress(Exception):
                return await connect(sse=True)
            transports.error_status = error_status
            raise

    def _client(self, transport: Transport) -> Client:
        on_question = partial(elicit, self._name, self._settings)
        return Client(
            transport,
            # By the time that a result could be refused, the tool has had its effect.
            validate_tool_results=False,
            middleware=[repair],
            message_handler=self._on_message,
            elicitation_callback=on_question if self._settings.on_question else None,
        )

    @contextmanager
    def _start_timeout_paused(self) -> Iterator[None]:
        """The time that a person takes to sign in is not the server's."""
        self._start_limit.deadline = math.inf
        try:
            yield
        finally:
            if not self.settled.is_set():
                self._start_limit.deadline = anyio.current_time() + self._start_seconds

    async def _list(self, client: Client) -> None:
        capabilities = client.server_capabilities
        tools = (
            await all_pages(client.list_tools, "tools") if capabilities.tools is not None else []
        )
        unique = list({tool.name: tool for tool in tools}.values())
        instructions, has_resources = client.instructions or "", capabilities.resources is not None
        self._publish(Listing(unique, instructions, has_resources, _tools_can_change(client)))

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._stale.set()

    async def _relist(self, client: Client) -> None:
        """One listing at a time, so that an older one never replaces a newer."""
        while True:
            await self._stale.wait()
            relisted, self._stale, self._relisted = self._relisted, anyio.Event(), anyio.Event()
            try:
                with anyio.fail_after(self._start_seconds):
                    await self._list(client)
            except Exception as error:
                reason = type(error).__name__
                logger.warning("The MCP server %s did not list its tools (%s).", self._name, reason)
            relisted.set()

    async def _listen(self, client: Client) -> None:
        """The newer protocol tells of changes only on request, and replays none that we missed."""
        wait = _LISTEN_AGAIN_SECONDS
        while True:
            with suppress(Exception):
                async with client.listen(tools_list_changed=True) as changes:
                    self._stale.set()
                    async for _ in changes:
                        self._stale.set()
                        wait = _LISTEN_AGAIN_SECONDS
            await anyio.sleep(wait)
            wait = min(wait * 2, 300)


def _tools_can_change(client: Client) -> bool:
    tools = client.server_capabilities.tools
    return bool(tools and tools.list_changed)


async def all_pages(list_page: Callable[..., Awaitable[Any]], field: str) -> list[Any]:
    """The items under `field` on each page of a listing."""
    items: list[Any] = []
    cursor, seen = None, set[str]()
    while True:
        page = await list_page(cursor=cursor)
        items += getattr(page, field)
        if not (cursor := page.next_cursor):
            return items
        if cursor in seen:
            raise RequestFailed(f"The server's list of {field} never ends.")
        seen.add(cursor)
