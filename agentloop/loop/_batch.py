"""Runs the pending tool calls of one reply.

A call is stored as started before it runs, and its result as soon as it has one. So a finished
call never runs again, and an interrupted one is known as such.
"""

import math
from collections import deque
from collections.abc import AsyncGenerator
from typing import NamedTuple

from agentloop.decisions import Ask, Deny
from agentloop.errors import ApprovalRequired, ToolError
from agentloop.events import Event, ToolFinished, ToolStarted
from agentloop.loop._run import Run
from agentloop.loop._runtime import ToolJob
from agentloop.record import Json
from agentloop.tools import AnyTool, result_of_error
from agentloop.transcript import OUTCOME_UNKNOWN, ToolCallPart, ToolResultPart, ToolStart

MAX_PARALLEL_TOOLS = 8
TIMED_OUT = (
    "The call timed out after {:g} seconds. It may still be running, and its outcome is unknown."
)


class _Ready(NamedTuple):
    tool: AnyTool
    call: ToolCallPart
    arguments: Json


class _Running(NamedTuple):
    tool: AnyTool
    call: ToolCallPart
    began: float
    timeout_at: float


class Batch:
    """The calls of one reply, from their checks to their results."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._running: dict[ToolJob, _Running] = {}
        self._started_earlier = set(run.transcript.started_calls)

    async def perform(self, calls: list[ToolCallPart]) -> AsyncGenerator[Event, None]:
        """Give each call a result, or raise `ApprovalRequired` for those that must wait."""
        run = self._run
        ready, waiting = await self._review(calls)
        try:
            while True:
                if run.unannounced:
                    await run.runtime.save()
                    for event in await run.announce():
                        yield event
                if not (ready or self._running):
                    break
                run.check_time()
                if ready and self._has_room_for(ready[0].tool):
                    yield await run.emit(ToolStarted(ready[0].call))
                    await self._start(*ready.popleft())
                else:
                    timeouts = [running.timeout_at for running in self._running.values()]
                    await run.runtime.wait(self._running, min(run.deadline, *timeouts))
                self._collect()
        except BaseException:
            self._abandon()
            raise
        if waiting:
            names = ", ".join(f"{call.tool_name} ({call.id})" for call in waiting)
            raise ApprovalRequired(f"These calls wait for approval: {names}.", tuple(waiting))

    async def _review(self, calls: list[ToolCallPart]) -> tuple[deque[_Ready], list[ToolCallPart]]:
        """Answer the calls that cannot run. While any waits, only those just approved are ready."""
        run = self._run
        ready: deque[_Ready] = deque()
        waiting = []
        for call in calls:
            try:
                checked = self._check(call)
            except Exception as error:
                self._finish(call, result_of_error(call, error))
                continue
            resumed = call.id in self._started_earlier
            decision = run.decisions.get(call.id, resumed or None)
            verdict: object = Deny() if decision is False else decision
            if not isinstance(verdict, Deny):
                verdict = await run.runtime.before_tool(call)
                run.check_time()
            if isinstance(verdict, Deny):
                denial = f"The call was denied: {verdict.reason or 'no reason was given.'}"
                reason = f"{denial} {OUTCOME_UNKNOWN}" if resumed else denial
                self._finish(call, ToolResultPart.failure(call, reason))
            elif decision is None and (checked.tool.needs_approval or isinstance(verdict, Ask)):
                waiting.append(call)
            else:
                ready.append(checked)
        if waiting:
            ready = deque(item for item in ready if item.call.id in run.decisions)
        run.decisions = {}
        return ready, waiting

    def _check(self, call: ToolCallPart) -> _Ready:
        tools = self._run.plan.tools
        tool = tools.get(call.tool_name)
        if call.id in self._started_earlier and not (tool and tool.idempotent):
            raise ToolError(OUTCOME_UNKNOWN)
        if tool is None:
            names = ", ".join(tools) or "none"
            raise ToolError(f"Unknown tool {call.tool_name[:100]!r}. The tools are: {names}.")
        return _Ready(tool, call, tool.check(call))

    def _has_room_for(self, tool: AnyTool) -> bool:
        if not self._running:
            return True
        shared = tool.parallel_safe and all(r.tool.parallel_safe for r in self._running.values())
        return shared and len(self._running) < MAX_PARALLEL_TOOLS

    async def _start(self, tool: AnyTool, call: ToolCallPart, arguments: Json) -> None:
        run = self._run
        try:
            run.record(ToolStart(call_id=call.id))
            await run.runtime.save()
            run.check_time()
        except BaseException:
            self._withdraw(call)
            raise
        now = run.runtime.now()
        timeout_at = now + (tool.timeout_seconds or math.inf)
        job = run.runtime.start_tool(tool, call, arguments, min(timeout_at, run.deadline))
        self._running[job] = _Running(tool, call, now, timeout_at)

    def _withdraw(self, call: ToolCallPart) -> None:
        if call.id not in self._started_earlier:
            self._run.record(ToolStart(call_id=call.id, withdrawn=True))

    def _collect(self) -> None:
        now = self._run.runtime.now()
        for job, (tool, call, began, timeout_at) in list(self._running.items()):
            if job.done:
                self._finish(call, *job.result())
            elif now >= timeout_at:
                job.cancel()
                reason = TIMED_OUT.format(tool.timeout_seconds)
                self._finish(call, ToolResultPart.failure(call, reason), now - began)
            else:
                continue
            del self._running[job]

    def _abandon(self) -> None:
        """Keep the results that are in. The other calls may or may not have taken effect."""
        pending = {call.id for call in self._run.transcript.pending_tool_calls()}
        for job, (tool, call, began, _) in self._running.items():
            try:
                outcome = job.result() if job.done else None
            except BaseException:  # the interruption itself, if it came from this tool
                outcome = None
            if outcome is None:
                if job.cancel():
                    self._withdraw(call)
                    continue
                if tool.idempotent:
                    continue
                unknown = ToolResultPart.failure(call, OUTCOME_UNKNOWN)
                outcome = unknown, self._run.runtime.now() - began
            if call.id in pending:
                self._finish(call, *outcome)

    def _finish(self, call: ToolCallPart, result: ToolResultPart, seconds: float = 0.0) -> None:
        self._run.record(result)
        self._run.note(ToolFinished(call, result, seconds, call.tool_name in self._run.plan.tools))
