"""Runs the pending tool calls of one reply.

A call is stored as started before it runs, and its result as soon as it has one. So a finished
call never runs again, and an interrupted one is known as such.
"""

import json
import math
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from agentloop.errors import ApprovalRequired
from agentloop.events import HandedOff, ToolFinished, ToolStarted
from agentloop.loop._early import EarlyCall
from agentloop.loop._plan import Plan, ToolTraits
from agentloop.loop._review import Cleared, Review
from agentloop.loop._run import Run
from agentloop.loop._runtime import ToolJob
from agentloop.tools import result_of
from agentloop.transcript import OUTCOME_UNKNOWN, Handoff, ToolCallPart, ToolResultPart, ToolStart

TIMED_OUT = (
    "The call timed out after {:g} seconds. It may still be running, and its outcome is unknown."
)
NO_ROOM = "This call was not run: an earlier one timed out, is still at work, and must not overlap."
EDITED = "[The arguments were changed before the call ran, to: "


class _Running(NamedTuple):
    tool: ToolTraits
    call: ToolCallPart
    began: float

    @property
    def timeout_at(self) -> float:
        return self.began + (self.tool.timeout_seconds or math.inf)


class Batch:
    """The calls of one reply, from their review to their results.

    Args:
        run: The run.
        plan: That of the agent whose reply this is.
        early: The calls that were taken up while the reply arrived, by id.
    """

    def __init__(self, run: Run, plan: Plan, early: Mapping[str, EarlyCall]) -> None:
        self._run, self._at_once, self._early = run, plan.options.parallel_tools, early
        self._tools, offer = plan.tools, run.transcript.offer
        if offer and offer.tools is not None and offer.tools != tuple(plan.tools):
            self._tools = {name: plan.tools[name] for name in offer.tools if name in plan.tools}
        self._switched_off = plan.switched_off
        self._running: dict[ToolJob, _Running] = {}
        self._started_earlier = set(run.transcript.started_calls)

    async def perform(self, calls: list[ToolCallPart]) -> None:
        """Give each call a result, or raise for those that must wait."""
        run = self._run
        try:
            ready = await self._review(calls)
            while True:
                await run.announce()
                if not (ready or self._running):
                    break
                run.check_time()
                if ready and self._has_room_for(ready[0].tool):
                    await self._start(ready.popleft())
                else:
                    timeouts = [running.timeout_at for running in self._running.values()]
                    await run.runtime.wait(self._running, min(run.runtime.deadline, *timeouts))
                self._collect()
        except BaseException:
            self._abandon()
            raise
        if run.transcript.pending_tool_calls():
            self._pause_if_any_waits()
            run.check_time()  # a sub-agent met one of our limits
            run.ledger.check()

    def _pause_if_any_waits(self) -> None:
        transcript = self._run.transcript
        if waiting := transcript.waiting_calls():
            names = ", ".join(f"{call.tool_name} ({call.id})" for call in waiting)
            any_external = any(state.waits_for == "result" for _, state in transcript.open_calls())
            wanted = "approval or a result" if any_external else "approval"
            raise ApprovalRequired(f"These calls wait for {wanted}: {names}.", tuple(waiting))

    async def _review(self, calls: list[ToolCallPart]) -> deque[Cleared]:
        """Answer the calls that cannot run. While any waits, only those decided on are ready."""
        review = Review(self._run, self._tools, self._started_earlier)
        if self._switched_off is not None:
            review.check_tools(calls, self._switched_off)
        await review.check_edits(calls)
        ready: list[Cleared] = []
        any_waits = False
        for call in calls:
            early = self._early.get(call.id)
            outcome = await review.outcome(call, early.judged if early else None)
            if outcome is None:
                any_waits = True
            elif isinstance(outcome, ToolResultPart):
                self._finish(call, outcome)
            elif early and early.job:
                self._run.emit(ToolStarted(outcome.checked.call))
                self._running[early.job] = _Running(outcome.tool, outcome.checked.call, early.began)
            else:
                ready.append(outcome)
        return deque(each for each in ready if each.decided or not any_waits)

    def _has_room_for(self, tool: ToolTraits) -> bool:
        if not self._running:
            return True
        shared = tool.parallel_safe and all(r.tool.parallel_safe for r in self._running.values())
        return shared and len(self._running) < self._at_once

    async def _start(self, cleared: Cleared) -> None:
        run, tool, call = self._run, cleared.tool, cleared.checked.call
        if run.lingering and not await self._outlast_lingering(tool):
            return self._finish(call, ToolResultPart.failure(call, NO_ROOM))
        run.emit(ToolStarted(call))
        await run.announce()
        if tool.handoff:
            return self._hand_off(call, tool.handoff)
        try:
            if call.id not in self._started_earlier:
                run.record(ToolStart(call_id=call.id))
            await run.runtime.save()
            run.check_time()
        except BaseException:
            self._withdraw(call)
            raise
        running = _Running(tool, call, run.runtime.now())
        deadline = min(running.timeout_at, run.runtime.deadline)
        self._running[run.runtime.start_tool(cleared.checked, deadline)] = running

    async def _outlast_lingering(self, tool: ToolTraits) -> bool:
        """Give each timed-out call that may not overlap this one as long again to end."""
        run = self._run
        for job, (timeout, parallel_safe) in list(run.lingering.items()):
            if not (job.done or (parallel_safe and tool.parallel_safe)):
                await run.runtime.wait(
                    [job], min(run.runtime.now() + timeout, run.runtime.deadline)
                )
                run.check_time()
                if not job.done:
                    return False
            if job.done:
                del run.lingering[job]
        return True

    def _hand_off(self, call: ToolCallPart, agent: str) -> None:
        run, transcript = self._run, self._run.transcript
        with_results = len(transcript.messages) + (transcript.messages[-1].role == "assistant")
        if transcript.handoffs and transcript.handoffs[-1][0] >= with_results:
            reason = f"The conversation has just been handed to {transcript.agent} instead."
            return self._finish(call, ToolResultPart.failure(call, reason))
        previous = transcript.agent or run.context.agent_name
        run.record(Handoff(agent=agent, after_messages=with_results))
        self._finish(call, result_of(call, f"You are now {agent}, and have the conversation."))
        run.emit(HandedOff(agent, previous))

    def _withdraw(self, call: ToolCallPart) -> None:
        if call.id not in self._started_earlier:
            self._run.record(ToolStart(call_id=call.id, withdrawn=True))

    def _collect(self) -> None:
        now = self._run.runtime.now()
        for job, running in list(self._running.items()):
            tool, call, began = running
            if job.done:
                result, seconds = job.result()
                if result:
                    self._finish(call, result, seconds)
            elif tool.timeout_seconds and now >= running.timeout_at:
                job.cancel()
                self._run.lingering[job] = tool.timeout_seconds, tool.parallel_safe
                reason = TIMED_OUT.format(tool.timeout_seconds)
                self._finish(call, ToolResultPart.failure(call, reason), now - began)
            else:
                continue
            del self._running[job]

    def _abandon(self) -> None:
        """Keep the results that are in. The other calls may or may not have taken effect."""
        pending = {call.id for call in self._run.transcript.pending_tool_calls()}
        for job, (tool, call, began) in self._running.items():
            try:
                result, seconds = job.result() if job.done else (None, 0.0)
            except BaseException:  # the interruption itself, if it came from this tool
                result = None
            if result is None:
                if job.cancel():
                    self._withdraw(call)
                    continue
                if tool.resumable:
                    continue
                result = ToolResultPart.failure(call, OUTCOME_UNKNOWN)
                seconds = self._run.runtime.now() - began
            if call.id in pending:
                self._finish(call, result, seconds)

    def _finish(
        self, call: ToolCallPart, result: ToolResultPart, seconds: float | None = None
    ) -> None:
        """Record a result. A call that did not run here has no `seconds`."""
        state = self._run.transcript.call_states.get(call.id)
        if state and state.edited and (state.waits_for == "result" or seconds is not None):
            told = f"{EDITED}{json.dumps(state.arguments, ensure_ascii=False, default=str)}]\n"
            result = result.model_copy(update={"content": told + result.content})
        self._run.record(result)
        self._run.emit(ToolFinished(call, result, seconds or 0.0, call.tool_name in self._tools))


def as_returned(result: ToolResultPart) -> ToolResultPart:
    """A result without the line that tells the model of an edit."""
    if not result.content.startswith(EDITED):
        return result
    return result.model_copy(update={"content": result.content.partition("\n")[2]})
