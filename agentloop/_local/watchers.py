"""Runs what async watching hooks return.

The run waits for them, but not for ever. `on_conversation_end` is where billing is done, so one
that is still at work is waited for again when its agent closes or the process exits.
"""

import atexit
import os
import time
from collections.abc import Awaitable, Sequence
from functools import cache, partial
from typing import Any

from agentloop.errors import logger
from agentloop.hooks._dispatch import logged
from agentloop.waiting import BlockingWaiter, Job, Waiter, drive, running_loop

GRACE_SECONDS = 0.2
MAX_WAIT_SECONDS = 5.0
MAX_CLOSING_SECONDS = 30.0
POLL_SECONDS = 0.01
GIVEN_UP = "An on_conversation_end hook of the conversation %s was given up before it finished."


class Watchers:
    """The async watchers of one run. `owner` stands for its agent."""

    def __init__(self, waiter: Waiter, owner: object, conversation_id: str) -> None:
        self._waiter, self._owner, self._conversation_id = waiter, owner, conversation_id
        self._stuck = False

    def start(self, unfinished: Sequence[Awaitable[Any]]) -> Job[None]:
        """Begin them, one after the other. Any thread may call this."""
        return self._waiter.start_task(partial(_in_turn, unfinished))

    async def run(self, unfinished: Sequence[Awaitable[Any]], deadline: float) -> None:
        """Begin them and wait. Once one is stuck, later ones go on in the background."""
        job, now = self.start(unfinished), time.monotonic()
        deadline = min(max(deadline, now + GRACE_SECONDS), now + MAX_WAIT_SECONDS)
        if not (self._stuck or await self._waiter.until(lambda: job.done, deadline)):
            self._stuck = True

    async def end(self, unfinished: Sequence[Awaitable[Any]]) -> None:
        """Begin each `on_conversation_end` by itself, and wait whatever the deadline."""
        endings = _endings(os.getpid())
        jobs = [self._waiter.start_task(partial(self._see_out, each)) for each in unfinished]
        try:
            deadline = time.monotonic() + MAX_WAIT_SECONDS
            await self._waiter.until(lambda: all(job.done for job in jobs), deadline)
        finally:
            for job in [job for job in endings.copy() if job.done]:
                endings.pop(job, None)
            endings.update(
                {job: (self._owner, self._conversation_id) for job in jobs if not job.done}
            )

    async def _see_out(self, ending: Awaitable[Any]) -> None:
        try:
            await _in_turn([ending])
        except BaseException:
            logger.error(GIVEN_UP, self._conversation_id)
            raise


async def _in_turn(unfinished: Sequence[Awaitable[Any]]) -> None:
    for awaitable in unfinished:
        with logged(getattr(awaitable, "__name__", "watching this event")):
            await awaitable


@cache
def _endings(process_id: int) -> dict[Job[None], tuple[object, str]]:
    """Each `on_conversation_end` that has outlasted its run, with its owner and conversation."""
    atexit.register(_at_exit)
    return {}


async def finish_endings(waiter: Waiter, owner: object | None) -> None:
    """Wait for those of one owner's runs, or of all."""
    deadline = time.monotonic() + MAX_CLOSING_SECONDS
    for job, (whose, _) in _endings(os.getpid()).copy().items():
        while owner in (None, whose) and _can_go_on(job, waiter) and time.monotonic() < deadline:
            await waiter.sleep(POLL_SECONDS)


def _can_go_on(job: Job[None], waiter: Waiter) -> bool:
    if job.done or job.task is None:
        return not job.done
    loop = job.task.get_loop()
    return loop.is_running() and not (waiter.blocking and loop is running_loop())


def _at_exit() -> None:
    drive(finish_endings(BlockingWaiter(), None))
    for job, (_, conversation_id) in _endings(os.getpid()).copy().items():
        if not job.done:
            logger.error(GIVEN_UP, conversation_id)
