"""What OpenAI's search for deferred tools asks of the history.

A deferred tool lives in a namespace, which each call of it must name. Only a turn that is replayed
has that name, and a tool that is declared in full has no namespace.
"""

import re
from collections.abc import Callable

from agentloop.provider import ModelRequest
from agentloop.transcript import Message


def with_matching_namespaces(
    request: ModelRequest, is_replayed: Callable[[Message], bool]
) -> ModelRequest:
    """Declare in full each tool that a rebuilt turn calls, and rebuild the turns that it ties."""
    if not request.found_tools:
        return request
    deferred = {tool.name for tool in request.tools if tool.deferred}
    messages, turns = list(request.messages), {}
    for place, message in enumerate(messages):
        called = {call.tool_name for call in message.tool_calls}
        if message.origin and is_replayed(message):
            turns[place] = _in_namespaces(message.origin.raw) | set(message.found_tools)
        else:
            deferred -= called
    # A turn that is rebuilt for the sake of one tool takes its other tools with it.
    while stale := [place for place, names in turns.items() if not names <= deferred]:
        for place in stale:
            deferred -= turns.pop(place)
            messages[place] = messages[place].model_copy(update={"origin": None})
    tools = tuple(
        tool.model_copy(update={"deferred": False})
        if tool.deferred and tool.name not in deferred
        else tool
        for tool in request.tools
    )
    return request.model_copy(update={"tools": tools, "messages": tuple(messages)})


def _in_namespaces(items: list[dict[str, str]]) -> set[str]:
    return {item["name"] for item in items if item.get("namespace")}


def blames_search(refusal: str, request: ModelRequest) -> bool:
    """Whether a refusal is about the search, which our own search tool can then replace."""
    is_searching = any(tool.deferred for tool in request.tools)
    return is_searching and bool(re.search(r"tool_search|defer_loading|namespace", refusal, re.I))
