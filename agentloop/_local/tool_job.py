"""One tool call under way in this process, in a task or on a thread."""

import time
from collections.abc import AsyncIterator, Awaitable, Iterator
from inspect import isawaitable
from threading import Lock
from typing import Any, TypeVar

from agentloop._local.deciding import decide
from agentloop._local.family import LocalScope
from agentloop._local.progress import ProgressScreen
from agentloop.errors import AgentLoopError, ApprovalRequired, StoreError, ToolError
from agentloop.hooks import AfterTool
from agentloop.loop import Cancelled
from agentloop.record import Json
from agentloop.scope import CURRENT
from agentloop.tools import AnyTool, result_of, result_of_error
from agentloop.tools._json_writer import MAX_ITEMS
from agentloop.transcript import ToolCallPart, ToolResultPart
from agentloop.waiting import AsyncioWaiter, Waiter

CANNOT_PAUSE = (
    "A sub-agent stopped at a call that needs approval, and this tool cannot be paused. It would "
    "have to come from as_tool, or be idempotent."
)

T = TypeVar("T")


class LocalToolJob:
    """The loop's `ToolJob`. It begins as it is made.

    Attributes:
        value: What the function returned, with the result that stands for it.
    """

    value: tuple[ToolResultPart, Any] | None = None

    def __init__(
        self, tool: AnyTool, call: ToolCallPart, keywords: Json, scope: LocalScope
    ) -> None:
        self._tool, self._call, self._keywords, self._scope = tool, call, keywords, scope
        self._first = Lock()  # taken by the call as it begins, or else by `cancel`
        waiter = scope.family.call.waiter
        if not waiter.blocking:
            waiter.event_loop()  # so that a thread can find it
        self._job = (waiter.start_task if tool.is_async else waiter.start_thread)(self._perform)

    @property
    def done(self) -> bool:
        return self._job.done

    def result(self) -> tuple[ToolResultPart | None, float]:
        return self._job.result()

    def cancel(self) -> bool:
        self._scope.abandon()
        self._job.cancel()
        return self._first.acquire(False)

    def _own_waiter(self) -> Waiter:
        return (
            AsyncioWaiter() if self._tool.is_async else self._scope.family.call.waiter.for_thread()
        )

    async def _perform(self) -> tuple[ToolResultPart | None, float]:
        if not self._first.acquire(False):
            raise Cancelled
        scope, began = self._scope, time.monotonic()
        CURRENT.set(scope)
        try:
            result = await (self._result_with_screen() if scope.is_guarded else self._result())
        except (Exception, SystemExit) as error:  # argparse and click exit on a bad argument
            if self._can_go_on_later(error):
                return None, time.monotonic() - began
            result = self._failure(error)
        finally:
            scope.is_open = False
        seconds = time.monotonic() - began
        if scope.is_guarded:
            result = await self._guarded(result)
        return result, seconds

    async def _guarded(self, result: ToolResultPart) -> ToolResultPart:
        """The result as the guards leave it. They have seen a sub-agent's answer already."""
        scope = self._scope
        last = scope.children[-1] if scope.children else None
        if last and last.screened and not (result.media or result.is_error):
            if last.screened.content == result.content or (last.withheld and scope.delegates):
                return last.screened
        question = AfterTool(self._call, result)
        return await decide(question, scope.family, scope.hooks, self._own_waiter())

    async def _result_with_screen(self) -> ToolResultPart:
        """The same as `_result`, with the call's progress going through the guards."""
        waiter = self._own_waiter()
        if not waiter.blocking:
            waiter.event_loop()  # so that a thread can find it
        progress = ProgressScreen(self._call, self._scope, waiter)
        self._scope.screen = progress.put
        try:
            return await self._result()
        finally:
            await progress.finish()
            self._scope.screen = lambda data: None  # it would hold the scope in a cycle

    async def _result(self) -> ToolResultPart:
        with self._scope.hooks.around_tool(self._call):
            value = await self._call_function()
        result = result_of(self._call, value)  # a generator does its work here
        if self._tool.ends_run:
            self.value = result, value
        return result

    async def _call_function(self) -> Any:
        value: Any = self._tool.function(**self._keywords)
        if self._tool.is_async:
            value = await _own_cancellation_only(value)
        elif isawaitable(value):  # async, behind a decorator
            value = await self._own_waiter().resolve(value, self._scope.deadline)
        if hasattr(type(value), "__anext__"):
            value = await self._own_waiter().resolve(_listed(value), self._scope.deadline)
        return value

    def _can_go_on_later(self, error: BaseException) -> bool:
        """Whether a sub-agent was only stopped. An error that must end our run too is raised."""
        family = self._scope.family
        saved = [child for child in self._scope.children if child.number is not None]
        if not (saved and self._tool.resumable and isinstance(error, AgentLoopError)):
            return False
        if time.monotonic() >= family.deadline or family.ledger.objection():
            return True
        waits = any(child.transcript.waiting_calls() for child in saved)
        if waits and isinstance(error, ApprovalRequired):
            return True
        if waits or (isinstance(error, StoreError) and family.writers):
            raise error
        return False

    def _failure(self, error: BaseException) -> ToolResultPart:
        """An error result, which owns up to what any sub-agent had done by then."""
        if isinstance(error, ApprovalRequired):
            error = ToolError(CANNOT_PAUSE)
        result = result_of_error(self._call, error)
        done = [name for child in self._scope.children for name in child.transcript.tools_run()]
        if not done:
            return result
        reason = str(error) if isinstance(error, ToolError) else f"({type(error).__name__})"
        return ToolResultPart.failure(
            self._call,
            f"The sub-agent stopped before it finished. {reason} It had already called "
            f"{', '.join(dict.fromkeys(done))}, which may have taken effect: check before you "
            "repeat the task.",
        )


async def _listed(items: AsyncIterator[T]) -> Iterator[T]:
    """An async iterator's items, up to just past the most that a result can hold."""
    found: list[T] = []
    async for item in items:
        found.append(item)
        if len(found) > MAX_ITEMS:
            break
    return iter(found)


async def _own_cancellation_only(running: Awaitable[T]) -> T:
    """A tool that awaits some cancelled task has failed, and has not been cancelled itself."""
    import asyncio

    try:
        return await running
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise ToolError("The tool failed with CancelledError.") from error
