"""Counts what sub-agents were billed after their calls had been given up, as in a batch."""

from collections.abc import Callable, Collection, Iterator
from copy import copy
from dataclasses import replace
from functools import partial

from agentloop._local.conversation import LocalConversation
from agentloop._local.family import Family
from agentloop._local.setup import Setup
from agentloop.provider import Usage
from agentloop.transcript import Charge, Entry, SubAgentEntry

Estimate = Callable[[str, str, Usage], float | None]


async def count_late_usage(family: Family, setup: Setup, estimate: Estimate) -> None:
    """Ask the sub-agents' clients. A sub-agent whose call is pending will go on by itself."""
    transcript, record, own = family.journal.transcript, family.journal.record, family.conversation
    if not transcript.sub_agents:
        return
    root = LocalConversation(
        transcript.conversation_id, transcript, record, own.save, own.check_spending
    )
    pending = {call.id for call in transcript.pending_tool_calls()}
    agents = _agents_within_reach(setup)
    for *parents, sub_agent in list(_paths_below(root, pending)):
        call = copy(family.call)
        call.conversation = sub_agent
        for agent in agents:
            async for used in agent.client.late_usage(agent.plan.template, call):
                charge = Charge(
                    provider=used.provider,
                    model=used.model,
                    usage=used.usage,
                    estimated_cost_usd=estimate(used.provider, used.model, used.usage),
                    outcome="failed",
                )
                sub_agent.record(charge)
                for parent in parents:
                    parent.record(charge.model_copy(update={"sub_agent": True}))
                # As this run's own, since the sub-agent's run has made its summary without it.
                record(charge)


def _paths_below(
    parent: LocalConversation, skipped_calls: Collection[str] = ()
) -> Iterator[tuple[LocalConversation, ...]]:
    """Each sub-agent at any depth, preceded by those between `parent` and it.

    Those that a fork has copied are left out, since its original counts them.
    """
    for call_id, runs in parent.transcript.sub_agents.items():
        for number, run in enumerate(runs):
            if call_id in skipped_calls or not run.identity or run.identity.parent_id != parent.id:
                continue
            record = partial(_record_under, parent, call_id, number)
            child = replace(parent, id=run.conversation_id, transcript=run, record=record)
            yield (child,)
            yield from ((child, *path) for path in _paths_below(child))


def _record_under(parent: LocalConversation, call_id: str, number: int, entry: Entry) -> None:
    parent.record(SubAgentEntry(call_id=call_id, number=number, entry=entry))


def _agents_within_reach(setup: Setup) -> list[Setup]:
    found = [setup]
    for agent in found:
        for tool in agent.tools.values():
            if (other := tool.sub_agent or tool.hands_to) and other not in found:
                found.append(other)
    return found
