"""Counts what sub-agents were billed after their calls had been given up, as in a batch."""

from collections.abc import Callable
from copy import copy

from pydantic import JsonValue

from agentloop._local.family import Family
from agentloop._local.setup import Setup
from agentloop.provider import Usage
from agentloop.transcript import Charge, Entry, Note, SubAgentEntry, Transcript

Estimate = Callable[[str, str, Usage], float | None]


class _Branch:
    """A transcript in a run's tree, as a client's `Conversation`."""

    def __init__(
        self, transcript: Transcript, record: Callable[[Entry], None], save: Callable[[], None]
    ) -> None:
        self.transcript, self.record, self.save = transcript, record, save

    def note(self, key: str, value: JsonValue) -> None:
        self.record(Note(key=key, value=value))

    def child(self, call_id: str, number: int) -> "_Branch":
        def record(entry: Entry) -> None:
            self.record(SubAgentEntry(call_id=call_id, number=number, entry=entry))
            if isinstance(entry, Charge):
                self.record(entry.model_copy(update={"sub_agent": True}))

        return _Branch(self.transcript.sub_agents[call_id][number], record, self.save)

    def descendants(self, skipped: frozenset[str] = frozenset()) -> list["_Branch"]:
        """Without those that a fork has copied, which its original counts."""
        children = [
            self.child(call_id, number)
            for call_id, runs in self.transcript.sub_agents.items()
            for number, run in enumerate(runs)
            if call_id not in skipped
            and run.identity
            and run.identity.parent_id == self.transcript.conversation_id
        ]
        return [each for child in children for each in (child, *child.descendants())]


async def count_late_usage(family: Family, setup: Setup, estimate: Estimate) -> None:
    """Ask the sub-agents' clients. A sub-agent whose call is pending will go on by itself."""
    transcript, conversation = family.journal.transcript, family.call.conversation
    if not (transcript.sub_agents and conversation):
        return
    pending = frozenset(call.id for call in transcript.pending_tool_calls())
    agents = _agents_within_reach(setup)
    for branch in _Branch(transcript, family.journal.record, conversation.save).descendants(
        pending
    ):
        call = copy(family.call)
        call.conversation = branch
        for agent in agents:
            async for used in agent.client.late_usage(agent.plan.template, call):
                charge = Charge(
                    provider=used.provider,
                    model=used.model,
                    usage=used.usage,
                    estimated_cost_usd=estimate(used.provider, used.model, used.usage),
                    outcome="failed",
                )
                branch.record(charge)


def _agents_within_reach(setup: Setup) -> list[Setup]:
    found = [setup]
    for agent in found:
        for tool in agent.tools.values():
            if (other := tool.sub_agent or tool.hands_to) and other not in found:
                found.append(other)
    return found
