"""A transcript as labelled passages, which `show` prints and `report` can include."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from agentloop.transcript import MediaPart, Message, Part, Source, Transcript
from agentloop_console.display import call_text


class Passage(NamedTuple):
    """One part of a message."""

    label: str
    text: str


def passages(transcript: Transcript) -> Iterator[Passage]:
    """Every part, in order."""
    states = dict.fromkeys((call.id for call in transcript.pending_tool_calls()), " (not run yet)")
    states |= dict.fromkeys(transcript.started_calls, " (started)")
    states |= {call.id: " (waiting)" for call in transcript.waiting_calls()}
    for message in transcript.messages:
        yield from (_passage(_author(message), part, states) for part in message.content)


def _author(message: Message) -> str:
    if message.generated:
        return "agentloop"
    return f"{message.role} (interrupted)" if message.interrupted else message.role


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
            return Passage(label, _lines(part.content, *map(_media, part.media)))
        case "hosted_tool":
            arguments = json.dumps(part.arguments, ensure_ascii=False)
            text = _lines(arguments, part.output, *map(_source, part.sources))
            return Passage(f"hosted {part.kind}{' (failed)' if part.is_error else ''}", text)
    return Passage(role, _media(part))


def _lines(*texts: str) -> str:
    return "\n".join(filter(None, texts))


def _source(source: Source) -> str:
    return f"[source: {' '.join(filter(None, (source.title, source.url)))}]"


def _media(part: MediaPart) -> str:
    return f"[{part.type}: {part.name or part.url or part.media_type}]"
