"""The two append-only logs that a workflow keeps, as JSON lines.

The journal holds the transcript's entries and each run's outcome. The event log holds what the
watching hooks have yet to hear. Workers and clients read only the lines that they lack, so that
nothing in a history is as long as the transcript, except once at each continue-as-new.
"""

import zlib
from collections.abc import Iterable
from functools import cache
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import from_json, to_json

from agentloop.errors import TranscriptError
from agentloop.events import Event
from agentloop.hooks import WATCHERS
from agentloop.transcript import Entry, ToolCallPart, Transcript
from agentloop_temporal.faults import Fault
from agentloop_temporal.records import Delta, Outcome, Suspension

# Temporal ends a history at 50 MiB, and one holds the whole journal beside its own events.
MAX_JOURNAL_BYTES = 30_000_000
ROOM_FOR_A_REPLY_BYTES = 1_000_000
MAX_TAIL_BYTES = 16_000

Line = Entry | Outcome | Suspension
_LINE: TypeAdapter[Line] = TypeAdapter(Line)
_EVENTS = {hook: kind for kind, hook in WATCHERS.items()}


class Log:
    """Lines, which readers address by number: another release may write one in other bytes."""

    def __init__(self) -> None:
        self._text = bytearray()
        self._ends = [0]

    def __len__(self) -> int:
        return len(self._ends) - 1

    @property
    def room(self) -> int:
        """The bytes that a journal can still take."""
        return MAX_JOURNAL_BYTES - len(self._text)

    def append(self, line: bytes) -> None:
        """Add a line."""
        self._text += line + b"\n"
        self._ends.append(len(self._text))

    def page(self, start: int, end: int, skip: int, size: int) -> bytes:
        """Up to `size` bytes of the lines from `start` to `end`, or none if they are not here."""
        if end > len(self):
            return b""
        first = self._ends[start] + skip
        return bytes(self._text[first : min(first + size, self._ends[end])])

    def since(self, start: int) -> Delta:
        """What has been added from line `start` on."""
        text = self.page(start, len(self), 0, MAX_TAIL_BYTES + 1)
        tail = text.splitlines() if len(text) <= MAX_TAIL_BYTES else ()
        return Delta(end=len(self), tail=tuple(line.decode() for line in tail))


def check_room(room: int, wanted: int = 0) -> None:
    """Refuse to go on if `wanted` more bytes would leave a journal no room for a reply."""
    if room - wanted < ROOM_FOR_A_REPLY_BYTES:
        raise TranscriptError(
            f"A conversation on Temporal holds {MAX_JOURNAL_BYTES / 1e6:g} MB, and this one "
            f"would take {(MAX_JOURNAL_BYTES - room + wanted) / 1e6:.1f} MB before its next "
            "reply. Pass large media by URL, or start anew from a shorter transcript."
        )


def apply(lines: Iterable[str | bytes], transcript: Transcript) -> Line | None:
    """Make the changes that journal lines describe, and return the last line."""
    line = None
    for text in lines:
        line = _LINE.validate_json(text)
        if not isinstance(line, Outcome | Suspension):
            transcript.apply(line)
    return line


def fingerprint(call: ToolCallPart) -> str:
    """Identify a call without its id, which the loop may replace."""
    text = to_json([call.tool_name, call.arguments, call.unparsed])
    return f"{zlib.crc32(text)}-{zlib.adler32(text)}"


def write_event(event: Event) -> bytes:
    """An event as a line."""
    facts = {k: Fault.of(v) if k == "error" else v for k, v in vars(event).items()}
    return to_json([WATCHERS[type(event)], facts])


def read_event(line: str | bytes) -> Event:
    """The event that a line describes."""
    hook, facts = from_json(line)
    kind = _EVENTS[hook]
    event: Event = kind(**{name: _field(kind, name, value) for name, value in facts.items()})
    return event


def _field(kind: type, name: str, value: object) -> object:
    if name == "error":
        return Fault.model_validate(value).error()
    return _adapter(kind.__annotations__[name]).validate_python(value)


@cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)
