"""Replays the part of a run that version 1 made, and goes on from what that version stored.

A replay must give the commands that are in the history. Today's loop gives them too, once it is
shown only what version 1 knew. Where the history ends, the run moves to a worker of this version,
and from then on nothing here has an effect.
"""

import math
from collections.abc import Mapping
from typing import Any

from agentloop.decisions import Ask, Decision
from agentloop.hooks import BeforeTool, Question, Recover
from agentloop.loop import Run, Tally, ToolJob, spending_of
from agentloop.provider import ModelRequest, OutputSchema, Usage
from agentloop.tools import CheckedCall
from agentloop.transcript import BudgetStart, CallState, Charge, Message, Offer, ToolCallPart
from agentloop_temporal.records import Order, Suspension, Version1Suspension
from agentloop_temporal.state import ConversationState
from agentloop_temporal.steps import Conversion, StepResult, Version1Spending, WorkerAssignment
from agentloop_temporal.workflow_runtime import WorkflowRuntime


def upgraded_order(order: Order) -> Order:
    """Version 1 sent the first prompt as an entry, where no guard would see it."""
    last = order.entries[-1] if order.entries else None
    if not (isinstance(last, Message) and last.written_by_user):
        return order
    return order.model_copy(update={"entries": order.entries[:-1], "unguarded": (last,)})


def upgraded_suspension(
    old: Version1Suspension, state: ConversationState, assignment: WorkerAssignment
) -> Suspension:
    """Record as charges what the run had spent, which version 1 kept beside the transcript."""
    counts, context = old.tally, assignment.context
    if counts.usage.total_tokens:
        own = Charge(
            provider=context.provider,
            model=context.model,
            usage=counts.usage,
            estimated_cost_usd=counts.estimated_cost_usd,
        )
        state.record(own)
    _charge_the_rest(old.spent, state)
    return Suspension(counts=counts)


def _charge_the_rest(spent: Version1Spending, state: ConversationState) -> None:
    """What a run spent beyond its charges is its sub-agents', of whom only totals are known."""
    charges = state.transcript.charges[state.transcript.budget_start :]
    tokens = spent.tokens - spending_of(charges).tokens
    usd = max((spent.usd or 0.0) - sum(charge.usd or 0.0 for charge in charges), 0.0)
    provider, _, model = (spent.unpriced or spent.uncounted or "unknown:unknown").partition(":")
    charge = Charge(
        provider=provider,
        model=model,
        usage=Usage(input_tokens=max(tokens, 0)),
        estimated_cost_usd=None if spent.unpriced else usd,
        sub_agent=True,
    )
    if tokens > 0:
        state.record(charge)
    if spent.uncounted and all(each.usage.total_tokens for each in charges):
        state.record(charge.model_copy(update={"usage": Usage(), "estimated_cost_usd": None}))


class _NotStarted:
    """The job of a call that stays pending."""

    done = True

    def result(self) -> tuple[None, float]:
        return None, 0.0

    def cancel(self) -> bool:
        return True


class Version1Runtime(WorkflowRuntime):
    """For a run that a worker of version 1 has taken."""

    _decided: frozenset[str] = frozenset()

    @property
    def _is_old(self) -> bool:
        return self._dispatcher.assignment.version == 1

    def begin(
        self, schema: OutputSchema | None, decisions: Mapping[str, Decision], tally: Tally | None
    ) -> Run:
        """Version 1 began each run with no pause, offer or spending in mind."""
        state, self._decided = self._state, frozenset(decisions)
        self._dispatcher.on_result = self._count_spending
        if tally is None:
            for call_id in list(state.transcript.call_states):
                state.record(CallState(call_id=call_id))
            state.record(Offer(max_tokens=self._dispatcher.assignment.plan.max_tokens))
            state.record(BudgetStart())
        return super().begin(schema, decisions, tally)

    def _count_spending(self, result: StepResult) -> None:
        if result.spent and not self._has_ended:
            _charge_the_rest(result.spent, self._state)

    def _should_suspend(self, request: ModelRequest) -> bool:
        """Version 1 could not carry an allowance that the loop had raised."""
        is_raised = request.max_tokens != self._dispatcher.assignment.plan.max_tokens
        return not (self._is_old and is_raised) and super()._should_suspend(request)

    def _answer_in(self, result: StepResult, question: Question[Any]) -> Any:
        if result.spent is None:
            return super()._answer_in(result, question)
        if isinstance(question, BeforeTool):
            return [Ask() if result.verdict == "ask" else result.verdict] if result.verdict else []
        return result.recovered if isinstance(question, Recover) else vars(question)["request"]

    async def _check_on_worker(self, call: ToolCallPart) -> Conversion | str:
        """The findings of version 1 name only the calls that are invalid."""
        return Conversion() if self._is_old else await super()._check_on_worker(call)

    def start_tool(self, checked: CheckedCall, deadline: float) -> ToolJob:
        """While a call waited, version 1 started only those that had just been decided on."""
        if self._is_old and checked.call.id not in self._decided:
            if self._state.transcript.waiting_calls():
                return _NotStarted()
        return super().start_tool(checked, deadline)

    def _timeout_at(self, deadline: float) -> float:
        """Version 1 cancelled the step of a call that timed out."""
        return math.inf if self._is_old else super()._timeout_at(deadline)
