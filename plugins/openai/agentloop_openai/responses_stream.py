"""Takes the deltas from a Responses stream, whose last event holds the whole reply."""

from collections.abc import Callable
from typing import Any

from agentloop.errors import ProviderError
from agentloop.events import TextDelta, ThinkingDelta
from agentloop.wire import Json

_DELTAS: dict[str, type[TextDelta | ThinkingDelta]] = {
    "response.output_text.delta": TextDelta,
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

    def feed(self, event: Any) -> tuple[TextDelta | ThinkingDelta, ...]:
        """Take one event."""
        kind = event.get("type")
        if kind in _DELTAS:
            return (_DELTAS[kind](event["delta"]),) if event["delta"] else ()
        if kind == "response.output_item.done":
            self._done.append(event["item"])
        elif kind in _ENDINGS:
            self._response = {"status": kind.removeprefix("response."), **event["response"]}
            self.ended = True
        elif kind == "error" or event.get("error"):
            raise self._error(event)
        return ()

    def reply(self) -> Json | None:
        """The final response, with reasoning as it stood when each item was done."""
        if self._response is None:
            return None
        sealed = {i["id"]: i for i in self._done if i.get("id") and i.get("encrypted_content")}
        output = self._response.get("output") or self._done
        return {**self._response, "output": [sealed.get(item.get("id"), item) for item in output]}
