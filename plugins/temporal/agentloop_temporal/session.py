"""A run on the worker that has taken it: each step, carried out by the core's `LocalRuntime`.

A session is only a cache. Another worker can make it again from the workflow's journal.
"""

import asyncio
import logging
import math
import time
from contextlib import aclosing
from typing import cast

from pydantic_core import to_json

from agentloop import Agent, events
from agentloop._local.runtime import LocalRuntime
from agentloop.client import Call
from agentloop.decisions import Ask, Deny
from agentloop.errors import OutputInvalid, ProviderError, ToolError
from agentloop.loop import Ledger, with_results_cut
from agentloop.provider import ModelRequest, ModelResponse
from agentloop.retry import attempts
from agentloop.summary import ConversationContext
from agentloop.tools import OutputSpec, result_of_error
from agentloop.transcript import ToolCallPart, ToolResultPart, Transcript
from agentloop.waiting import AsyncioWaiter
from agentloop_temporal import logs
from agentloop_temporal.faults import Fault
from agentloop_temporal.records import Delta, Findings, Note, Reply, Step
from agentloop_temporal.transfer import Handle, read_lines

logger = logging.getLogger("agentloop.temporal")

TOO_LARGE = (
    "The tool ran, but its result of {:,} bytes was dropped: this conversation has room for {:,}. "
    "Ask for less at a time."
)


