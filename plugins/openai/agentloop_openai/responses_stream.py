"""Takes the deltas from a Responses stream, whose last event holds the whole reply."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from pydantic_core import to_json

from agentloop.errors import ProviderError
from agentloop.events import Delta, TextDelta, ThinkingDelta, ToolCallDelta
from agentloop.wire import Json
from agentloop.wire.think_tags import ThinkTags

_DELTAS: dict[str, type[TextDelta | ThinkingDelta]] = {
    "response.refusal.delta": TextDelta,
    "response.reasoning_summary_text.delta": ThinkingDelta,
    "response.reasoning_text.delta": ThinkingDelta,
}
_ENDINGS = ("response.completed", "response.incomplete", "response.failed")


class ResponsesStream:
    """A `StreamDecoder`."""

    def __init__(self, error: Callable[[Any], ProviderError]) -> None:
        self.ended = False
        self._error = error
        self._done: list[Json] = []
        self._response: Json | None = None
        self._tags, self._calls = ThinkTags(), _Calls()

    def feed(self, event: Any) -> Sequence[Delta]:
        """Take one event."""
        kind = event.get("type")
        if kind == "response.output_text.delta":
            return self._tags.feed(event["delta"] or "")
        if kind in _DELTAS:
            return (_DELTAS[kind](event["delta"]),) if event["delta"] else ()
        if kind == "response.function_call_arguments.delta":
            return self._calls.more(event)
        if kind == "response.output_item.added":
            self._calls.begin(event)
        elif kind == "response.output_item.done":
            self._done.append(event["item"])
            return self._calls.end(event)
        elif kind in _ENDINGS:
            self._response = {"status": kind.removeprefix("response."), **event["response"]}
            self.ended = True
            return self._tags.finish()
        elif kind == "error" or event.get("error"):
            raise self._error(event)
        return ()

    def reply(self) -> Json | None:
        """The final response, with reasoning and calls as they stood when each item was done."""
        if self._response is None:
            return None
        whole = [
            item for item in self._done if item.get("encrypted_content") or item.get("arguments")
        ]
        sealed = {(item["id"], item.get("call_id")): item for item in whole if item.get("id")}
        output = self._response.get("output") or self._done
        output = [sealed.get((item.get("id"), item.get("call_id")), item) for item in output]
        return {**self._response, "output": output}


class _Calls:
    """Makes the deltas of function calls. An event names its item by id, by index or by both."""

    def __init__(self) -> None:
        self._openings: dict[object, ToolCallDelta] = {}
        self._count = 0
        self._shown: set[int] = set()

    def begin(self, event: Json) -> None:
        item = event.get("item") or {}
        if item.get("type") == "function_call":
            name, call_id = item.get("name") or "", item.get("call_id") or ""
            opening = ToolCallDelta("", self._count, name, call_id)
            self._openings |= dict.fromkeys(_keys(event), opening)
            self._count += 1

    def more(self, event: Json) -> list[ToolCallDelta]:
        return self._show(self._find(event), event.get("delta") or "")

    def end(self, event: Json) -> list[ToolCallDelta]:
        """A call whose arguments did not come in pieces shows them now."""
        item = event["item"]
        if item.get("type") != "function_call":
            return []
        if self._find(event) is None:
            self.begin(event)
        if (opening := self._find(event)) is None or opening.index in self._shown:
            return []
        given = item.get("arguments") or "{}"
        return self._show(opening, given if isinstance(given, str) else to_json(given).decode())

    def _find(self, event: Json) -> ToolCallDelta | None:
        return next((self._openings[key] for key in _keys(event) if key in self._openings), None)

    def _show(self, opening: ToolCallDelta | None, text: str) -> list[ToolCallDelta]:
        if not (opening and text):
            return []
        self._shown.add(opening.index)
        return [replace(opening, text=text)]


def _keys(event: Json) -> list[object]:
    item = event.get("item") or {}
    keys = event.get("output_index"), event.get("item_id"), item.get("id"), item.get("call_id")
    return [key for key in keys if key not in (None, "")]
