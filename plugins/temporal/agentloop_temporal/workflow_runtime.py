"""The loop's `Runtime` in workflow code. `agentloop.loop.Runtime` says what each method does.

No code of the user's runs here, so no change to an agent, its tools or its hooks can break a
replay: all that the loop knows of them came from a worker, and is in the history.
"""

# ruff: noqa: D102
import asyncio
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar, cast

from pydantic_core import to_json
from temporalio import workflow

from agentloop import events
from agentloop.client import Steps
from agentloop.decisions import Decision, Deny
from agentloop.errors import AgentLoopError, ConversationBusy, OutputInvalid, StoreError, ToolError
from agentloop.hooks import WATCHERS, BeforePrompt, PrepareRequest, Question
from agentloop.loop import Cancelled, Ledger, Plan, Run, Tally, ToolJob, ToolTraits, admitted
from agentloop.provider import ModelRequest, OutputSchema, Usage
from agentloop.summary import ConversationSummary
from agentloop.tools import CheckedCall, OutputSpec
from agentloop.transcript import (
    BudgetStart,
    Entry,
    Message,
    Offer,
    Queued,
    SubAgentEntry,
    ToolCallPart,
    ToolResultPart,
)
from agentloop_temporal import logs
from agentloop_temporal.dispatch import MAX_TRIES, Dispatcher
from agentloop_temporal.faults import Fault
from agentloop_temporal.jobs import ModelCall, ToolCall
from agentloop_temporal.questions import read_value, write_question
from agentloop_temporal.records import Report
from agentloop_temporal.state import ConversationState
from agentloop_temporal.steps import Conversion, Findings, StepResult, Task
from agentloop_temporal.timing import WorkflowClock

Answer = TypeVar("Answer")

NOT_ASSIGNED = "This worker no longer has the run."


class Suspended(BaseException):
    """Stops the loop between two turns, so that a new execution can go on with its run."""


