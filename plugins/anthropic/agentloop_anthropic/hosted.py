"""The tools that Anthropic runs itself: how they are declared, and what their blocks mean.

A call and its result are two blocks. The result comes in a later reply if the turn pauses, or if
the model calls one of our tools at the same time.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple, cast

from pydantic_core import to_json

from agentloop.errors import ConfigurationError
from agentloop.provider import HostedTool, ModelRequest, StopReason
from agentloop.transcript import HostedToolPart, Message, Source
from agentloop.wire import Json

if TYPE_CHECKING:
    from anthropic.types import ToolUnionParam

CONTAINER_LIFETIME_SECONDS = 30 * 24 * 3600

_WEB_OPTIONS = {"allowed_domains", "blocked_domains", "max_uses"}
_OPTIONS = {
    "web_search": _WEB_OPTIONS | {"location"},
    "web_fetch": _WEB_OPTIONS | {"max_content_tokens"},
    "code_execution": set(),
}
KINDS = frozenset(_OPTIONS)

# Every listed model has these versions. Later ones filter their results by running code.
_DECLARATIONS: dict[str, ToolUnionParam] = {
    "web_search": {"type": "web_search_20250305", "name": "web_search"},
    "web_fetch": {
        "type": "web_fetch_20250910",
        "name": "web_fetch",
        "citations": {"enabled": True},
    },
    "code_execution": {"type": "code_execution_20250825", "name": "code_execution"},
}
TOOL_SEARCH: ToolUnionParam = {
    "type": "tool_search_tool_bm25_20251119",
    "name": "tool_search_tool_bm25",
}


class Container(NamedTuple):
    """A sandbox. Its `expires_at` only says when it goes to sleep, from which its id wakes it."""

    id: str
    sleeps_at: float

    @classmethod
    def reported(cls, container: Json) -> Container:
        """From the `container` of a reply."""
        end = container.get("expires_at")
        return cls(container["id"], datetime.fromisoformat(end).timestamp() if end else math.inf)

    def is_asleep(self) -> bool:
        """Whether the server must restore it."""
        return self.sleeps_at <= time.time()

    def has_expired(self) -> bool:
        """Whether it is surely too old to be restored."""
        return self.sleeps_at + CONTAINER_LIFETIME_SECONDS <= time.time()


def declaration(tool: HostedTool) -> ToolUnionParam:
    """The entry of `tools` for a hosted tool."""
    options = dict(tool.options)
    if unknown := options.keys() - _OPTIONS[tool.kind]:
        known = ", ".join(sorted(_OPTIONS[tool.kind])) or "none"
        raise ConfigurationError(
            f"Anthropic's {tool.kind} has no option {min(unknown)} (it has: {known})."
        )
    if "allowed_domains" in options and "blocked_domains" in options:
        raise ConfigurationError(
            f"Anthropic's {tool.kind} takes allowed_domains or blocked_domains, but not both."
        )
    if location := options.pop("location", None):
        options["user_location"] = {"type": "approximate", **location}
    return cast("ToolUnionParam", {**_DECLARATIONS[tool.kind], **options})


def searches_tools(request: ModelRequest) -> bool:
    """Whether the request needs the tool search."""
    return any(tool.deferred for tool in request.tools)


def call_part(block: Json) -> HostedToolPart:
    """A call that has no result yet."""
    name, arguments = block["name"], block["input"]
    if name == "bash_code_execution":
        arguments = {"code": arguments.get("command", "")}
    elif name == "text_editor_code_execution":
        arguments = {"code": to_json(arguments).decode()}
    return HostedToolPart(kind=_kind(name), id=block["id"], arguments=arguments)


def earlier_call(block: Json, request: ModelRequest) -> HostedToolPart:
    """The call for a result that came in a later reply."""
    call_id = block["tool_use_id"]
    parts = (part for message in reversed(request.messages) for part in message.content)
    calls = (part for part in parts if part.type == "hosted_tool" and part.id == call_id)
    kind = _kind(block["type"].removesuffix("_tool_result"))
    return next(calls, None) or HostedToolPart(kind=kind, id=call_id)


def _kind(name: str) -> str:
    if name.startswith("tool_search"):
        return "tool_search"
    return "code_execution" if name.endswith("code_execution") else name


def with_result(call: HostedToolPart, block: Json) -> HostedToolPart:
    """The call, and what came of it."""
    result, output, pages, failed = block["content"], "", [], False
    found: tuple[str, ...] = ()
    if isinstance(result, list):
        pages = result
    elif isinstance(result, str):
        output = result
    elif "error_code" in result:
        output = ": ".join(filter(None, (result["error_code"], result.get("error_message"))))
        failed = True
    elif result.get("type") == "web_fetch_result":
        document = result["content"]
        pages = [{"url": result["url"], "title": document.get("title")}]
        output = document["source"]["data"] if document["source"]["type"] == "text" else ""
    elif "tool_references" in result:
        found = tuple(reference["tool_name"] for reference in result["tool_references"])
        output = ", ".join(found)
    elif "return_code" in result:
        output = (result.get("stdout") or "") + (result.get("stderr") or "")
        failed = result["return_code"] != 0
    elif result.get("file_type") == "text":
        output = result["content"]
    return HostedToolPart(
        kind=call.kind,
        id=call.id,
        arguments=call.arguments,
        output=output,
        sources=tuple(Source(url=page.get("url"), title=page.get("title")) for page in pages),
        is_error=failed,
        found_tools=found,
    )


def is_call(block: Json) -> bool:
    """Whether a block is the call of a tool that Anthropic runs, of any kind."""
    return bool(block["type"].endswith("_tool_use")) and "id" in block and "input" in block


def unpaired(blocks: list[Json]) -> set[str]:
    """The ids of the calls without a result, and of the results without a call."""
    calls = {block["id"] for block in blocks if is_call(block)}
    return calls ^ {block["tool_use_id"] for block in blocks if "tool_use_id" in block}


def _running(blocks: list[Json]) -> set[str | None]:
    """The calls that may outlast a turn: its own, and code that is itself calling tools."""
    callers = [block.get("caller") or {} for block in blocks]
    return {block.get("id") for block in blocks} | {caller.get("tool_id") for caller in callers}


def without_broken_pairs(
    request: ModelRequest, replayed: Callable[[Message], list[Json] | None]
) -> ModelRequest:
    """Take the origin from turns that hold half a pair, since the API refuses a half alone.

    The other half is lost when history is edited, or when the user or another model speaks first.
    `replayed` gives the blocks of a turn that would be sent as it came.
    """
    messages, span, waiting = list(request.messages), list[int](), set[str]()

    def give_up() -> None:
        for place in span:
            messages[place] = messages[place].model_copy(update={"origin": None})
        span.clear()
        waiting.clear()

    for place, message in enumerate(request.messages):
        if message.role == "user":
            if waiting and len(message.tool_results) < len(message.content):
                give_up()
        elif waiting or (message.origin and message.origin.state.get("unpaired")):
            blocks = replayed(message)
            span.append(place)
            waiting ^= unpaired(blocks or [])
            paused = message.stop_reason is StopReason.PAUSED and place == len(messages) - 1
            running = _running(blocks or []) if message.tool_calls or paused else set()
            if blocks is None or waiting - running:
                give_up()
            elif not waiting:
                span.clear()
    if not (request.hosted_tools or searches_tools(request)):
        give_up()
    return request.model_copy(update={"messages": tuple(messages)})
