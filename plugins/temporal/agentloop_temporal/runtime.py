"""The loop's `Runtime` in workflow code. `agentloop.loop.Runtime` says what each method does.

No code of the user's runs here, so no change to an agent, its tools or its hooks can break a
replay: all that the loop knows of them came from a worker, and is in the history.
"""

# ruff: noqa: D102
import asyncio
import math
from collections.abc import AsyncGenerator, Callable, Collection, Iterator, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any, cast

from pydantic_core import to_json
from temporalio import workflow

from agentloop import events
from agentloop.decisions import Ask, Verdict
from agentloop.errors import OutputInvalid, ProviderError, ProviderTimeout, StoreError, ToolError
from agentloop.hooks import WATCHERS
from agentloop.loop import MAX_PARALLEL_TOOLS, Cancelled, Plan, Run, ToolJob
from agentloop.provider import AttemptRecord, ModelRequest, ModelResponse
from agentloop.record import Json
from agentloop.summary import ConversationSummary
from agentloop.tools import AnyTool, OutputSpec
from agentloop.transcript import (
    OUTCOME_UNKNOWN,
    Entry,
    ToolCallPart,
    ToolResultPart,
    Transcript,
)
from agentloop_temporal import logs
from agentloop_temporal.faults import Fault, WorkerLost
from agentloop_temporal.link import MAX_TRIES, Job, Link, checked
from agentloop_temporal.records import Brief, Findings, Note, Order, Reply, Suspension, Task

LOST = "The worker that was calling the model was lost."
LATE = "The model did not answer before the deadline."

Steps = AsyncGenerator[events.Step, None]


class Suspended(BaseException):
    """Stops the loop between two turns, so that a new execution can go on with its run."""


@dataclass
class _RemoteTool:
    idempotent: bool
    needs_approval: bool
    parallel_safe: bool
    timeout_seconds: float | None
    check: Callable[[ToolCallPart], Json]


class _RemoteTools(Mapping[str, AnyTool]):
    """The tools of whichever worker has the run now."""

    def __init__(self, link: Link, check: Callable[[ToolCallPart], Json]) -> None:
        self._link, self._check = link, check

    def __getitem__(self, name: str) -> AnyTool:
        return cast(AnyTool, _RemoteTool(**vars(self._link.seat.tools[name]), check=self._check))

    def __iter__(self) -> Iterator[str]:
        return iter(self._link.seat.tools)

    def __len__(self) -> int:
        return len(self._link.seat.tools)


class _ToolJob:
    def __init__(self, job: Job, call: ToolCallPart, now: Callable[[], float]) -> None:
        self._job, self._call, self._now, self._began = job, call, now, now()

    def cancel(self) -> bool:
        self._job.cancel()
        return False  # a worker may be starting it at this moment

    @property
    def done(self) -> bool:
        # A worker that gave up at the deadline has no result, and the loop's own timer takes over.
        reply = self._job.reply
        return self._job.done and (reply is None or bool(reply.result or reply.error))

    def result(self) -> tuple[ToolResultPart, float]:
        if self._job.reply and (outcome := checked(self._job).result):
            return outcome
        return ToolResultPart.failure(self._call, OUTCOME_UNKNOWN), self._now() - self._began


