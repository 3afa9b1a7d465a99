"""The functions behind the tools: a call to a server's tool, and the reading of its resources."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from mcp import Client, types
from mcp.shared.uri_template import UriTemplate

from agentloop import current_call
from agentloop.errors import AgentLoopError, ToolError
from agentloop.record import Json
from agentloop_mcp import reading
from agentloop_mcp.connection import Connection
from agentloop_mcp.errors import RequestFailed
from agentloop_mcp.results import as_return_value, is_for_model, read_result

T = TypeVar("T")

MAX_REFRESH_SECONDS = 2.0

_URI = {"type": "object", "properties": {"uri": {"type": "string"}}, "required": ["uri"]}
_READ_ONLY = types.ToolAnnotations(read_only_hint=True)
LIST_RESOURCES = types.Tool(
    name="list_resources",
    description="List this server's resources, and the templates for the URIs of others.",
    input_schema={"type": "object", "properties": {}},
    annotations=_READ_ONLY,
)
READ_RESOURCE = types.Tool(
    name="read_resource",
    description="Read one of this server's resources by its URI.",
    input_schema=_URI,
    annotations=_READ_ONLY,
)


@dataclass(frozen=True)
class RemoteTool:
    """Calls one tool. `follows_changes` says whether any agent asks for the current tools."""

    connection: Connection
    listed: types.Tool
    follows_changes: Callable[[], bool]

    async def call(self, /, **arguments: object) -> object:
        """The tool's function."""
        if self.listed is LIST_RESOURCES:
            return await self._request(_list_resources)
        if self.listed is READ_RESOURCE:
            return await self._request(partial(_read_resource, str(arguments["uri"])))
        return await self._call_tool(arguments)

    async def _request(self, send: Callable[[Client], Awaitable[T]]) -> T:
        return await asyncio.wrap_future(self.connection.request(send))

    async def _call_tool(self, arguments: Json) -> object:
        try:
            scope = current_call()
        except AgentLoopError:  # a program may call the tool itself
            scope = None

        loop, context = asyncio.get_running_loop(), copy_context()

        async def report(progress: float, total: float | None, message: str | None) -> None:
            # The run's hooks hear of it, and they must not run on the connection's loop.
            if scope:
                data = {"progress": progress, "total": total, "message": message}
                loop.call_soon_threadsafe(scope.emit, data, context=context)

        async def send(client: Client) -> types.CallToolResult:
            return await client.call_tool(self.listed.name, arguments, progress_callback=report)

        result = await self._request(send)
        if scope and (blocks := [block for block in result.content if not is_for_model(block)]):
            dumps = [
                each.model_dump(mode="json", by_alias=True, exclude_none=True) for each in blocks
            ]
            scope.emit({"content": dumps})
        if self.follows_changes():
            # A call may change the list, and the notice of that can arrive after the next turn
            # has begun. The wait must never turn a finished call into one that timed out.
            seconds = min(MAX_REFRESH_SECONDS, scope.seconds_left / 4 if scope else 0)
            with suppress(RequestFailed):
                await asyncio.wrap_future(self.connection.refresh(seconds))
        pieces = read_result(result)
        if result.is_error:
            text = "\n".join(piece for piece in pieces if isinstance(piece, str))
            raise ToolError(self.connection.scrub(text) or "The tool failed.")
        return as_return_value(pieces)


async def _list_resources(client: Client) -> object:
    shown = {"uri", "uri_template", "name", "description", "mime_type"}
    listed = filter(is_for_model, await reading.list_resources(client))
    return [each.model_dump(include=shown, exclude_none=True) for each in listed]


async def _read_resource(uri: str, client: Client) -> object:
    """Only a listing says whom a resource is for."""
    hidden = [each for each in await reading.list_resources(client) if not is_for_model(each)]
    if uri.startswith("ui://") or any(_covers(each, uri) for each in hidden):
        raise ToolError("That resource is for the user only.")
    return as_return_value(await reading.read_resource(uri, client))


def _covers(listed: types.Resource | types.ResourceTemplate, uri: str) -> bool:
    if isinstance(listed, types.Resource):
        return listed.uri == uri
    return UriTemplate.parse(listed.uri_template).match(uri) is not None
