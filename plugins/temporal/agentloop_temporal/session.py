"""A run on the worker that has taken it: each step, carried out by the agent's own runtime.

A session is only a cache. Another worker can make it again from the workflow's journal.
"""

import asyncio
import logging
import math
import time
import uuid
from contextlib import aclosing, suppress
from copy import copy
from typing import Any, Unpack, cast

from pydantic_core import to_json, to_jsonable_python
from temporalio.common import RawValue

from agentloop import Agent, events
from agentloop.agent import RunOptions
from agentloop.errors import OutputInvalid, ProviderError, StoreError, ToolError
from agentloop.hooks import BeforePrompt, PrepareRequest
from agentloop.loop import Plan, RequestBuilder, ToolJob, offer_of
from agentloop.provider import ModelRequest, ModelResponse, Usage
from agentloop.summary import ConversationStatus, ConversationSummary
from agentloop.tools import CheckedCall, result_of_error
from agentloop.transcript import Message, ToolCallPart, ToolResultPart, Transcript
from agentloop_temporal import logs
from agentloop_temporal.faults import Fault, fault_of
from agentloop_temporal.questions import read_question, write_value
from agentloop_temporal.records import Position
from agentloop_temporal.reports import Reporter, confirm
from agentloop_temporal.steps import (
    AttemptNote,
    AttemptUsage,
    Conversion,
    Delta,
    Findings,
    PlanFacts,
    Step,
    StepResult,
    ToolFacts,
)
from agentloop_temporal.transfer import Handle, missing_lines, patiently, read_input, unpack

logger = logging.getLogger("agentloop.temporal")

TOO_LARGE = (
    "The tool ran, but its result of {:,} bytes was dropped: this conversation has room for {:,}. "
    "Ask for less at a time."
)


