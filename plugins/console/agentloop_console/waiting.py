"""The calls that wait for a person, in a conversation and in its sub-agents."""

import json
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from agentloop import Allow, Result, Transcript
from agentloop.decisions import Decision
from agentloop.errors import ConfigurationError
from agentloop.transcript import ToolCallPart

Decisions = Mapping[str, Decision]
Pairs = Iterable[tuple[str, str]]


class WaitingCall(NamedTuple):
    """A call, with the arguments that its tool would get.

    Attributes:
        within: The tools whose sub-agents lead to the call, the outermost first.
        agent: The one that made the call, if its conversation had been handed over.
    """

    call: ToolCallPart
    waits_for: Literal["approval", "result"]
    within: tuple[str, ...]
    agent: str | None

    @property
    def tool(self) -> tuple[str | None, ...]:
        """Which tool this is. Two agents may each have one of the same name."""
        return *self.within, self.agent, self.call.tool_name

    @property
    def option(self) -> list[str]:
        """The words that let it go on, for `agentloop resume`."""
        if self.waits_for == "result":
            return ["--result", self.call.id, "TEXT"]
        return [f"--approve={self.call.id}"]

    def as_json(self) -> dict[str, Any]:
        """As `--json` prints it."""
        extra = {"waits_for": self.waits_for, "within": list(self.within)}
        return self.call.model_dump(mode="json") | extra


def waiting_calls(transcript: Transcript, within: tuple[str, ...] = ()) -> Iterator[WaitingCall]:
    """Each call that waits for a decision or a result."""
    agent = transcript.offer.agent if transcript.offer else None
    for call in transcript.pending_tool_calls():
        if (state := transcript.call_states.get(call.id)) and state.waits_for:
            shown = call if state.arguments is None else call.with_arguments(state.arguments)
            yield WaitingCall(shown, state.waits_for, within, agent)
        for sub_agent in transcript.sub_agents.get(call.id, ()):
            yield from waiting_calls(sub_agent, (*within, call.tool_name))


def read_decisions(
    *, approve: Iterable[str], deny: Iterable[str], edit: Pairs, result: Pairs
) -> Decisions:
    """The decisions that the options of `resume` stand for."""
    given: list[tuple[str, Decision]] = [
        *((call_id, True) for call_id in approve),
        *((call_id, False) for call_id in deny),
        *((call_id, Allow(arguments=read_arguments(text))) for call_id, text in edit),
        *((call_id, Result(text)) for call_id, text in result),
    ]
    decisions: dict[str, Decision] = {}
    for call_id, decision in given:
        if decisions.setdefault(call_id, decision) != decision:
            raise ConfigurationError(f"Give only one decision on the call {shlex.quote(call_id)}.")
    return decisions


def read_arguments(text: str) -> dict[str, Any]:
    """A call's arguments, as a person wrote them."""
    try:
        arguments = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigurationError(f"The arguments are not valid JSON: {error}.") from None
    if not isinstance(arguments, dict):
        raise ConfigurationError('The arguments must look like {"name": "value"}.')
    return arguments
