"""A conversation as a workflow: one run of the core's loop for each order, until it is closed.

Between runs, and so while approval waits, it has no activity, timer or worker.
"""

import asyncio
from collections.abc import Mapping
from datetime import timedelta

from pydantic_core import to_json
from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from agentloop.decisions import Decision, check_decisions
from agentloop.errors import (
    AgentLoopError,
    ApprovalRequired,
    ConfigurationError,
    ConversationBusy,
    OutputInvalid,
)
from agentloop.loop import Run, Tally, converse, spending_of
from agentloop.summary import ConversationStatus
from agentloop.transcript import ToolResultPart
from agentloop_temporal import logs, version_1
from agentloop_temporal.dispatch import MAX_TRIES, Dispatcher
from agentloop_temporal.faults import Fault
from agentloop_temporal.records import (
    Handover,
    Order,
    Outcome,
    Position,
    Receipt,
    Report,
    RunCounts,
    Start,
    Status,
    Suspension,
    ToolOutput,
    Version1Suspension,
)
from agentloop_temporal.state import ConversationState
from agentloop_temporal.steps import VERSION, Task
from agentloop_temporal.transfer import PIECE_BYTES, Pieces, pack, unpack
from agentloop_temporal.workflow_runtime import NOT_ASSIGNED, Suspended, WorkflowRuntime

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
        self._config, self._handover = begun.config, (handover := begun.handover)
        self._state, self._pieces = ConversationState(), Pieces()
        if handover:
            self._state.receipts, self._state.cancelled = {**handover.receipts}, handover.cancelled
        self._dispatcher = Dispatcher(self._config, self._state.journal, self._pieces)
        self._closing = bool(handover and handover.position.status.closed)
        self._order: Order | None = None
        self._runtime: WorkflowRuntime | None = None
        self._outcome: Outcome | None = None  # None while a run is under way
        self._report_receipts: dict[str, Fault | None] = {}
        self._moving = False
        self._carried_bytes = 0

    @workflow.run
    async def serve(self, start: RawValue, order: RawValue) -> None:
        """Serve orders. If Temporal cancels the workflow, its run still ends in a summary."""
        serving = asyncio.create_task(self._serve(order))
        try:
            await asyncio.shield(serving)
        except asyncio.CancelledError:
            self._state.cancelled = self._closing = True
            await serving
            if not self._moving:
                raise
        if self._moving:
            handover = Handover(
                version=VERSION,
                run_id=workflow.info().run_id,
                assignment=self._dispatcher.assignment,
                active_agent=self._dispatcher.active_agent,
                position=self._position(),
                cancelled=self._state.cancelled,
                receipts=dict(list(self._state.receipts.items())[-RECEIPTS_CARRIED:]),
            )
            start = pack(Start(config=self._config, handover=handover))
            workflow.continue_as_new(args=[start, pack(Order(version=VERSION))])

    async def _serve(self, first: RawValue) -> None:
        if self._handover:
            await self._converse(tally=await self._take_over(self._handover))
        else:
            self._order = await self._receive(first)
        while not self._moving:
            await workflow.wait_condition(lambda: self._order is not None or self._finished)
            if self._order is None:
                break
            order, self._order = self._order, None
            await self._begin(order if order.version > 1 else version_1.upgraded_order(order))
        self._state.sent.clear()  # their senders find no receipt, and try again

    @property
    def _finished(self) -> bool:
        """Closing leaves a conversation open for the decisions that it waits for."""
        waiting = self._outcome is not None and self._outcome.waiting
        return self._closing and (self._state.cancelled or not waiting)

    async def _receive(self, packed: RawValue) -> Order:
        try:
            await workflow.wait_condition(lambda: self._pieces.has(packed), timeout=UPLOAD_TIMEOUT)
        except TimeoutError:
            raise ApplicationError("The client stopped while it sent the prompt.") from None
        return self._pieces.take(Order, packed)

    async def _begin(self, order: Order) -> None:
        state = self._state
        for entry in order.entries:
            state.record(entry)
        if order.version == 1 and order.entries:
            for pause in state.transcript.version_1_pauses():
                state.record(pause)
        state.unguarded += order.unguarded
        self._dispatcher = dispatcher = Dispatcher(self._config, state.journal, self._pieces)
        dispatcher.active_agent = state.transcript.agent
        if order.decisions:
            dispatcher.decisions = dispatcher.input(Order(decisions=order.decisions))
        joined = await dispatcher.join()
        is_old = joined.spent is not None
        if order.prompt and not (is_old and joined.error):  # version 1 dropped it then
            state.unguarded.append(order.prompt)
        if joined.assignment:
            await self._converse(decisions=order.loop_decisions(), refusal=joined.error)
        else:
            waiting = {} if is_old else self._waiting()
            self._end(Outcome(summary=None, error=joined.error, waiting=waiting))

    def _waiting(self) -> dict[str, str]:
        return {call.id: call.tool_name for call in self._state.transcript.waiting_calls()}

    async def _converse(
        self,
        *,
        decisions: Mapping[str, Decision] | None = None,
        refusal: Fault | None = None,
        tally: Tally | None = None,
    ) -> None:
        dispatcher = self._dispatcher
        kind = version_1.Version1Runtime if dispatcher.assignment.version == 1 else WorkflowRuntime
        self._runtime = runtime = kind(self._state, dispatcher, self._crowded)
        runtime.refusal = refusal
        run = runtime.begin(self._config.output, decisions or {}, tally)
        try:
            outcome = await self._outcome_of(run)
        except Suspended:
            self._state.journal.append(to_json(Suspension(counts=RunCounts.of(run.tally))))
            await dispatcher.start("notify", Task(), tries=1).task  # the worker now has every line
            self._moving = True
        else:
            await dispatcher.finish()
            self._end(outcome)

    async def _outcome_of(self, run: Run) -> Outcome:
        try:
            result = await converse(run)
        except AgentLoopError as error:
            # In version 1, any other error made a conversation forget that calls wait.
            remembers = self._dispatcher.assignment.version > 1
            waiting = self._waiting() if remembers or isinstance(error, ApprovalRequired) else {}
            return Outcome(summary=run.summary, error=Fault.of(error), waiting=waiting)
        try:
            output = result.output
        except OutputInvalid as error:
            return Outcome(summary=run.summary, no_output=Fault.of(error))
        if isinstance(output, ToolResultPart):
            return Outcome(summary=run.summary, tool_output=await self._tool_output(output))
        return Outcome(summary=run.summary)

    async def _tool_output(self, result: ToolResultPart) -> ToolOutput:
        task = Task(input=self._dispatcher.input(result))
        job = self._dispatcher.start("tool_output", task, tries=MAX_TRIES)
        await job.task
        value = job.result.answer if job.result and not job.result.error else result.content
        return ToolOutput(text=result.content, value=value)

    def _end(self, outcome: Outcome) -> None:
        state = self._state
        self._outcome = outcome = outcome.model_copy(update={"unguarded": tuple(state.unguarded)})
        state.journal.append(to_json(outcome))
        if state.sent and not self._finished:  # it came too late for that run, and begins the next
            key, message = state.sent.popleft()
            self._accept(key, Order(version=VERSION, prompt=message))

    def _crowded(self, is_convenient: bool) -> bool:
        """A move copies the journal, so it waits until the history has doubled: copies then add up
        to no more than what was new. Temporal's limits come first."""
        info = workflow.info()
        events = info.get_current_history_length()
        growth = info.get_current_history_size() - self._carried_bytes
        worthwhile = is_convenient and events >= MIN_EVENTS and growth >= self._carried_bytes
        return worthwhile or events >= MAX_EVENTS or growth >= MAX_GROWTH_BYTES

    async def _take_over(self, handover: Handover) -> Tally:
        """Fetch the journal from the run's worker, or through another from the last execution."""
        dispatcher, state = self._dispatcher, self._state
        dispatcher.assignment, dispatcher.source = handover.assignment, handover.run_id
        dispatcher.active_agent = handover.active_agent
        # On replay, an execution of version 1 writes more lines than it had counted.
        task = Task(lines=handover.position.lines if handover.version > 1 else None)
        job = dispatcher.start("carry", task, tries=MAX_TRIES)
        await job.task
        try:
            lines = job.checked().journal
        except AgentLoopError as error:
            raise ApplicationError(f"The conversation could not be carried on: {error}") from None
        for line in lines:
            state.journal.append(line.encode())
        for entry in logs.entries_in(lines):
            state.transcript.apply(entry)
        dispatcher.source, dispatcher.journal_sent = workflow.info().run_id, len(lines)
        self._carried_bytes = workflow.info().get_current_history_size()
        suspension = logs.read_line(lines[-1])
        if isinstance(suspension, Version1Suspension):
            suspension = version_1.upgraded_suspension(suspension, state, handover.assignment)
        assert isinstance(suspension, Suspension)  # noqa: S101
        return suspension.counts.tally(handover.assignment.summary_options)

    @workflow.signal
    def piece(self, key: str, content: bytes) -> None:
        """Receive part of a long value, or a note from a model call."""
        self._pieces.setdefault(key, bytearray()).extend(content)

    @workflow.signal
    def cancel(self) -> None:
        """Stop the run that is under way."""
        self._state.cancelled = True

    @workflow.signal
    def close(self) -> None:
        """Take no more messages, and end once nothing runs or waits."""
        self._closing = True

    @workflow.signal
    def report(self, key: str, packed: RawValue) -> None:
        """Record a worker's entries, or leave the reason why not for `confirmation`."""
        if self._runtime and self._pieces.has(packed):
            try:
                self._runtime.take_report(self._pieces.take(Report, packed))
                self._report_receipts[key] = None
            except AgentLoopError as refusal:
                self._report_receipts[key] = Fault.of(refusal)

    @workflow.query
    def confirmation(self, key: str) -> RawValue:
        """Whether a worker may go on, after its report or with its model call of this key."""
        if key == self._dispatcher.attempts_key:
            return pack(Receipt())
        refusal = self._report_receipts.get(key, Fault.of(ConversationBusy(NOT_ASSIGNED)))
        return pack(Receipt(error=refusal))

    # Not an update: on replay, temporalio 1.38 can accept one twice, and the workflow then hangs.
    @workflow.signal
    def order(self, key: str, packed: RawValue) -> None:
        """Begin the next run or steer this one, or leave the reason why not in a receipt."""
        if not self._pieces.has(packed):  # some of it went to an earlier execution
            return
        order = self._pieces.take(Order, packed)
        try:
            self._check(order)
        except AgentLoopError as refusal:
            self._state.receipts[key] = Fault.of(refusal)
            return
        if order.prompt and self._outcome is None:
            self._state.sent.append((key, order.prompt))
        else:
            self._accept(key, order)

    def _check(self, order: Order) -> None:
        same_deps = order.deps_key in (None, self._config.deps_key)
        if self._outcome is None and not (order.version > 1 and order.prompt and same_deps):
            raise ConversationBusy(BUSY)
        if self._finished or (self._closing and order.prompt):
            raise ConfigurationError(CLOSED)
        # The loop would refuse these too, but by ending a run, in place of the one that waits.
        check_decisions(order.loop_decisions(), self._state.transcript)

    def _accept(self, key: str, order: Order) -> None:
        self._order, self._outcome, self._runtime = order, None, None
        self._state.cancelled, self._state.receipts[key] = False, None
        if order.deps_key is not None:
            self._config = self._config.model_copy(update={"deps_key": order.deps_key})

    @workflow.query
    def receipt(self, key: str) -> RawValue:
        """Whether an order was refused, and why."""
        if key in self._state.receipts:
            return pack(Receipt(error=self._state.receipts[key]))
        return pack(Receipt(state="pending" if key in dict(self._state.sent) else "unknown"))

    @workflow.query
    def position(self) -> RawValue:
        """The status, and how much there is to read."""
        return pack(self._position())

    def _position(self) -> Position:
        outcome, journal = self._outcome, self._state.journal
        if self._handover and not journal:
            return self._handover.position
        facts: dict[str, object] = {"state": "running", "closed": self._closing}
        if self._runtime:
            tally = self._runtime.run.tally
            facts |= {"iterations": tally.iterations, "tool_calls": tally.tool_calls}
            facts["spent"] = spending_of(self._state.transcript.charges[tally.first_charge :])
        if outcome:
            state = outcome.summary.status if outcome.summary else ConversationStatus.ERROR
            facts |= {"state": state, "waiting": outcome.waiting}
        status, deps_key = Status.model_validate(facts), self._config.deps_key
        return Position(status=status, lines=len(journal), room=journal.room, deps_key=deps_key)

    @workflow.query
    def read(self, log: str, start: int, end: int, skip: int) -> bytes:
        """A page of the lines from `start` to `end`, after `skip` bytes."""
        dispatcher = self._dispatcher
        known = {"journal": dispatcher.journal, "events": dispatcher.events}
        return known.get(log, dispatcher.inputs).page(start, end, skip, PIECE_BYTES)
