"""Replies in the format of the Messages API, for `agentloop.testing.ScriptedServer`."""

import json
from collections.abc import Callable, Iterator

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
