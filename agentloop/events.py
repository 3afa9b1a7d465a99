"""What happens in a run. Streams yield these, watching hooks receive their fields, and the
summary is folded from them."""

from dataclasses import dataclass, field
from typing import Any, Literal

from agentloop.errors import ProviderError
from agentloop.provider import AttemptRecord, ModelRequest, ModelResponse, Usage
from agentloop.summary import ConversationContext, ConversationSummary
from agentloop.transcript import Charge, Message, ToolCallPart, ToolResultPart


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
class ToolCallDelta:
    """The next piece of the JSON of a call's arguments. Nothing has checked it yet.

    `index` counts the calls of the reply, from 0. `call_id` is the server's, and may be blank.
    """

    text: str
    index: int
    tool_name: str
    call_id: str = ""


@dataclass
class PartialOutput:
    """The typed answer so far, as plain JSON data that has not been validated."""

    output: Any


@dataclass
class DeltasDiscarded:
    """Drop the deltas shown for the current request: that reply will not be used."""


@dataclass
class RetryScheduled:
    """An attempt failed, and another follows after `attempt.wait_seconds`.

    In a run, `charge` is what the attempt used, if its provider reported that.
    """

    attempt: AttemptRecord
    error: ProviderError
    charge: Charge | None = field(default=None, kw_only=True)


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
    """A model call failed, after any retries. `charge` is what its last attempt used, if known."""

    error: Exception
    charge: Charge | None = field(default=None, kw_only=True)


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
class ToolProgress:
    """What a running tool passed to `current_call().emit`."""

    call: ToolCallPart
    data: Any


@dataclass
class SubAgentEvent:
    """An event of a run that `call` started."""

    call: ToolCallPart
    event: "Event"


@dataclass
class HandedOff:
    """The agent named `agent` has the conversation from the next model call on."""

    agent: str
    previous: str | None


@dataclass
class Compacted:
    """Requests are shorter from now on. The counts of tokens are guesses."""

    tokens_before: int
    tokens_after: int


@dataclass
class MessageRead:
    """A message that was sent to the run is now in the conversation."""

    message: Message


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


Delta = TextDelta | ThinkingDelta | ToolCallDelta
"""A piece of a reply."""

ClientEvent = Delta | DeltasDiscarded | RetryScheduled
"""What a client's stream yields."""

Event = (
    ClientEvent
    | ConversationStarted
    | RequestPrepared
    | ResponseReceived
    | ModelFailed
    | ToolStarted
    | ToolProgress
    | SubAgentEvent
    | ToolFinished
    | PartialOutput
    | HandedOff
    | Compacted
    | MessageRead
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
        self.any = False

    def follow(self, step: Step) -> list[Step]:
        """What to pass on for a client's step: a retry first takes back its attempt's deltas."""
        if isinstance(step, Delta):
            self.any = True
        elif isinstance(step, RetryScheduled):
            return [*self.take_back(), step]
        elif isinstance(step, DeltasDiscarded):
            return [*self.take_back()]
        return [step]

    def take_back(self) -> list[DeltasDiscarded]:
        """The event that discards what was shown, if anything was."""
        shown, self.any = self.any, False
        return [DeltasDiscarded()] if shown else []
