"""Replies of generateContent, for tests against a `ScriptedServer`."""

from collections.abc import Callable
from typing import Any

from agentloop import errors
from agentloop.provider import HostedTool, StopReason, Usage
from agentloop.testing import Received, Reply
from agentloop.transcript import ToolCallPart
from agentloop.wire import Json

USAGE = {"promptTokenCount": 10, "candidatesTokenCount": 5, "totalTokenCount": 15}


def gemini_reply(
    *pieces: str | ToolCallPart | Json, stop: str = "STOP", usage: Json = USAGE, **metadata: Any
) -> Callable[[Received], Reply]:
    """A reply that is streamed if the request asks for that.

    Args:
        *pieces: Text, calls, and parts in the API's own form.
        stop: The finish reason.
        usage: The `usageMetadata`.
        **metadata: Further fields of the candidate, such as `groundingMetadata`.
    """
    parts = [_part(piece) for piece in pieces]

    def event(parts: list[Json], **fields: Any) -> Json:
        candidate = {"content": {"role": "model", "parts": parts}, **fields}
        return {"candidates": [candidate], "usageMetadata": usage, "responseId": "scripted"}

    def answer(request: Received) -> Reply:
        if ":streamGenerateContent" not in request.path:
            return Reply(event(parts, finishReason=stop, **metadata))
        last = event([{"text": ""}], finishReason=stop, **metadata)
        return Reply.sse([*(event([part]) for part in parts), last])

    return answer


def gemini_error(status: int, message: str, *details: Json) -> Reply:
    """A refusal, in Google's form."""
    return Reply({"error": {"code": status, "message": message, "details": list(details)}}, status)


def _part(piece: str | ToolCallPart | Json) -> Json:
    if isinstance(piece, ToolCallPart):
        return {"functionCall": {"id": piece.id, "name": piece.tool_name, "args": piece.arguments}}
    return {"text": piece} if isinstance(piece, str) else piece


_PAGE = "https://tides.example"
_CODE = {"executableCode": {"language": "PYTHON", "code": "print(6)"}}
_PRINTED = {"codeExecutionResult": {"outcome": "OUTCOME_OK", "output": "6\n"}}
_CACHED = {**USAGE, "cachedContentTokenCount": 4, "thoughtsTokenCount": 3, "totalTokenCount": 18}

SAMPLES: list[tuple[Any, Any]] = [
    (StopReason.MAX_TOKENS, gemini_reply("Cut", stop="MAX_TOKENS")),
    (StopReason.REFUSAL, gemini_reply(stop="SAFETY")),
    (StopReason.REFUSAL, {"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}}),
    (
        Usage(
            input_tokens=10,
            output_tokens=8,
            cache_read_tokens=4,
            reasoning_tokens=3,
            input_includes_cached=True,
        ),
        gemini_reply({"text": "Hm.", "thought": True}, "Six.", usage=_CACHED),
    ),
    (
        HostedTool(kind="web_search"),
        gemini_reply("Six.", groundingMetadata={"webSearchQueries": ["tides"]}),
    ),
    (
        HostedTool(kind="web_fetch"),
        gemini_reply("Six.", urlContextMetadata={"urlMetadata": [{"retrievedUrl": _PAGE}]}),
    ),
    (HostedTool(kind="code_execution"), gemini_reply(_CODE, _PRINTED, "Six.")),
    (errors.AuthError, gemini_error(400, "No.", {"reason": "API_KEY_INVALID"})),
    (errors.ModelNotFound, gemini_error(404, "models/gemini-0 is not found for API version v1.")),
    (
        errors.ContextLengthExceeded,
        gemini_error(400, "The input token count exceeds the maximum number of tokens allowed."),
    ),
]
"""The `samples` of the conformance suite."""