class WorkflowRuntime:
    """One run's surroundings, in one workflow execution.

    Args:
        link: To a worker that has taken the run.
        joined: What that worker said on taking it.
        cancelled: Tells whether someone has cancelled the run.
        crowded: Tells whether the history has grown long enough to continue as new.
    """

    run: Run

    def __init__(
        self, link: Link, joined: Reply, cancelled: Callable[[], bool], crowded: Callable[[], bool]
    ) -> None:
        self._link, self._cancelled, self._crowded = link, cancelled, crowded
        self._refusal, self._findings = joined.error, joined.findings or Findings()
        self._estimate: float | None = None
        # The workflow's clock, also when the garbage collector closes the loop after a shutdown.
        self._loop = asyncio.get_running_loop()
        self._alarm: asyncio.Task[None] | None = None
        # Stopping and restarting the loop for continue-as-new is no end or start of the run.
        self._unspoken: set[type] = {events.RequestPrepared}  # a worker announces this itself

    def begin(self, brief: Brief, transcript: Transcript, cause: Order | Suspension) -> Run:
        """Make the run: a new one, or the rest of one that was suspended."""
        link, seat = self._link, self._link.seat
        template = ModelRequest(
            messages=(), max_tokens=seat.max_tokens, tool_choice=seat.tool_choice
        )
        plan = Plan(_RemoteTools(link, self._check_call), template, seat.summary_options)
        link.ledger.limit = seat.spend_limit
        state: dict[str, Any]
        if isinstance(cause, Suspension):
            cause.spent.raise_up(link.ledger)
            self._unspoken.add(events.ConversationStarted)
            state = {"tally": cause.tally}
        else:
            state = {"prompt": cause.prompt, "decisions": cause.decisions}
        output = OutputSpec(brief.output, self._check_answer) if brief.output else None
        self.run = Run(plan, self, seat.context, transcript, link.ledger, output=output, **state)
        link.deadline = self.run.deadline
        if link.deadline < math.inf:  # one timer, where each wait would set and cancel its own
            self._alarm = asyncio.create_task(workflow.sleep(self._seconds_until(link.deadline)))
        return self.run

    def _seconds_until(self, deadline: float) -> float:
        return max(deadline - self.now(), 0) + 0.001  # timers are rounded to milliseconds

    def _check_call(self, call: ToolCallPart) -> Json:
        if (problem := self._findings.calls.get(logs.fingerprint(call))) is not None:
            raise ToolError(problem)
        return {}

    def _check_answer(self, text: str) -> None:
        if self._findings.answer is not None:
            raise OutputInvalid(self._findings.answer)

    def now(self) -> float:
        return self._loop.time()

    def new_id(self) -> str:
        return workflow.uuid4().hex

    def check(self) -> None:
        if self._cancelled():
            raise Cancelled

    async def open(self, transcript: Transcript) -> None:
        if self._refusal:
            raise self._refusal.error()

    def record(self, entry: Entry) -> None:
        self._link.journal.append(to_json(entry))

    async def save(self) -> None:
        """Temporal starts no activity before the decision to do so is in the history."""

    async def close(
        self, summarise: Callable[[StoreError | None], ConversationSummary], patient: bool
    ) -> None:
        """Stop the timer. The workflow writes the outcome."""
        if self._alarm:
            self._alarm.cancel()

    async def notify(self, *news: events.Event) -> None:
        """Queue the events. They travel with the next step, or alone if the loop waits first."""
        for event in news:
            watched = WATCHERS.get(type(event)) in self._link.seat.hooks
            if watched and type(event) not in self._unspoken:
                self._link.events.append(logs.write_event(event))

    async def prepare_request(self, request: ModelRequest) -> ModelRequest:
        # An allowance that the loop has raised for this one call would not survive the move.
        if request.max_tokens == self.run.plan.template.max_tokens and self._crowded():
            self._unspoken.add(events.ConversationEnded)
            raise Suspended
        logs.check_room(self._link.journal.room)
        await self._decide("prepare_request", _asking(request))
        return request

    async def before_tool(self, call: ToolCallPart) -> Verdict | None:
        verdict = (await self._decide("before_tool", Task(call_id=call.id))).verdict
        return Ask() if verdict == "ask" else verdict

    async def recover(self, request: ModelRequest, error: ProviderError) -> bool:
        return (await self._decide("recover", _asking(request, error=Fault.of(error)))).recovered

    async def _decide(self, hook: str, task: Task) -> Reply:
        if hook not in self._link.seat.hooks:
            return Reply()
        job = self._link.start(hook, task, tries=MAX_TRIES)
        try:
            await self._until(lambda: job.done, self.run.deadline)
        finally:
            job.cancel()
        self.run.check_time()
        return checked(job)

    def estimate_cost(self, response: ModelResponse) -> float | None:
        return self._estimate

    async def ask(self, request: ModelRequest) -> Steps:
        log: list[AttemptRecord] = []
        losses = 0
        while True:
            task = _asking(request, attempts=tuple(log), notes=self.new_id())
            job, resume_at = self._link.start("model", task, tries=1), None
            async with aclosing(self._retries(job, task.notes)) as steps:
                async for step in steps:
                    resume_at = None
                    if isinstance(step, events.RetryScheduled):
                        log.append(step.attempt)
                        resume_at = self.now() + step.attempt.wait_seconds
                    yield step
            if job.reply:
                yield self._response(checked(job))
                return
            if resume_at is None:  # an attempt was under way, and not the wait between two
                losses += 1
                error = WorkerLost(LOST) if job.done else ProviderTimeout(LATE)
                log.append(AttemptRecord.failure(len(log) + 1, error))
                if losses == MAX_TRIES or not job.done:
                    error.attempt_log = tuple(log)
                    raise error
                yield events.RetryScheduled(log[-1], error)
            await self._until(bool, min(resume_at or 0.0, self.run.deadline))
            yield events.AttemptStarted()

    async def _retries(self, job: Job, key: str) -> Steps:
        """Follow one worker's attempts at a model call, until they end or the run's time does."""
        inbox = self._link.inbox
        try:
            while not job.done or key in inbox:
                if not await self._until(lambda: job.done or key in inbox, self.run.deadline):
                    return
                for line in inbox.pop(key, b"").splitlines():
                    if failed := Note.model_validate_json(line).failed:
                        attempt, fault = failed
                        yield events.RetryScheduled(attempt, cast(ProviderError, fault.error()))
                    else:
                        yield events.AttemptStarted()
        finally:
            job.cancel()

    def _response(self, reply: Reply) -> ModelResponse:
        self._findings, self._estimate = reply.findings or Findings(), reply.estimate
        return cast(ModelResponse, reply.response)

    def start_tool(
        self, tool: AnyTool, call: ToolCallPart, arguments: Json, deadline: float
    ) -> ToolJob:
        sharing = min(len(self.run.transcript.pending_tool_calls()), MAX_PARALLEL_TOOLS)
        room = (self._link.journal.room - logs.ROOM_FOR_A_REPLY_BYTES) // sharing
        task, tries = Task(call_id=call.id, room=room), MAX_TRIES if tool.idempotent else 1
        job = self._link.start("tool", task, tries=tries, deadline=deadline)
        return _ToolJob(job, call, self.now)

    async def wait(self, jobs: Collection[ToolJob], deadline: float) -> None:
        await self._until(lambda: any(job.done for job in jobs), deadline)

    async def _until(self, condition: Callable[[], object], deadline: float) -> bool:
        """Wait for a condition. False if time ran out; raises if the run is cancelled first."""
        while not condition():
            self.check()
            if self.now() >= deadline:
                return False
            if self._link.has_news:
                self._link.start("notify", Task(), tries=1)
            with suppress(TimeoutError):
                await workflow.wait_condition(
                    lambda: bool(condition()) or self._cancelled() or self.now() >= deadline,
                    timeout=self._seconds_until(deadline) if deadline < self.run.deadline else None,
                )
        return True


def _asking(request: ModelRequest, **more: Any) -> Task:
    """A task with the parts of a request that the loop changes. A worker has the rest."""
    return Task(max_tokens=request.max_tokens, tool_choice=request.tool_choice, **more)
