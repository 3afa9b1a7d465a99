"""Which agents worked on a conversation: its sub-agents and handoffs. It holds no content."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from agentloop import Transcript
from agentloop.transcript import Charge
from agentloop_console.figures import model_of, pluralize, spent_line, total_of


class Node(NamedTuple):
    """An agent. Its children are the sub-agents that it started, and then any that took over."""

    name: str
    facts: str
    children: list["Node"]


class Row(NamedTuple):
    """A line of the drawn tree."""

    branches: str
    name: str
    facts: str


def agent_tree(transcript: Transcript, name: str | None = None) -> Node:
    """The agents of a conversation. A handoff's tokens are counted with the agent that began."""
    name = name or (transcript.identity and transcript.identity.agent_name) or "agent"
    facts = _facts([charge for charge in transcript.charges if not charge.sub_agent])
    if any(state.waits_for for state in transcript.call_states.values()):
        facts.append("waiting")
    root = holder = Node(name, ", ".join(facts), [])
    handoffs = dict(transcript.handoffs)
    for count, message in enumerate(transcript.messages, 1):
        for call in message.tool_calls:
            runs = transcript.sub_agents.get(call.id, ())
            holder.children.extend(agent_tree(run, call.tool_name) for run in runs)
        if count in handoffs:
            # Not beneath the one before, or agents that hand back and forth would nest for ever.
            root.children.append(holder := Node(f"handed to {handoffs[count]}", "", []))
    if others := _charges_without_transcript(transcript):
        root.children.append(Node("other sub-agents", ", ".join(_facts(others)), []))
    return root


def _charges_without_transcript(transcript: Transcript) -> list[Charge]:
    """Those of sub-agents that are not saved under a call, such as a compaction's summariser."""
    delegated = Counter(charge for charge in transcript.charges if charge.sub_agent)
    saved = Counter(
        charge.model_copy(update={"sub_agent": True})
        for runs in transcript.sub_agents.values()
        for run in runs
        for charge in run.charges
    )
    return list((delegated - saved).elements())


def _facts(charges: list[Charge]) -> list[str]:
    if not charges:
        return []
    models = dict.fromkeys(map(model_of, charges))
    return [*models, pluralize(len(charges), "model call"), spent_line(total_of(charges))]


def tree_rows(transcript: Transcript) -> list[Row]:
    """The tree, line by line. It is empty if one agent did all the work."""
    root = agent_tree(transcript)
    return list(_rows(root, "", "")) if root.children else []


def _rows(node: Node, branch: str, trunk: str) -> Iterator[Row]:
    yield Row(branch, node.name, node.facts)
    for number, child in enumerate(node.children, 1):
        fork, rest = ("└─ ", "   ") if number == len(node.children) else ("├─ ", "│  ")
        yield from _rows(child, trunk + fork, trunk + rest)
