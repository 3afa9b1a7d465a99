"""Replies in OpenAI's formats, for `agentloop.testing.ScriptedServer` and the conformance suite."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from agentloop import errors
from agentloop.provider import HostedTool, StopReason, Usage
from agentloop.testing import Received, Reply
from agentloop.transcript import ThinkingPart, ToolCallPart
from agentloop.wire import Json

USAGE = {"prompt_tokens": 10, "completion_tokens": 5}
RESPONSES_USAGE = {"input_tokens": 10, "output_tokens": 5}

Piece = str | ThinkingPart | ToolCallPart | Json
Answer = Callable[[Received], Reply]


def chat_reply(
    *pieces: Piece, finish: str | None = None, usage: Json | None = None, **fields: object
) -> Answer:
    """A Chat Completions reply of text, thinking and calls, streamed if the request asks for that.

    A dict among `pieces` is a call as it stands on the wire. `fields` are further ones of the
    message, such as `refusal`.
    """
    texts = [piece for piece in pieces if isinstance(piece, str)]
    calls = [_wire_call(piece) for piece in pieces if isinstance(piece, ToolCallPart | dict)]
    if thought := "".join(piece.text for piece in pieces if isinstance(piece, ThinkingPart)):
        fields["reasoning"] = thought
    reason = finish or ("tool_calls" if calls else "stop")

    def chunks(model: str) -> Iterator[Any]:
        deltas: list[Json] = [fields] if fields else []
        deltas += [{"content": text} for text in texts]
        for index, call in enumerate(calls):
            deltas += [{"tool_calls": [{"index": index, **each}]} for each in _fragments(call)]
        for delta in deltas:
            yield {"model": model, "choices": [{"index": 0, "delta": delta}]}
        yield {"model": model, "choices": [{"index": 0, "delta": {}, "finish_reason": reason}]}
        yield {"model": model, "choices": [], "usage": usage or USAGE}
        yield "[DONE]"

    def answer(request: Received) -> Reply:
        model, stream = _asked(request)
        if stream:
            return Reply.sse(chunks(model))
        message = {"role": "assistant", "content": "".join(texts) or None, "tool_calls": calls}
        choice = {"index": 0, "message": message | fields, "finish_reason": reason}
        return Reply({"model": model, "choices": [choice], "usage": usage or USAGE})

    return answer


def _fragments(call: Json) -> list[Json]:
    """A call as OpenAI streams it: first its id and name, and then its arguments."""
    function = call["function"]
    if not isinstance(text := function.get("arguments"), str):
        return [call]
    halves = text[: len(text) // 2], text[len(text) // 2 :]
    opening = {**call, "function": {**function, "arguments": ""}}
    return [opening, *({"function": {"arguments": half}} for half in halves)]


def _asked(request: Received) -> tuple[str, bool]:
    asked = request.json if request.body else {}  # the GET after a 303 has no body
    return asked.get("model", "scripted"), bool(asked.get("stream"))


def _arguments(call: ToolCallPart) -> str:
    return json.dumps(call.arguments) if call.unparsed is None else call.unparsed


def _wire_call(call: ToolCallPart | Json) -> Json:
    if isinstance(call, dict):
        return call
    function = {"name": call.tool_name, "arguments": _arguments(call)}
    return {"id": call.id, "type": "function", "function": function}


def responses_reply(*pieces: Piece, finish: str | None = None, usage: Json | None = None) -> Answer:
    """A Responses reply of text, thinking and calls, streamed if the request asks for that.

    A dict among `pieces` is an output item as it stands on the wire. `finish` is the reason why
    the reply is incomplete, such as "max_output_tokens".
    """
    output = [_item(piece, place) for place, piece in enumerate(pieces)]

    def answer(request: Received) -> Reply:
        model, stream = _asked(request)
        response = {
            "id": "resp_scripted",
            "model": model,
            "status": "incomplete" if finish else "completed",
            "incomplete_details": {"reason": finish} if finish else None,
            "output": output,
            "usage": usage or RESPONSES_USAGE,
        }
        return Reply.sse(_events(response)) if stream else Reply(response)

    return answer


def _item(piece: Piece, place: int) -> Json:
    if isinstance(piece, str):
        return _message({"type": "output_text", "text": piece, "annotations": []}, place)
    if isinstance(piece, ThinkingPart):
        summary = [{"type": "summary_text", "text": piece.text}]
        sealed = {"summary": summary, "encrypted_content": "sealed"}
        return {"type": "reasoning", "id": f"rs_{place}", **sealed}
    if isinstance(piece, ToolCallPart):
        call = {"call_id": piece.id, "name": piece.tool_name, "arguments": _arguments(piece)}
        return {"type": "function_call", "id": f"fc_{place}", **call}
    return piece


def _message(content: Json, place: int = 0) -> Json:
    return {"type": "message", "id": f"msg_{place}", "role": "assistant", "content": [content]}


def _events(response: Json) -> Iterator[Json]:
    opening: Json = {"status": "in_progress", "output": [], "usage": None}
    yield {"type": "response.created", "response": response | opening}
    for index, item in enumerate(response["output"]):
        if item["type"] == "function_call" and isinstance(text := item.get("arguments"), str):
            place, opening = {"output_index": index}, item | {"arguments": ""}
            yield {"type": "response.output_item.added", **place, "item": opening}
            for half in text[: len(text) // 2], text[len(text) // 2 :]:
                yield {"type": "response.function_call_arguments.delta", **place, "delta": half}
        for piece in (*(item.get("summary") or ()), *(item.get("content") or ())):
            kind = piece["type"].replace("summary", "reasoning_summary")
            text = piece.get("text", piece.get("refusal"))
            yield {"type": f"response.{kind}.delta", "output_index": index, "delta": text}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": f"response.{response['status']}", "response": response}


def error_reply(status: int, message: str = "No.", **detail: object) -> Answer:
    """A failure of either API. With the status 200, it comes inside the body or the stream."""
    body = {"error": {"message": message, **detail}}
    return lambda request: (
        Reply.sse([body]) if status == 200 and _asked(request)[1] else Reply(body, status)
    )


_CALL = ToolCallPart(id="call_1", tool_name="look_up", unparsed='{"item": "t')
_THOUGHT = ThinkingPart(text="Hm.")
_CACHED = Usage(
    input_tokens=1000,
    output_tokens=50,
    cache_read_tokens=900,
    reasoning_tokens=40,
    input_includes_cached=True,
)


def _cached(inputs: str, outputs: str) -> Json:
    return {
        inputs: 1000,
        outputs: 50,
        f"{inputs}_details": {"cached_tokens": 900},
        f"{outputs}_details": {"reasoning_tokens": 40},
    }


_FAILURES = [
    (errors.ContextLengthExceeded, error_reply(400, code="context_length_exceeded")),
    (errors.ContextLengthExceeded, error_reply(200, code="context_length_exceeded")),
    (errors.InsufficientCredits, error_reply(429, type="insufficient_quota")),
    (errors.InsufficientCredits, error_reply(200, code="project_spend_limit_exceeded")),
    (errors.ModelNotFound, error_reply(404, code="model_not_found")),
    (errors.RateLimited, error_reply(200, code="rate_limit_exceeded")),
    (errors.ProviderUnavailable, error_reply(200, code="server_is_overloaded")),
    (errors.BadRequestError, error_reply(200, code="invalid_prompt")),
]

CHAT_SAMPLES: list[tuple[Any, Any]] = [
    (StopReason.END_TURN, chat_reply(_THOUGHT, "Here.")),
    (StopReason.END_TURN, chat_reply()),
    (StopReason.MAX_TOKENS, chat_reply(_CALL, finish="length")),
    (StopReason.REFUSAL, chat_reply(refusal="I will not.")),
    (StopReason.REFUSAL, chat_reply(_CALL, finish="content_filter")),
    (StopReason.ERROR, chat_reply(_CALL, finish="error")),
    (StopReason.ERROR, chat_reply("He", finish="network_error")),
    (StopReason.ERROR, chat_reply(_CALL, finish="something_new")),
    (StopReason.REFUSAL, chat_reply("He", finish="sensitive")),
    (StopReason.UNKNOWN, chat_reply("Here.", finish="something_new")),
    (errors.ContextLengthExceeded, chat_reply(_CALL, finish="model_context_window_exceeded")),
    (_CACHED, chat_reply("Here.", usage=_cached("prompt_tokens", "completion_tokens"))),
    *_FAILURES,
]
"""Outcomes and replies, for any provider that speaks Chat Completions."""

SEARCH = {
    "type": "web_search_call",
    "id": "ws_1",
    "status": "completed",
    "action": {"type": "search", "query": "tides", "sources": [{"url": "https://example.com/"}]},
}
CODE = {
    "type": "code_interpreter_call",
    "id": "ci_1",
    "status": "completed",
    "container_id": "cntr_1",
    "code": "print(6)",
    "outputs": [{"type": "logs", "logs": "6\n"}],
}

RESPONSES_SAMPLES: list[tuple[Any, Any]] = [
    (StopReason.END_TURN, responses_reply(_THOUGHT, "Here.")),
    (StopReason.END_TURN, responses_reply()),
    (StopReason.MAX_TOKENS, responses_reply(_THOUGHT, _CALL, finish="max_output_tokens")),
    (StopReason.REFUSAL, responses_reply(_message({"type": "refusal", "refusal": "I will not."}))),
    (StopReason.REFUSAL, responses_reply(finish="content_filter")),
    (StopReason.ERROR, responses_reply(_CALL, finish="something_new")),
    (StopReason.UNKNOWN, responses_reply("Here.", finish="something_new")),
    (_CACHED, responses_reply("Here.", usage=_cached("input_tokens", "output_tokens"))),
    (HostedTool(kind="web_search"), responses_reply(SEARCH, "At six.")),
    (HostedTool(kind="code_execution"), responses_reply(CODE, "Six.")),
    *_FAILURES,
]
"""Outcomes and replies, for the Responses API."""
