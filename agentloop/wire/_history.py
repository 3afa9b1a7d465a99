"""Turns a conversation into a request body. This is the one place where history is repaired.

A turn is replayed as it came to the provider, API and model that made it. For any other it is
rebuilt from its parts, without what that API would refuse. Within a run each message is encoded
once: the bytes are kept here, never on the message, which a hook may copy and edit.
"""

import json
import re
import zlib
from collections.abc import Mapping
from copy import deepcopy
from operator import is_
from secrets import token_hex
from typing import Any

from pydantic_core import to_json

from agentloop.errors import ConfigurationError, TranscriptError
from agentloop.provider import ModelRequest, StopReason
from agentloop.transcript import HostedToolPart, MediaPart, Message, Part, TextPart
from agentloop.wire._codec import Codec, Items

_ILLEGAL_IN_NAMES = re.compile(r"[^A-Za-z0-9_-]")


def safe_name(name: str) -> str:
    """A tool name that every API accepts, for replaying one that a model made up."""
    return _ILLEGAL_IN_NAMES.sub("_", name)[:64] or "unnamed"


class Rebuilder:
    """Rewrites messages without what another API would refuse. It must see them in order.

    Args:
        call_id: The ids that the target accepts. Others are replaced, on call and result alike.
        assistant_media: Whether it takes media that a model generated. If not, that becomes a note.
    """

    def __init__(self, call_id: re.Pattern[str], assistant_media: bool = False) -> None:
        self._call_id, self._assistant_media = call_id, assistant_media
        self._used_ids: set[str] = set()
        self._renamed: dict[str, str] = {}

    def keep(self, message: Message) -> bool:
        """Take an assistant's message as it is, unless one of its call ids is taken."""
        ids = [call.id for call in message.tool_calls]
        if free := self._used_ids.isdisjoint(ids):
            self._used_ids.update(ids)
            self._renamed = {}
        return free

    def rebuild(self, message: Message) -> Message:
        """The message as `Codec.encode_message` is promised it. It may be left with no content."""
        if message.role == "assistant":
            self._renamed = {}
        parts = tuple([part for part in map(self._part, message.content) if part is not None])
        if message.stop_reason and not self._assistant_media:
            parts = tuple(map(_without_media, parts))
        return (
            message if parts == message.content else message.model_copy(update={"content": parts})
        )

    def _part(self, part: Part) -> Part | None:
        if part.type == "tool_result":
            if part.call_id in self._renamed:
                return part.model_copy(update={"call_id": self._renamed[part.call_id]})
        elif part.type == "tool_call":
            changes = {"id": self._legal_id(part.id), "tool_name": safe_name(part.tool_name)}
            return part.model_copy(update=changes)
        elif part.type == "hosted_tool":
            return _as_text(part)
        elif part.type == "thinking" or _is_blank(part):
            return None
        return part

    def _legal_id(self, call_id: str) -> str:
        legal, digest = call_id, 0
        while legal in self._used_ids or (
            legal == call_id and not self._call_id.fullmatch(call_id)
        ):
            digest = zlib.crc32(f"{call_id} {len(self._used_ids)}".encode(), digest)
            legal = f"c{digest:08x}"  # nine letters and digits suit the strictest API
        self._used_ids.add(legal)
        if legal != call_id:
            self._renamed[call_id] = legal
        return legal


def _is_blank(part: Part) -> bool:
    return part.type == "text" and not part.text.strip()


def _without_media(part: Part) -> Part:
    if isinstance(part, MediaPart):
        return TextPart(text=f"[The generated {part.type} is not shown.]\n")
    return part


def _as_text(part: HostedToolPart) -> TextPart:
    """No API takes another's hosted calls, so the model is told what came of them."""
    lines = [f"[Used {part.kind}: {json.dumps(part.arguments, ensure_ascii=False)}]", part.output]
    lines += [f"- {source.title or ''} {source.url or ''}" for source in part.sources]
    return TextPart(text="".join(f"{line}\n" for line in lines if line))


