"""Replies in the format of the Messages API, for `agentloop.testing.ScriptedServer`."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from agentloop import errors
from agentloop.provider import HostedTool, StopReason, Usage
from agentloop.testing import Received, Reply
from agentloop.transcript import ThinkingPart, ToolCallPart
from agentloop.wire import Json

USAGE = {"input_tokens": 10, "output_tokens": 5}

Piece = str | ThinkingPart | ToolCallPart | Json


def messages_reply(
    *pieces: Piece, finish: str | None = None, usage: Json | None = None, **fields: object
) -> Callable[[Received], Reply]:
    """A Messages reply of text, thinking and calls, streamed if the request asks for that.

    A dict among `pieces` is a block as it stands on the wire. `finish` is the `stop_reason`, and
    `fields` are further ones of the reply, such as `container`.
    """
    blocks = [_block(piece) for piece in pieces]
    calls = any(block["type"] == "tool_use" for block in blocks)

    def answer(request: Received) -> Reply:
        asked = request.json if request.body else {}
        message = {
            "id": "msg_scripted",
            "type": "message",
            "role": "assistant",
            "model": asked.get("model", "scripted"),
            "content": blocks,
            "stop_reason": finish or ("tool_use" if calls else "end_turn"),
            "usage": usage or USAGE,
            **fields,
        }
        return Reply.sse(messages_events(message)) if asked.get("stream") else Reply(message)

    return answer


def _block(piece: Piece) -> Json:
    if isinstance(piece, str):
        return {"type": "text", "text": piece}
    if isinstance(piece, ThinkingPart):
        return {"type": "thinking", "thinking": piece.text, "signature": "scripted"}
    if isinstance(piece, ToolCallPart):
        arguments = piece.arguments if piece.unparsed is None else piece.unparsed
        return {"type": "tool_use", "id": piece.id, "name": piece.tool_name, "input": arguments}
    return piece


def messages_events(message: Json) -> Iterator[Json]:
    """The events that stream a whole reply."""
    late = {name: message[name] for name in ("stop_reason", "container") if name in message}
    opening = {"content": [], "usage": {**message["usage"], "output_tokens": 1}}
    yield {"type": "message_start", "message": message | dict.fromkeys(late) | opening}
    for index, block in enumerate(message["content"]):
        blank, deltas = _taken_apart(block)
        yield {"type": "content_block_start", "index": index, "content_block": block | blank}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": late, "usage": message["usage"]}
    yield {"type": "message_stop"}


def _taken_apart(block: Json) -> tuple[Json, list[Json]]:
    """The fields that a block starts without, and the deltas that fill them in."""
    names = [name for name in ("text", "thinking", "signature") if name in block]
    blank: Json = dict.fromkeys(names, "")
    deltas = [{"type": f"{name}_delta", name: block[name]} for name in names]
    if block.get("citations"):
        blank["citations"] = []
        deltas += [{"type": "citations_delta", "citation": each} for each in block["citations"]]
    if "input" in block:
        blank["input"] = {}
        text = block["input"] if isinstance(block["input"], str) else json.dumps(block["input"])
        deltas += [{"type": "input_json_delta", "partial_json": p} for p in (text[:4], text[4:])]
    return blank, deltas


def hosted_blocks(name: str, arguments: Json, result: object, call_id: str = "srv1") -> list[Json]:
    """The two blocks of a hosted tool's call and its result."""
    return [
        {"type": "server_tool_use", "id": call_id, "name": name, "input": arguments},
        {"type": f"{name}_tool_result", "tool_use_id": call_id, "content": result},
    ]


def messages_error(
    kind: str, message: str = "No.", status: int = 200, code: str | None = None
) -> Callable[[Received], Reply]:
    """A failure. With the status 200, it comes inside the body or the stream."""
    details = {"details": {"error_code": code}} if code else {}
    body = {"type": "error", "error": {"type": kind, "message": message, **details}}
    return lambda request: (
        Reply.sse([body]) if status == 200 and request.json.get("stream") else Reply(body, status)
    )


_PAGE = {"url": "https://example.com/tides", "title": "Tides"}
_DOCUMENT = {"type": "document", "title": "Tides", "source": {"type": "text", "data": "At six."}}
SEARCH = hosted_blocks(
    "web_search",
    {"query": "tides"},
    [{"type": "web_search_result", **_PAGE, "encrypted_content": "sealed"}],
)
FETCH = hosted_blocks(
    "web_fetch",
    {"url": _PAGE["url"]},
    {"type": "web_fetch_result", "url": _PAGE["url"], "content": _DOCUMENT},
    "srv2",
)
CODE = hosted_blocks(
    "bash_code_execution",
    {"command": "echo 6"},
    {"type": "bash_code_execution_result", "stdout": "6\n", "stderr": "", "return_code": 0},
    "srv3",
)
CITED = {
    "type": "text",
    "text": "At six.",
    "citations": [{"type": "web_search_result_location", **_PAGE, "cited_text": "High tide: 6."}],
}
_CALL = ToolCallPart(id="toolu_1", tool_name="look_up")
_CACHED = {"cache_read_input_tokens": 900, "cache_creation_input_tokens": 40}

SAMPLES: list[tuple[Any, Any]] = [
    (StopReason.END_TURN, messages_reply(ThinkingPart(text="Hm."), "Here.")),
    (StopReason.END_TURN, messages_reply()),
    (StopReason.MAX_TOKENS, messages_reply(_CALL, finish="max_tokens")),
    (StopReason.STOP_SEQUENCE, messages_reply("Here", finish="stop_sequence")),
    (StopReason.REFUSAL, messages_reply(_CALL, finish="refusal")),
    (StopReason.ERROR, messages_reply(_CALL, finish="schema_enforcement_failed")),
    (StopReason.PAUSED, messages_reply(SEARCH[0], finish="pause_turn")),
    (StopReason.UNKNOWN, messages_reply("Here.", finish="something_new")),
    (
        Usage(input_tokens=10, output_tokens=5, cache_read_tokens=900, cache_write_tokens=40),
        messages_reply("Here.", usage=USAGE | _CACHED),
    ),
    (HostedTool(kind="web_search"), messages_reply(*SEARCH, CITED)),
    (HostedTool(kind="web_fetch"), messages_reply(*FETCH, "At six.")),
    (HostedTool(kind="code_execution"), messages_reply(*CODE, "Six.")),
    (errors.ProviderUnavailable, messages_error("overloaded_error", status=529)),
    (errors.ProviderUnavailable, messages_error("overloaded_error")),
    (errors.RateLimited, messages_error("rate_limit_error")),
    (errors.ModelNotFound, messages_error("not_found_error", "model: claude-none", 404)),
    (errors.BadRequestError, messages_error("not_found_error", "Not found", 404)),
    (errors.ContextLengthExceeded, messages_error("invalid_request_error", "prompt is too long")),
    (errors.ContextLengthExceeded, messages_error("request_too_large", status=413)),
    (errors.ContextLengthExceeded, messages_reply("He", finish="model_context_window_exceeded")),
    (errors.InsufficientCredits, messages_error("billing_error", status=402)),
    (
        errors.InsufficientCredits,
        messages_error("rate_limit_error", status=429, code="enforced_spend_limit_reached"),
    ),
    (
        errors.InsufficientCredits,
        messages_error("invalid_request_error", "Your credit balance is too low.", 400),
    ),
]
"""Outcomes and replies, for `agentloop.testing.conformance`."""
