"""The points at which a server can leave a run without cutting a tool short."""

from typing import Any

from agentloop import Agent, events
from agentloop.transcript import Transcript


def innermost(event: events.Event) -> events.Event:
    """The event itself, however deep the sub-agent that had it."""
    while isinstance(event, events.SubAgentEvent):
        event = event.event
    return event


def is_between_steps(event: events.Event, transcript: Transcript) -> bool:
    """Whether the run waits for its reader before a model call or a tool, with no tool at work."""
    is_waiting = isinstance(event, events.MessageRead | events.RequestPrepared | events.ToolStarted)
    return is_waiting and not transcript.started_calls


def is_between_sub_agent_steps(
    event: events.Event, transcript: Transcript, sub_agent_tools: set[str]
) -> bool:
    """Whether a sub-agent is about to call its model, and nothing but sub-agents is at work."""
    is_asking = isinstance(innermost(event), events.RequestPrepared)
    return is_asking and _started_tools(transcript) <= sub_agent_tools


def sub_agent_tools(agent: Agent) -> set[str]:
    """The names that stand for a sub-agent, and for no other tool, in all of an agent's team."""
    tools: list[Any] = list(agent.plan.tools.values())
    for tool in tools:
        if member := tool.sub_agent or tool.hands_to:
            tools += [each for each in member.plan.tools.values() if each not in tools]
    others = {tool.name for tool in tools if not tool.delegates}
    return {tool.name for tool in tools} - others


def _started_tools(transcript: Transcript) -> set[str]:
    names = set()
    for call in transcript.pending_tool_calls():
        if call.id in transcript.started_calls:
            names.add(call.tool_name)
            names.update(*map(_started_tools, transcript.sub_agents.get(call.id, ())))
    return names
