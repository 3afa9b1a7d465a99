"""Reads a whole reply of the Responses API into parts, and into the items that replay it."""

from collections.abc import Callable, Sequence

from agentloop.provider import ModelRequest, StopReason, Usage
from agentloop.transcript import (
    HostedToolPart,
    Message,
    Part,
    Source,
    TextPart,
    ThinkingPart,
    ToolCallPart,
)
from agentloop.wire import Decoded, Json, safe_name, tool_call
from agentloop.wire.think_tags import split_thinking
from agentloop_openai.codec import arguments_text
from agentloop_openai.endings import is_normal, is_open, judge_ending
from agentloop_openai.fragments import without_repeats
from agentloop_openai.responses_replay import containers, replayable
from agentloop_openai.usage import read_citations, read_usage

_UNFINISHED = ("incomplete", "in_progress", "queued")
_BILLED = ("web_search_call", "file_search_call", "code_interpreter_call")


def read_response(reply: Json, request: ModelRequest) -> Decoded:
    """Read a reply that did not fail."""
    content: list[Part] = []
    items: list[Json] = []
    open_calls: list[ToolCallPart] = []
    seen: set[str] = set()
    reason = (reply.get("incomplete_details") or {}).get("reason") or reply.get("status")
    # Remarks made on the way could spoil a typed answer, which is parsed from the turn's text.
    answered = request.output_schema and "final_answer" in [i.get("phase") for i in reply["output"]]
    for item in reply["output"]:
        if item["type"] == "function_call":
            given = without_repeats(item.get("arguments"))
            call = tool_call(item.get("call_id"), item.get("name"), given, seen)
            open_calls += [call] if is_open(call, given) else []
            name, arguments = safe_name(call.tool_name), arguments_text(call, given)
            item = {**item, "call_id": call.id, "name": name, "arguments": arguments}
            content.append(call)
        elif item["type"] == "message":
            first = not any(part.type == "text" for part in content)
            texts = _texts(item, first=first, cut=not is_normal(reason))
            aside = answered and item.get("phase") == "commentary"
            content += [ThinkingPart(text=part.text) for part in texts] if aside else texts
        elif item["type"] in _READERS:
            content += _READERS[item["type"]](item)
        items.append(item)
    usage = response_usage(reply, request.messages)
    stop = _corrected(judge_ending(reason, content, open_calls, usage, request), reply, content)
    return Decoded(content, replayable(items), stop, reason, usage, reply.get("model"))


def _corrected(stop: StopReason, reply: Json, content: Sequence[Part]) -> StopReason:
    """The stop reason, with what the items and the status say beyond the reply's own reason."""
    output = reply["output"]
    pieces = [piece for item in output if item["type"] == "message" for piece in item["content"]]
    if any(piece["type"] == "refusal" for piece in pieces):
        return StopReason.REFUSAL
    calls = [item for item in output if item["type"] == "function_call"]
    unfinished = stop is StopReason.UNKNOWN and reply.get("status") in _UNFINISHED
    if unfinished and (calls or not any(part.type == "text" for part in content)):
        return StopReason.ERROR
    if stop is StopReason.END_TURN and any(call.get("status") == "incomplete" for call in calls):
        return StopReason.ERROR
    return stop


def response_usage(reply: Json, history: Sequence[Message]) -> Usage:
    """The tokens, and the hosted calls that are billed. A container is billed when it is new."""
    usage = read_usage(reply, "input_tokens", "output_tokens") or Usage(input_includes_cached=True)
    output = reply.get("output") or ()
    if not any(item["type"] in _BILLED for item in output):
        return usage
    searches = [item.get("action") or {} for item in output if item["type"] == "web_search_call"]
    earlier = [item for message in history if message.origin for item in message.origin.raw]
    billed = {
        # Opening a page and finding in one are free.
        "web_searches": sum(action.get("type", "search") == "search" for action in searches),
        "file_searches": sum(item["type"] == "file_search_call" for item in output),
        "code_executions": len(containers(output) - containers(earlier)),
    }
    return usage.model_copy(update={name: number for name, number in billed.items() if number})


def _texts(message: Json, *, first: bool, cut: bool) -> list[TextPart | ThinkingPart]:
    parts: list[TextPart | ThinkingPart] = []
    for piece in message["content"]:
        text = piece.get("text") or piece.get("refusal") or ""
        if first and not parts:
            thought, text = split_thinking(text, cut=cut)
            parts += [ThinkingPart(text=thought)] if thought else []
        if text:
            parts.append(TextPart(text=text, citations=read_citations(piece.get("annotations"))))
    return parts


def _reasoning(item: Json) -> list[ThinkingPart]:
    pieces = [*(item.get("content") or ()), *(item.get("summary") or ())]
    parts = [ThinkingPart(text=piece["text"]) for piece in pieces if piece.get("text")]
    return parts or [ThinkingPart(text="", redacted=True)]


def _search(item: Json) -> list[HostedToolPart]:
    action = item.get("action") or {}
    found = action.get("sources") or ([action] if action.get("url") else ())
    query = action.get("query") or "; ".join(action.get("queries") or ())
    arguments = {"query": query or action.get("pattern"), "url": action.get("url")}
    part = HostedToolPart(
        kind="web_search",
        id=item.get("id") or "",
        arguments={name: value for name, value in arguments.items() if value},
        sources=tuple(Source(url=s.get("url"), title=s.get("name")) for s in found),
        is_error=item.get("status") == "failed",
    )
    return [part]


def _code(item: Json) -> list[HostedToolPart]:
    part = HostedToolPart(
        kind="code_execution",
        id=item.get("id") or "",
        arguments={"code": item.get("code") or ""},
        output="\n".join(out.get("logs", f"[{out['type']}]") for out in item.get("outputs") or ()),
        is_error=item.get("status") == "failed",
    )
    return [part]


def _found_tools(item: Json) -> list[HostedToolPart]:
    """A tool comes as it is, or inside a namespace."""
    tools = [member for tool in item["tools"] for member in tool.get("tools") or [tool]]
    names = tuple(tool["name"] for tool in tools if tool.get("name"))
    part = HostedToolPart(
        kind="tool_search", id=item.get("id") or "", output=", ".join(names), found_tools=names
    )
    return [part]


_READERS: dict[str, Callable[[Json], Sequence[Part]]] = {
    "reasoning": _reasoning,
    "web_search_call": _search,
    "code_interpreter_call": _code,
    "tool_search_output": _found_tools,
}