class Session:
    """The transcript, spending and hooks of one run."""

    def __init__(
        self, agent: Agent, context: ConversationContext, output: OutputSpec | None, heard: int
    ) -> None:
        self._agent, self._context, self._output, self._heard = agent, context, output, heard
        self.ledger, self.used = Ledger(agent.spend_limit), time.monotonic()
        self._transcript = Transcript()
        self._journal: list[str] = []
        self._first_call = Call(AsyncioWaiter())
        self._prepared: ModelRequest | None = None
        self._sent: ModelRequest | None = None
        self._turn = asyncio.Lock()  # steps arrive side by side, and the logs are read in order

    def touch(self) -> None:
        """Note that the session is still in use."""
        self.used = time.monotonic()

    def _call(self, seconds: float | None) -> Call:
        return self._first_call.replace(AsyncioWaiter(), _deadline(seconds))

    def _runtime(self, seconds: float | None) -> LocalRuntime:
        agent, call = self._agent, self._call(seconds)
        return LocalRuntime(
            agent.client, call, self._context, agent.hooks, self.ledger, deps=agent.deps
        )

    async def open(self) -> Findings:
        """Raise if the run cannot begin. Otherwise, review what it goes on from."""
        await self._runtime(None).open(self._transcript)
        return self._review(self._transcript)

    async def read_journal(self, delta: Delta, source: Handle) -> None:
        """Bring the transcript up to date."""
        async with self._turn:
            lines = await _missing(source, "journal", len(self._journal), delta)
            logs.apply(lines, self._transcript)
            self._journal += lines

    async def catch_up(self, step: Step, source: Handle) -> None:
        """Take in what has happened since the last step, and tell the watching hooks."""
        self.touch()
        step.spent.raise_up(self.ledger)
        await self.read_journal(step.journal, source)
        async with self._turn:
            for line in await _missing(source, "events", self._heard, step.events):
                self._heard += 1
                await self._runtime(step.run_seconds).notify(logs.read_event(line))

    def _review(self, transcript: Transcript) -> Findings:
        calls, answer = {}, None
        for call in (pending := transcript.pending_tool_calls()):
            try:
                if tool := self._agent.plan.tools.get(call.tool_name):
                    tool.check(call)
            except Exception as error:
                calls[logs.fingerprint(call)] = result_of_error(call, error).content
        last = transcript.messages[-1] if transcript.messages else None
        if self._output and last and last.role == "assistant" and not pending:
            try:
                self._output.parse(last)
            except OutputInvalid as problem:
                answer = str(problem)
        return Findings(calls=calls, answer=answer)

    def _request(self, step: Step) -> ModelRequest:
        changes = {
            "messages": tuple(map(with_results_cut, self._transcript.messages)),
            "max_tokens": step.task.max_tokens,
            "tool_choice": step.task.tool_choice,
            "output_schema": self._output.schema if self._output else None,
        }
        return self._agent.plan.template.model_copy(update=changes)

    def _pending(self, call_id: str) -> ToolCallPart | None:
        return next((c for c in self._transcript.pending_tool_calls() if c.id == call_id), None)

    async def notify(self, step: Step, source: Handle) -> Reply:
        """Nothing beyond catching up."""
        return Reply()

    finish = notify

    async def carry(self, step: Step, source: Handle) -> Reply:
        """Give the journal to a new execution, whose event log starts afresh."""
        await self.read_journal(Delta(end=step.task.lines), source)
        self._heard = 0
        return Reply(journal=tuple(self._journal))

    async def prepare_request(self, step: Step, source: Handle) -> Reply:
        """Apply the hooks. The request stays here, since it is as long as the transcript."""
        self._prepared = await self._runtime(step.run_seconds).prepare_request(self._request(step))
        return Reply()

    async def before_tool(self, step: Step, source: Handle) -> Reply:
        """Ask the hooks about a call."""
        call = self._pending(step.task.call_id)
        verdict = await self._runtime(step.run_seconds).before_tool(call) if call else Deny()
        return Reply(verdict="ask" if isinstance(verdict, Ask) else cast(Deny | None, verdict))

    async def recover(self, step: Step, source: Handle) -> Reply:
        """Ask the hooks about a failed model call."""
        error = cast(ProviderError, cast(Fault, step.task.error).error())
        request = self._sent or self._request(step)
        return Reply(recovered=await self._runtime(step.run_seconds).recover(request, error))

    async def model(self, step: Step, source: Handle) -> Reply:
        """Call the model. No retry begins before the workflow has a note of it."""
        runtime, call = self._runtime(step.run_seconds), self._call(step.run_seconds)
        request = self._prepared or await runtime.prepare_request(self._request(step))
        self._prepared, self._sent = None, request
        await runtime.notify(events.RequestPrepared(request))
        client, earlier = self._agent.client, step.task.attempts
        if earlier:  # this only continues their log: the client's own retries stay the only ones
            flow = attempts(client.ask(request, call), lambda _: None, call)
        else:
            flow = client.ask(request, call)
        async with aclosing(flow):
            async for event in flow:
                if isinstance(event, ModelResponse):
                    response = event
                elif note := _note_of(event):
                    await source.signal("piece", args=[step.task.notes, to_json(note) + b"\n"])
        ending = Transcript(messages=self._transcript.messages[-1:])
        ending.apply(response.to_message())
        estimate = runtime.estimate_cost(response) if response.usage.total_tokens else None
        return Reply(response=response, findings=self._review(ending), estimate=estimate)

    async def tool(self, step: Step, source: Handle) -> Reply:
        """Run a call. There is no result if the workflow has given up on it, or is about to."""
        deadline, runtime = _deadline(step.seconds), self._runtime(step.run_seconds)
        if (call := self._pending(step.task.call_id)) is None:
            return Reply()
        try:
            if (tool := self._agent.plan.tools.get(call.tool_name)) is None:
                raise ToolError("This tool has just been withdrawn.")
            arguments = tool.check(call)
        except Exception as error:
            return Reply(result=(result_of_error(call, error), 0.0))
        job = runtime.start_tool(tool, call, arguments, deadline)
        try:
            await runtime.wait([job], deadline)
        finally:
            if not (done := job.done):
                job.cancel()
        if not done:
            return Reply()
        result, seconds = job.result()
        if (size := len(to_json(result))) > (room := max(step.task.room, 1_000)):
            logger.error("The result of %s takes %d bytes, and was dropped.", tool.name, size)
            result = ToolResultPart.failure(call, TOO_LARGE.format(size, room))
        return Reply(result=(result, seconds))


def _deadline(seconds: float | None) -> float:
    return math.inf if seconds is None else time.monotonic() + seconds


def _note_of(event: events.Step) -> Note | None:
    if isinstance(event, events.RetryScheduled):
        return Note(failed=(event.attempt, Fault.of(event.error)))
    return Note() if isinstance(event, events.AttemptStarted) else None


async def _missing(source: Handle, log: str, known: int, delta: Delta) -> list[str]:
    """The lines of a log from number `known` on: from the delta, and before that by query."""
    first = delta.end - len(delta.tail)
    fetched = await read_lines(source, log, known, first)
    return [*(line.decode() for line in fetched), *delta.tail[max(known - first, 0) :]]
