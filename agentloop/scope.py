"""What the code inside a tool or a deciding hook can know about the run around it.

A run that starts in such code finds the scope too, and so becomes a sub-agent: it gets
`parent_id`, ends by the same deadline, stops if its parent does, and counts against its limits.
"""

import time
from contextvars import ContextVar

from agentloop.errors import AgentLoopError
from agentloop.hooks import Hooks
from agentloop.loop import Ledger
from agentloop.summary import ConversationContext


class Scope:
    """A running tool call, or a running deciding hook.

    Attributes:
        call_id: Unique in its conversation, and the same on every resume of the call.
        context: The run's ids, agent and model.
        deadline: By `time.monotonic`: the run's, or the tool's timeout if that is sooner.
    """

    open = True
    abandoned = False

    def __init__(
        self,
        context: ConversationContext,
        call_id: str,
        deadline: float,
        ledger: Ledger,
        hooks: Hooks,
        parent: "Scope | None" = None,
    ) -> None:
        self.context, self.call_id, self.deadline = context, call_id, deadline
        self.ledger, self.hooks, self.parent = ledger, hooks, parent

    @property
    def cancelled(self) -> bool:
        """Whether nobody waits for the result any longer. A long sync tool should check this."""
        return self.abandoned or (self.parent is not None and self.parent.cancelled)

    @property
    def seconds_left(self) -> float:
        """The time until `deadline`."""
        return max(0.0, self.deadline - time.monotonic())


CURRENT: ContextVar[Scope | None] = ContextVar("agentloop_scope", default=None)


def enclosing_scope() -> Scope | None:
    """The scope that this code runs in. A task that outlives its tool has none."""
    scope = CURRENT.get()
    return scope if scope is not None and scope.open else None


def current_call() -> Scope:
    """Inside a tool: its `call_id`, its run's `context`, `cancelled` and `seconds_left`."""
    if (scope := CURRENT.get()) is None or not scope.call_id:
        raise AgentLoopError("current_call() works only inside a tool that an agent is running.")
    return scope
