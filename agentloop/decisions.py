"""The answers to "may this call run?", from a `before_tool` hook or from a person."""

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
