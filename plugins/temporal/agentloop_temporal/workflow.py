"""A conversation as a workflow: one run of the core's loop for each order, until it is closed.

Between runs, and so while approval waits, it has no activity, timer or worker.
"""

import asyncio
from datetime import timedelta

from pydantic_core import to_json
from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from agentloop.decisions import check_decisions
from agentloop.errors import (
    AgentLoopError,
    ApprovalRequired,
    ConfigurationError,
    ConversationBusy,
    OutputInvalid,
)
from agentloop.loop import Cancelled, Run, converse
from agentloop.summary import ConversationStatus
from agentloop.transcript import Transcript
from agentloop_temporal import logs
from agentloop_temporal.faults import Fault, RunCancelled
from agentloop_temporal.link import MAX_TRIES, Link, checked
from agentloop_temporal.records import (
    Handover,
    Order,
    Outcome,
    Position,
    Reply,
    Start,
    Status,
    Suspension,
    Task,
    Totals,
)
from agentloop_temporal.runtime import Suspended, WorkflowRuntime
from agentloop_temporal.transfer import PIECE_BYTES, Inbox, pack, unpack

WORKFLOW_NAME = "agentloop.conversation"
CLOSED = "The conversation is closed. To go on, start a new one from its transcript."
BUSY = "A run is under way in this conversation. Wait for its result, or cancel it."

# These decide when to continue as new, so a change to them needs `workflow.patched`.
MIN_EVENTS = 2_000
MAX_EVENTS = 20_000
MAX_GROWTH_BYTES = 12_000_000
RECEIPTS_CARRIED = 100
UPLOAD_TIMEOUT = timedelta(minutes=10)