class WorkflowRuntime:
    """One run's surroundings, in one workflow execution.

    Args:
        state: The conversation's.
        dispatcher: To a worker that has taken the run.
        crowded: Tells whether the history has grown long enough to continue as new, given whether
            this is a good moment.

    Attributes:
        refusal: Why the worker cannot make the run.
    """

    run: Run
    refusal: Fault | None = None

    def __init__(
        self, state: ConversationState, dispatcher: Dispatcher, crowded: Callable[[bool], bool]
    ) -> None:
        self._state, self._dispatcher, self._crowded = state, dispatcher, crowded
        self._clock = WorkflowClock(dispatcher, lambda: state.cancelled)
        self._model_call = ModelCall(dispatcher, self._clock)
        self._call_ids = state.transcript.call_ids()
        self._steering: asyncio.Task[None] | None = None
        self._failure: AgentLoopError | None = None
        self._has_ended = False
        self._unspoken: set[type] = {events.RequestPrepared}  # a worker announces this itself

    def begin(
        self, schema: OutputSchema | None, decisions: Mapping[str, Decision], tally: Tally | None
    ) -> Run:
        """Make the run: a new one, or with its `tally` the rest of one that was suspended."""
        assignment, transcript = self._dispatcher.assignment, self._state.transcript
        if tally:
            self._unspoken.add(events.ConversationStarted)
        else:
            tally = Tally(self.now(), assignment.summary_options)
            tally.first_charge = len(transcript.charges)
        self.run = Run(
            self,
            assignment.context,
            transcript,
            Ledger(transcript, assignment.spend_limit),
            tally,
            output=OutputSpec(schema, self._check_answer) if schema else None,
            decisions=decisions,
        )
        self._clock.start(tally.began + (assignment.context.deadline_seconds or math.inf))
        return self.run

    @property
    def deadline(self) -> float:
        return self._dispatcher.deadline

    def now(self) -> float:
        return self._clock.now()

    def new_id(self) -> str:
        return workflow.uuid4().hex

    def claim_call_id(self, call_id: str) -> bool:
        is_new = call_id not in self._call_ids
        self._call_ids.add(call_id)
        return is_new

    def check(self) -> None:
        self._clock.check()
        if self._failure:
            raise self._failure

    async def _step(self, kind: str, task: Task) -> StepResult:
        """Take a step that may be repeated if its worker is lost."""
        job = self._dispatcher.start(kind, task, tries=MAX_TRIES)
        try:
            await self._clock.until(lambda: job.done)
        finally:
            job.cancel()
        self.run.check_time()
        try:
            return job.checked()
        except AgentLoopError as error:
            self._failure = error  # or the loop would take it for a fault of the call under review
            raise

    # Opening, recording and closing

    def hold(self) -> None:
        """A workflow makes one run at a time."""

    async def open(self) -> None:
        """Take in what the order brought. A prompt gets into the journal as the guards leave it."""
        state, has_replies = self._state, False
        while state.unguarded:
            entry = state.unguarded[0]
            if isinstance(entry, Queued):
                self.record(Queued(message=await self._guard_next(entry.message)))
            elif not (isinstance(entry, Message) and entry.written_by_user):
                self.record(entry)
                has_replies = True
            elif not state.transcript.has_message(entry.id):
                self._add_prompt(await self._guard_next(entry))
            state.unguarded.popleft()
        if has_replies:
            self._call_ids |= state.transcript.call_ids()
            await self._turn_to(self._dispatcher.active_agent)

    async def _guard_next(self, message: Message) -> Message:
        """A denied prompt is dropped, unless the model has answered it."""
        verdict = await self._ask_hooks(BeforePrompt(message))
        later = [each for each in self._state.unguarded if isinstance(each, Message)]
        if isinstance(verdict, Deny) and all(each.role == "user" for each in later):
            self._state.unguarded.popleft()
        return admitted(verdict)

    def _add_prompt(self, prompt: Message) -> None:
        transcript = self._state.transcript
        for entry in (*transcript.closing_entries(), prompt):
            self.record(entry)
        if transcript.budget_start < len(transcript.charges):
            self.record(BudgetStart())

    async def ready(self) -> None:
        if self.refusal:
            raise self.refusal.error()
        self._steering = asyncio.create_task(self._take_messages())

    def record(self, entry: Entry) -> None:
        """The loop has not seen the request that was sent, so the worker's offer replaces its."""
        if isinstance(entry, Offer):
            return
        offer = self._model_call.offer
        if isinstance(entry, Message) and offer and offer != self._state.transcript.offer:
            self._state.record(offer)
        self._state.record(entry)

    def take_report(self, report: Report) -> None:
        """Record what a worker has. Raises if it must not go on, as when it was taken for lost."""
        if self._has_ended or not self._dispatcher.is_assigned(report.session):
            raise ConversationBusy(NOT_ASSIGNED)
        logs.check_room(self._state.journal.room, len(line := to_json(report)))
        self._state.journal.append(line)
        for entry in report.entries:
            self._state.transcript.apply(entry)
            while isinstance(entry, SubAgentEntry):
                entry = entry.entry
            if isinstance(entry, Message):
                self._call_ids.update(call.id for call in entry.tool_calls)

    async def save(self) -> None:
        """Temporal starts no activity before the decision to do so is in the history."""

    async def _take_messages(self) -> None:
        """Guard each message that is sent to the run, and put it in the inbox."""
        state = self._state
        while True:
            await workflow.wait_condition(lambda: bool(state.sent))
            (key, message), refusal = state.sent[0], None
            try:
                if not state.transcript.has_message(message.id):
                    message = Message.from_prompt(message, id=message.id or key)
                    verdict = await self._ask_hooks(BeforePrompt(message))
                    self.record(Queued(message=admitted(verdict)))
            except Cancelled:
                return
            except AgentLoopError as error:
                refusal = Fault.of(error)
            state.sent.popleft()
            state.receipts[key] = refusal

    async def close_inbox(self) -> bool:
        await self._clock.until(lambda: not self._state.sent)
        return not self._state.transcript.inbox

    async def close(
        self, summarise: Callable[[StoreError | None], ConversationSummary], patient: bool
    ) -> None:
        """The workflow writes the outcome."""
        self._has_ended = True
        if self._steering:
            self._steering.cancel()
        self._clock.stop()

    # Hooks and plans

    async def notify(self, news: Sequence[events.Event]) -> None:
        """Queue the events. They travel with the next step, or alone if the loop waits first."""
        for event in news:
            watched = WATCHERS.get(type(event)) in self.hook_names
            if watched and type(event) not in self._unspoken:
                self._dispatcher.events.append(logs.write_event(event))

    async def show(self, delta: events.Delta | events.PartialOutput) -> None:
        """A conversation on Temporal has no reader."""

    async def plan(self, agent: str | None) -> Plan:
        if agent != self._dispatcher.active_agent:
            await self._turn_to(agent)
        facts = self._dispatcher.assignment.plan
        template = ModelRequest(
            messages=(), max_tokens=facts.max_tokens, tool_choice=facts.tool_choice
        )
        off = None if facts.switched_off is None else frozenset(facts.switched_off)
        return Plan(cast(Mapping[str, ToolTraits], facts.tools), template, facts.options, off)

    async def _turn_to(self, agent: str | None) -> None:
        self._dispatcher.active_agent = agent
        result = await self._step("plan", Task(agent=agent))
        self._dispatcher.findings = result.findings or Findings()

    @property
    def hook_names(self) -> Collection[str]:
        return self._dispatcher.assignment.plan.hooks

    async def decide(self, question: Question[Answer]) -> Answer:
        if question.hook == BeforePrompt.hook:  # all that is in the transcript has passed already
            return await question.ask([])
        if isinstance(question, PrepareRequest):
            if self._should_suspend(question.request):
                # Stopping the loop for continue-as-new is not the end of the run.
                self._unspoken.add(events.ConversationEnded)
                raise Suspended
            logs.check_room(self._state.journal.room)
        return await self._ask_hooks(question)

    def _should_suspend(self, request: ModelRequest) -> bool:
        """A new execution would not know that a call which timed out is still at work."""
        return self._crowded(all(job.done for job in self.run.lingering))

    async def _ask_hooks(self, question: Question[Answer]) -> Answer:
        if question.hook not in self.hook_names:
            return await question.ask([])
        task = Task(input=self._dispatcher.input(write_question(question)))
        return cast(Answer, self._answer_in(await self._step(question.hook, task), question))

    def _answer_in(self, result: StepResult, question: Question[Any]) -> Any:
        return read_value(result.answer, getattr(question, "request", None))

    # Model calls

    def ask(self, request: ModelRequest) -> Steps:
        self._model_call = ModelCall(self._dispatcher, self._clock)
        return cast(Steps, self._model_call)

    def estimate_cost(self, provider: str, model: str, usage: Usage) -> float | None:
        return self._model_call.estimate

    def _check_answer(self, text: str, context: object) -> None:
        if (problem := self._dispatcher.findings.answer) is not None:
            raise OutputInvalid(problem)

    # Tool calls

    async def check_call(self, call: ToolCallPart) -> CheckedCall:
        found = self._dispatcher.findings.calls.get(logs.fingerprint(call))
        if found is None:
            found = await self._check_on_worker(call)
        if isinstance(found, str):
            raise ToolError(found)
        given = call if found.given is None else call.with_arguments(found.given)
        complete = given if found.complete is None else call.with_arguments(found.complete)
        return CheckedCall(given, complete, {})

    async def _check_on_worker(self, call: ToolCallPart) -> Conversion | str:
        result = await self._step("check_call", Task(input=self._dispatcher.input(call)))
        (found,) = cast(Findings, result.findings).calls.values()
        return found

    def start_tool(self, checked: CheckedCall, deadline: float) -> ToolJob:
        call, plan = checked.call, self._dispatcher.assignment.plan
        sharing = min(len(self._state.transcript.pending_tool_calls()), plan.options.parallel_tools)
        room = (self._state.journal.room - logs.ROOM_FOR_A_REPLY_BYTES) // sharing
        tool = plan.tools.get(call.tool_name)
        tries = MAX_TRIES if tool and tool.resumable else 1
        task = Task(call_id=call.id, room=room)
        job = self._dispatcher.start("tool", task, tries=tries, deadline=deadline)
        return ToolCall(job, call, self._clock, self._timeout_at(deadline))

    def _timeout_at(self, deadline: float) -> float:
        return deadline if deadline < self.deadline else math.inf

    async def wait(self, jobs: Collection[ToolJob], deadline: float) -> None:
        await self._clock.until(lambda: any(job.done for job in jobs), deadline)

    def value_of(self, result: ToolResultPart) -> ToolResultPart:
        """The result stands in for its value, which the workflow fetches once the run has ended."""
        return result
