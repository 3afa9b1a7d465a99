"""Rebuilds a Chat Completions reply from its chunks."""

from collections.abc import Callable
from typing import Any

from pydantic_core import to_json

from agentloop.errors import ProviderError
from agentloop.events import TextDelta
from agentloop.wire import Json


class _Call:
    def __init__(self) -> None:
        self.id = self.name = ""
        self.arguments: list[str] = []


class ChatStream:
    """A `StreamDecoder`. A finish reason or the end marker shows that the reply is whole."""

    def __init__(self, error: Callable[[Any], ProviderError]) -> None:
        self.ended = False
        self._error = error
        self._top: Json = {}
        self._finish: str | None = None
        self._texts: dict[str, list[str]] = {"content": [], "refusal": []}
        self._calls: list[_Call] = []
        self._at_index: dict[int | None, _Call] = {}

    def feed(self, event: Any) -> list[TextDelta]:
        """Take one chunk."""
        if event.get("error"):
            raise self._error(event)
        self._top |= {name: event[name] for name in ("model", "usage") if event.get(name)}
        deltas = []
        for choice in (event.get("choices") or ())[:1]:
            self._finish = choice.get("finish_reason") or self._finish
            delta = choice.get("delta") or {}
            for name, pieces in self._texts.items():
                if text := delta.get(name):
                    pieces.append(text)
                    deltas.append(TextDelta(text))
            for fragment in delta.get("tool_calls") or ():
                self._add(fragment)
        return deltas

    def _add(self, fragment: Json) -> None:
        """Some servers give every call the index 0, or none, so a new id also starts a call."""
        call, function = self._at_index.get(fragment.get("index")), fragment.get("function") or {}
        if call is None or (call.id and fragment.get("id") not in (None, "", call.id)):
            call = self._at_index[fragment.get("index")] = _Call()
            self._calls.append(call)
        call.id, call.name = (
            call.id or fragment.get("id") or "",
            call.name or function.get("name", ""),
        )
        arguments = function.get("arguments") or ""
        call.arguments.append(
            arguments if isinstance(arguments, str) else to_json(arguments).decode()
        )

    def reply(self) -> Json | None:
        """The reply as the plain call would have given it."""
        if not (self.ended or self._finish):
            return None
        message: Json = {name: "".join(pieces) for name, pieces in self._texts.items()}
        message["tool_calls"] = [
            {"id": call.id, "function": {"name": call.name, "arguments": "".join(call.arguments)}}
            for call in self._calls
        ]
        return {**self._top, "choices": [{"message": message, "finish_reason": self._finish}]}
