"""What a workflow knows of its conversation, from one run to the next."""

from collections import deque
from dataclasses import dataclass, field

from pydantic_core import to_json

from agentloop.transcript import Entry, Message, Transcript
from agentloop_temporal.faults import Fault
from agentloop_temporal.logs import Log


@dataclass
class ConversationState:
    """The transcript and its journal, and what waits to get into them.

    Attributes:
        unguarded: Entries, in order, of which the first prompt has yet to pass the guards.
        sent: The messages that came during a run and that it has yet to take, with their keys.
        receipts: By its key, why an order was refused, or None if it was taken.
        cancelled: Whether someone has cancelled the latest run.
    """

    transcript: Transcript = field(default_factory=Transcript)
    journal: Log = field(default_factory=Log)
    unguarded: deque[Entry] = field(default_factory=deque)
    sent: deque[tuple[str, Message]] = field(default_factory=deque)
    receipts: dict[str, Fault | None] = field(default_factory=dict)
    cancelled: bool = False

    def record(self, entry: Entry) -> None:
        """Change the transcript, and write that in the journal."""
        self.transcript.apply(entry)
        self.journal.append(to_json(entry))
