"""Adds a stream's events up to the ordinary reply, so that one decoder serves both."""

from collections import defaultdict
from collections.abc import Iterator

from agentloop.events import Delta, TextDelta, ToolCallDelta
from agentloop.provider import Usage
from agentloop.wire import Codec, Json


class Stream:
    """One stream. The kit sets `ended` when it meets the codec's end marker."""

    def __init__(self, codec: Codec) -> None:
        self.ended = False
        self.usage: Usage | None = None  # counted even if the stream then fails
        self._codec = codec
        self._fields: Json = {}
        self._finish: str | None = None
        self._text: list[str] = []
        self._calls: defaultdict[int, list[Json]] = defaultdict(list)

    def feed(self, event: Json) -> Iterator[Delta]:
        """Take one event, and give the text and the pieces of arguments that are new in it."""
        if event.get("error"):
            raise self._codec.error(event)
        self._fields |= {name: event[name] for name in ("model", "usage") if event.get(name)}
        self.usage = self._codec.usage(event) or self.usage
        for choice in event["choices"]:
            self._finish = choice.get("finish_reason") or self._finish
            for fragment in choice["delta"].get("tool_calls") or ():
                yield self._add_to_call(fragment)
            if text := choice["delta"].get("content"):
                self._text.append(text)
                yield TextDelta(text)

    def _add_to_call(self, fragment: Json) -> ToolCallDelta:
        """Only a call's first fragment has its name and id."""
        index, arguments = fragment["index"], fragment["function"].get("arguments") or ""
        self._calls[index].append(fragment)
        first = self._calls[index][0]
        return ToolCallDelta(arguments, index, first["function"]["name"], first.get("id") or "")

    def reply(self) -> Json | None:
        """Give the whole reply, or None if the stream stopped short."""
        if not (self.ended or self._finish):
            return None
        calls = [_joined(fragments) for fragments in self._calls.values()]
        message = {"content": "".join(self._text), "tool_calls": calls}
        return {**self._fields, "choices": [{"message": message, "finish_reason": self._finish}]}


def _joined(fragments: list[Json]) -> Json:
    arguments = "".join(each["function"].get("arguments") or "" for each in fragments)
    return {**fragments[0], "function": {**fragments[0]["function"], "arguments": arguments}}
