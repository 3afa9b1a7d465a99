"""Reads a whole reply of the Responses API into parts, and into the items that replay it."""

from collections.abc import Callable, Sequence

from agentloop.provider import ModelRequest, StopReason
from agentloop.transcript import HostedToolPart, Part, Source, TextPart, ThinkingPart
from agentloop.wire import Decoded, Json, safe_name, tool_call
from agentloop_openai.codec import arguments_text
from agentloop_openai.readings import read_citations, read_usage

_STOP_REASONS = {
    "completed": StopReason.END_TURN,  # ModelResponse makes it TOOL_USE if there is a call
    "max_output_tokens": StopReason.MAX_TOKENS,
    "content_filter": StopReason.REFUSAL,
    "cancelled": StopReason.ERROR,
}


def read_response(reply: Json, request: ModelRequest) -> Decoded:
    """Read a reply that did not fail."""
    content: list[Part] = []
    items: list[Json] = []
    seen: set[str] = set()
    refused = unfinished = False
    # Remarks made on the way could spoil a typed answer, which is parsed from the turn's text.
    answered = request.output_schema and "final_answer" in [i.get("phase") for i in reply["output"]]
    for item in reply["output"]:
        if item["type"] == "function_call":
            given = item.get("arguments")
            call = tool_call(item.get("call_id"), item.get("name"), given, seen)
            unfinished = call.unparsed is not None or not given
            name, arguments = safe_name(call.tool_name), arguments_text(call, given)
            item = {**item, "call_id": call.id, "name": name, "arguments": arguments}
            content.append(call)
        elif item["type"] == "message":
            refused = refused or any(piece["type"] == "refusal" for piece in item["content"])
            texts = _texts(item)
            aside = answered and item.get("phase") == "commentary"
            content += [ThinkingPart(text=part.text) for part in texts] if aside else texts
        elif item["type"] in _READERS:
            content += _READERS[item["type"]](item)
        items.append(item)
    usage = read_usage(reply.get("usage") or {}, "input_tokens", "output_tokens")
    reason = (reply.get("incomplete_details") or {}).get("reason") or reply.get("status")
    stop = StopReason.REFUSAL if refused else _STOP_REASONS.get(reason or "", StopReason.UNKNOWN)
    if unfinished and request.max_tokens and usage.output_tokens >= request.max_tokens:
        stop = StopReason.MAX_TOKENS  # llama-server reports a call that it cut as completed
    elif seen and stop is StopReason.UNKNOWN and reply.get("status") == "incomplete":
        stop = StopReason.ERROR  # or a call that may be half written would run
    return Decoded(content, _replayable(items), stop, reason, usage, reply.get("model"))


def _texts(message: Json) -> list[TextPart]:
    return [
        TextPart(text=text, citations=read_citations(piece.get("annotations")))
        for piece in message["content"]
        if (text := piece.get("text") or piece.get("refusal"))
    ]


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


_READERS: dict[str, Callable[[Json], Sequence[Part]]] = {
    "reasoning": _reasoning,
    "web_search_call": _search,
    "code_interpreter_call": _code,
}


def _replayable(items: list[Json]) -> list[Json]:
    """The API refuses reasoning with no item after it, and any that it would have to look up."""
    while items and items[-1]["type"] == "reasoning":
        items.pop()
    kept = [
        item
        for item in items
        if item["type"] != "reasoning" or item.get("encrypted_content") or item.get("content")
    ]
    if len(kept) == len(items):
        return items
    # An item's id ties it to the reasoning that is now missing.
    tied = ("message", "function_call")
    return [{k: v for k, v in i.items() if k != "id" or i["type"] not in tied} for i in kept]
