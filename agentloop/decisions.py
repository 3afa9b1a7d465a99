"""The answers to "may this call run?", from a `before_tool` hook or from a person."""

from collections.abc import Mapping
from typing import Any

from agentloop.errors import ConfigurationError
from agentloop.record import Json, Record
from agentloop.transcript import Transcript


class Allow(Record):
    """Let the call run, with other `arguments` if they are given.

    From a hook, it does not overrule another hook, or a tool's `needs_approval`.
    """

    arguments: Json | None = None


class Ask(Record):
    """Pause the run until someone decides."""


class Deny(Record):
    """Refuse. The model is told `reason`."""

    reason: str

    def __init__(self, reason: str = "") -> None:
        super().__init__(reason=reason)  # type: ignore[call-arg]

    @property
    def explanation(self) -> str:
        """The reason, or a sentence that says that there is none."""
        return self.reason or "no reason was given."


class Result(Record):
    """The result of a call of an external tool: anything that a tool may return."""

    value: Any
    is_error: bool = False

    def __init__(self, value: Any, is_error: bool = False) -> None:
        super().__init__(value=value, is_error=is_error)  # type: ignore[call-arg]


Verdict = Allow | Ask | Deny
"""What a `before_tool` hook says."""

Decision = bool | Allow | Deny | Result
"""What a person or a browser says of a call that waits."""


def check_decisions(decisions: Mapping[str, object], transcript: Transcript) -> None:
    """Raise unless each decision is a valid one, and fits a pending call."""
    states = {call.id: state for call, state in transcript.open_calls()}
    for call_id, decision in decisions.items():
        if call_id not in states:
            waiting = ", ".join(call.id for call in transcript.waiting_calls()) or "none"
            raise ConfigurationError(f"No call {call_id!r} is waiting (waiting: {waiting}).")
        if not isinstance(decision, Decision):
            raise ConfigurationError(
                f"The decision on {call_id!r} must be True, False, Allow(), Deny() or Result()."
            )
        needs_result = states[call_id].waits_for == "result"
        if isinstance(decision, Result) and not needs_result:
            raise ConfigurationError(
                f"The call {call_id!r} waits for no result. Only an external tool's call takes one."
            )
        if needs_result and (decision is True or isinstance(decision, Allow)):
            raise ConfigurationError(
                f"The call {call_id!r} is of an external tool, and needs no approval now. "
                "Give it a Result(value), or deny it."
            )
