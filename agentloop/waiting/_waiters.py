"""The one place where sync and async runs differ: how they wait.

All logic is written as coroutines that await a `Waiter`. `BlockingWaiter` blocks its thread and
never suspends, so `drive` can run those coroutines with no event loop. Times are those of
`time.monotonic`, and `math.inf` is never.
"""

from __future__ import annotations

import math
import sys
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from contextlib import aclosing, closing, suppress
from contextvars import Context, ContextVar, copy_context
from functools import partial
from threading import Lock, current_thread, get_ident, main_thread
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from agentloop.waiting import _threads as threads

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future, Task

CLEANUP_SECONDS = 0.1

T = TypeVar("T")

_BLOCKED: ContextVar[frozenset[int]] = ContextVar("agentloop_blocked", default=frozenset())


def drive(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    coroutine.close()
    raise RuntimeError("A blocking run awaited an event loop. Wait through `call.waiter` instead.")


def running_loop() -> AbstractEventLoop | None:
    """The event loop of this thread, if one is running."""
    if asyncio := sys.modules.get("asyncio"):  # a sync program is spared the import
        with suppress(RuntimeError):
            return asyncio.get_running_loop()  # type: ignore[no-any-return]
    return None


class Overdue(TimeoutError):
    """The time to wait ran out."""


class Job(Generic[T]):
    """Work on a thread or in a task. A thread cannot be stopped: it only finds `cancelled` set."""

    done = False
    cancelled = False
    task: Task[None] | None = None
    _value: T
    _error: BaseException | None = None

    @property
    def interrupted(self) -> bool:
        """Whether the work ended in something like Ctrl-C, which is no ordinary exception."""
        return self._error is not None and not isinstance(self._error, Exception)

    def result(self) -> T:
        """What the finished work returned or raised."""
        if self._error is not None:
            raise self._error
        return self._value

    def forget(self) -> None:
        """Let go of an error, whose traceback would keep the work's memory alive in a cycle."""
        if self._error is not None:
            self._error.__traceback__ = None

    def cancel(self) -> None:
        """Ask the work to stop. This does not wait for it."""
        self.cancelled = True
        if self.task is not None and not self.done:
            with suppress(RuntimeError):  # its loop has closed
                self.task.get_loop().call_soon_threadsafe(self.task.cancel)

    async def perform(self, work: Callable[[], Awaitable[T]]) -> None:
        """Do the work, and keep its outcome."""
        try:
            self._value = await work()
        except BaseException as error:
            self._error = error
        self.done = True


class Waiter(ABC):
    """Starts work and waits for it, on behalf of one run or one call.

    Attributes:
        interrupt: If set, it is called at each `wake`, and ends the wait by raising.
        meanwhile: If set, it is awaited before each pause, and says whether it had work to do.
    """

    blocking: bool
    interrupt: Callable[[], None] | None = None
    meanwhile: Callable[[], Awaitable[bool]] | None = None
    _loop: AbstractEventLoop | None = None

    @abstractmethod
    def event_loop(self) -> AbstractEventLoop:
        """The loop on which awaitables run."""

    def blocked_threads(self) -> frozenset[int]:
        """The threads that do nothing else until this waiter's work is done."""
        return _BLOCKED.get().union([get_ident()] if self.blocking else [])

    def _context(self) -> Context:
        context = copy_context()
        if self.blocking:
            context.run(_BLOCKED.set, self.blocked_threads())
        return context

    def for_thread(self) -> BlockingWaiter:
        """A waiter for the calling thread. It awaits on our loop, unless it would block that."""
        return BlockingWaiter(None if self._loop is running_loop() else self._loop)

    @abstractmethod
    def wake(self) -> None:
        """Make `until` look at its condition again. Any thread may call this."""

    @abstractmethod
    async def _pause(self, seconds: float) -> None: ...

    @abstractmethod
    def _on_loop(self, callback: Callable[[AbstractEventLoop], None]) -> None: ...

    async def until(self, condition: Callable[[], object], deadline: float = math.inf) -> bool:
        """Wait for a condition, which is checked at each `wake`. False if time ran out."""
        while not condition():
            if self.interrupt:
                self.interrupt()
            if (left := deadline - time.monotonic()) <= 0:
                return False
            if not (self.meanwhile and await self.meanwhile()):
                await self._pause(min(left, 3600.0))
        return True

    async def sleep(self, seconds: float) -> None:
        """Wait this long."""
        await self.until(lambda: False, time.monotonic() + seconds)

    def start_thread(
        self, work: Callable[[], Coroutine[Any, Any, T]], lane: object = None
    ) -> Job[T]:
        """Begin a coroutine that never suspends, on a thread, with our context variables.

        All work that names the same object as its `lane` shares a few threads.
        """
        job: Job[T] = Job()
        context = self._context()
        submit = threads.submit if lane is None else partial(threads.submit_in_lane, lane)
        submit(lambda: context.run(drive, job.perform(work)), self.wake)
        return job

    def start_task(self, work: Callable[[], Awaitable[T]]) -> Job[T]:
        """Begin async work in a task of its own, with our context variables."""
        job: Job[T] = Job()
        context = self._context()

        async def perform() -> None:
            await job.perform(work)
            self.wake()

        def begin(loop: AbstractEventLoop) -> None:
            job.task = loop.create_task(perform(), context=context)
            if job.cancelled:  # after its first step, or an awaitable would never be awaited
                loop.call_soon(job.task.cancel)

        self._on_loop(begin)
        return job

    async def finish(self, job: Job[T], deadline: float = math.inf) -> T:
        """A job's result. It is cancelled if we stop waiting, as on `Overdue` at the deadline."""
        try:
            if not await self.until(lambda: job.done, deadline):
                raise Overdue
            return job.result()
        finally:
            job.cancel()

    async def run(
        self, function: Callable[[], T], deadline: float = math.inf, lane: object = None
    ) -> T:
        """Call a blocking function on a thread. `lane` is as for `start_thread`."""

        async def work() -> T:
            return function()

        return await self.finish(self.start_thread(work, lane), deadline)

    async def resolve(self, awaitable: Awaitable[T], deadline: float = math.inf) -> T:
        """Await something that needs an event loop."""
        return await self.finish(self.start_task(lambda: awaitable), deadline)

    async def iterate(
        self,
        source: Generator[T, None, None] | AsyncGenerator[T, None],
        until: Callable[[], float],
        *,
        blocking: bool = False,
    ) -> AsyncGenerator[T, None]:
        """Yield the items of a generator, which runs from start to close in one thread or task.

        Args:
            source: A plain generator gets a thread, and an async one a task.
            until: Gives the time at which to raise `Overdue`. It is asked again when that comes.
            blocking: `source` is async but never suspends, so it gets a thread.
        """
        blocking = blocking or isinstance(source, Generator)
        items: deque[T] = deque()
        abandoned = False

        async def pump() -> None:
            async with aclosing(as_async(source)) as flow:
                async for item in flow:
                    # A task is stopped by cancellation alone, which must not land in its cleanup.
                    if abandoned and blocking:
                        break
                    items.append(item)
                    if len(items) == 1:
                        self.wake()

        job = (self.start_thread if blocking else self.start_task)(pump)
        try:
            while not job.done or items:
                if not job.done and time.monotonic() >= until():
                    raise Overdue
                if self.interrupt:
                    self.interrupt()
                if items:
                    yield items.popleft()
                else:
                    await self.until(lambda: items or job.done, until())
            job.result()
        finally:
            abandoned = True
            job.cancel()
            if job.task:  # a moment to close what it opened, before its loop may end
                interrupt, self.interrupt = self.interrupt, None
                try:
                    await self.until(lambda: job.done, time.monotonic() + CLEANUP_SECONDS)
                finally:
                    self.interrupt = interrupt


def as_async(source: Generator[T, None, None] | AsyncGenerator[T, None]) -> AsyncGenerator[T, None]:
    """A generator of either kind as an async one, which suspends only if `source` does."""

    async def adapted(plain: Generator[T, None, None]) -> AsyncGenerator[T, None]:
        with closing(plain):
            for item in plain:
                yield item

    return adapted(source) if isinstance(source, Generator) else source


class BlockingWaiter(Waiter):
    """Waits by blocking the thread. Async work goes to `loop`, or else to a background loop."""

    blocking = True

    def __init__(self, loop: AbstractEventLoop | None = None) -> None:
        # Not a SimpleQueue: in CPython 3.11, its `get` can miss a short timeout and never return.
        self._asleep = Lock()
        self._loop = loop

    def event_loop(self) -> AbstractEventLoop:
        """The given loop, or the background one."""
        self._loop = self._loop or threads.background_loop()
        return self._loop

    def wake(self) -> None:
        """Unblock the waiting thread."""
        try:
            self._asleep.release()
        except RuntimeError:  # already woken
            return

    async def _pause(self, seconds: float) -> None:
        # The main thread waits in short steps, because on Windows Ctrl-C cannot interrupt a lock.
        self._asleep.acquire(True, min(seconds, 0.5 if current_thread() is main_thread() else 10))

    def _on_loop(self, callback: Callable[[AbstractEventLoop], None]) -> None:
        loop = self.event_loop()
        loop.call_soon_threadsafe(callback, loop)


class AsyncioWaiter(Waiter):
    """Waits on the running asyncio loop."""

    blocking = False

    def __init__(self) -> None:
        import asyncio  # a tenth of a cold start, which sync programs are spared

        self._running_loop = asyncio.get_running_loop
        self._thread = 0
        self._signals: set[Future[None]] = set()

    def event_loop(self) -> AbstractEventLoop:
        """The running loop."""
        if self._loop is None:
            self._loop, self._thread = self._running_loop(), get_ident()
        return self._loop

    async def until(self, condition: Callable[[], object], deadline: float = math.inf) -> bool:
        """Wait for a condition, which is checked at each `wake`. False if time ran out."""
        self.event_loop()  # from here on, no `wake` is missed
        return await super().until(condition, deadline)

    def wake(self) -> None:
        """Resume the waiting tasks."""
        if self._loop is None:
            return
        with suppress(RuntimeError):  # the loop has closed, so nobody waits
            if get_ident() == self._thread:
                self._resume()
            else:
                self._loop.call_soon_threadsafe(self._resume)

    def _resume(self) -> None:
        for signal in self._signals:
            if not signal.done():
                signal.set_result(None)

    async def _pause(self, seconds: float) -> None:
        loop = self.event_loop()
        self._signals.add(signal := loop.create_future())
        timer = loop.call_later(seconds, self._resume)
        try:
            await signal
        finally:
            self._signals.discard(signal)
            timer.cancel()

    def _on_loop(self, callback: Callable[[AbstractEventLoop], None]) -> None:
        loop = self.event_loop()
        if get_ident() == self._thread:
            callback(loop)
        else:
            loop.call_soon_threadsafe(callback, loop)
