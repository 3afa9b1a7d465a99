"""Workflow code that gets a run's steps carried out.

Any worker may take a run. Its steps then go to that worker's own task queue, so that hooks, caches
and sub-agents find one process, as they do without Temporal. If the worker is lost, another takes
the run. Temporal retries no step by itself: whoever asks for one decides what a loss means.
"""

import asyncio
import math
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, TimeoutError, TimeoutType

from agentloop.errors import AgentLoopError
from agentloop.loop import Ledger
from agentloop_temporal.logs import Log
from agentloop_temporal.records import Brief, Join, Reply, Seat, Step, Task, Totals
from agentloop_temporal.transfer import Inbox, pack

NOT_STARTED = "NotStarted"
MAX_TRIES = 3
JOIN_HEARTBEAT = timedelta(seconds=20)
# Heartbeats find a lost worker, and the loop keeps the deadlines.
UNBOUNDED = timedelta(days=365)


class Job:
    """A step under way. Once it is `done`, it has a `reply`, unless its worker was lost."""

    done = False
    abandoned = False
    reply: Reply | None = None
    task: asyncio.Task[None]

    def cancel(self) -> None:
        """Stop waiting. The worker finds out at its next heartbeat."""
        if not self.done:
            self.abandoned = True
            self.task.cancel()


class Link:
    """One run's tie to the workers.

    Attributes:
        seat: On the worker that has the run, or had it last.
        source: The execution whose logs the workers should read.
        deadline: The run's, by the workflow's clock.
    """

    seat: Seat

    def __init__(self, brief: Brief, journal: Log, inbox: Inbox) -> None:
        self._brief, self.journal, self.inbox = brief, journal, inbox
        self.events, self.ledger = Log(), Ledger()
        self.source, self.deadline = workflow.info().run_id, math.inf
        self.journal_sent = self._events_sent = self._events_heard = 0
        self._misses = 0
        self._lost: Seat | None = None
        self._joining = asyncio.Lock()
        self._jobs: list[Job] = []

    @property
    def has_news(self) -> bool:
        """Whether some event has been sent to no worker."""
        return self._events_sent < len(self.events)

    async def join(self, previous: Seat | None = None) -> Reply:
        """Find a worker for the run. That changes nothing, so Temporal may retry it."""
        context = previous.context if previous else None
        join = Join(
            brief=self._brief,
            source=self.source,
            journal=self.journal.since(0),
            context=context,
            heard=self._events_heard,
        )
        self.journal_sent = len(self.journal)
        label = await workflow.execute_activity(
            "agentloop.join",
            pack(join),
            result_type=RawValue,
            start_to_close_timeout=UNBOUNDED,
            heartbeat_timeout=JOIN_HEARTBEAT,
        )
        reply = self.inbox.take(Reply, label)
        if reply.seat:
            self.seat = reply.seat
        return reply

    def start(self, kind: str, task: Task, *, tries: int, deadline: float = math.inf) -> Job:
        """Begin a step. If its worker is lost, it starts again, up to `tries` times in all."""
        job, unheard = Job(), self._events_sent
        step = Step(
            session="",
            source=self.source,
            journal=self.journal.since(self.journal_sent),
            events=self.events.since(unheard),
            spent=Totals.of(self.ledger),
            run_seconds=None,
            seconds=None,
            task=task,
        )
        self.journal_sent, self._events_sent = len(self.journal), len(self.events)

        async def perform() -> None:
            started = 0
            while job.reply is None and started < tries and not job.abandoned:
                started += await self._dispatch(job, kind, step, unheard, deadline)
            job.done = not job.abandoned

        job.task = asyncio.create_task(perform())
        self._jobs = [*(other for other in self._jobs if not other.task.done()), job]
        return job

    async def finish(self) -> None:
        """Deliver the last events, and let the worker forget the run."""
        await self.start("finish", Task(), tries=1).task
        for job in self._jobs:
            job.cancel()

    async def _dispatch(self, job: Job, kind: str, step: Step, unheard: int, end: float) -> bool:
        """Hand a step to the run's worker, and tell whether it may have started there."""
        seat, started = self.seat, True
        try:
            async with self._joining:
                if self.seat is self._lost and (joined := await self.join(self.seat)).error:
                    job.reply = joined
            seat = self.seat
            if job.reply or job.abandoned:
                return False
            job.reply = self.inbox.take(Reply, await self._execute(seat, kind, step, end))
            job.reply.spent.raise_up(self.ledger)
        except ActivityError as error:
            if job.abandoned:
                return False
            started = not _never_started(error.cause)
            if seat is self.seat and seat is not self._lost:
                self._lost = seat
                self._misses += not started
        self._events_heard = max(self._events_heard, step.events.end if started else unheard)
        return started

    async def _execute(self, seat: Seat, kind: str, step: Step, deadline: float) -> RawValue:
        patience = timedelta(seconds=seat.lost_after_seconds)
        times = {"run_seconds": _left(self.deadline), "seconds": _left(deadline)}
        label: RawValue = await workflow.execute_activity(
            f"agentloop.{kind}",
            pack(step.model_copy(update={"session": seat.session, **times})),
            result_type=RawValue,
            task_queue=seat.queue,
            # A busy worker looks like a lost one, and on a busy fleet each move adds to the load.
            schedule_to_start_timeout=patience * 2 ** min(self._misses, 4),
            heartbeat_timeout=patience,
            start_to_close_timeout=UNBOUNDED,
            retry_policy=RetryPolicy(maximum_attempts=1),
        )
        return label


def checked(job: Job) -> Reply:
    """The reply to a finished step. Raises the error that it holds, or that it has none."""
    if job.reply is None:
        raise AgentLoopError(f"{MAX_TRIES} workers in a row were lost while they ran a hook.")
    if job.reply.error:
        raise job.reply.error.error()
    return job.reply


def _left(deadline: float) -> float | None:
    return None if deadline == math.inf else deadline - workflow.time()


def _never_started(cause: BaseException | None) -> bool:
    if isinstance(cause, TimeoutError):
        return cause.type is TimeoutType.SCHEDULE_TO_START
    return isinstance(cause, ApplicationError) and cause.type == NOT_STARTED
