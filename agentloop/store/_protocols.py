"""What a store must do, and what it may do besides."""

from collections.abc import Sequence
from datetime import datetime
from typing import Protocol, runtime_checkable

from agentloop.errors import RunCancelled, StoreError
from agentloop.record import Record
from agentloop.summary import ConversationContext, ConversationSummary
from agentloop.transcript import Entry, Prompt, Transcript


class Claim(Protocol):
    """One run's sole right to advance a conversation. Calls come from any thread, one at a time."""

    @property
    def transcript(self) -> Transcript:
        """What was stored when the claim was made: `Transcript.apply` over all the entries."""

    def append(self, entries: Sequence[Entry]) -> None:
        """Store all the entries durably or none of them. Raise if the claim has been lost."""

    def release(self, summary: ConversationSummary) -> None:
        """Store the summary. Give up the claim even if that fails."""


@runtime_checkable
class Store(Protocol):
    """Where an agent keeps its conversations. A dead process's claim must lapse."""

    def claim(self, context: ConversationContext) -> Claim:
        """Open or create a conversation. Raise `ConversationBusy` if another run holds it."""


class LiveRun(Protocol):
    """A run under way. Any thread may call these, but not from within a method of the claim."""

    def send(self, prompt: Prompt) -> None:
        """Guard a message and store it for the run's next step. This blocks until then.

        A message whose id the conversation already has is not added again.

        Raises:
            Blocked: A guard denied it.
            RunEnded: The run has ended, or is about to.
        """

    def cancel(self) -> None:
        """Stop the run. This does not wait for it."""


@runtime_checkable
class SteerableClaim(Claim, Protocol):
    """The claim of a store that passes `send` and `cancel` on from other processes."""

    def listen(self, run: LiveRun) -> None:
        """Pass them to `run`, from now until the release. This must not block."""


class ConversationNotFound(StoreError, LookupError):
    """Nothing is stored under this id."""


class ConversationInfo(Record):
    """A conversation in a listing.

    Attributes:
        number: Its place in the order of creation.
        status: The last run's `ConversationStatus`; or "running"; or "interrupted", if that run
            died or could not store its summary.
    """

    number: int
    id: str
    correlation_id: str | None
    parent_id: str | None
    agent_name: str | None
    provider: str
    model: str
    status: str
    created_at: datetime
    updated_at: datetime


@runtime_checkable
class ListingStore(Store, Protocol):
    """A store that can say what it holds, as `Agent.recover` needs."""

    def conversations(
        self, *, status: str | None = ..., limit: int = ..., before: ConversationInfo | None = ...
    ) -> list[ConversationInfo]:
        """List the newest conversations first. For the next page, pass the last as `before`."""

    def summaries(self, conversation_id: str) -> list[ConversationSummary]:
        """The summary of each of its runs that ended, oldest first."""

    def __contains__(self, conversation_id: str) -> bool: ...


def was_stopped(store: ListingStore, info: ConversationInfo) -> bool:
    """Whether someone asked to cancel the last run. A shutdown or Ctrl-C leaves "cancelled" too."""
    summaries = store.summaries(info.id) if info.status == "cancelled" else []
    # A resume that was refused has left a later summary, and the status as it was.
    causes = [summary.error_type for summary in summaries if summary.status == "cancelled"]
    return causes[-1:] == [RunCancelled.__name__]
