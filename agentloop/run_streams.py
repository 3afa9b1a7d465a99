"""A run as a stream of events, and the handle that steers it.

The run does not depend on its reader. If nobody reads on, it still ends at its deadline or when it
is cancelled, stores its summary, and gives up its claim.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Coroutine
from contextvars import copy_context
from functools import partial
from threading import RLock
from typing import Any, Self

from agentloop._local.outbox import Outbox, OwnTaskOutbox, SharedThreadOutbox
from agentloop._local.runtime import LocalRuntime
from agentloop.events import ConversationEnded, Event
from agentloop.loop import Cancelled, Run, converse
from agentloop.summary import ConversationResult, ConversationSummary, Output
from agentloop.transcript import Prompt, Transcript
from agentloop.waiting import AsyncioWaiter, AsyncStream, BlockingWaiter, Flow, Job, Stream, drive

__all__ = ["AsyncRunStream", "RunStream"]

TAKEOVER_SECONDS = 0.1


class _Driver(ABC):
    """Keeps a run going for its reader."""

    outbox: Outbox

    def __init__(self, run: Run, runtime: LocalRuntime) -> None:
        self.run, self.runtime = run, runtime
        self.job: Job[Any] = Job()
        self.begun = False

    @abstractmethod
    async def advance(self) -> None:
        """Return when there are events to show, or when the run has ended."""

    async def begin(self) -> None:
        if not self.outbox.is_open:
            await self.advance()

    @abstractmethod
    async def see_out(self) -> None:
        """Return when a run that is no longer attended has ended."""

    async def leave(self, reason: BaseException) -> None:
        """Stop the run, and wait for its end. One that was never read is still a run."""
        self.outbox.attended = False
        self.runtime.stop(reason)
        await self.see_out()
        if self.job.interrupted:
            self.job.forget()


class _SyncDriver(_Driver):
    """Works on the reader's thread. A watchdog takes over if the reader stays away."""

    def __init__(self, run: Run, runtime: LocalRuntime) -> None:
        super().__init__(run, runtime)
        self.outbox = runtime.family.outbox = SharedThreadOutbox(runtime.family.call.waiter)
        self._work: Coroutine[Any, Any, None] | None = None
        self._context, self._turn = copy_context(), RLock()
        self._watchdog = _Watchdog(runtime.deadline)
        self.outbox.on_stop = self._watchdog.alert

    async def advance(self) -> None:
        with self._turn:
            if self.job.done:
                return
            work = self._work = self._work or self.job.perform(partial(converse, self.run))
            try:
                self._context.run(work.send, None)
            except StopIteration:
                self._watchdog.dismiss()
            else:
                if not self.begun:
                    self.begun = True
                    self._watchdog.watch(self)

    see_out = advance


class _Watchdog:
    """Waits on a thread for a sync run's deadline or its stop, and then drives it to its end."""

    def __init__(self, deadline: float) -> None:
        self._deadline, self._waiter = deadline, BlockingWaiter()
        self._driver: _Driver | None = None
        self._alerted = False

    def watch(self, driver: _Driver) -> None:
        self._driver = driver
        self._waiter.start_thread(self._stand_by)

    def alert(self) -> None:
        self._alerted = True
        self._waiter.wake()

    def dismiss(self) -> None:
        self._driver = None
        self._waiter.wake()

    async def _stand_by(self) -> None:
        await self._waiter.until(lambda: self._alerted or not self._driver, self._deadline)
        # A reader that is at hand ends the run itself, on the thread that its hooks expect.
        await self._waiter.until(lambda: not self._driver, time.monotonic() + TAKEOVER_SECONDS)
        if driver := self._driver:
            driver.outbox.attended = False
            await driver.advance()


class _AsyncDriver(_Driver):
    """Gives the run a task of its own."""

    outbox: OwnTaskOutbox

    def __init__(self, run: Run, runtime: LocalRuntime) -> None:
        super().__init__(run, runtime)
        self._waiter, self._reader = runtime.family.call.waiter, AsyncioWaiter()
        self.outbox = runtime.family.outbox = OwnTaskOutbox(self._waiter, self._reader)

    async def begin(self) -> None:
        self._start()
        await self._reader.until(lambda: self.outbox.is_open or self.job.done)

    async def advance(self) -> None:
        self._start()
        outbox = self.outbox
        outbox.reader_waits = not outbox.events
        self._waiter.wake()
        await self._reader.until(lambda: (outbox.is_open and outbox.events) or self.job.done)
        outbox.reader_waits = False

    async def see_out(self) -> None:
        self._start()
        await self._reader.until(lambda: self.job.done)

    def _start(self) -> None:
        if not self.begun:
            self._waiter.event_loop()
            self.job, self.begun = self._reader.start_task(partial(converse, self.run)), True


async def _events(driver: _Driver) -> AsyncGenerator[Event, None]:
    """It holds no reference to the stream, so a stream that is dropped is left at once."""
    outbox, events = driver.outbox, driver.outbox.events
    try:
        while (outbox.is_open and events) or not driver.job.done:
            if outbox.is_open and events:
                yield events.popleft()
            else:
                await driver.advance()
                if driver.job.interrupted:
                    break
    except BaseException as error:
        await driver.leave(Cancelled() if isinstance(error, GeneratorExit) else error)
        raise
    yield ConversationEnded(driver.job.result().summary)


class _RunFlow(Flow[Event, ConversationResult[Output]]):
    def __init__(self, driver: _Driver) -> None:
        run = driver.run
        super().__init__(_events(driver), lambda: run.result)
        self._driver = driver

    @property
    def transcript(self) -> Transcript:
        """The conversation so far. It can be continued even if the stream was left early."""
        return self._driver.run.transcript

    @property
    def summary(self) -> ConversationSummary | None:
        """The summary, once the run has ended in any way."""
        return self._driver.run.summary

    def send(self, prompt: Prompt) -> None:
        """Add a user's message at the run's next step. Any thread or task may call this.

        When it returns, the message has passed the guards and is stored.

        Raises:
            Blocked: A guard denied the message. The run goes on.
            RunEnded: It came too late.
        """
        self._driver.runtime.send(prompt)

    def cancel(self) -> None:
        """Stop the run, whose stream then raises `RunCancelled`. Any thread may call this."""
        self._driver.runtime.cancel()

    async def _begin(self) -> None:
        try:
            await self._driver.begin()
        except BaseException as error:
            await self._driver.leave(error)
            raise
        if self._driver.job.interrupted:
            self._driver.job.result()

    async def _leave(self) -> None:
        await self._driver.leave(Cancelled())
        await super()._leave()


class RunStream(_RunFlow[Output], Stream[Event, ConversationResult[Output]]):
    """The events of a run, which begins as its `with` block does."""

    def __init__(self, run: Run, runtime: LocalRuntime) -> None:
        super().__init__(_SyncDriver(run, runtime))

    def __enter__(self) -> Self:
        drive(self._begin())
        return self

    def send(self, prompt: Prompt) -> None:  # noqa: D102
        drive(self._begin())
        super().send(prompt)


class AsyncRunStream(_RunFlow[Output], AsyncStream[Event, ConversationResult[Output]]):
    """The events of an async run, which begins as its `async with` block does."""

    def __init__(self, run: Run, runtime: LocalRuntime) -> None:
        super().__init__(_AsyncDriver(run, runtime))

    async def __aenter__(self) -> Self:
        await self._begin()
        return self

    async def asend(self, prompt: Prompt) -> None:
        """The same as `send`, without blocking the event loop for the guards and the store."""
        await self._begin()
        await self._driver.runtime.deliver(prompt, AsyncioWaiter())