# The sandbox guards against user code, and none runs here. The replay test guards ours.
@workflow.defn(name=WORKFLOW_NAME, sandboxed=False)
class ConversationWorkflow:
    """The workflow that `AgentWorker` registers. Give it to a `Replayer` to check a history."""

    @workflow.init
    def __init__(self, start: RawValue, order: RawValue) -> None:
        begun = unpack(Start, start)
        self._brief, self._handover = begun.brief, (handover := begun.handover)
        self._transcript, self._journal, self._inbox = Transcript(), logs.Log(), Inbox()
        self._link = Link(self._brief, self._journal, self._inbox)
        self._receipts = dict(handover.receipts) if handover else {}
        self._cancelled = bool(handover and handover.cancelled)
        self._closing = bool(handover and handover.position.status.closed)
        self._order: Order | None = None
        self._run: Run | None = None
        self._outcome: Outcome | None = None  # None while a run is under way
        self._moving = False
        self._carried_bytes = 0

    @workflow.run
    async def serve(self, start: RawValue, order: RawValue) -> None:
        """Serve orders. If Temporal cancels the workflow, its run still ends in a summary."""
        serving = asyncio.create_task(self._serve(order))
        try:
            await asyncio.shield(serving)
        except asyncio.CancelledError:
            self._cancelled = self._closing = True
            await serving
            if not self._moving:
                raise
        if self._moving:
            handover = Handover(
                run_id=workflow.info().run_id,
                seat=self._link.seat,
                position=self._position(),
                cancelled=self._cancelled,
                receipts=dict(list(self._receipts.items())[-RECEIPTS_CARRIED:]),
            )
            start = pack(Start(brief=self._brief, handover=handover))
            workflow.continue_as_new(args=[start, pack(Order())])

    async def _serve(self, first: RawValue) -> None:
        if self._handover:
            await self._converse(await self._take_over(self._handover), Reply())
        else:
            self._order = await self._receive(first)
        while not self._moving:
            await workflow.wait_condition(lambda: self._order is not None or self._finished)
            if self._order is None:
                break
            order, self._order = self._order, None
            await self._begin(order)

    @property
    def _finished(self) -> bool:
        """Closing leaves a conversation open for the decisions that it waits for."""
        waiting = self._outcome is not None and self._outcome.waiting
        return self._closing and (self._cancelled or not waiting)

    async def _receive(self, label: RawValue) -> Order:
        try:
            await workflow.wait_condition(lambda: self._inbox.has(label), timeout=UPLOAD_TIMEOUT)
        except TimeoutError:
            raise ApplicationError("The client stopped while it sent the prompt.") from None
        return self._inbox.take(Order, label)

    async def _begin(self, order: Order) -> None:
        for entry in order.entries:
            self._transcript.apply(entry)
            self._journal.append(to_json(entry))
        self._link = Link(self._brief, self._journal, self._inbox)
        joined = await self._link.join()
        if joined.seat:
            await self._converse(order, joined)
        else:
            self._end(Outcome(summary=None, error=joined.error))

    async def _converse(self, cause: Order | Suspension, joined: Reply) -> None:
        link = self._link
        runtime = WorkflowRuntime(link, joined, lambda: self._cancelled, self._crowded)
        self._run = run = runtime.begin(self._brief, self._transcript, cause)
        try:
            outcome = await _outcome_of(run)
        except Suspended:
            self._journal.append(to_json(Suspension(tally=run.tally, spent=Totals.of(run.ledger))))
            await link.start("notify", Task(), tries=1).task  # the worker now has every line
            self._moving = True
        else:
            await link.finish()
            self._end(outcome)

    def _end(self, outcome: Outcome) -> None:
        self._journal.append(to_json(outcome))
        self._outcome = outcome

    def _crowded(self) -> bool:
        """A move copies the journal, so it waits until the history has doubled: copies then add up
        to no more than what was new. Temporal's limits come first."""
        info = workflow.info()
        events = info.get_current_history_length()
        growth = info.get_current_history_size() - self._carried_bytes
        worthwhile = events >= MIN_EVENTS and growth >= self._carried_bytes
        return worthwhile or events >= MAX_EVENTS or growth >= MAX_GROWTH_BYTES

    async def _take_over(self, handover: Handover) -> Suspension:
        """Fetch the journal from the run's worker, or through another from the last execution."""
        link = self._link
        link.seat, link.source = handover.seat, handover.run_id
        job = link.start("carry", Task(lines=handover.position.lines), tries=MAX_TRIES)
        await job.task
        try:
            lines = checked(job).journal
        except AgentLoopError as error:
            raise ApplicationError(f"The conversation could not be carried on: {error}") from None
        for line in lines:
            self._journal.append(line.encode())
        link.source, link.journal_sent = workflow.info().run_id, len(lines)
        self._carried_bytes = workflow.info().get_current_history_size()
        suspension = logs.apply(lines, self._transcript)
        assert isinstance(suspension, Suspension)  # noqa: S101
        return suspension

    @workflow.signal
    def piece(self, key: str, content: bytes) -> None:
        """Receive part of a long value, or a note from a model call."""
        self._inbox.setdefault(key, bytearray()).extend(content)

    @workflow.signal
    def cancel(self) -> None:
        """Stop the run that is under way."""
        self._cancelled = True

    @workflow.signal
    def close(self) -> None:
        """Take no more messages, and end once nothing runs or waits."""
        self._closing = True

    # Not an update: on replay, temporalio 1.38 can accept one twice, and the workflow then hangs.
    @workflow.signal
    def order(self, key: str, label: RawValue) -> None:
        """Begin the next run, or leave the reason why not in a receipt."""
        # A parcel is incomplete only if some of it went to an earlier execution, which was busy.
        order = self._inbox.take(Order, label) if self._inbox.has(label) else None
        try:
            self._check(order)
        except AgentLoopError as refusal:
            self._receipts[key] = Fault.of(refusal)
            return
        self._order, self._outcome, self._run, self._cancelled = order, None, None, False
        self._receipts[key] = None

    def _check(self, order: Order | None) -> None:
        if order is None or self._outcome is None:
            raise ConversationBusy(BUSY)
        if self._finished or (self._closing and order.prompt):
            raise ConfigurationError(CLOSED)
        # The loop would refuse these too, but by ending a run, in place of the one that waits.
        check_decisions(order.decisions, [c.id for c in self._transcript.pending_tool_calls()])

    @workflow.query
    def receipt(self, key: str) -> RawValue:
        """Whether an order was refused, and why."""
        return pack(Reply(error=self._receipts.get(key, Fault.of(ConversationBusy(BUSY)))))

    @workflow.query
    def position(self) -> RawValue:
        """The status, and how much there is to read."""
        return pack(self._position())

    def _position(self) -> Position:
        if self._handover and not self._journal:
            return self._handover.position
        outcome, run = self._outcome, self._run
        facts: dict[str, object] = {"state": "running", "closed": self._closing}
        if run:
            facts |= {"iterations": run.tally.iterations, "tool_calls": run.tally.tool_calls}
            facts["spent"] = run.ledger.spent
        if outcome:
            state = outcome.summary.status if outcome.summary else ConversationStatus.ERROR
            facts |= {"state": state, "waiting": outcome.waiting}
        status, journal = Status.model_validate(facts), self._journal
        return Position(status=status, lines=len(journal), room=journal.room)

    @workflow.query
    def read(self, log: str, start: int, end: int, skip: int) -> bytes:
        """A page of the lines from `start` to `end`, after `skip` bytes."""
        lines = self._journal if log == "journal" else self._link.events
        return lines.page(start, end, skip, PIECE_BYTES)


async def _outcome_of(run: Run) -> Outcome:
    try:
        async for _ in converse(run):
            pass
    except Cancelled:
        return Outcome(summary=run.summary, error=Fault.of(RunCancelled("The run was cancelled.")))
    except AgentLoopError as error:
        calls = error.calls if isinstance(error, ApprovalRequired) else ()
        waiting = {call.id: call.tool_name for call in calls}
        return Outcome(summary=run.summary, error=Fault.of(error), waiting=waiting)
    try:
        _ = run.result and run.result.output
    except OutputInvalid as error:
        return Outcome(summary=run.summary, no_output=Fault.of(error))
    return Outcome(summary=run.summary)