class Session:
    """The transcript, runtime and hooks of one run.

    Args:
        agent: The one that the conversation began with.
        output_type: Of the answer.
        heard: How many events the hooks of other workers have had.
        **options: For the run.
    """

    def __init__(
        self, agent: Agent, output_type: Any, heard: int, **options: Unpack[RunOptions]
    ) -> None:
        self.id, self.used, self._heard = uuid.uuid4().hex, time.monotonic(), heard
        agent = copy(agent)
        agent.store = self.reporter = Reporter(self.id)
        self._transcript = Transcript()
        self.run, self._runtime = agent.begin_run(
            self._transcript, output_type=output_type, **options
        )
        output = self.run.output
        self._requests = RequestBuilder(self._transcript, output.schema if output else None)
        self._journal: list[str] = []
        self._active_agent: str | None = None
        self._plan: Plan | None = None
        self._request: ModelRequest | None = None  # as the hooks have prepared it
        self._is_sent = False
        self._checked: dict[str, CheckedCall] = {}
        self._jobs: set[ToolJob] = set()
        self._turn = asyncio.Lock()  # steps arrive side by side, and the logs are read in order

    def touch(self) -> None:
        """Note that the session is still in use."""
        self.used = time.monotonic()

    async def open(self) -> None:
        """Take hold of the transcript, which is empty until `read_journal`."""
        self._runtime.hold()
        await self._runtime.open()

    async def close(self) -> None:
        """Stop any call that is still at work, and let go of the transcript."""
        run, self.reporter.source = self.run, None
        for job in self._jobs:
            job.cancel()

        def summarise(failure: StoreError | None) -> ConversationSummary:
            return ConversationSummary(**vars(run.context), status=ConversationStatus.CANCELLED)

        with suppress(StoreError):  # a report that was under way is of no use now
            await self._runtime.close(summarise, patient=False)

    async def read_journal(self, delta: Delta, source: Handle) -> None:
        """Bring the transcript up to date."""
        async with self._turn:
            lines = await missing_lines(source, "journal", len(self._journal), delta)
            entries = list(logs.entries_in(lines, except_from=self.id))
            for entry in entries:
                self.reporter.leave_out(entry)
                self._runtime.record(entry)
            self._journal += lines
            for message in (entry for entry in entries if isinstance(entry, Message)):
                for call in message.tool_calls:  # so that no sub-agent takes their ids
                    self._runtime.claim_call_id(call.id)

    async def catch_up(self, step: Step, source: Handle) -> None:
        """Take in what has happened since the last step, and tell the watching hooks."""
        self.touch()
        self.reporter.source = source
        self._runtime.set_deadline(_deadline(step.run_seconds))
        await self.read_journal(step.journal, source)
        async with self._turn:
            for line in await missing_lines(source, "events", self._heard, step.events):
                self._heard += 1
                await self._runtime.notify([logs.read_event(line)])

    async def settle(self) -> None:
        """Report all that a step has recorded, before its result."""
        await self._runtime.save()
        await self.reporter.send()

    # Plans and findings

    async def turn_to(self, agent: str | None) -> Findings:
        """Act for the agent of this name, and review the end of the transcript for it."""
        self._active_agent, self._plan = agent, None
        await self._current_plan()
        return await self._review(self._transcript)

    async def _current_plan(self) -> Plan:
        self._plan = await self._runtime.plan(self._active_agent)
        return self._plan

    async def plan_facts(self) -> PlanFacts:
        """The plan as it is now, since a step can switch a tool on or off."""
        hooks = tuple(self._runtime.hook_names)
        if self._plan is None:  # making it has failed, and that ends the run
            return PlanFacts(hooks=hooks)
        tools, template, options, switched_off = await self._current_plan()
        return PlanFacts(
            hooks=hooks,
            tools={
                name: ToolFacts(**{fact: getattr(tool, fact) for fact in ToolFacts.model_fields})
                for name, tool in tools.items()
            },
            max_tokens=template.max_tokens,
            tool_choice=template.tool_choice,
            options=options,
            switched_off=tuple(sorted(switched_off or ())),
        )

    async def _review(self, transcript: Transcript) -> Findings:
        self._checked.clear()
        pending, answer = transcript.pending_tool_calls(), None
        calls = {logs.fingerprint(call): await self._finding(call) for call in pending}
        last = transcript.messages[-1] if transcript.messages else None
        if self.run.output and last and last.role == "assistant" and not pending:
            try:
                self.run.output.parse(last)
            except OutputInvalid as problem:
                answer = str(problem)
        return Findings(calls=calls, answer=answer)

    async def _finding(self, call: ToolCallPart) -> Conversion | str:
        try:
            given, complete, _ = await self._check(call)
        except Exception as error:
            return result_of_error(call, error).content
        # Compared as JSON, since Python finds 1, 1.0 and True equal.
        written, converted, whole = (to_json(each.arguments) for each in (call, given, complete))
        return Conversion(
            given=None if converted == written else given.arguments,
            complete=None if whole == converted else complete.arguments,
        )

    async def _check(self, call: ToolCallPart) -> CheckedCall:
        """A call is converted once, so that its tool gets the very values that the guards saw."""
        if call.tool_name not in (await self._current_plan()).tools:
            raise ToolError("This tool has just been withdrawn.")
        key = f"{call.id} {logs.fingerprint(call)}"
        if key not in self._checked:
            self._checked[key] = await self._runtime.check_call(call)
        return self._checked[key]

    # The steps

    async def notify(self, step: Step, source: Handle) -> StepResult:
        """Nothing beyond catching up."""
        return StepResult()

    finish = notify

    async def carry(self, step: Step, source: Handle) -> StepResult:
        """Give the journal to a new execution, whose event log starts afresh."""
        if (lines := step.task.lines) is None:
            position = await patiently(
                source, lambda: source.query("position", result_type=RawValue)
            )
            lines = unpack(Position, position).lines
        await self.read_journal(Delta(end=lines), source)
        self._heard, self.reporter.source = 0, None
        return StepResult(journal=tuple(self._journal))

    async def plan(self, step: Step, source: Handle) -> StepResult:
        """Turn to another agent."""
        return StepResult(findings=await self.turn_to(step.task.agent))

    async def check_call(self, step: Step, source: Handle) -> StepResult:
        """Check a call that no findings have covered, such as an edited one."""
        call = ToolCallPart.model_validate(await read_input(source, step.task.input))
        found = {logs.fingerprint(call): await self._finding(call)}
        return StepResult(findings=Findings(calls=found))

    async def tool_output(self, step: Step, source: Handle) -> StepResult:
        """Give the value of the tool that ended the run, as plain data."""
        result = ToolResultPart.model_validate(await read_input(source, step.task.input))
        return StepResult(answer=to_jsonable_python(self._runtime.value_of(result), by_alias=True))

    async def decide(self, hook: str, step: Step, source: Handle) -> StepResult:
        """Put any question to the deciding hooks."""
        if hook == PrepareRequest.hook:
            self._request = None
        kept = {"request": lambda: self._request or self._draft(), "output": self._output}
        question = read_question(hook, await read_input(source, step.task.input), kept)
        answer = await self._runtime.decide(question)
        if isinstance(answer, ModelRequest):
            self._request, self._is_sent = answer, False
        if isinstance(question, BeforePrompt) and answer != question.message:
            logger.warning(
                "A guard changed or denied a prompt that is already in Temporal's history. To keep "
                "such text out of it, give the guard to Conversations(guards=[...])."
            )
        return StepResult(answer=write_value(answer))

    def _draft(self) -> ModelRequest:
        return self._requests.build(cast(Plan, self._plan))

    def _output(self) -> Any:
        return self.run.output.parse(self._transcript.messages[-1]) if self.run.output else None

    async def model(self, step: Step, source: Handle) -> StepResult:
        """Call the model, with the request that the hooks have prepared here or prepare now."""
        plan, runtime = await self._current_plan(), self._runtime
        if self._request is None or self._is_sent:
            self._request = await runtime.decide(PrepareRequest(self._draft()))
        request, self._is_sent = self._request, True
        await self.settle()
        await runtime.notify([events.RequestPrepared(request)])
        outcome = await self._ask(request, source, step.task.attempts_key)
        if isinstance(outcome, StepResult):
            return outcome
        ending = Transcript(messages=self._transcript.messages[-1:])
        ending.apply(outcome.to_message())
        return StepResult(
            response=outcome,
            offer=offer_of(request, outcome, plan, self._transcript.agent),
            findings=await self._review(ending),
            estimate=self._priced(outcome.provider, outcome.model, outcome.usage).estimate,
        )

    async def _ask(
        self, request: ModelRequest, source: Handle, key: str
    ) -> ModelResponse | StepResult:
        """The response, or the failure. No retry begins before the workflow has allowed it."""
        used, response = None, None
        try:
            async with aclosing(self._runtime.ask(request)) as steps:
                async for step in steps:
                    if isinstance(step, ModelResponse):
                        response = step
                    elif isinstance(step, events.UsageReported):
                        used = self._priced(step.provider, step.model, step.usage)
                    elif isinstance(step, events.RetryScheduled):
                        failed = step.attempt, Fault.of(step.error)
                        used, ended = None, self._used_by(step.error) or used
                        await _post(source, key, AttemptNote(failed=failed, used=ended))
                    elif isinstance(step, events.AttemptStarted):
                        await _post(source, key, AttemptNote())
                        await confirm(source, key)
            if response is None:
                raise ProviderError("The client gave no response.")
        except Exception as error:
            return StepResult(error=fault_of(error), used=self._used_by(error) or used)
        return response

    def _used_by(self, error: Exception) -> AttemptUsage | None:
        if not (isinstance(error, ProviderError) and error.usage):
            return None
        return self._priced(error.provider or "", error.model or "", error.usage)

    def _priced(self, provider: str, model: str, usage: Usage) -> AttemptUsage:
        cost = self._runtime.estimate_cost(provider, model, usage) if usage.total_tokens else None
        return AttemptUsage(provider=provider, model=model, usage=usage, estimate=cost)

    async def tool(self, step: Step, source: Handle) -> StepResult:
        """Run a call. There is no result if the workflow has given up on it, or is about to."""
        transcript, call_id = self._transcript, step.task.call_id
        call = next((each for each in transcript.pending_tool_calls() if each.id == call_id), None)
        if call is None:
            return StepResult()
        if (state := transcript.call_states.get(call_id)) and state.edited:
            call = call.with_arguments(state.arguments or {})
        try:
            checked = await self._check(call)
        except Exception as error:
            return StepResult(result=(result_of_error(call, error), 0.0))
        if (outcome := await self._run_tool(checked, _deadline(step.seconds))) is None:
            return StepResult()
        result, seconds = outcome
        if result is None:
            return StepResult(paused=True)
        if (size := len(to_json(result))) > (room := max(step.task.room, 1_000)):
            logger.error("The result of %s takes %d bytes, and was dropped.", call.tool_name, size)
            result = ToolResultPart.failure(call, TOO_LARGE.format(size, room))
        return StepResult(result=(result, seconds))

    async def _run_tool(
        self, checked: CheckedCall, deadline: float
    ) -> tuple[ToolResultPart | None, float] | None:
        """After a timeout, this returns None once the tool has really ended."""
        job = self._runtime.start_tool(checked, deadline)
        self._jobs.add(job)
        try:
            await self._runtime.wait([job], deadline)
        finally:
            self._jobs.discard(job)
            in_time = job.done
            never_began = not in_time and job.cancel()
        if in_time:
            return job.result()
        if not never_began:
            await self._runtime.wait([job], self._runtime.deadline)
        return None


def _deadline(seconds: float | None) -> float:
    return math.inf if seconds is None else time.monotonic() + seconds


async def _post(source: Handle, key: str, note: AttemptNote) -> None:
    await source.signal("piece", args=[key, to_json(note) + b"\n"])
