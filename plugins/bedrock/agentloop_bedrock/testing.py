"""Replies in the format of the Converse API, for `agentloop.testing.ScriptedServer`."""

import json
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from agentloop import errors
from agentloop.provider import StopReason, Usage
from agentloop.testing import Received, Reply
from agentloop.transcript import ThinkingPart, ToolCallPart
from agentloop.wire import Json

USAGE = {"inputTokens": 10, "outputTokens": 5, "totalTokens": 15}

Piece = str | ThinkingPart | ToolCallPart | Json

_STRING_HEADER = b"\x07"


def converse_reply(
    *pieces: Piece, finish: str | None = None, usage: Json | None = None, **fields: object
) -> Callable[[Received], Reply]:
    """A Converse reply of text, thinking and calls, streamed if the request asks for that.

    A dict among `pieces` is a block as it stands on the wire. `finish` is the `stopReason`, and
    `fields` are further ones of the reply, such as `serviceTier`.
    """
    calls = any(isinstance(piece, ToolCallPart) for piece in pieces)
    whole = {
        "output": {"message": {"role": "assistant", "content": [*map(_block, pieces)]}},
        "stopReason": finish or ("tool_use" if calls else "end_turn"),
        "usage": usage or USAGE,
        **fields,
    }
    return lambda request: (
        event_stream(*converse_events(whole)) if _asks_for_stream(request) else Reply(whole)
    )


def converse_error(name: str, message: str, status: int) -> Callable[[Received], Reply]:
    """A failure such as "throttlingException": in the stream if one is asked for, else a status."""
    body = {"message": message}
    return lambda request: (
        event_stream({name: body}) if _asks_for_stream(request) else Reply(body, status)
    )


def _asks_for_stream(request: Received) -> bool:
    return request.path.partition("?")[0].endswith("-stream")


def _block(piece: Piece) -> Json:
    if isinstance(piece, str):
        return {"text": piece}
    if isinstance(piece, ThinkingPart):
        thought = {"text": piece.text, "signature": "scripted"}
        return {"reasoningContent": {"reasoningText": thought}}
    if isinstance(piece, ToolCallPart):
        arguments = piece.arguments if piece.unparsed is None else piece.unparsed
        return {"toolUse": {"toolUseId": piece.id, "name": piece.tool_name, "input": arguments}}
    return piece


def converse_events(whole: Json) -> Iterator[Json]:
    """The events that stream a whole reply, each as `{name: payload}`."""
    yield {"messageStart": {"role": "assistant"}}
    for index, block in enumerate(whole["output"]["message"]["content"]):
        start, deltas = _taken_apart(block)
        if start:
            yield {"contentBlockStart": {"contentBlockIndex": index, "start": start}}
        for delta in deltas:
            yield {"contentBlockDelta": {"contentBlockIndex": index, "delta": delta}}
        yield {"contentBlockStop": {"contentBlockIndex": index}}
    yield {"messageStop": {"stopReason": whole["stopReason"]}}
    yield {"metadata": {name: whole[name] for name in whole.keys() - {"output", "stopReason"}}}


def _taken_apart(block: Json) -> tuple[Json, list[Json]]:
    """What a block starts with, if it has an event for that, and the deltas that fill it in."""
    ((kind, value),) = block.items()
    if kind == "text":
        return {}, [block]
    if kind == "reasoningContent":
        return {}, [{kind: {name: v}} for name, v in value.get("reasoningText", value).items()]
    if kind == "citationsContent":
        return {}, [*value.get("content", ()), *({"citation": each} for each in value["citations"])]
    start = {kind: {name: value[name] for name in value.keys() - {"input", "content", "source"}}}
    if kind == "toolUse":
        text = value["input"] if isinstance(value["input"], str) else json.dumps(value["input"])
        return start, [{kind: {"input": piece}} for piece in (text[:4], text[4:])]
    return start, [{kind: value["content"] if kind == "toolResult" else value}]


def event_stream(*events: Json) -> Reply:
    """A stream of these events, with one frame in each chunk."""
    headers = {"content-type": "application/vnd.amazon.eventstream"}
    return Reply(chunks=[*map(_frame, events)], headers=headers)


def _frame(event: Json) -> bytes:
    ((name, fields),) = event.items()
    kind = "exception" if name.endswith("Exception") else "event"
    headers = b""
    for key, value in ((b":message-type", kind), (f":{kind}-type".encode(), name)):
        headers += bytes([len(key)]) + key + _STRING_HEADER
        headers += struct.pack(">H", len(value)) + value.encode()
    payload = json.dumps(fields, ensure_ascii=False).encode()
    prelude = struct.pack(">II", len(headers) + len(payload) + 16, len(headers))
    frame = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + payload
    return frame + struct.pack(">I", zlib.crc32(frame))


def hosted_blocks(name: str, arguments: Json, result: Json, call_id: str = "srv1") -> list[Json]:
    """The two blocks of a system tool's call and its result."""
    call = {"toolUseId": call_id, "name": name, "input": arguments, "type": "server_tool_use"}
    outcome = {"toolUseId": call_id, "content": [result], "type": f"{name}_result"}
    return [{"toolUse": call}, {"toolResult": {**outcome, "status": "success"}}]


def _invalid(message: str) -> Callable[[Received], Reply]:
    return converse_error("validationException", message, 400)


_CALL = ToolCallPart(id="tooluse_1", tool_name="look_up")
_CACHED = {"cacheReadInputTokens": 900, "cacheWriteInputTokens": 40}

SAMPLES: list[tuple[Any, Any]] = [
    (StopReason.END_TURN, converse_reply(ThinkingPart(text="Hm."), "Here.")),
    (StopReason.END_TURN, converse_reply()),
    (StopReason.MAX_TOKENS, converse_reply(_CALL, finish="max_tokens")),
    (StopReason.STOP_SEQUENCE, converse_reply("Here", finish="stop_sequence")),
    (StopReason.REFUSAL, converse_reply("Blocked.", _CALL, finish="guardrail_intervened")),
    (StopReason.REFUSAL, converse_reply(finish="content_filtered")),
    (StopReason.ERROR, converse_reply(_CALL, finish="malformed_tool_use")),
    (StopReason.ERROR, converse_reply("He", finish="malformed_model_output")),
    (StopReason.UNKNOWN, converse_reply("Here.", finish="something_new")),
    (
        Usage(input_tokens=10, output_tokens=5, cache_read_tokens=900, cache_write_tokens=40),
        converse_reply("Here.", usage=USAGE | _CACHED),
    ),
    (errors.ContextLengthExceeded, converse_reply("He", finish="model_context_window_exceeded")),
    (errors.ContextLengthExceeded, _invalid("Input is too long for requested model.")),
    (errors.ModelNotFound, _invalid("The provided model identifier is invalid.")),
    (errors.BadRequestError, _invalid("Malformed input request.")),
    (errors.RateLimited, converse_error("throttlingException", "Too many tokens, wait.", 429)),
    (errors.ProviderTimeout, converse_error("modelTimeoutException", "Timed out.", 408)),
    (errors.ProviderUnavailable, converse_error("modelStreamErrorException", "Failed.", 424)),
    (errors.ProviderUnavailable, converse_error("serviceUnavailableException", "Busy.", 503)),
    (errors.AuthError, Reply({"Message": "The security token is expired."}, 403)),
    (errors.InsufficientCredits, Reply({"message": "INVALID_PAYMENT_INSTRUMENT"}, 403)),
]
"""Outcomes and replies, for `agentloop.testing.conformance`."""
