"""What happens in a run. Streams yield these, watching hooks receive their fields, and the
summary is folded from them."""

from dataclasses import dataclass
from typing import Literal

from agentloop.errors import ProviderError
from agentloop.provider import AttemptRecord, ModelRequest, ModelResponse
from agentloop.summary import ConversationContext, ConversationSummary
from agentloop.transcript import ToolCallPart, ToolResultPart


class _Event:
    """Shared, because generating these methods for each event would slow every start."""

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"


@dataclass(eq=False, repr=False)
class ConversationStarted(_Event):
    """The first event of a run."""

    context: ConversationContext


@dataclass(eq=False, repr=False)
class RequestPrepared(_Event):
    """This request, as the `prepare_request` hooks left it, is sent next."""

    request: ModelRequest


@dataclass(eq=False, repr=False)
class TextDelta(_Event):
    """The next piece of the reply's text."""

    text: str


@dataclass(eq=False, repr=False)
class ThinkingDelta(_Event):
    """The next piece of the model's reasoning."""

    text: str


@dataclass(eq=False, repr=False)
class DeltasDiscarded(_Event):
    """Drop the deltas shown for the current request: that reply will not be used."""


@dataclass(eq=False, repr=False)
class RetryScheduled(_Event):
    """An attempt failed, and another follows after `attempt.wait_seconds`."""

    attempt: AttemptRecord
    error: ProviderError


@dataclass(eq=False, repr=False)
class AttemptStarted(_Event):
    """A client tells the loop that a retry is now under way. Streams and hooks never see it."""


@dataclass(eq=False, repr=False)
class ResponseReceived(_Event):
    """The model replied. A `discarded` reply was cut off, and is not in the transcript."""

    response: ModelResponse
    discarded: bool = False
    estimated_cost_usd: float | None = None


@dataclass(eq=False, repr=False)
class ModelFailed(_Event):
    """A model call failed, after any retries."""

    error: Exception


@dataclass(eq=False, repr=False)
class ToolStarted(_Event):
    """A call has passed every check, and runs next."""

    call: ToolCallPart


@dataclass(eq=False, repr=False)
class ToolFinished(_Event):
    """A call has its result. One that was invalid or denied finishes without having started.

    `known` is false if the model made the tool's name up.
    """

    call: ToolCallPart
    result: ToolResultPart
    seconds: float = 0.0
    known: bool = True


@dataclass(eq=False, repr=False)
class StallDetected(_Event):
    """The model has asked for the same call `count` times."""

    tool_name: str
    count: int


@dataclass(eq=False, repr=False)
class BudgetWarned(_Event):
    """The run has passed a `warn_at` fraction of its iterations, or of its time in seconds."""

    kind: Literal["iterations", "time"]
    used: float
    limit: float


@dataclass(eq=False, repr=False)
class ConversationEnded(_Event):
    """The last event. When a run raises, hooks get it and the stream raises in its place."""

    summary: ConversationSummary


ClientEvent = TextDelta | ThinkingDelta | DeltasDiscarded | RetryScheduled
"""What a client's stream yields."""

Event = (
    ClientEvent
    | ConversationStarted
    | RequestPrepared
    | ResponseReceived
    | ModelFailed
    | ToolStarted
    | ToolFinished
    | StallDetected
    | BudgetWarned
    | ConversationEnded
)
"""What an agent's stream yields."""

Step = ClientEvent | AttemptStarted | ModelResponse
"""What `Client.exchange` yields. The response comes last."""
