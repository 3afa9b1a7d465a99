"""Decides whether a call runs, waits or is refused.

A call runs only if its tool was offered, its arguments are valid, and every guard has seen those
very arguments. A call that was paused runs only on a decision.
"""

from collections.abc import Mapping
from typing import NamedTuple

from agentloop.decisions import Allow, Ask, Deny, Result
from agentloop.errors import ConfigurationError, ToolError
from agentloop.hooks import AfterTool, BeforeTool
from agentloop.loop._edits import check_edit
from agentloop.loop._plan import ToolTraits
from agentloop.loop._run import Run
from agentloop.record import Json
from agentloop.tools import CheckedCall, result_of, result_of_error
from agentloop.transcript import DENIED, OUTCOME_UNKNOWN, CallState, ToolCallPart, ToolResultPart

MAX_EDITS = 5


class Judged(NamedTuple):
    """What the guards said of a call, with the arguments that they put in its place, if any."""

    checked: CheckedCall
    verdict: Ask | Deny | None
    edit: Json | None = None


class Cleared(NamedTuple):
    """A call that may run. One that was `decided` on does not wait for the rest of its reply."""

    tool: ToolTraits
    checked: CheckedCall
    decided: bool


async def judge(run: Run, call: ToolCallPart) -> Judged:
    """Validate a call and ask the guards, anew after each edit. Raises if the call is invalid."""
    checked, edit = await run.runtime.check_call(call), None
    for _ in range(MAX_EDITS):
        verdicts = await run.runtime.decide(BeforeTool(checked.complete))
        if denial := next((each for each in verdicts if isinstance(each, Deny)), None):
            return Judged(checked, denial)
        for verdict in verdicts:
            if isinstance(verdict, Allow) and verdict.arguments is not None:
                edited, now = await check_edit(run, call, checked, verdict.arguments)
                if now.complete != checked.complete:
                    call, checked, edit = edited, now, edited.arguments
                    break
        else:
            pause = next((each for each in verdicts if isinstance(each, Ask)), None)
            return Judged(checked, pause, edit)
    return Judged(checked, Deny("its checks kept changing its arguments."))


class Review:
    """The review of the pending calls of one reply.

    Args:
        run: The run, whose decisions on these calls are used up.
        tools: Those that the reply was offered, and that are still on.
        started: The ids of the calls that an earlier run started.
    """

    def __init__(self, run: Run, tools: Mapping[str, ToolTraits], started: set[str]) -> None:
        self._run, self._tools, self._started = run, tools, started

    def check_tools(self, calls: list[ToolCallPart], switched_off: frozenset[str]) -> None:
        """Refuse to spend an approval on a tool that is missing, and may be there later."""
        for call in calls:
            name, state = call.tool_name, self._run.transcript.call_states.get(call.id)
            if not state or name in self._tools or name in switched_off or call.id in self._started:
                continue
            decision = self._run.decisions.get(call.id, state.approved and not state.waits_for)
            if decision is True or isinstance(decision, Allow):
                raise ConfigurationError(
                    f"The call {call.id!r} is approved, but the agent has no tool {name[:100]!r} "
                    "now. If that is an MCP server's, the server may be starting or down. The "
                    "call still waits: approve it again once the tool is there, or deny it."
                )

    async def check_edits(self, calls: list[ToolCallPart]) -> None:
        """Refuse a person's invalid edit before any decision takes effect."""
        run = self._run
        for call in calls:
            decision = run.decisions.get(call.id)
            if isinstance(decision, Allow) and decision.arguments is not None:
                try:
                    self._tool_for(call)
                    current = _as_it_stands(call, run.transcript.call_states.get(call.id))
                    checked = await run.runtime.check_call(current)
                    edited, _ = await check_edit(run, current, checked, decision.arguments)
                except ToolError as problem:
                    message = f"The edit of the call {call.id!r} cannot be used. {problem}"
                    raise ConfigurationError(message) from None
                run.decisions[call.id] = Allow(arguments=edited.arguments)

    async def outcome(
        self, call: ToolCallPart, judged: Judged | None = None
    ) -> Cleared | ToolResultPart | None:
        """The call cleared to run, or its result, or None if it waits."""
        run = self._run
        recorded = run.transcript.call_states.get(call.id)
        state = recorded or CallState(call_id=call.id)
        decision = run.decisions.pop(call.id, None)
        if decision is False or isinstance(decision, Deny):
            return self._denied(call, decision or Deny())
        if isinstance(decision, Result):
            return await self._supplied(call, decision)
        if state.waits_for == "result" or (state.waits_for and decision is None):
            return None
        if decision is not None:
            edit = decision.arguments if isinstance(decision, Allow) else None
            state = _edited(state, edit).model_copy(update={"approved": True, "waits_for": None})
        try:
            tool = self._tool_for(call)
            judged = judged or await judge(run, _as_it_stands(call, state))
        except Exception as error:
            run.check_time(error)
            return result_of_error(call, error)
        run.check_time()
        if isinstance(judged.verdict, Deny):
            return self._denied(call, judged.verdict)
        decided = state.approved or call.id in self._started
        state = _paused_if_need_be(_edited(state, judged.edit), tool, judged, decided)
        if state != recorded and (state.waits_for or state.approved or state.edited):
            run.record(state)
        return None if state.waits_for else Cleared(tool, judged.checked, decided)

    def _tool_for(self, call: ToolCallPart) -> ToolTraits:
        tool = self._tools.get(call.tool_name)
        if call.id in self._started and not (tool and self._can_go_on(call, tool)):
            raise ToolError(OUTCOME_UNKNOWN)
        if tool is None:
            names = ", ".join(self._tools) or "none"
            offer = self._run.transcript.offer
            more = " A tool search can find more." if offer and offer.deferred else ""
            raise ToolError(f"Unknown tool {call.tool_name[:100]!r}. The tools are: {names}.{more}")
        return tool

    def _can_go_on(self, call: ToolCallPart, tool: ToolTraits) -> bool:
        """Version 1 has no offer, and did not save what a sub-agent had done."""
        transcript = self._run.transcript
        is_saved = transcript.offer is not None or call.id in transcript.sub_agents
        return tool.resumable and (is_saved or not tool.delegates)

    def _denied(self, call: ToolCallPart, denial: Deny) -> ToolResultPart:
        reason = f"{DENIED} {denial.explanation}"
        if call.id in self._started:
            reason = f"{reason} {OUTCOME_UNKNOWN}"
        return ToolResultPart.failure(call, reason)

    async def _supplied(self, call: ToolCallPart, supplied: Result) -> ToolResultPart:
        result = result_of(call, supplied.value).model_copy(update={"is_error": supplied.is_error})
        guarded = await self._run.runtime.decide(AfterTool(call, result))
        self._run.check_time()
        return guarded


def _as_it_stands(call: ToolCallPart, state: CallState | None) -> ToolCallPart:
    return call.with_arguments(state.arguments or {}) if state and state.edited else call


def _edited(state: CallState, arguments: Json | None) -> CallState:
    if arguments is None:
        return state
    return state.model_copy(update={"arguments": arguments, "edited": True})


def _paused_if_need_be(
    state: CallState, tool: ToolTraits, judged: Judged, decided: bool
) -> CallState:
    if not decided and (tool.needs_approval or judged.verdict):
        waits_for = "approval"
    elif tool.external:
        waits_for = "result"
    else:
        return state
    # Whoever decides is shown the arguments as the tool will get them.
    arguments = state.arguments if state.edited else judged.checked.call.arguments
    return state.model_copy(update={"waits_for": waits_for, "arguments": arguments})
