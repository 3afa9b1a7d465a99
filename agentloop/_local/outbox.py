"""The events that a run has for the reader of its stream.

A run keeps step with its reader: it calls no model and starts no tool before the reader has dealt
with the event that says so. That bounds the loop's own events. Those from within tools are bounded
here.
"""

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator
from types import coroutine

from agentloop import events
from agentloop.errors import logger
from agentloop.waiting import Waiter

READER_GRACE_SECONDS = 1.0
MAX_BURST_SECONDS = 0.001
MAX_BACKLOG_BYTES = 16_000_000
BYTES_PER_EVENT = 1_000
ROOM_POLL_SECONDS = 0.005


class Outbox(ABC):
    """Any thread may add to it. Its subclasses differ in how the run waits for the reader.

    Attributes:
        is_open: The run has got far enough to be shown. If it fails before, it only raises.
        attended: Whether anyone will read on.
        on_stop: Called when the run is told to stop.
    """

    def __init__(self) -> None:
        self.events: deque[events.Event] = deque()
        self.is_open, self.attended = False, True
        self.on_stop: Callable[[], None] = lambda: None
        self._backlog = 0
        self._has_dropped = False

    def put(self, event: events.Event) -> None:
        """Add one of the loop's own events."""
        self.events.append(event)

    def report(self, event: events.ToolProgress | events.SubAgentEvent) -> None:
        """Add an event from within a tool. Progress that finds no room is dropped."""
        inner: events.Event = event
        while isinstance(inner, events.SubAgentEvent):
            inner = inner.event
        data = inner.data if isinstance(inner, events.ToolProgress) else None
        if self.has_room() or not isinstance(inner, events.ToolProgress):
            self._backlog += BYTES_PER_EVENT + (len(data) if isinstance(data, str | bytes) else 0)
            self.put(event)
        elif not self._has_dropped:
            self._has_dropped = True
            logger.warning("The stream's reader is far behind, so some progress was dropped.")

    def has_room(self) -> bool:
        """Whether little enough was reported since the reader last caught up."""
        if not self.events:
            self._backlog = 0
        return self._backlog < MAX_BACKLOG_BYTES

    async def wait_for_room(self, waiter: Waiter, gives_up: Callable[[], bool]) -> None:
        """Hold back whoever reports, while the reader is far behind."""
        while self.attended and not (self.has_room() or gives_up()):
            await waiter.sleep(ROOM_POLL_SECONDS)

    def withdraw_text(self) -> int:
        """Take back the text that the reader has not read, and give its length."""
        unread = [self.events.popleft() for _ in range(len(self.events))]
        self.events.extendleft(e for e in reversed(unread) if not isinstance(e, events.TextDelta))
        return sum(len(event.text) for event in unread if isinstance(event, events.TextDelta))

    def is_due(self) -> bool:
        """Whether deltas have waited so long that the run must call `hand_over`."""
        return False

    @abstractmethod
    async def hand_over(self, deadline: float, *, required: bool = False) -> None:
        """Let the reader catch up. Unless that is `required`, a run need not wait long for it."""


class SharedThreadOutbox(Outbox):
    """For a sync run, which works on its reader's thread, and pauses to give that back.

    It does so whenever it would wait anyway, so a burst of deltas costs one pause.
    """

    def __init__(self, waiter: Waiter) -> None:
        super().__init__()
        self._waiter, self._due_at = waiter, 0.0
        waiter.meanwhile = self._take_turns

    def report(self, event: events.ToolProgress | events.SubAgentEvent) -> None:
        super().report(event)
        self._waiter.wake()

    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    async def hand_over(self, deadline: float, *, required: bool = False) -> None:
        await self._take_turns()

    async def _take_turns(self) -> bool:
        if has_news := bool(self.events and self.is_open and self.attended):
            await _pause()
            self._due_at = time.monotonic() + MAX_BURST_SECONDS
        return has_news


@coroutine
def _pause() -> Generator[None, None, None]:
    yield


class OwnTaskOutbox(Outbox):
    """For an async run, which has a task of its own.

    Attributes:
        reader_waits: The reader has dealt with every event that it has taken.
    """

    def __init__(self, waiter: Waiter, reader: Waiter) -> None:
        super().__init__()
        self._waiter, self._reader = waiter, reader
        self.reader_waits = False
        self._lagging = False

    def put(self, event: events.Event) -> None:
        self.events.append(event)
        if len(self.events) == 1 or self.reader_waits:
            self.reader_waits = False
            self._reader.wake()

    async def hand_over(self, deadline: float, *, required: bool = False) -> None:
        if not self.is_open:
            return
        self._reader.wake()
        if not required:
            # Finished work is stored, and a finished run ends, even if nobody reads on.
            grace = 0.0 if self._lagging else READER_GRACE_SECONDS
            deadline = min(deadline, time.monotonic() + grace)
        self._lagging = not await self._waiter.until(lambda: self.reader_waits, deadline)
