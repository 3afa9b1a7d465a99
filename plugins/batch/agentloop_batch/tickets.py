"""What a conversation keeps of its call in a batch, so that any process can collect the reply."""

from agentloop.client import Conversation
from agentloop.record import Record
from agentloop.transcript import checksum


class Ticket(Record):
    """One item of one batch.

    Attributes:
        label: Ours for the batch. It is known before the batch exists.
        number: Of the item.
        size: How many items the batch has.
        sent_at: Just before the batch was submitted, in seconds since the epoch.
        batch_id: The provider's. Without it, the batch may or may not exist.
        cancellable: Each of the batch's calls has a fallback, so any of them may cancel it.
    """

    label: str
    number: int
    size: int
    sent_at: float
    batch_id: str | None = None
    cancellable: bool = False


class _Note(Record):
    ticket: Ticket
    conversation_id: str | None
    position: str


class TicketHolder:
    """Keeps one model call's ticket in its conversation's notes. Outside a run it keeps nothing.

    Attributes:
        found: The ticket that an earlier run of the conversation left.
        is_current: Whether that is for this very call. If not, the conversation has moved on.
    """

    found: Ticket | None = None
    is_current = False

    def __init__(self, conversation: Conversation | None, key: str) -> None:
        self._conversation, self._key = conversation, key
        if conversation is None or not conversation.transcript.messages:
            return
        # The request would tell less: a system prompt with the time in it differs in each run.
        last = conversation.transcript.messages[-1]
        self._position = f"{last.id} {checksum(last.content)}"
        if saved := conversation.notes.get(key):
            note = _Note.model_validate(saved)
            if note.conversation_id == conversation.id:  # a fork has a copy of the notes
                self.found, self.is_current = note.ticket, note.position == self._position

    def keep(self, ticket: Ticket) -> None:
        """Put a ticket in the transcript, in place of any other."""
        if self._conversation:
            note = _Note(
                ticket=ticket, conversation_id=self._conversation.id, position=self._position
            )
            self._conversation.note(self._key, note.model_dump())

    def save(self) -> None:
        """Block until the store has it."""
        if self._conversation:
            self._conversation.save()

    def discard(self) -> None:
        """Take it out. That is stored together with whatever the run records next."""
        if self._conversation and self._key in self._conversation.notes:
            self._conversation.note(self._key, None)
