"""What a store must do."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from agentloop.summary import ConversationContext, ConversationSummary
from agentloop.transcript import Entry, Transcript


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
