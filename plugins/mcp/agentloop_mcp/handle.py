"""One open server's resources and prompts, for a program to use."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from agentloop.transcript import Transcript
from agentloop_mcp.errors import RequestFailed

if TYPE_CHECKING:
    from mcp import Client, types

    from agentloop_mcp.connection import Connection
    from agentloop_mcp.results import Piece

T = TypeVar("T")


class ServerHandle:
    """Comes from `MCPServers.server`. Each method raises `RequestFailed` if the server does."""

    def __init__(self, connection: Connection, timeout_seconds: float | None) -> None:
        from agentloop_mcp import reading  # it imports the SDK, which takes most of a second

        self._connection, self._timeout, self._reading = connection, timeout_seconds, reading

    def resources(self) -> list[types.Resource | types.ResourceTemplate]:
        """The server's resources, and then its templates for the URIs of others."""
        return self._wait(self._reading.list_resources)

    async def aresources(self) -> list[types.Resource | types.ResourceTemplate]:
        """The async form of `resources`."""
        return await asyncio.wrap_future(self._send(self._reading.list_resources))

    def read(self, uri: str) -> list[Piece]:
        """A resource's text and media, which can be part of a prompt."""
        return self._wait(partial(self._reading.read_resource, uri))

    async def aread(self, uri: str) -> list[Piece]:
        """The async form of `read`."""
        return await asyncio.wrap_future(self._send(partial(self._reading.read_resource, uri)))

    def prompts(self) -> list[types.Prompt]:
        """The server's prompts, each with the arguments that it takes."""
        return self._wait(self._reading.list_prompts)

    async def aprompts(self) -> list[types.Prompt]:
        """The async form of `prompts`."""
        return await asyncio.wrap_future(self._send(self._reading.list_prompts))

    def prompt(self, name: str, arguments: Mapping[str, Any] | None = None) -> Transcript:
        """A prompt's messages, as a conversation for an agent to go on with."""
        return self._wait(partial(self._reading.get_prompt, name, arguments or {}))

    async def aprompt(self, name: str, arguments: Mapping[str, Any] | None = None) -> Transcript:
        """The async form of `prompt`."""
        get = partial(self._reading.get_prompt, name, arguments or {})
        return await asyncio.wrap_future(self._send(get))

    def _send(self, send: Callable[[Client], Awaitable[T]]) -> Future[T]:
        connection = self._connection
        seconds = self._timeout or connection.server.tool_timeout_sec

        async def send_with_timeout(client: Client) -> T:
            try:
                return await asyncio.wait_for(send(client), seconds)
            except TimeoutError:
                problem = f"The MCP server {connection.name} did not answer in time."
                raise RequestFailed(problem) from None

        return connection.request(send_with_timeout)

    def _wait(self, send: Callable[[Client], Awaitable[T]]) -> T:
        future = self._send(send)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, the server is told to stop
