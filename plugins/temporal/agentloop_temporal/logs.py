"""The append-only logs that a workflow keeps, as JSON lines.

The journal holds the transcript's entries and each run's outcome. The event log holds what the
watching hooks have yet to hear, and the input log those arguments of steps that can be long.
Workers and clients read only the lines that they lack, so that nothing in a history is as long as
the transcript, except once at each continue-as-new.
"""

import json
import zlib
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import to_json

from agentloop.errors import TranscriptError
from agentloop.events import Event
from agentloop.hooks import WATCHERS
from agentloop.transcript import Entry, ToolCallPart, load_entry
from agentloop_temporal.faults import Fault
from agentloop_temporal.records import Outcome, Report, Suspension, Version1Suspension
from agentloop_temporal.steps import Delta
from agentloop_temporal.transfer import load

# Temporal ends a history at 50 MiB, and one holds the whole journal beside its own events.
MAX_JOURNAL_BYTES = 30_000_000
ROOM_FOR_A_REPLY_BYTES = 1_000_000
MAX_TAIL_BYTES = 16_000

Line = Entry | Report | Outcome | Suspension | Version1Suspension
# Each is known by its first field, which no entry begins with.
_RECORDS: dict[str, type[Report | Outcome | Suspension | Version1Suspension]] = {
    '{"session":': Report,
    '{"summary":': Outcome,
    '{"counts":': Suspension,
    '{"tally":': Version1Suspension,
}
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


def read_line(text: str) -> Line:
    """One line of a journal."""
    for beginning, kind in _RECORDS.items():
        if text.startswith(beginning):
            return load(kind, text)
    return load_entry(text)


def entries_in(lines: Iterable[str], *, except_from: str | None = None) -> Iterator[Entry]:
    """The changes that journal lines describe, apart from those that one session reported."""
    for line in map(read_line, lines):
        if isinstance(line, Report):
            yield from line.entries if line.session != except_from else ()
        elif isinstance(line, Entry):
            yield line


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
    hook, facts = json.loads(line)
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
