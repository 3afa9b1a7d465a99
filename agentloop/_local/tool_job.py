"""One tool call under way in this process, in a task or on a thread."""

import time
from collections.abc import Awaitable
from inspect import isawaitable
from threading import Lock
from typing import Any, TypeVar

from agentloop.errors import ToolError
from agentloop.loop import Cancelled
from agentloop.record import Json
from agentloop.scope import CURRENT, Scope
from agentloop.tools import AnyTool, result_of, result_of_error
from agentloop.transcript import ToolCallPart, ToolResultPart
from agentloop.waiting import BlockingWaiter, Waiter

T = TypeVar("T")


class LocalToolJob:
    """The loop's `ToolJob`. It begins as it is made."""

    def __init__(
        self, tool: AnyTool, call: ToolCallPart, arguments: Json, scope: Scope, waiter: Waiter
    ) -> None:
        self._tool, self._call, self._arguments = tool, call, arguments
        self._scope, self._waiter = scope, waiter
        self._first = Lock()  # taken by the call as it begins, or else by `cancel`
        self._job = (waiter.start_task if tool.is_async else waiter.start_thread)(self._perform)

    @property
    def done(self) -> bool:
        return self._job.done

    def result(self) -> tuple[ToolResultPart, float]:
        outcome, seconds = self._job.result()
        return (result_of(self._call, outcome) if isinstance(outcome, str) else outcome), seconds

    def cancel(self) -> bool:
        self._scope.abandoned = True
        self._job.cancel()
        return self._first.acquire(False)

    async def _perform(self) -> tuple[ToolResultPart | str, float]:
        if not self._first.acquire(False):
            raise Cancelled
        tool, call, scope, began = self._tool, self._call, self._scope, time.monotonic()
        CURRENT.set(scope)
        try:
            with scope.hooks.around_tool(call):
                value: Any = tool.function(**self._arguments)
                if tool.is_async:
                    value = await _own_cancellation_only(value)
                elif type(value) is not str and isawaitable(value):  # async, behind a decorator
                    waiter = BlockingWaiter(self._waiter.event_loop())
                    value = await waiter.resolve(value, scope.deadline)
            # Text is left to `result`: a thread that has just woken is slow to build a model.
            result = value if type(value) is str else result_of(call, value)
        except Exception as error:
            result = result_of_error(call, error)
        finally:
            scope.open = False
        return result, time.monotonic() - began


async def _own_cancellation_only(running: Awaitable[T]) -> T:
    """A tool that awaits some cancelled task has failed, and has not been cancelled itself."""
    import asyncio

    try:
        return await running
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise ToolError("The tool failed with CancelledError.") from error
