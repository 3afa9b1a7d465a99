"""Rebuilds a Messages reply from its events."""

from collections.abc import Sequence
from typing import Any

from pydantic_core import to_json

from agentloop.errors import ResponseInvalid
from agentloop.events import Delta, TextDelta, ThinkingDelta, ToolCallDelta
from agentloop.provider import Usage
from agentloop.wire import Json, join_arguments
from agentloop.wire.think_tags import ThinkTags
from agentloop_anthropic.failures import classify
from agentloop_anthropic.usage import read_usage

Deltas = tuple[Delta, ...]

# For each kind of delta: where it holds its piece of text, and the field that the pieces make up.
_PIECES = {
    "text_delta": ("text", "text"),
    "thinking_delta": ("thinking", "thinking"),
    "signature_delta": ("signature", "signature"),
    "input_json_delta": ("partial_json", "input"),
}
_SHOWN: dict[str, type[TextDelta | ThinkingDelta]] = {"text": TextDelta, "thinking": ThinkingDelta}
_INPUT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class _Block:
    def __init__(self, start: Json, calls_before: int) -> None:
        self.fields, self._calls_before = start, calls_before
        self.pieces: dict[str, list[str]] = {}
        self.closed = self._arguments_shown = False

    def add(self, delta: Json) -> Deltas:
        if delta["type"] in _PIECES:
            source, field = _PIECES[delta["type"]]
            if piece := delta[source]:
                self.pieces.setdefault(field, []).append(piece)
                if field in _SHOWN:
                    return (_SHOWN[field](piece),)
                # Gateways send `{}` ahead of the real arguments.
                if field == "input" and (self._arguments_shown or piece != "{}"):
                    opening = self.fields.get("input")
                    if isinstance(opening, str) and not self._arguments_shown:
                        piece = opening + piece
                    return self._show_arguments(piece)
        elif delta["type"] == "citations_delta":
            self.fields["citations"] = self.fields.get("citations") or []
            self.fields["citations"].append(delta["citation"])
        elif delta["type"] == "compaction_delta":
            self.fields |= {**delta, "type": self.fields["type"]}
        return ()

    def close(self) -> Deltas:
        """End the block. A call whose arguments did not come in pieces shows them now."""
        self.closed = True
        if self._arguments_shown:
            return ()
        given = self.fields.get("input") or {}
        return self._show_arguments(given if isinstance(given, str) else to_json(given).decode())

    def _show_arguments(self, text: str) -> Deltas:
        if self.fields["type"] != "tool_use":
            return ()
        self._arguments_shown = True
        name, call_id = (str(self.fields.get(field) or "") for field in ("name", "id"))
        return (ToolCallDelta(text, self._calls_before, name, call_id),)

    def is_continued_by(self, start: Json) -> bool:
        """Gateways open a call again for each fragment that names it."""
        is_call = self.fields["type"] == start["type"] == "tool_use"
        same_id = start.get("id") and start["id"] == self.fields.get("id")
        return bool(is_call and (same_id or not start.get("name")) and not self.closed)

    def reopen(self, start: Json) -> None:
        known, name = self.fields.get("name") or "", start.get("name") or ""
        self.fields["name"] = name if name.startswith(known) else known + name
        self.fields["input"] = start.get("input") or self.fields.get("input")

    def whole(self) -> Json:
        """The block, with a call's `input` still as text: it may have been cut off."""
        block = dict(self.fields)
        for field, pieces in self.pieces.items():
            if field == "input":
                block[field] = self._input(pieces)
            else:
                block[field] = (block.get(field) or "" if field in _SHOWN else "") + "".join(pieces)
        if block["type"] == "tool_use" and not (self.closed or block.get("input")):
            block["input"] = None  # the `{}` that opens every call is no sign that it has none
        return block

    def _input(self, pieces: list[str]) -> object:
        opening = self.fields.get("input")
        text = join_arguments([opening, *pieces] if isinstance(opening, str) else pieces)
        return opening if opening and text.strip() in ("", "{}") else text


class MessagesStream:
    """A `StreamDecoder`. Only `message_stop`, or a stop reason and `[DONE]`, end a whole reply."""

    def __init__(self, *, think_tags: bool = False) -> None:
        self.ended = False
        self._tags = ThinkTags() if think_tags else None
        self.usage: Usage | None = None
        self._stopped, self._calls = False, 0
        self._top: Json = {}
        self._usage: Json = {}
        self._blocks: list[_Block] = []
        self._at_index: dict[int | None, _Block] = {}

    def feed(self, event: Any) -> Sequence[Delta]:
        """Take one event."""
        deltas = self._read(event)
        ends_text = event.get("type") in ("content_block_stop", "message_delta", "message_stop")
        return self._tags.separate(deltas, ends_text=ends_text) if self._tags else deltas

    def _read(self, event: Json) -> Deltas:
        kind = event.get("type")
        if kind == "content_block_delta":
            return self._at_index[event.get("index")].add(event["delta"])
        if kind == "content_block_start":
            return self._start(event.get("index"), event["content_block"])
        if kind == "message_start":
            return self._start_message(event["message"])
        if kind == "content_block_stop":
            return self._stop(event.get("index"), bool(event.get("incomplete")))
        if kind == "message_delta":
            self._update(event["delta"], event.get("usage"))
        elif kind == "message_stop":
            self.ended = self._stopped = True
        elif kind == "error" or event.get("error"):
            raise classify(event, None)
        return ()

    def _start_message(self, message: Json) -> Deltas:
        if self._blocks and self._top:  # a gateway has tried again without telling us
            raise ResponseInvalid("The stream began a second reply in the middle of the first.")
        self._update(message, message.get("usage"))
        deltas: Deltas = ()
        for index, block in enumerate(message.get("content") or ()):
            deltas += self._start(index, block)
            deltas += self._stop(index, incomplete=False)
        return deltas

    def _start(self, index: int | None, block: Json) -> Deltas:
        if (current := self._at_index.get(index)) and current.is_continued_by(block):
            current.reopen(block)
            return ()
        self._blocks.append(_Block(block, self._calls))
        self._at_index[index] = self._blocks[-1]
        kind = block["type"]
        if kind == "tool_use":
            self._calls += 1
        return (_SHOWN[kind](block[kind]),) if kind in _SHOWN and block.get(kind) else ()

    def _stop(self, index: int | None, incomplete: bool) -> Deltas:
        if index not in self._at_index:
            return ()
        if incomplete:  # the plain reply leaves it out too
            self._blocks.remove(self._at_index.pop(index))
            return ()
        return self._at_index[index].close()

    def _update(self, fields: Json, usage: Any) -> None:
        """Counts are totals so far, and null means that nothing has changed."""
        usage = usage if isinstance(usage, dict) else {}
        if self._usage and not any(map(usage.get, _INPUT_COUNTS)):  # gateways write 0 for null
            usage = {name: value for name, value in usage.items() if name not in _INPUT_COUNTS}
        for known, news in ((self._top, fields), (self._usage, usage)):
            known.update((name, value) for name, value in news.items() if value is not None)
        if usage:
            self.usage = read_usage(self._usage)

    def reply(self) -> Json | None:
        """The reply as the plain call would have given it."""
        if not (self.ended and self._top and (self._stopped or self._top.get("stop_reason"))):
            return None
        return {**self._top, "usage": self._usage, "content": [b.whole() for b in self._blocks]}
