"""Rebuilds a Chat Completions reply from its chunks."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from agentloop.errors import ProviderError
from agentloop.events import Delta, TextDelta, ThinkingDelta
from agentloop.provider import Usage
from agentloop.wire import Json
from agentloop.wire.think_tags import ThinkTags
from agentloop_openai.chat_reply import calls_in, reasoning_text, split_content
from agentloop_openai.endings import is_normal
from agentloop_openai.failures import failure_in
from agentloop_openai.fragments import CallJoiner

_JOINED = {"reasoning.text": "text", "reasoning.summary": "summary"}

Deltas = list[Delta]


class ChatStream:
    """A `StreamDecoder`. A finish reason or the end marker shows that the stream is over."""

    def __init__(
        self, error: Callable[[Any], ProviderError], read_usage: Callable[[Any], Usage | None]
    ) -> None:
        self.ended = False
        self.usage: Usage | None = None
        self._error, self._read_usage = error, read_usage
        self._top: Json = {}
        self._choice: Json | None = None
        self._message: Json = {}
        self._texts: defaultdict[str, list[str]] = defaultdict(list)
        self._details: list[tuple[Json, list[str]]] = []
        self._calls, self._tags = CallJoiner(), ThinkTags()

    def feed(self, event: Any) -> Deltas:
        """Take one chunk."""
        groq = event.get("x_groq") or {}
        choices = event.get("choices") or ()
        choice: Json = next((each for each in choices if not each.get("index")), {})
        if not self._top.get("model"):  # Azure's first chunk leaves it blank
            self._top |= {name: event.get(name) for name in ("model", "system_fingerprint")}
        if tier := event.get("service_tier"):
            self._top["service_tier"] = tier
        if usage := event.get("usage") or groq.get("usage") or choice.get("usage"):
            self._top["usage"] = usage
            self.usage = self._read_usage(self._top)
        if failure := failure_in(event) or failure_in(groq) or failure_in(choice):
            raise self._error(failure)
        if not choice:
            return []
        finish = choice.get("finish_reason")
        # A later chunk may turn a normal end into a bad one, but never the other way round.
        if self._choice is None or (finish and is_normal(self._choice.get("finish_reason"))):
            self._choice = choice
        deltas = self._take(choice.get("delta") or {})
        return [*deltas, *self._tags.finish(), *self._calls.finish()] if finish else deltas

    def _take(self, delta: Json) -> Deltas:
        deltas: Deltas = []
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
            deltas += self._tags.feed(text)
        elif delta.get("refusal"):
            deltas.append(TextDelta(delta["refusal"]))
        for fragment in calls_in(delta):
            deltas += self._calls.add(fragment)
        return deltas

    def _keep_extras(self, delta: Json) -> None:
        for name, value in delta.items():
            if value is None:
                continue
            if name in ("reasoning", "reasoning_content", "refusal"):
                self._texts[name].append(value)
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
        message["tool_calls"] = self._calls.whole()
        return {**self._top, "choices": [{**self._choice, "message": message}]}
