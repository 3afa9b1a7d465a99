"""Reads a whole Chat Completions reply into parts, and into the message that replays it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from agentloop.provider import StopReason
from agentloop.transcript import Part, TextPart, ThinkingPart, ToolCallPart
from agentloop.wire import Decoded, Json, safe_name, tool_call
from agentloop_openai.codec import arguments_text
from agentloop_openai.readings import read_citations, read_usage

if TYPE_CHECKING:
    from openai.types.chat import ChatCompletionMessageFunctionToolCallParam

_STOP_REASONS = {
    "stop": StopReason.END_TURN,
    "tool_calls": StopReason.END_TURN,  # ModelResponse makes it TOOL_USE if there is a call
    "function_call": StopReason.END_TURN,
    "length": StopReason.MAX_TOKENS,
    "model_length": StopReason.MAX_TOKENS,
    "content_filter": StopReason.REFUSAL,
    "error": StopReason.ERROR,
    "abort": StopReason.ERROR,
    "insufficient_system_resource": StopReason.ERROR,
}

# Only these go back, because some servers refuse other fields of their own replies.
_ECHOED = ("reasoning", "reasoning_content", "reasoning_details", "extra_content")


def read_completion(reply: Json) -> Decoded:
    """Read a reply that did not fail."""
    choice = reply["choices"][0]
    message, finish = choice["message"], choice.get("finish_reason")
    said = message.get("content") or message.get("refusal") or ""
    thought, text = split_content(said)
    content: list[Part] = []
    if thought := thought or reasoning_text(message):
        content.append(ThinkingPart(text=thought))
    elif message.get("reasoning_details"):
        content.append(ThinkingPart(text="", redacted=True))
    if text:
        content.append(TextPart(text=text, citations=read_citations(message.get("annotations"))))
    turn: Json = {"role": "assistant", "content": said} if said else {"role": "assistant"}
    for name in _ECHOED:
        if name in message and message[name] not in (None, []):
            turn[name] = message[name]
    for call, replayed in _calls(message):
        content.append(call)
        turn.setdefault("tool_calls", []).append(replayed)
    stop = _STOP_REASONS.get(finish, StopReason.UNKNOWN)
    if message.get("refusal"):
        stop = StopReason.REFUSAL
    elif finish == "stop" and isinstance(choice.get("stop_reason"), str):  # vLLM names the match
        stop = StopReason.STOP_SEQUENCE
    usage = read_usage(reply.get("usage") or {}, "prompt_tokens", "completion_tokens")
    raw = [turn] if text or "tool_calls" in turn else []
    return Decoded(content, raw, stop, finish or None, usage, reply.get("model"))


def _calls(message: Json) -> Iterator[tuple[ToolCallPart, Json]]:
    seen: set[str] = set()
    for given in message.get("tool_calls") or ():
        arguments = given["function"].get("arguments")
        call = tool_call(given.get("id"), given["function"].get("name"), arguments, seen)
        signature = {"extra_content": given["extra_content"]} if given.get("extra_content") else {}
        yield call, {**wire_call(call, arguments), **signature}


def wire_call(
    call: ToolCallPart, arguments: object = None
) -> ChatCompletionMessageFunctionToolCallParam:
    """A call as it stands in a request."""
    name, text = safe_name(call.tool_name), arguments_text(call, arguments)
    return {"id": call.id, "type": "function", "function": {"name": name, "arguments": text}}


def split_content(content: Any) -> tuple[str, str]:
    """The reasoning and the text in a `content`, which Mistral makes a list of both."""
    if isinstance(content, str):
        return "", content
    thought = "".join(split_content(piece.get("thinking") or "")[1] for piece in content)
    return thought, "".join(piece.get("text") or "" for piece in content)


def reasoning_text(message: Json) -> str:
    """The reasoning of a message or a delta. A server may give it under several names at once."""
    details = message.get("reasoning_details") or ()
    return (
        message.get("reasoning_content")
        or message.get("reasoning")
        or "".join([each.get("text") or each.get("summary") or "" for each in details])
    )
