"""The answers to "may this call run?", from a `before_tool` hook or from a person."""

from collections.abc import Collection, Mapping

from agentloop.errors import ConfigurationError
from agentloop.record import Record


class Allow(Record):
    """No objection. It does not overrule another hook, or a tool's `needs_approval`."""


class Ask(Record):
    """Pause the run until someone decides."""


class Deny(Record):
    """Do not run the call. The model is told `reason`."""

    reason: str

    def __init__(self, reason: str = "") -> None:
        super().__init__(reason=reason)  # type: ignore[call-arg]


Verdict = Allow | Ask | Deny


def check_decisions(decisions: Mapping[str, object], pending: Collection[str]) -> None:
    """Raise unless each decision is a valid one, on one of the pending calls."""
    for call_id, decision in decisions.items():
        if call_id not in pending:
            waiting = ", ".join(pending) or "none"
            raise ConfigurationError(f"No call {call_id!r} is waiting (waiting: {waiting}).")
        if not isinstance(decision, bool | Deny):
            raise ConfigurationError(f"The decision on {call_id!r} must be True, False or Deny().")
