"""Replies in OpenAI's formats, for `agentloop.testing.ScriptedServer`."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from agentloop.testing import Received, Reply
from agentloop.transcript import ToolCallPart
from agentloop.wire import Json

USAGE = {"prompt_tokens": 10, "completion_tokens": 5}


def chat_reply(
    *pieces: str | ToolCallPart | Json, finish: str | None = None, usage: Json | None = None
) -> Callable[[Received], Reply]:
    """A Chat Completions reply of text and calls, streamed if the request asks for that.

    A dict among `pieces` is a call as it stands on the wire.
    """
    texts = [piece for piece in pieces if isinstance(piece, str)]
    calls = [_wire_call(piece) for piece in pieces if not isinstance(piece, str)]
    reason = finish or ("tool_calls" if calls else "stop")

    def chunks(model: str) -> Iterator[Any]:
        deltas = [{"content": text} for text in texts]
        deltas += [{"tool_calls": [{"index": n, **call}]} for n, call in enumerate(calls)]  # type: ignore[dict-item]
        for delta in deltas:
            yield {"model": model, "choices": [{"index": 0, "delta": delta}]}
        yield {"model": model, "choices": [{"index": 0, "delta": {}, "finish_reason": reason}]}
        yield {"model": model, "choices": [], "usage": usage or USAGE}
        yield "[DONE]"

    def answer(request: Received) -> Reply:
        asked = request.json if request.body else {"model": "scripted"}
        if asked.get("stream"):
            return Reply.sse(chunks(asked["model"]))
        message = {"role": "assistant", "content": "".join(texts) or None, "tool_calls": calls}
        choice = {"index": 0, "message": message, "finish_reason": reason}
        return Reply({"model": asked["model"], "choices": [choice], "usage": usage or USAGE})

    return answer


def _wire_call(call: ToolCallPart | Json) -> Json:
    if isinstance(call, dict):
        return call
    arguments = json.dumps(call.arguments) if call.unparsed is None else call.unparsed
    function = {"name": call.tool_name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}
