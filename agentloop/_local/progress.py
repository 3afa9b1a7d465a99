"""Passes a running tool's progress through the `after_tool` guards, before anyone is shown it."""

import time
from collections import deque
from contextlib import suppress
from threading import Lock
from typing import Any, NamedTuple

from pydantic_core import from_json

from agentloop._local.deciding import decide
from agentloop._local.family import LocalScope
from agentloop._local.outbox import BYTES_PER_EVENT, MAX_BACKLOG_BYTES
from agentloop.errors import logger
from agentloop.hooks import AfterTool
from agentloop.tools import result_of
from agentloop.transcript import ToolCallPart, ToolResultPart
from agentloop.waiting import AsyncioWaiter, Waiter, drive, running_loop

# How long the result of a call that has returned waits for the rest of its progress.
MAX_WAIT_SECONDS = 1.0


class _Piece(NamedTuple):
    """Progress as the guards get it. The tool's own object may change, or hold more than this."""

    written: ToolResultPart
    is_json: bool

    @property
    def size(self) -> int:
        return BYTES_PER_EVENT + len(self.written.content)


class ProgressScreen:
    """The progress of one call. `waiter` is that of the call's own thread or task.

    A sync tool waits for the guards. An async tool cannot, so its progress waits in a queue.
    """

    def __init__(self, call: ToolCallPart, scope: LocalScope, waiter: Waiter) -> None:
        self._call, self._scope, self._waiter = call, scope, waiter
        self._queue: deque[_Piece] = deque()
        self._queued_bytes = 0
        self._has_dropped = False
        self._lock = Lock()

    def put(self, data: Any) -> None:
        """Show as much of `data` as the guards leave. Any thread may call this."""
        piece = _Piece(result_of(self._call, data), is_json=not isinstance(data, str))
        if running_loop() is None:
            return drive(self._pass_on(piece, self._waiter.for_thread()))
        with self._lock:
            if self._queued_bytes >= MAX_BACKLOG_BYTES:
                return self._warn_of_drop()
            self._queued_bytes += piece.size
            self._queue.append(piece)
            if len(self._queue) == 1:
                self._waiter.start_task(self._drain)

    async def finish(self) -> None:
        """Give the queue a moment, which must not make a call that has returned time out."""
        scope = self._scope
        deadline = time.monotonic() + min(MAX_WAIT_SECONDS, scope.seconds_left / 4)
        if not await self._waiter.until(lambda: not (self._queue and scope.is_open), deadline):
            self._warn_of_drop()

    def _warn_of_drop(self) -> None:
        if not self._has_dropped:
            self._has_dropped = True
            logger.warning("The guards are far behind a tool, so some progress was dropped.")

    async def _drain(self) -> None:
        has_more = True
        while has_more and self._scope.is_open:
            await self._pass_on(self._queue[0], AsyncioWaiter())
            with self._lock:
                self._queued_bytes -= self._queue.popleft().size
                has_more = bool(self._queue)

    async def _pass_on(self, piece: _Piece, waiter: Waiter) -> None:
        scope = self._scope
        question = AfterTool(self._call, piece.written, is_progress=True)
        kept = await decide(question, scope.family, scope.hooks, waiter)
        if kept.is_error:
            return
        data: Any = kept.content
        if piece.is_json:
            with suppress(ValueError):  # the guards may have left only text
                data = from_json(kept.content)
        scope.show([data, *kept.media] if kept.media else data)
