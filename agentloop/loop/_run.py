"""One run's state, and the few moves that every part of the loop makes on it."""

from collections.abc import Mapping
from typing import Any, Literal

from agentloop.decisions import Decision
from agentloop.errors import LoopBudgetExceeded
from agentloop.events import Event
from agentloop.loop._plan import Plan
from agentloop.loop._runtime import Runtime, ToolJob
from agentloop.loop._spending import Ledger
from agentloop.loop._tally import Tally
from agentloop.provider import Usage
from agentloop.summary import (
    ConversationContext,
    ConversationResult,
    ConversationStatus,
    ConversationSummary,
)
from agentloop.tools import OutputSpec
from agentloop.transcript import Charge, Message, Transcript


class Run:
    """What `converse` works on.

    Attributes:
        tally: A new one, or an earlier one to go on counting from.
        stage: Whether the run holds its transcript yet, and has brought it up to date.
        prompt: A message that has yet to be added.
        retried: The prompt's id, if the conversation had that prompt already.
        decisions: Answers for the calls that were pending when the run began.
        lingering: The calls that timed out and may still be at work, each with its timeout and
            whether it is `parallel_safe`.
        summary: Set when the run has ended.
        result: Set when the run has ended without an error.
    """

    def __init__(
        self,
        runtime: Runtime,
        context: ConversationContext,
        transcript: Transcript,
        ledger: Ledger,
        tally: Tally,
        *,
        prompt: Message | None = None,
        output: OutputSpec | None = None,
        decisions: Mapping[str, Decision] | None = None,
    ) -> None:
        self.runtime, self.context, self.transcript = runtime, context, transcript
        self.ledger, self.tally, self.prompt, self.output = ledger, tally, prompt, output
        self.decisions = dict(decisions or {})
        self.record = runtime.record
        self.retried: str | None = None
        self.stage: Literal["new", "held", "open"] = "new"
        self.lingering: dict[ToolJob, tuple[float, bool]] = {}
        self.summary: ConversationSummary | None = None
        self.result: ConversationResult[Any] | None = None
        self._unannounced: list[Event] = []

    async def plan(self, agent: str | None) -> Plan:
        """Turn to the agent of this name, or else to the run's own."""
        plan = await self.runtime.plan(agent)
        if not plan.tools.keys() <= self.tally.tool_names:
            self.tally.tool_names = self.tally.tool_names.union(plan.tools)
        return plan

    def emit(self, event: Event) -> None:
        """Count an event at once, so that no interruption can lose it. `announce` follows."""
        self.tally.add(event, self.runtime.now())
        self._unannounced.append(event)

    async def announce(self, *, save: bool = True) -> None:
        """Tell of all that was emitted, after storing all that was recorded."""
        if self._unannounced:
            if save:
                await self.runtime.save()
            events, self._unannounced = self._unannounced, []
            await self.runtime.notify(events)

    def charge(
        self, provider: str, model: str, usage: Usage, outcome: Literal["kept", "cut", "failed"]
    ) -> Charge:
        """Record what an attempt used, with its estimated cost."""
        cost = self.runtime.estimate_cost(provider, model, usage) if usage.total_tokens else None
        charge = Charge(
            provider=provider, model=model, usage=usage, estimated_cost_usd=cost, outcome=outcome
        )
        self.record(charge)
        return charge

    def check_time(self, cause: BaseException | None = None) -> None:
        """Raise if the deadline has passed, or if the run should stop for another reason."""
        if self.runtime.now() >= self.runtime.deadline:
            raise LoopBudgetExceeded(
                f"The run reached its deadline of {self.context.deadline_seconds:g} seconds.",
                ConversationStatus.DEADLINE_EXCEEDED,
            ) from cause
        self.runtime.check()
