"""What `DatabaseStore` asks of a database. Any thread may call, and failures are `StoreError`s.

A conversation counts as stored once it has an entry. Until then, only `claim` and `holder` see it.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from agentloop.errors import ConversationBusy
from agentloop.store._protocols import ConversationInfo
from agentloop.summary import ConversationContext, ConversationSummary
from agentloop.transcript import Entry


class Holder(NamedTuple):
    """Who has claimed a conversation.

    Attributes:
        token: A random number of 62 bits, new for each claim. Each write must show it.
        address: The public key of the holder's process, to which its mail is sealed.
    """

    token: int
    address: bytes


class Query(NamedTuple):
    """Which conversations to list. None matches all, and `before` is a `number`."""

    limit: int
    id: str | None = None
    id_prefix: str | None = None
    correlation_id: str | None = None
    status: str | None = None
    before: int | None = None


class BackendClaim(Protocol):
    """A claim, as the database keeps it. Once it is lost, writes raise `claim_lost`.

    A write that is given a `context` also takes the conversation's provider and model from it, and
    its agent name and correlation id unless those are None.
    """

    def append(self, entries: Sequence[Entry], context: ConversationContext | None) -> None:
        """Store all the entries durably, or none."""

    def release(self, summary: ConversationSummary, context: ConversationContext | None) -> None:
        """Store the summary and end the claim. Without a `context`, restore the earlier status."""

    def abandon(self) -> None:
        """Let the claim lapse, if it has not ended. This never fails."""


class Mailbox(Protocol):
    """Sealed letters on their way to the holders of claims, and their answers."""

    @property
    def poll_seconds(self) -> float:
        """How often a process that holds claims should ask for `unanswered`."""

    def post(self, letter_id: int, address: bytes, body: bytes, keep_seconds: float) -> None:
        """Add a letter, and remove those that have been kept for their time."""

    def unanswered(self, address: bytes) -> list[int] | None:
        """The ids of the letters that wait, or None if none was posted since the last call."""

    def read(self, letter_id: int, *, answered: bool) -> bytes | None:
        """The body of the letter, if it is there and in that state."""

    def answer(self, letter_id: int, body: bytes) -> None:
        """Replace the body with the answer."""

    def discard(self, letter_id: int) -> None:
        """Remove the letter."""


class Backend(Protocol):
    """One database of conversations."""

    @property
    def mailbox(self) -> Mailbox:
        """Its letters."""

    def claim(
        self, context: ConversationContext, holder: Holder
    ) -> tuple[BackendClaim, Sequence[str]]:
        """Claim a conversation and give its entries' JSON, or raise `conversation_busy`.

        Only a conversation that is not yet stored is described by `context`.
        """

    def holder(self, conversation_id: str) -> Holder | None:
        """Who holds it. After None, no earlier claim on it can write."""

    def entries(self, conversation_id: str, after: int) -> Sequence[str] | None:
        """The JSON of each entry but the first `after`, or None if it is not stored."""

    def summaries(self, conversation_id: str) -> Sequence[str] | None:
        """The JSON of each summary, oldest first, or None if it is not stored."""

    def conversations(self, query: Query) -> list[ConversationInfo]:
        """The newest first."""

    def delete(self, conversation_id: str) -> bool:
        """Erase it and its descendants, unless any is held. Say whether it was stored."""

    def close(self) -> None:
        """Refuse all further use."""


def conversation_busy(conversation_id: str) -> ConversationBusy:
    """The error for a conversation that a live run holds."""
    return ConversationBusy(
        f"Another run is advancing the conversation {conversation_id!r}. "
        "Try again when it has ended."
    )


def claim_lost(conversation_id: str) -> ConversationBusy:
    """The error for a write whose token is no longer the conversation's."""
    return ConversationBusy(f"This run no longer holds the conversation {conversation_id!r}.")
