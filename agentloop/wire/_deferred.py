"""Prepares a request's deferred tools for a provider that searches them itself.

Such a provider loads a found tool at the place of the search, in the turn that it wrote, so the
start of the request never changes. A tool is sent in full only once that turn cannot be replayed:
after a compaction, an edit or a change of provider.
"""

from collections.abc import Callable

from agentloop.provider import TOOL_SEARCH, ModelRequest
from agentloop.transcript import Message


def for_hosted_search(request: ModelRequest, replays: Callable[[Message], bool]) -> ModelRequest:
    """The request without our search tool. `replays` says whether a turn is sent as it came."""
    deferred = {tool.name for tool in request.tools if tool.deferred}
    loaded: set[str] = set()
    for message in filter(_has_search, request.messages):
        if deferred.issuperset(message.found_tools) and replays(message):
            loaded.update(message.found_tools)
    in_full = set(request.found_tools) - loaded
    tools = tuple(
        tool.model_copy(update={"deferred": False}) if tool.name in in_full else tool
        for tool in request.tools
        if tool.name != TOOL_SEARCH
    )
    return request.model_copy(update={"tools": tools})


def without_stale_searches(request: ModelRequest) -> ModelRequest:
    """Have each turn rebuilt whose search found a tool that the request no longer defers."""
    if not request.found_tools:
        return request
    deferred = {tool.name for tool in request.tools if tool.deferred}
    messages = tuple(
        message.model_copy(update={"origin": None})
        if _has_search(message) and not (deferred and deferred.issuperset(message.found_tools))
        else message
        for message in request.messages
    )
    return request.model_copy(update={"messages": messages})


def _has_search(message: Message) -> bool:
    return message.origin is not None and any(
        part.type == "hosted_tool" and part.kind == "tool_search" for part in message.content
    )