class BodyEncoder:
    """Encodes the requests of one run, reusing the bytes of what has not changed."""

    def __init__(self, codec: Codec, provider: str) -> None:
        self._codec, self._author = codec, (provider, codec.api, codec.model)
        # Random, so that no prompt or schema can hold one.
        self._tools_placeholder, self._history_placeholder = token_hex(), token_hex()
        self._reset()

    def _reset(self) -> None:
        self._rebuilder = Rebuilder(self._codec.call_id, self._codec.media.from_assistant)
        self._settled: tuple[Message, ...] = ()
        self._encoded = bytearray()
        self._last: tuple[Message | None, bytes] = None, b""

    def encode(self, request: ModelRequest, settings: Mapping[str, Any], tools: bytes) -> bytes:
        """The body: `settings` and vendor fields, the encoded `tools`, and the history."""
        codec = self._codec
        for field in (codec.history_field, codec.tools_field):
            if _has_field(request.extra_body, field):
                raise ConfigurationError(f"extra_body cannot set {field}.")
        self._settle(request.messages[:-1])
        # The tools and the history are bytes already, so placeholders keep their places.
        fields = _merged(settings, request.extra_body)
        fields.pop(codec.history_field, None)  # last, so that each body extends the one before
        if tools:
            fields = _merged(fields, _nested(codec.tools_field, [self._tools_placeholder]))
        fields = _merged(fields, _nested(codec.history_field, [self._history_placeholder]))
        outline = dump(fields).replace(dump(self._tools_placeholder), tools)
        opening, _, closing = outline.partition(dump(self._history_placeholder))
        preamble, last = listed(codec.encode_preamble(request)), self._encode_last(request)
        # In one join, since the history may be megabytes long.
        pieces = [
            each for piece in (preamble, self._encoded, last) if piece for each in (b",", piece)
        ]
        return b"".join((opening, *pieces[1:], closing))

    def _encode_last(self, request: ModelRequest) -> bytes:
        """The last message stays apart from the others, because it may change or be marked."""
        if not request.messages:
            return b""
        message = request.messages[-1]
        from_user = message.role == "user"
        rebuilder = self._rebuilder if from_user else deepcopy(self._rebuilder)
        items = self._items(message, rebuilder, is_last=True)
        marked = self._codec.mark_last(items, request)
        encoded = listed(marked)
        if from_user and marked is items:  # it left the rebuilder alone, so it can settle as it is
            self._last = message, encoded
        return encoded

    def _items(self, message: Message, rebuilder: Rebuilder, *, is_last: bool) -> Items:
        if (origin := message.intact_origin()) and origin.author == self._author:
            blank = all(map(_is_blank, message.content))
            # A pause that was never continued may end in a hosted call without its result.
            unfinished = message.stop_reason is StopReason.PAUSED and not is_last
            wanted = not (blank or unfinished) and self._codec.can_replay(origin)
            if wanted and rebuilder.keep(message):
                try:
                    return self._codec.replay(origin)
                except (LookupError, TypeError, AttributeError):
                    raise TranscriptError(
                        f"The transcript is damaged: an origin is not in the form of {origin.api}. "
                        "Remove that origin, and its turn is rebuilt from its parts."
                    ) from None
        message = rebuilder.rebuild(message)
        items = self._codec.encode_message(message) if message.content else ()
        if is_last and message.stop_reason is StopReason.PAUSED:
            # Only the API that paused a turn takes it up without being asked.
            return [*items, *self._codec.encode_message(Message.from_prompt("Continue."))]
        return items

    def _settle(self, messages: tuple[Message, ...]) -> None:
        count = len(self._settled)
        if not all(map(is_, self._settled, messages)) or count > len(messages):
            self._reset()
            count = 0
        try:
            for message in messages[count:]:
                last, encoded = self._last
                self._last = None, b""  # it holds only for the place where it stood
                if message is not last:
                    encoded = listed(self._items(message, self._rebuilder, is_last=False))
                if encoded:
                    self._encoded += b"," + encoded if self._encoded else encoded
        except BaseException:
            self._reset()
            raise
        self._settled = messages


def _nested(path: str, value: object) -> dict[str, Any]:
    """An object with `value` at a dotted path."""
    name, _, rest = path.partition(".")
    return {name: _nested(rest, value) if rest else value}


def _has_field(fields: object, path: str) -> bool:
    name, _, rest = path.partition(".")
    if not (isinstance(fields, Mapping) and name in fields):
        return False
    return _has_field(fields[name], rest) if rest else True


def _merged(fields: Mapping[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    """Objects merge field by field, and None takes a field out."""
    merged = dict(fields)
    for name, value in extra.items():
        if value is None:
            merged.pop(name, None)
        elif isinstance(value, dict) and isinstance(merged.get(name), dict):
            merged[name] = _merged(merged[name], value)
        else:
            merged[name] = value
    return merged


def dump(value: object) -> bytes:
    """JSON for a request."""
    try:
        return to_json(value, inf_nan_mode="null")
    except ValueError as error:
        raise ConfigurationError(f"The request cannot be written as JSON: {error}") from None


def listed(items: Items) -> bytes:
    """The items as JSON, without the brackets around them."""
    return dump(items)[1:-1] if items else b""
