"""Rebuilds a Messages reply from its events."""

from typing import Any

from agentloop.events import TextDelta, ThinkingDelta
from agentloop.wire import Json
from agentloop_anthropic.failures import classify

# For each kind of delta: where it holds its piece of text, and the field that the pieces make up.
_PIECES = {
    "text_delta": ("text", "text"),
    "thinking_delta": ("thinking", "thinking"),
    "signature_delta": ("signature", "signature"),
    "input_json_delta": ("partial_json", "input"),
}
_SHOWN: dict[str, type[TextDelta | ThinkingDelta]] = {"text": TextDelta, "thinking": ThinkingDelta}


class _Block:
    def __init__(self, start: Json) -> None:
        self.fields = start
        self.pieces: dict[str, list[str]] = {}

    def add(self, delta: Json) -> tuple[TextDelta | ThinkingDelta, ...]:
        if delta["type"] in _PIECES:
            source, field = _PIECES[delta["type"]]
            if piece := delta[source]:
                self.pieces.setdefault(field, []).append(piece)
                return (_SHOWN[field](piece),) if field in _SHOWN else ()
        elif delta["type"] == "citations_delta":
            self.fields["citations"] = self.fields.get("citations") or []
            self.fields["citations"].append(delta["citation"])
        return ()

    def whole(self) -> Json:
        """The block, with a call's `input` still as text: it may have been cut off."""
        joined = {
            field: (self.fields.get(field, "") if field in _SHOWN else "") + "".join(pieces)
            for field, pieces in self.pieces.items()
        }
        return self.fields | joined


class MessagesStream:
    """A `StreamDecoder`. Only `message_stop` shows that the reply is whole."""

    def __init__(self) -> None:
        self.ended = False
        self._top: Json = {}
        self._usage: Json = {}
        self._blocks: list[_Block] = []
        self._at_index: dict[int | None, _Block] = {}

    def feed(self, event: Any) -> tuple[TextDelta | ThinkingDelta, ...]:
        """Take one event."""
        kind = event.get("type")
        if kind == "content_block_delta":
            return self._at_index[event.get("index")].add(event["delta"])
        if kind == "content_block_start":
            return self._start(event.get("index"), event["content_block"])
        if kind == "message_start":
            message = event["message"]
            self._update(message, message.get("usage"))
            blocks = enumerate(message.get("content") or ())
            return tuple(delta for index, block in blocks for delta in self._start(index, block))
        if kind == "message_delta":
            self._update(event["delta"], event.get("usage"))
        elif kind == "message_stop":
            self.ended = True
        elif kind == "error" or event.get("error"):
            raise classify(event, None)
        return ()

    def _start(self, index: int | None, block: Json) -> tuple[TextDelta | ThinkingDelta, ...]:
        self._blocks.append(_Block(block))
        self._at_index[index] = self._blocks[-1]
        kind = block["type"]
        return (_SHOWN[kind](block[kind]),) if kind in _SHOWN and block.get(kind) else ()

    def _update(self, fields: Json, usage: Json | None) -> None:
        """Counts are totals so far, and null means that nothing has changed."""
        for known, news in ((self._top, fields), (self._usage, usage or {})):
            known.update((name, value) for name, value in news.items() if value is not None)

    def reply(self) -> Json | None:
        """The reply as the plain call would have given it."""
        if not (self.ended and self._top):
            return None
        return {**self._top, "usage": self._usage, "content": [b.whole() for b in self._blocks]}
