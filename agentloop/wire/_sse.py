"""Server-sent events, from bytes that may be cut anywhere, in linear time.

Lines are split as bytes, so U+2028 and its kin inside JSON stay where they are.
"""

from agentloop.wire.http._failures import past_limit

MAX_LINES_IN_AN_EVENT = 2_000_000


class EventParser:
    """A `Framing` that gives each event's data. The APIs repeat an event's name in its data."""

    def __init__(self) -> None:
        self._partial: list[bytes] = []
        self._data: list[bytes] = []
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[bytes]:
        """The events that this chunk completes."""
        if not chunk:
            return []
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        lines = chunk.splitlines()
        rest = lines.pop() if lines and not chunk.endswith((b"\n", b"\r")) else None
        if lines and self._partial:
            lines[0] = b"".join([*self._partial, lines[0]])
            self._partial.clear()
        if rest:
            self._partial.append(rest)
        events, data = [], self._data
        for line in lines:
            if line.startswith((b"data:", b"\xef\xbb\xbfdata:")):
                data.append(line.partition(b":")[2])
            elif not line and data:
                if event := b"\n".join(data).strip():
                    events.append(event)
                data.clear()
        if len(data) > MAX_LINES_IN_AN_EVENT:
            raise past_limit(f"An event holds more than {MAX_LINES_IN_AN_EVENT:,} lines.")
        return events

    def finish(self) -> list[bytes]:
        """The last event, if the server left out the blank line after it."""
        return self.feed(b"\n\n\n")
