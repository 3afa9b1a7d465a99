"""What happens in a run. Streams yield these, watching hooks receive their fields, and the
summary is folded from them."""

from dataclasses import dataclass
from typing import Literal

from agentloop.errors import ProviderError
from agentloop.provider import AttemptRecord, ModelRequest, ModelResponse, Usage
from agentloop.summary import ConversationContext, ConversationSummary
from agentloop.transcript import ToolCallPart, ToolResultPart


@dataclass
class ConversationStarted:
    """The first event of a run."""

    context: ConversationContext


@dataclass
class RequestPrepared:
    """This request, as the `prepare_request` hooks left it, is sent next."""

    request: ModelRequest


@dataclass
class TextDelta:
    """The next piece of the reply's text."""

    text: str


@dataclass
class ThinkingDelta:
    """The next piece of the model's reasoning."""

    text: str


@dataclass
class DeltasDiscarded:
    """Drop the deltas shown for the current request: that reply will not be used."""


@dataclass
class RetryScheduled:
    """An attempt failed, and another follows after `attempt.wait_seconds`."""

    attempt: AttemptRecord
    error: ProviderError


@dataclass
class AttemptStarted:
    """A client tells the loop that a retry is now under way. Streams and hooks never see it."""


@dataclass
class UsageReported:
    """A client tells the loop what the attempt under way has used so far, in case it is cut short.

    Streams and hooks never see it.
    """

    provider: str
    model: str
    usage: Usage


@dataclass
class ResponseReceived:
    """The model replied. A `discarded` reply was cut off, and is not in the transcript."""

    response: ModelResponse
    discarded: bool = False
    estimated_cost_usd: float | None = None


@dataclass
class ModelFailed:
    """A model call failed, after any retries."""

    error: Exception


@dataclass
class ToolStarted:
    """A call has passed every check, and runs next."""

    call: ToolCallPart


@dataclass
class ToolFinished:
    """A call has its result. One that was invalid or denied finishes without having started.

    `known` is false if the model made the tool's name up.
    """

    call: ToolCallPart
    result: ToolResultPart
    seconds: float = 0.0
    known: bool = True


@dataclass
class StallDetected:
    """The model has asked for the same call `count` times."""

    tool_name: str
    count: int


@dataclass
class BudgetWarned:
    """The run has passed a `warn_at` fraction of its iterations, or of its time in seconds."""

    kind: Literal["iterations", "time"]
    used: float
    limit: float


@dataclass
class ConversationEnded:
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

Step = ClientEvent | AttemptStarted | UsageReported | ModelResponse
"""What `Client.exchange` yields. The response comes last."""


class ShownDeltas:
    """Knows whether a consumer holds deltas, to take them back if their reply is not used."""

    def __init__(self) -> None:
        self._shown = False

    def follow(self, step: Step) -> list[Step]:
        """What to pass on for a client's step: a retry first takes back its attempt's deltas."""
        if isinstance(step, (TextDelta, ThinkingDelta)):
            self._shown = True
        elif isinstance(step, RetryScheduled):
            return [*self.take_back(), step]
        elif isinstance(step, DeltasDiscarded):
            return [*self.take_back()]
        return [step]

    def take_back(self) -> list[DeltasDiscarded]:
        """The event that discards what was shown, if anything was."""
        shown, self._shown = self._shown, False
        return [DeltasDiscarded()] if shown else []
