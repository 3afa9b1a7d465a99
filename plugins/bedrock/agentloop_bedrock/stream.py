"""Cuts AWS's binary event stream into events, and rebuilds a Converse reply from those."""

from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_core import to_json

from agentloop.errors import ResponseInvalid
from agentloop.events import Delta, TextDelta, ThinkingDelta, ToolCallDelta
from agentloop.provider import Usage
from agentloop.wire import Json, join_arguments
from agentloop.wire.think_tags import ThinkTags
from agentloop_bedrock.failures import classify
from agentloop_bedrock.replies import SERVER_TOOL, read_usage

# botocore copies all that is left in its buffer after each frame.
FEED_BYTES = 2**16


class EventFraming:
    """A `Framing`. Only a frame's headers name its event, so each becomes `{name: payload}`."""

    def __init__(self) -> None:
        from botocore.eventstream import EventStreamBuffer  # slow to import

        self._buffer = EventStreamBuffer()

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        """The events that this chunk completes. botocore raises if a checksum is wrong."""
        for start in range(0, len(chunk), FEED_BYTES):
            self._buffer.add_data(chunk[start : start + FEED_BYTES])
            for frame in self._buffer:
                yield _event(frame)

    def finish(self) -> list[bytes]:
        """Nothing, as half a frame is of no use."""
        return []


def _event(frame: Any) -> bytes:
    headers, payload = frame.headers, frame.payload
    if headers.get(":message-type", "event") == "event":
        return b"{%b:%b}" % (to_json(headers[":event-type"]), payload or b"{}")
    name = headers.get(":exception-type") or headers.get(":error-code") or ""
    body = payload or to_json(headers.get(":error-message", name))
    return b'{"exception":{"name":%b,"body":%b}}' % (to_json(name), body)


class _Block:
    """One index of the content. Only calls, results and images are opened by an event."""

    def __init__(self, start: Json, calls_before: int = 0) -> None:
        self.start, self._calls_before = start, calls_before
        self.closed = self._arguments_shown = False
        self._pieces: dict[str, list[Any]] = {}

    @property
    def is_call(self) -> bool:
        return "toolUse" in self.start and self.start["toolUse"].get("type") != SERVER_TOOL

    def add(self, delta: Json) -> list[Delta]:
        reasoning = delta.get("reasoningContent") or {}
        pieces = {
            "text": delta.get("text"),
            "citation": delta.get("citation"),
            "thought": reasoning.get("text"),
            "signature": reasoning.get("signature"),
            "sealed": reasoning.get("redactedContent"),
            "input": (delta.get("toolUse") or {}).get("input"),
            "result": delta.get("toolResult"),
            "image": ((delta.get("image") or {}).get("source") or {}).get("bytes"),
        }
        if "toolUse" in delta and "toolUse" not in self.start:
            raise ResponseInvalid("The stream gave the arguments of a call that it never began.")
        for name, piece in pieces.items():
            if piece:
                self._pieces.setdefault(name, []).append(piece)
        shown: list[Delta] = [ThinkingDelta(pieces["thought"])] if pieces["thought"] else []
        shown += [TextDelta(pieces["text"])] if pieces["text"] else []
        # A `{}` may stand ahead of the real arguments.
        if pieces["input"] and (self._arguments_shown or pieces["input"] != "{}"):
            shown += self._show_arguments(pieces["input"])
        return shown

    def close(self) -> list[Delta]:
        self.closed = True
        return [] if self._arguments_shown else self._show_arguments("{}")

    def _show_arguments(self, text: str) -> list[Delta]:
        if not self.is_call:
            return []
        self._arguments_shown = True
        name, call_id = (self.start["toolUse"].get(field) or "" for field in ("name", "toolUseId"))
        return [ToolCallDelta(text, self._calls_before, name, call_id)]

    def whole(self) -> Iterator[Json]:
        """The blocks of a plain reply, but with a call's `input` as text: it may be cut off."""
        pieces, start = self._pieces, self.start
        if "thought" in pieces or "signature" in pieces:
            fields = {"text": self._joined("thought"), "signature": self._joined("signature")}
            yield {"reasoningContent": {"reasoningText": fields}}
        if "sealed" in pieces:
            yield {"reasoningContent": {"redactedContent": _joined_base64(pieces["sealed"])}}
        if "citation" in pieces:
            cited = {"content": [{"text": self._joined("text")}], "citations": pieces["citation"]}
            yield {"citationsContent": cited}
        elif "text" in pieces:
            yield {"text": self._joined("text")}
        if "toolUse" in start:
            given: object = join_arguments(pieces.get("input", [])) or ({} if self.closed else None)
            yield {"toolUse": {**start["toolUse"], "input": given}}
        elif "toolResult" in start:
            content = [piece for batch in pieces.get("result", ()) for piece in batch]
            yield {"toolResult": {**start["toolResult"], "content": content}}
        elif "image" in pieces:
            source = {"bytes": _joined_base64(pieces["image"])}
            yield {"image": {**start["image"], "source": source}}

    def _joined(self, name: str) -> str:
        return "".join(self._pieces.get(name, ()))


def _joined_base64(pieces: list[str]) -> str:
    """Each piece is encoded by itself, and may end in padding."""
    return pieces[0] if len(pieces) == 1 else b64encode(b"".join(map(b64decode, pieces))).decode()


class ConverseStream:
    """A `StreamDecoder`. A whole reply has `messageStop`, and `metadata` with its usage."""

    def __init__(self, *, think_tags: bool) -> None:
        self.ended = False
        self.usage: Usage | None = None
        self._tags = ThinkTags() if think_tags else None
        self._top: Json = {}
        self._blocks: list[_Block] = []
        self._at_index: dict[int | None, _Block] = {}
        self._calls = 0
        self._has_metadata = False

    def feed(self, event: Any) -> Sequence[Delta]:
        """Take one event."""
        ((name, fields),) = event.items()
        deltas = self._read(name, fields)
        ends_text = name in ("contentBlockStop", "messageStop")
        return self._tags.separate(deltas, ends_text=ends_text) if self._tags else deltas

    def _read(self, name: str, fields: Json) -> list[Delta]:
        index = fields.get("contentBlockIndex")
        if name == "contentBlockDelta":
            return (self._at_index.get(index) or self._open(index, {})).add(fields["delta"])
        if name == "contentBlockStart":
            self._open(index, fields["start"])
        elif name == "contentBlockStop" and index in self._at_index:
            return self._at_index.pop(index).close()
        elif name == "messageStart" and self._blocks:
            raise ResponseInvalid("The stream began a second reply in the middle of the first.")
        elif name in ("messageStop", "metadata"):
            self._top |= fields
            self._has_metadata |= name == "metadata" or "usage" in fields
            self.usage = read_usage(self._top) if "usage" in fields else self.usage
            self.ended = "stopReason" in self._top and "usage" in self._top
        elif name == "exception":
            raise classify(fields["body"], None, fields["name"])
        elif name.endswith("Exception"):
            raise classify(fields, None, name)
        return []

    def _open(self, index: int | None, start: Json) -> _Block:
        current = self._at_index.get(index)
        if current and current.is_call and current.start == start:
            return current  # a gateway may open a call again for each of its fragments
        block = self._at_index[index] = _Block(start, self._calls)
        self._blocks.append(block)
        self._calls += block.is_call
        return block

    def reply(self) -> Json | None:
        """The reply as the plain call would have given it."""
        if not ("stopReason" in self._top and self._has_metadata):
            return None
        content = [whole for block in self._blocks for whole in block.whole()]
        return {**self._top, "output": {"message": {"content": content}}}
