"""Takes the deltas from a Responses stream, whose last event holds the whole reply."""

from collections.abc import Callable, Sequence
from typing import Any

from agentloop.errors import ProviderError
from agentloop.events import TextDelta, ThinkingDelta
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
        self._tags = ThinkTags()

    def feed(self, event: Any) -> Sequence[TextDelta | ThinkingDelta]:
        """Take one event."""
        kind = event.get("type")
        if kind == "response.output_text.delta":
            return self._tags.feed(event["delta"] or "")
        if kind in _DELTAS:
            return (_DELTAS[kind](event["delta"]),) if event["delta"] else ()
        if kind == "response.output_item.done":
            self._done.append(event["item"])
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
