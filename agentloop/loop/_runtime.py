"""Everything that the loop needs from the world. Times are on the clock of `Runtime.now`."""

from collections.abc import AsyncGenerator, Callable, Collection, Sequence
from typing import Any, Protocol, TypeVar

from agentloop.errors import StoreError
from agentloop.events import Delta, Event, PartialOutput, Step
from agentloop.hooks import Question
from agentloop.loop._plan import Plan
from agentloop.provider import ModelRequest, Usage
from agentloop.summary import ConversationSummary
from agentloop.tools import CheckedCall
from agentloop.transcript import Entry, ToolCallPart, ToolResultPart

Answer = TypeVar("Answer")


class Cancelled(BaseException):
    """Stops a run where there is no task to cancel. No hook or client can swallow it.

    If someone `requested` the stop, the run's caller gets `RunCancelled` in its place.

    Attributes:
        unread_characters: Of the text that was shown, how much never reached the reader.
    """

    def __init__(self, requested: bool = False) -> None:
        super().__init__()
        self.requested, self.unread_characters = requested, 0


class ToolJob(Protocol):
    """A tool call under way."""

    @property
    def done(self) -> bool:
        """Whether `result` is ready."""

    def result(self) -> tuple[ToolResultPart | None, float]:
        """The result as the `after_tool` guards left it, and the seconds that the call took.

        There is no result if the call's sub-agent waits for a decision, or met a limit of this
        run. Only what should stop the run is raised.
        """

    def cancel(self) -> bool:
        """Tell the call that nobody waits for it. True if it has not begun, and now never will."""


class Runtime(Protocol):
    """Does the work of one run."""

    @property
    def deadline(self) -> float:
        """When the run must have ended."""

    def now(self) -> float:
        """Read the clock, in seconds."""

    def new_id(self) -> str:
        """Make a unique id of up to 32 letters and digits."""

    def claim_call_id(self, call_id: str) -> bool:
        """Take an id for a new call. False if the conversation or a sub-agent has used it."""

    def check(self) -> None:
        """Raise, as a rule `Cancelled`, if the run should stop."""

    def hold(self) -> None:
        """Take the transcript for this run. Raise if another run has it."""

    async def open(self) -> None:
        """Bring the transcript up to date with any store."""

    async def ready(self) -> None:
        """The prompt is in. Take messages from now on, or raise if the run cannot be made."""

    def record(self, entry: Entry) -> None:
        """Apply a change to the transcript, and keep it for the next `save`."""

    async def save(self) -> None:
        """Make all that was recorded durable. The loop calls this before each side effect."""

    async def close_inbox(self) -> bool:
        """Refuse further messages to this run, unless one is unread. Say whether that was done."""

    async def close(
        self, summarise: Callable[[StoreError | None], ConversationSummary], patient: bool
    ) -> None:
        """Save the rest and the summary once, even if the wait ends early or is not `patient`."""

    async def notify(self, events: Sequence[Event]) -> None:
        """Tell the watching hooks, whose failures are not raised, and let any reader catch up."""

    async def show(self, delta: Delta | PartialOutput) -> None:
        """The same for a piece of a reply, which the reader may take later."""

    async def plan(self, agent: str | None) -> Plan:
        """What the agent of this name, or else the run's own, brings to a turn.

        The methods below then act for that agent: with its client, tools and hooks.
        """

    @property
    def hook_names(self) -> Collection[str]:
        """The hooks that have an implementation, for the agent that has the conversation."""

    async def decide(self, question: Question[Answer]) -> Answer:
        """Ask the deciding hooks."""

    def estimate_cost(self, provider: str, model: str, usage: Usage) -> float | None:
        """Ask the `estimate_cost` hooks."""

    def ask(self, request: ModelRequest) -> AsyncGenerator[Step, None]:
        """Call the model, with retries. Yield only what the `after_response` guards let pass."""

    async def check_call(self, call: ToolCallPart) -> CheckedCall:
        """Validate and convert a call's arguments. Raises `ToolError` if they do not fit."""

    def start_tool(self, checked: CheckedCall, deadline: float) -> ToolJob:
        """Begin a call. The loop gives up on it at `deadline`."""

    async def wait(self, jobs: Collection[ToolJob], deadline: float) -> None:
        """Return once one of the jobs is done, or at `deadline`."""

    def value_of(self, result: ToolResultPart) -> Any:
        """The value behind the result of a tool that ends the run."""


class DrivenRuntime(Runtime, Protocol):
    """An agent's own runtime, as `Agent.begin_run` gives it to a loop that runs elsewhere."""

    def set_deadline(self, deadline: float) -> None:
        """Move the deadline, to follow the loop's clock."""
