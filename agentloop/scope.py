"""What the code inside a tool or a deciding hook can know about the run around it.

The scope is a context variable, so tasks that such code creates have it too. A run that starts
where there is a scope is a sub-agent.
"""

import time
from contextvars import ContextVar
from typing import Any, Protocol

from agentloop.errors import AgentLoopError
from agentloop.summary import ConversationContext
from agentloop.transcript import ToolCallPart

__all__ = ["Scope", "current_call"]


class Scope(Protocol):
    """A running tool call, or a running deciding hook.

    Attributes:
        context: The run's ids, agent and model.
        deadline: By `time.monotonic`: the run's, or the tool's timeout if that is sooner.
    """

    context: ConversationContext
    call: ToolCallPart | None
    deadline: float

    @property
    def call_id(self) -> str:
        """Unique in its conversation, and the same on every resume of the call."""
        return self.call.id if self.call else ""

    @property
    def cancelled(self) -> bool:
        """Whether nobody waits for the result any longer. A long sync tool should check this."""

    @property
    def seconds_left(self) -> float:
        """The time until `deadline`."""
        return max(0.0, self.deadline - time.monotonic())

    def emit(self, data: Any) -> None:
        """Report progress, which streams yield as `ToolProgress`. The model never sees it."""


CURRENT: ContextVar[Scope | None] = ContextVar("agentloop_scope", default=None)


def current_call() -> Scope:
    """Inside a tool: its `call_id`, its run's `context`, `cancelled`, `seconds_left` and `emit`."""
    if (scope := CURRENT.get()) is None or scope.call is None:
        raise AgentLoopError("current_call() works only inside a tool that an agent is running.")
    return scope
