"""Workflow code that gets a run's steps carried out.

Any worker may take a run. Its steps then go to that worker's own task queue, so that hooks, caches
and sub-agents find one process, as they do without Temporal. If the worker is lost, another takes
the run. Temporal retries no step by itself: whoever asks for one decides what a loss means.
"""

import asyncio
import math
from collections.abc import Callable
from datetime import timedelta

from pydantic_core import to_json
from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, TimeoutError, TimeoutType

from agentloop.errors import AgentLoopError
from agentloop_temporal.logs import Log
from agentloop_temporal.steps import (
    VERSION,
    ConversationConfig,
    Delta,
    Findings,
    Join,
    Step,
    StepResult,
    Task,
    WorkerAssignment,
)
from agentloop_temporal.transfer import Pieces, pack

NOT_STARTED = "NotStarted"
MAX_TRIES = 3
JOIN_HEARTBEAT = timedelta(seconds=20)
# Heartbeats find a lost worker, and the loop keeps the deadlines.
UNBOUNDED = timedelta(days=365)


class Job:
    """A step under way. Once it is `done`, it has a `result`, unless its worker was lost.

    Attributes:
        given_up: It will not be started, or started again.
    """

    done = False
    given_up = False
    result: StepResult | None = None
    task: asyncio.Task[None]
    _cancelled = False

    def cancel(self) -> None:
        """Stop waiting. The worker finds out at its next heartbeat."""
        if not self.done:
            self.given_up = self._cancelled = True
            self.task.cancel()

    @property
    def cancelled(self) -> bool:
        """Whether it was cancelled before it was done. Then it never is."""
        return self._cancelled

    def checked(self) -> StepResult:
        """The result of a finished step. Raises the error that it holds, or that it has none."""
        if self.result is None:
            raise AgentLoopError(f"{MAX_TRIES} workers in a row were lost during one step.")
        if self.result.error:
            raise self.result.error.error()
        return self.result


class Dispatcher:
    """One run's tie to the workers.

    Attributes:
        assignment: On the worker that has the run, or had it last.
        active_agent: The agent that the worker acts for, and that the assignment's plan is of.
        findings: The latest from any worker.
        decisions: The input that holds the run's order, for the calls of sub-agents.
        source: The execution whose logs the workers should read.
        deadline: The run's, by the workflow's clock.
        attempts_key: That of the model call that the loop waits for.
        on_result: Is shown the result of each step.
    """

    assignment: WorkerAssignment
    active_agent: str | None = None
    decisions: Delta | None = None
    attempts_key: str | None = None

    def __init__(self, config: ConversationConfig, journal: Log, pieces: Pieces) -> None:
        self._config, self.journal, self.pieces = config, journal, pieces
        self.events, self.inputs, self.findings = Log(), Log(), Findings()
        self.source, self.deadline = workflow.info().run_id, math.inf
        self.on_result: Callable[[StepResult], None] = lambda result: None
        self.journal_sent = self._events_sent = self._events_heard = 0
        self._misses = 0
        self._lost_session: str | None = None
        self._joining = asyncio.Lock()
        self._jobs: list[Job] = []

    @property
    def has_news(self) -> bool:
        """Whether some event has been sent to no worker."""
        return self._events_sent < len(self.events)

    def is_assigned(self, session: str) -> bool:
        """Whether this session has the run, and has not been given up as lost."""
        return session == self.assignment.session != self._lost_session

    def input(self, value: object) -> Delta:
        """Keep a value of any size for a worker to read."""
        self.inputs.append(to_json(value))
        return self.inputs.since(len(self.inputs) - 1)

    async def join(self, previous: WorkerAssignment | None = None) -> StepResult:
        """Find a worker for the run. That changes nothing, so Temporal may retry it."""
        join = Join(
            version=VERSION,
            config=self._config,
            source=self.source,
            journal=self.journal.since(0),
            context=previous.context if previous else None,
            spend_limit=previous.spend_limit if previous else None,
            heard=self._events_heard,
            active_agent=self.active_agent,
            decisions=self.decisions,
        )
        self.journal_sent = len(self.journal)
        packed = await workflow.execute_activity(
            "agentloop.join",
            pack(join),
            result_type=RawValue,
            start_to_close_timeout=UNBOUNDED,
            heartbeat_timeout=JOIN_HEARTBEAT,
        )
        result = self.pieces.take(StepResult, packed)
        if result.assignment:
            self.assignment = result.assignment
        if previous is None and result.findings:
            self.findings = result.findings
        return result

    def start(self, kind: str, task: Task, *, tries: int, deadline: float = math.inf) -> Job:
        """Begin a step. If its worker is lost, it starts again, up to `tries` times in all."""
        job, unheard = Job(), self._events_sent
        step = Step(
            source=self.source,
            journal=self.journal.since(self.journal_sent),
            events=self.events.since(unheard),
            task=task,
        )
        self.journal_sent, self._events_sent = len(self.journal), len(self.events)

        async def perform() -> None:
            started = 0
            while job.result is None and started < tries and not job.given_up:
                started += await self._dispatch(job, kind, step, unheard, deadline)
            job.done = not job.cancelled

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
        session, started = self.assignment.session, True
        try:
            async with self._joining:
                if self._must_move() and (joined := await self.join(self.assignment)).error:
                    job.result = joined
            session = self.assignment.session
            if job.result or job.given_up:
                return False
            job.result = self.pieces.take(StepResult, await self._execute(kind, step, end))
            self._learn(session, job.result)
        except ActivityError as error:
            if job.cancelled:
                return False
            started = not _never_started(error.cause)
            if self.is_assigned(session):
                self._lost_session = session
                self._misses += not started
        self._events_heard = max(self._events_heard, step.events.end if started else unheard)
        return started

    def _must_move(self) -> bool:
        """A worker of version 1 cannot read our steps, so a run leaves it where its history ends.

        Temporal remembers its answer for each patch id, so each workflow task asks with its own.
        """
        if self.assignment.version == 1:
            if workflow.patched(f"leave-version-1-{workflow.info().get_current_history_length()}"):
                return True
        return self.assignment.session == self._lost_session

    def _learn(self, session: str, result: StepResult) -> None:
        if result.plan and self.is_assigned(session):
            self.assignment = self.assignment.model_copy(update={"plan": result.plan})
        self.on_result(result)

    async def _execute(self, kind: str, step: Step, deadline: float) -> RawValue:
        assignment = self.assignment
        patience = timedelta(seconds=assignment.lost_after_seconds)
        latest = {
            "session": assignment.session,
            "plan_checksum": assignment.plan.checksum,
            "run_seconds": _left(self.deadline),
            "seconds": _left(deadline),
        }
        packed: RawValue = await workflow.execute_activity(
            f"agentloop.{kind}",
            pack(step.model_copy(update=latest)),
            result_type=RawValue,
            task_queue=assignment.queue,
            # A busy worker looks like a lost one, and on a busy fleet each move adds to the load.
            schedule_to_start_timeout=patience * 2 ** min(self._misses, 4),
            heartbeat_timeout=patience,
            start_to_close_timeout=UNBOUNDED,
            retry_policy=RetryPolicy(maximum_attempts=1),
        )
        return packed


def _left(deadline: float) -> float | None:
    return None if deadline == math.inf else deadline - workflow.time()


def _never_started(cause: BaseException | None) -> bool:
    if isinstance(cause, TimeoutError):
        return cause.type is TimeoutType.SCHEDULE_TO_START
    return isinstance(cause, ApplicationError) and cause.type == NOT_STARTED
