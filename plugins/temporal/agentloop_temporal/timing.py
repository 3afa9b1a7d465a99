"""How a run waits in workflow code: within its deadline, and until it is cancelled."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress

from temporalio import workflow

from agentloop.loop import Cancelled
from agentloop_temporal.dispatch import Dispatcher
from agentloop_temporal.steps import Task


class WorkflowClock:
    """One run's clock. It is the `Clock` of `agentloop.retry` too.

    Args:
        dispatcher: The run's, which has its deadline.
        cancelled: Tells whether someone has cancelled the run.
    """

    give_way_at = math.inf  # the loop itself refuses an attempt after the deadline

    def __init__(self, dispatcher: Dispatcher, cancelled: Callable[[], bool]) -> None:
        self._dispatcher, self._cancelled = dispatcher, cancelled
        # The workflow's clock, also when the garbage collector closes the loop after a shutdown.
        self._loop = asyncio.get_running_loop()
        self._alarm: asyncio.Task[None] | None = None

    def start(self, deadline: float) -> None:
        """Set one timer for the run's deadline, where each wait would set and cancel its own."""
        self._dispatcher.deadline = deadline
        if deadline < math.inf:
            self._alarm = asyncio.create_task(workflow.sleep(self._seconds_until(deadline)))

    def stop(self) -> None:
        """Cancel that timer."""
        if self._alarm:
            self._alarm.cancel()

    def now(self) -> float:
        """The workflow's time."""
        return self._loop.time()

    def check(self) -> None:
        """Raise if the run has been cancelled."""
        if self._cancelled():
            raise Cancelled(requested=True)

    async def sleep_until(self, moment: float) -> None:
        """Wait, at most until the deadline."""
        await self.until(lambda: False, moment)

    async def until(self, condition: Callable[[], object], moment: float = math.inf) -> bool:
        """Wait for a condition. False if time ran out; raises if the run is cancelled first."""
        dispatcher = self._dispatcher
        end = min(moment, dispatcher.deadline)
        while not condition():
            self.check()
            if self.now() >= end:
                return False
            if dispatcher.has_news:
                dispatcher.start("notify", Task(), tries=1)
            with suppress(TimeoutError):
                await workflow.wait_condition(
                    lambda: bool(condition()) or self._cancelled() or self.now() >= end,
                    timeout=self._seconds_until(end) if end < dispatcher.deadline else None,
                )
        return True

    def _seconds_until(self, moment: float) -> float:
        return max(moment - self.now(), 0) + 0.001  # timers are rounded to milliseconds
