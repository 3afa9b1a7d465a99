"""Rebuilds a reply from a stream, each of whose events is a partial reply.

A stream is whole if its last content came with a finish reason or was followed by one. Nothing
marks its end, and some gateways put a finish reason on every event, or the usage after it. So only
Google's own ending stops the reading early: a finish reason and the total, after an event
that had no finish reason.
"""

from collections.abc import Iterator

from pydantic_core import to_json

from agentloop.events import Delta, ThinkingDelta, ToolCallDelta
from agentloop.provider import Usage
from agentloop.wire import Json
from agentloop.wire.think_tags import ThinkTags
from agentloop_gemini.failures import classify
from agentloop_gemini.replies import Calls, parts_of
from agentloop_gemini.usage import read_usage

_METADATA = ("groundingMetadata", "urlContextMetadata", "citationMetadata")


class GeminiStream:
    """A `StreamDecoder`."""

    ended = False
    _is_under_way = False

    def __init__(self, model: str) -> None:
        self.usage: Usage | None = None
        self._model, self._calls, self._tags = model, Calls(), ThinkTags()
        self._parts: list[Json] = []
        self._candidate: Json = {"content": {"parts": self._parts}}
        self._reply: Json = {"candidates": [self._candidate]}

    def feed(self, event: Json) -> list[Delta]:
        """Take one event, and give its deltas."""
        if event.get("error"):
            raise classify(event, None)
        deltas: list[Delta] = []
        for candidate in event.get("candidates") or ():
            if not candidate.get("index"):
                deltas += self._add(candidate)
        for name in ("modelVersion", "responseId", "promptFeedback"):
            if event.get(name):
                self._reply[name] = event[name]
        if isinstance(used := event.get("usageMetadata"), dict):
            # Vertex sends only the kind of traffic until its last event, which has the counts.
            known = {} if "totalTokenCount" in used else self._reply.get("usageMetadata", {})
            self._reply["usageMetadata"] = known | used
            self.usage = read_usage(self._reply, str(self._reply.get("modelVersion", self._model)))
        finished = self._candidate.get("finishReason")
        has_total = isinstance(used, dict) and "totalTokenCount" in used
        self.ended = bool(self._is_under_way and finished and has_total)
        self._is_under_way = not finished
        return deltas

    def reply(self) -> Json | None:
        """The whole reply, or None if the stream stopped short."""
        blocked = self._reply.get("promptFeedback", {}).get("blockReason")
        return self._reply if blocked or self._candidate.get("finishReason") else None

    def _add(self, candidate: Json) -> list[Delta]:
        deltas = [delta for part in parts_of(candidate) for delta in self._add_part(part)]
        if reason := candidate.get("finishReason"):
            self._candidate["finishReason"] = reason
            self._candidate["continuationToken"] = candidate.get("continuationToken")
            deltas += self._tags.finish()
        elif deltas:
            self._candidate["finishReason"] = None
        for name in _METADATA:
            _merge(self._candidate.setdefault(name, {}), candidate.get(name) or {})
        return deltas

    def _add_part(self, part: Json) -> Iterator[Delta]:
        if (given := part.get("functionCall")) is not None:
            if (call := self._calls.add(given)) is None:
                return
            # The reply must have the id that the delta shows, or a call started early runs twice.
            part = {**part, "functionCall": {**given, "id": call.id}}
            arguments = call.unparsed or to_json(call.arguments).decode()
            yield ToolCallDelta(arguments, self._calls.count - 1, call.tool_name, call.id)
        elif text := part.get("text"):
            yield from [ThinkingDelta(text)] if part.get("thought") else self._tags.feed(text)
        self._parts.append(part)


def _merge(known: Json, more: Json) -> None:
    """A list holds only what is new, unless it begins with all that came before."""
    for name, value in more.items():
        earlier = known.get(name)
        if isinstance(value, list) and earlier and value[: len(earlier)] != earlier:
            earlier += value
        elif value:
            known[name] = value
