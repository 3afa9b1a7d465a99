"""Reads a whole Chat Completions reply into parts, and into the message that replays it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from agentloop.provider import ModelRequest, StopReason, Usage
from agentloop.transcript import Part, TextPart, ThinkingPart, ToolCallPart
from agentloop.wire import Decoded, Json, safe_name, tool_call
from agentloop.wire.think_tags import split_thinking
from agentloop_openai.codec import arguments_text
from agentloop_openai.endings import is_normal, is_open, judge_ending, stop_reason
from agentloop_openai.fragments import without_repeats
from agentloop_openai.usage import read_citations

if TYPE_CHECKING:
    from openai.types.chat import ChatCompletionMessageFunctionToolCallParam

_BAD_ENDS = (StopReason.MAX_TOKENS, StopReason.ERROR, StopReason.REFUSAL)
# Only these go back, because some servers refuse other fields of their own replies.
_ECHOED = ("reasoning", "reasoning_content", "reasoning_details", "extra_content")


def read_completion(reply: Json, request: ModelRequest, usage: Usage | None) -> Decoded:
    """Read a reply that did not fail."""
    choice, usage = reply["choices"][0], usage or Usage(input_includes_cached=True)
    message, finish = choice["message"], choice.get("finish_reason") or None
    # OpenRouter may report a normal end where the upstream host did not.
    if is_normal(finish) and stop_reason(choice.get("native_finish_reason")) in _BAD_ENDS:
        finish = choice["native_finish_reason"]
    said, calls = message.get("content") or message.get("refusal") or "", list(_calls(message))
    content = _said(message, said, cut=bool(calls) or not is_normal(finish))
    turn: Json = {"role": "assistant", "content": said} if said else {"role": "assistant"}
    turn |= {name: message[name] for name in _ECHOED if message.get(name) not in (None, [])}
    if calls:
        content += [call for call, _, _ in calls]
        turn["tool_calls"] = [replayed for _, _, replayed in calls]
    open_calls = [call for call, arguments, _ in calls if is_open(call, arguments)]
    stop = judge_ending(finish, content, open_calls, usage, request)
    if message.get("refusal"):
        stop = StopReason.REFUSAL
    elif stop is StopReason.END_TURN and isinstance(choice.get("stop_reason"), str):
        stop = StopReason.STOP_SEQUENCE if finish == "stop" else stop  # vLLM names the match
    raw = [turn] if any(part.type != "thinking" for part in content) else []
    return Decoded(content, raw, stop, finish, usage, reply.get("model"))


def _said(message: Json, said: Any, *, cut: bool) -> list[Part]:
    thought, text = split_content(said)
    tagged, text = split_thinking(text, cut=cut)
    parts: list[Part] = []
    if thought := (thought or reasoning_text(message)) + tagged:
        parts.append(ThinkingPart(text=thought))
    elif message.get("reasoning_details"):
        parts.append(ThinkingPart(text="", redacted=True))
    if text:
        parts.append(TextPart(text=text, citations=read_citations(message.get("annotations"))))
    return parts


def _calls(message: Json) -> Iterator[tuple[ToolCallPart, object, Json]]:
    """Each call, with its arguments as they were given, and its form for a request."""
    seen: set[str] = set()
    for given in calls_in(message):
        arguments = without_repeats(given["function"].get("arguments"))
        call = tool_call(given.get("id"), given["function"].get("name"), arguments, seen)
        signature = {"extra_content": given["extra_content"]} if given.get("extra_content") else {}
        yield call, arguments, {**wire_call(call, arguments), **signature}


def calls_in(message: Json) -> list[Json]:
    """The calls of a message or a delta. Some servers use the API's first field for one."""
    if calls := message.get("tool_calls"):
        return list(calls)
    function = message.get("function_call") or {}
    return [{"function": function}] if any(function.values()) else []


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
