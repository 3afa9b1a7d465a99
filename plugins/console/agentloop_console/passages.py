"""A transcript as labelled passages, which `show` prints and `report` can include."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from agentloop.transcript import MediaPart, Message, Part, Source, ToolCallPart, Transcript
from agentloop_console.display import call_text


class Passage(NamedTuple):
    """One part of a message.

    Attributes:
        depth: How many sub-agents down it is.
        is_result: It is a tool's output, which can be long and is seldom read whole.
    """

    label: str
    text: str
    depth: int = 0
    is_result: bool = False


def passages(transcript: Transcript, depth: int = 0) -> Iterator[Passage]:
    """Every part, in order. A sub-agent's stand under the call that started it."""
    states = dict.fromkeys((call.id for call in transcript.pending_tool_calls()), " (not run yet)")
    states |= dict.fromkeys(transcript.started_calls, " (started)")
    states |= {call.id: " (waiting)" for call in transcript.waiting_calls()}
    handoffs, agent = dict(transcript.handoffs), None
    for count, message in enumerate(transcript.messages, 1):
        for part in message.content:
            yield _passage(_author(message, agent, depth), part, states)._replace(depth=depth)
            if part.type == "tool_call":
                yield from _beneath(transcript, part, depth)
        if count in handoffs:
            agent = handoffs[count]
            yield Passage(f"handed to {agent}", "", depth)
    for message in transcript.inbox:
        for part in message.content:
            yield _passage("user (not read yet)", part, states)._replace(depth=depth)


def _beneath(transcript: Transcript, call: ToolCallPart, depth: int) -> Iterator[Passage]:
    if (state := transcript.call_states.get(call.id)) and state.edited:
        yield Passage("edited to", call_text(call.with_arguments(state.arguments or {})), depth)
    for run in transcript.sub_agents.get(call.id, ()):
        yield from passages(run, depth + 1)


def _author(message: Message, agent: str | None, depth: int) -> str:
    if message.role == "user":
        return "agentloop" if message.generated else "task" if depth else "user"
    remarks = ", ".join(filter(None, [agent, "interrupted" if message.interrupted else None]))
    return f"assistant ({remarks})" if remarks else "assistant"


def _passage(role: str, part: Part, states: dict[str, str]) -> Passage:
    match part.type:
        case "text":
            return Passage(role, _lines(part.text, *map(_source, part.citations)))
        case "thinking":
            return Passage("thinking", "[redacted]" if part.redacted else part.text)
        case "tool_call":
            return Passage(f"call {part.id}{states.get(part.id, '')}", call_text(part))
        case "tool_result":
            label = f"{'error' if part.is_error else 'result'} {part.call_id}"
            return Passage(label, _lines(part.content, *map(_media, part.media)), is_result=True)
        case "hosted_tool":
            arguments = json.dumps(part.arguments, ensure_ascii=False)
            text = _lines(arguments, part.output, *map(_source, part.sources))
            return Passage(
                f"hosted {part.kind}{' (failed)' if part.is_error else ''}", text, is_result=True
            )
    return Passage(role, _media(part))


def _lines(*texts: str) -> str:
    return "\n".join(filter(None, texts))


def _source(source: Source) -> str:
    return f"[source: {' '.join(filter(None, (source.title, source.url)))}]"


def _media(part: MediaPart) -> str:
    return f"[{part.type}: {part.name or part.url or part.file_id or part.media_type}]"
