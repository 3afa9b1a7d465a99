"""Passes a running tool's progress through the `after_tool` guards, before anyone is shown it."""

from collections import deque
from contextlib import suppress
from threading import Lock
from typing import Any

from pydantic_core import from_json

from agentloop._local.deciding import decide
from agentloop._local.family import LocalScope
from agentloop._local.outbox import BYTES_PER_EVENT, MAX_BACKLOG_BYTES
from agentloop.errors import logger
from agentloop.hooks import AfterTool
from agentloop.tools import result_of
from agentloop.transcript import ToolCallPart, ToolResultPart
from agentloop.waiting import AsyncioWaiter, Waiter, drive, running_loop


class ProgressScreen:
    """The progress of one call. `waiter` is that of the call's own thread or task.

    A sync tool waits for the guards. An async tool cannot, so its progress waits in a queue.
    """

    def __init__(self, call: ToolCallPart, scope: LocalScope, waiter: Waiter) -> None:
        self._call, self._scope, self._waiter = call, scope, waiter
        self._queue: deque[tuple[Any, ToolResultPart]] = deque()
        self._queued_bytes = 0
        self._has_dropped = False
        self._lock = Lock()

    def put(self, data: Any) -> None:
        """Show as much of `data` as the guards leave. Any thread may call this."""
        written = result_of(self._call, data)
        if running_loop() is None:
            return drive(self._pass_on(data, written, self._waiter.for_thread()))
        with self._lock:
            if self._queued_bytes < MAX_BACKLOG_BYTES:
                self._queued_bytes += _size(written)
                self._queue.append((data, written))
                if len(self._queue) == 1:
                    self._waiter.start_task(self._drain)
            elif not self._has_dropped:
                self._has_dropped = True
                logger.warning("The guards are far behind a tool, so some progress was dropped.")

    async def finish(self) -> None:
        """Wait for the queue, so that all of the progress comes before the result."""
        scope = self._scope
        await self._waiter.until(lambda: not (self._queue and scope.is_open), scope.deadline)

    async def _drain(self) -> None:
        has_more = True
        while has_more and self._scope.is_open:
            data, written = self._queue[0]
            await self._pass_on(data, written, AsyncioWaiter())
            with self._lock:
                self._queue.popleft()
                self._queued_bytes -= _size(written)
                has_more = bool(self._queue)

    async def _pass_on(self, data: Any, written: ToolResultPart, waiter: Waiter) -> None:
        scope = self._scope
        question = AfterTool(self._call, written, is_progress=True)
        kept = await decide(question, scope.family, scope.hooks, waiter)
        if not kept.is_error:
            scope.show(data if kept == written else _read_back(kept.content, data))


def _size(written: ToolResultPart) -> int:
    return BYTES_PER_EVENT + len(written.content)


def _read_back(text: str, original: Any) -> Any:
    """What was written as JSON for the guards is data again, unless they have left only text."""
    if not isinstance(original, str):
        with suppress(ValueError):
            return from_json(text)
    return text
