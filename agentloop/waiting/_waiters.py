"""The one place where sync and async runs differ: how they wait.

All logic is written as coroutines that await a `Waiter`. `BlockingWaiter` blocks its thread and
never suspends, so `drive` can run those coroutines with no event loop. Times are those of
`time.monotonic`, and `math.inf` is never.
"""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from contextlib import aclosing, closing, suppress
from contextvars import copy_context
from threading import Lock, get_ident
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from agentloop.waiting import _threads as threads

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future, Task

CLEANUP_SECONDS = 0.1

T = TypeVar("T")


def drive(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    coroutine.close()
    raise RuntimeError("A blocking run awaited an event loop. Wait through `call.waiter` instead.")


class Overdue(TimeoutError):
    """The time to wait ran out."""


class Job(Generic[T]):
    """Work on a thread or in a task. A thread cannot be stopped: it only finds `cancelled` set."""

    done = False
    cancelled = False
    task: Task[None] | None = None
    _value: T
    _error: BaseException | None = None

    def result(self) -> T:
        """What the finished work returned or raised."""
        if self._error is not None:
            raise self._error
        return self._value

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
    """Starts work and waits for it, on behalf of one run or one call."""

    blocking: bool

    @abstractmethod
    def event_loop(self) -> AbstractEventLoop:
        """The loop on which awaitables run."""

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
            if (left := deadline - time.monotonic()) <= 0:
                return False
            await self._pause(min(left, 3600.0))
        return True

    async def sleep(self, seconds: float) -> None:
        """Wait this long."""
        await self.until(lambda: False, time.monotonic() + seconds)

    def start_thread(self, work: Callable[[], Coroutine[Any, Any, T]]) -> Job[T]:
        """Begin a coroutine that never suspends, on a thread, with our context variables."""
        job: Job[T] = Job()
        context = copy_context()
        threads.submit(lambda: context.run(drive, job.perform(work)), self.wake)
        return job

    def start_task(self, work: Callable[[], Awaitable[T]]) -> Job[T]:
        """Begin async work in a task of its own, with our context variables."""
        job: Job[T] = Job()

        async def perform() -> None:
            await job.perform(work)
            self.wake()

        def begin(loop: AbstractEventLoop) -> None:
            job.task = loop.create_task(perform())
            if job.cancelled:
                job.task.cancel()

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

    async def run(self, function: Callable[[], T], deadline: float = math.inf) -> T:
        """Call a blocking function on a thread."""

        async def work() -> T:
            return function()

        return await self.finish(self.start_thread(work), deadline)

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
                if items:
                    yield items.popleft()
                else:
                    await self.until(lambda: items or job.done, until())
            job.result()
        finally:
            abandoned = True
            job.cancel()
            if job.task:  # a moment to close what it opened, before its loop may end
                await self.until(lambda: job.done, time.monotonic() + CLEANUP_SECONDS)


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
        # In short steps, because on Windows Ctrl-C cannot interrupt a lock.
        self._asleep.acquire(True, min(seconds, 0.5))

    def _on_loop(self, callback: Callable[[AbstractEventLoop], None]) -> None:
        loop = self.event_loop()
        loop.call_soon_threadsafe(callback, loop)


class AsyncioWaiter(Waiter):
    """Waits on the running asyncio loop."""

    blocking = False
    _signal: Future[None] | None = None
    _loop: AbstractEventLoop | None = None

    def __init__(self) -> None:
        import asyncio  # a tenth of a cold start, which sync programs are spared

        self._running_loop = asyncio.get_running_loop
        self._thread = 0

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
        """Resume the waiting task."""
        if self._loop is None:
            return
        with suppress(RuntimeError):  # the loop has closed, so nobody waits
            if get_ident() == self._thread:
                self._resume()
            else:
                self._loop.call_soon_threadsafe(self._resume)

    def _resume(self) -> None:
        if self._signal is not None and not self._signal.done():
            self._signal.set_result(None)

    async def _pause(self, seconds: float) -> None:
        loop = self.event_loop()
        self._signal = loop.create_future()
        timer = loop.call_later(seconds, self._resume)
        try:
            await self._signal
        finally:
            timer.cancel()

    def _on_loop(self, callback: Callable[[AbstractEventLoop], None]) -> None:
        callback(self.event_loop())
