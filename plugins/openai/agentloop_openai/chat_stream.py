"""Rebuilds a Chat Completions reply from its chunks."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from pydantic_core import from_json, to_json

from agentloop.errors import ProviderError
from agentloop.events import TextDelta, ThinkingDelta
from agentloop.wire import Json
from agentloop_openai.chat_reply import reasoning_text, split_content

_JOINED = {"reasoning.text": "text", "reasoning.summary": "summary"}
# A later chunk may turn a normal end into a bad one, but never the other way round.
_REVOCABLE = (None, "", "stop", "tool_calls")


class ChatStream:
    """A `StreamDecoder`. A finish reason or the end marker shows that the reply is whole."""

    def __init__(self, error: Callable[[Any], ProviderError]) -> None:
        self.ended = False
        self._error = error
        self._top: Json = {}
        self._choice: Json | None = None
        self._message: Json = {}
        self._texts: defaultdict[str, list[str]] = defaultdict(list)
        self._details: list[tuple[Json, list[str]]] = []
        self._calls = _Calls()

    def feed(self, event: Any) -> list[TextDelta | ThinkingDelta]:
        """Take one chunk."""
        if event.get("error"):
            raise self._error(event)
        groq = event.get("x_groq")
        if groq and groq.get("error"):
            raise self._error(groq)
        if usage := event.get("usage") or (groq and groq.get("usage")):
            self._top["usage"] = usage
        if not self._top.get("model"):  # Azure's first chunk leaves it blank
            self._top |= {name: event.get(name) for name in ("model", "system_fingerprint")}
        for choice in event.get("choices") or ():
            if choice.get("index"):
                continue
            if choice.get("error"):
                raise self._error(choice)
            if self._choice is None or (
                choice.get("finish_reason") and self._choice.get("finish_reason") in _REVOCABLE
            ):
                self._choice = choice
            return self._take(choice.get("delta") or {})
        return []

    def _take(self, delta: Json) -> list[TextDelta | ThinkingDelta]:
        deltas: list[TextDelta | ThinkingDelta] = []
        thought, text = split_content(delta.get("content") or "")
        if thought:
            self._texts["thinking"].append(thought)
        if len(delta) > 1 or "content" not in delta:
            self._keep_extras(delta)
            thought = thought or reasoning_text(delta)
        if thought:
            deltas.append(ThinkingDelta(thought))
        if text:
            self._texts["content"].append(text)
        if text := text or delta.get("refusal", ""):
            deltas.append(TextDelta(text))
        return deltas

    def _keep_extras(self, delta: Json) -> None:
        for name, value in delta.items():
            if value is None:
                continue
            if name in ("reasoning", "reasoning_content", "refusal"):
                self._texts[name].append(value)
            elif name == "tool_calls":
                for fragment in value:
                    self._calls.add(fragment)
            elif name == "reasoning_details":
                for detail in value:
                    self._add_detail(detail)
            elif name == "annotations":
                self._message.setdefault(name, []).extend(value)
            elif name == "extra_content":
                self._message[name] = value

    def _add_detail(self, detail: Json) -> None:
        """Text comes in fragments, with its signature last. Encrypted entries come whole."""
        field = _JOINED.get(detail.get("type", ""))
        last = self._details[-1][0] if self._details else {}
        same = all(last.get(name) == detail.get(name) for name in ("type", "index"))
        if not (field and same) or (last.get("signature") and detail.get(field)):
            self._details.append(({}, []))
        entry, pieces = self._details[-1]
        entry |= {name: value for name, value in detail.items() if value or name not in entry}
        if field and field in detail:
            pieces.append(detail[field] or "")

    def reply(self) -> Json | None:
        """The reply as the plain call would have given it."""
        if self._choice is None or not (self.ended or self._choice.get("finish_reason")):
            return None
        message = self._message | {name: "".join(texts) for name, texts in self._texts.items()}
        if thought := message.pop("thinking", None):
            said = [{"type": "text", "text": message["content"]}] if "content" in message else []
            thinking = {"type": "thinking", "thinking": [{"type": "text", "text": thought}]}
            message["content"] = [thinking, *said]
        message["reasoning_details"] = [
            {**entry, _JOINED[entry["type"]]: "".join(pieces)} if pieces else entry
            for entry, pieces in self._details
        ]
        message["tool_calls"] = [call.whole() for call in self._calls.in_order]
        return {**self._top, "choices": [{**self._choice, "message": message}]}


class _Call:
    def __init__(self) -> None:
        self.id = self.name = ""
        self.arguments: list[str] = []
        self.extra_content: Json | None = None

    def is_complete(self) -> bool:
        if not (self.arguments and self.arguments[-1].rstrip().endswith("}")):
            return False
        try:
            from_json("".join(self.arguments))
        except ValueError:
            return False
        return True

    def whole(self) -> Json:
        function = {"name": self.name, "arguments": "".join(self.arguments)}
        return {"id": self.id, "function": function, "extra_content": self.extra_content}


class _Calls:
    """Joins fragments by index. Some servers give every call the index 0, or none, or no id."""

    def __init__(self) -> None:
        self.in_order: list[_Call] = []
        self._latest: dict[tuple[int | None, str | None], _Call] = {}

    def add(self, fragment: Json) -> None:
        index, call_id = fragment.get("index"), fragment.get("id") or ""
        function = fragment.get("function") or {}
        name, arguments = function.get("name") or "", function.get("arguments")
        if not isinstance(arguments, str):
            arguments = "" if arguments is None else to_json(arguments).decode()
        call = self._latest.get((index, call_id)) or self._latest.get((index, None))
        if call is None or _starts_another(call, call_id, name, arguments):
            call = _Call()
            self.in_order.append(call)
        call.id, call.name = call.id or call_id, call.name or name
        self._latest[index, None] = self._latest[index, call.id or None] = call
        call.extra_content = fragment.get("extra_content") or call.extra_content
        if arguments:
            call.arguments.append(arguments)


def _starts_another(call: _Call, call_id: str, name: str, arguments: str) -> bool:
    if call_id and call.id and call_id != call.id:
        return bool(name) or call.is_complete()
    if not (name and call.name):
        return False
    return name != call.name or (arguments.lstrip().startswith("{") and call.is_complete())
