"""One run's state, and the few moves that every part of the loop makes on it."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

from agentloop.decisions import Deny
from agentloop.errors import LoopBudgetExceeded
from agentloop.events import Event
from agentloop.loop._plan import Plan
from agentloop.loop._runtime import Runtime
from agentloop.loop._spending import Ledger
from agentloop.loop._tally import Tally
from agentloop.summary import (
    ConversationContext,
    ConversationResult,
    ConversationStatus,
    ConversationSummary,
)
from agentloop.tools import OutputSpec
from agentloop.transcript import Entry, Message, Transcript

E = TypeVar("E", bound=Event)


class Run:
    """What `converse` works on.

    Attributes:
        prompt: A message to add once the transcript is up to date with the store.
        decisions: Answers for the calls that were pending when the run began.
        tally: Pass an earlier one to go on counting from it, with its deadline.
        deadline: When the run must have ended.
        summary: Set when the run has ended.
        result: Set when the run has ended without an error.
    """

    def __init__(
        self,
        plan: Plan,
        runtime: Runtime,
        context: ConversationContext,
        transcript: Transcript,
        ledger: Ledger,
        *,
        prompt: Message | None = None,
        output: OutputSpec | None = None,
        decisions: Mapping[str, bool | Deny] | None = None,
        tally: Tally | None = None,
    ) -> None:
        self.plan, self.runtime, self.context = plan, runtime, context
        self.transcript, self.ledger, self.prompt, self.output = transcript, ledger, prompt, output
        self.decisions = dict(decisions or {})
        self.tally = tally or Tally(runtime.now(), plan.summary_options, frozenset(plan.tools))
        seconds = context.deadline_seconds
        self.deadline = math.inf if seconds is None else self.tally.began + seconds
        self.begun = False
        self.unannounced: list[Event] = []
        self.summary: ConversationSummary | None = None
        self.result: ConversationResult[Any] | None = None

    def record(self, entry: Entry) -> None:
        """Change the transcript."""
        self.transcript.apply(entry)
        self.runtime.record(entry)

    def note(self, event: E) -> E:
        """Count an event at once, so that no interruption can lose it. `announce` follows."""
        self.tally.add(event, self.runtime.now())
        self.unannounced.append(event)
        return event

    async def announce(self) -> list[Event]:
        """Tell the hooks all that was noted, and return it for the stream."""
        events, self.unannounced = self.unannounced, []
        await self.runtime.notify(*events)
        return events

    async def emit(self, event: E) -> E:
        """Count an event, tell the hooks, and return it for the stream."""
        self.note(event)
        await self.announce()
        return event

    def check_time(self, cause: BaseException | None = None) -> None:
        """Raise if the deadline has passed, or if nobody waits for the run any longer."""
        if self.runtime.now() >= self.deadline:
            raise LoopBudgetExceeded(
                f"The run reached its deadline of {self.context.deadline_seconds:g} seconds.",
                ConversationStatus.DEADLINE_EXCEEDED,
            ) from cause
        self.runtime.check()
