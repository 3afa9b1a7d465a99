"""Everything that the loop needs from the world. Times are on the clock of `Runtime.now`."""

from collections.abc import AsyncGenerator, Callable, Collection
from typing import Protocol

from agentloop.decisions import Verdict
from agentloop.errors import ProviderError, StoreError
from agentloop.events import Event, Step
from agentloop.provider import ModelRequest, ModelResponse
from agentloop.record import Json
from agentloop.summary import ConversationSummary
from agentloop.tools import AnyTool
from agentloop.transcript import Entry, ToolCallPart, ToolResultPart, Transcript


class Cancelled(BaseException):
    """Stops a run whose result nobody waits for, where no task is there to cancel."""


class ToolJob(Protocol):
    """A tool call under way."""

    @property
    def done(self) -> bool:
        """Whether `result` is ready."""

    def result(self) -> tuple[ToolResultPart, float]:
        """The result and the seconds that it took. Only what should stop the run is raised."""

    def cancel(self) -> bool:
        """Tell the call that nobody waits for it. True if it has not begun, and now never will."""


class Runtime(Protocol):
    """Does the work of one run."""

    def now(self) -> float:
        """Read the clock, in seconds."""

    def new_id(self) -> str:
        """Make a unique id of up to 32 letters and digits."""

    def check(self) -> None:
        """Raise `Cancelled` if the run should stop."""

    async def open(self, transcript: Transcript) -> None:
        """Get ready, and bring `transcript` up to date with any store."""

    def record(self, entry: Entry) -> None:
        """Note a change to the transcript, for the next `save`."""

    async def save(self) -> None:
        """Make all that was recorded durable. The loop calls this before each side effect."""

    async def close(
        self, summarise: Callable[[StoreError | None], ConversationSummary], patient: bool
    ) -> None:
        """Save the rest and the summary once, even if the wait ends early or is not `patient`."""

    async def notify(self, *events: Event) -> None:
        """Tell the watching hooks. Their failures are not raised."""

    async def prepare_request(self, request: ModelRequest) -> ModelRequest:
        """Apply the `prepare_request` hooks."""

    async def before_tool(self, call: ToolCallPart) -> Verdict | None:
        """Ask the `before_tool` hooks."""

    async def recover(self, request: ModelRequest, error: ProviderError) -> bool:
        """Ask the `recover` hooks."""

    def estimate_cost(self, response: ModelResponse) -> float | None:
        """Ask the `estimate_cost` hooks."""

    def ask(self, request: ModelRequest) -> AsyncGenerator[Step, None]:
        """Call the model, with retries, and end by the run's deadline."""

    def start_tool(
        self, tool: AnyTool, call: ToolCallPart, arguments: Json, deadline: float
    ) -> ToolJob:
        """Begin a call with its checked arguments. The loop gives up on it at `deadline`."""

    async def wait(self, jobs: Collection[ToolJob], deadline: float) -> None:
        """Return once one of the jobs is done, or at `deadline`."""
