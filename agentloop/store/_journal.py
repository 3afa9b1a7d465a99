"""The one way by which a run changes its transcript.

A run's tools, sub-agents and steering threads all record here, so the transcript, the store and any
parent's transcript get the same entries in the same order.
"""

from collections.abc import Callable
from threading import RLock

from agentloop.errors import RunEnded, TranscriptError
from agentloop.transcript import Entry, Message, Queued, Transcript
from agentloop.transcript._transcript import IN_USE, holders

TAMPERED = (
    "The transcript's messages were changed while a run was using it. That change is undone, and "
    "the run has stopped. To add a message to a live run, use the stream's send()."
)


class Journal:
    """One run's hold on its transcript.

    Attributes:
        followers: Each is given every entry, as it is recorded.
    """

    def __init__(self, transcript: Transcript) -> None:
        self.transcript = transcript
        self.followers: list[Callable[[Entry], None]] = []
        self.takes_messages = False
        self._lock = RLock()  # the garbage collector may end a run while we hold it
        self._held = self._tampered = False
        self._mirror: list[Message] | None = None

    def hold(self) -> None:
        """Take the transcript. Raises `TranscriptError` if another run has it."""
        if holders.setdefault(id(self.transcript), self) is not self:
            raise TranscriptError(IN_USE)
        self._held = True

    def go_on_from(self, current: Transcript) -> None:
        """Take over the state of `current`. From here on, a change by anyone else is noticed."""
        with self._lock:
            vars(self.transcript).update(vars(current))
            self._mirror = self.transcript.messages.copy()

    def record(self, entry: Entry) -> None:
        """Apply an entry. One that comes after the release, from abandoned work, is dropped."""
        with self._lock:
            if not self._held:
                return
            messages, mirror = self.transcript.messages, self._mirror
            if mirror is not None and (
                len(mirror) != len(messages) or mirror[-1:] != messages[-1:]
            ):
                self._undo_tampering()
            # If Ctrl-C lands between these lines, our own entry must not count as tampering.
            self._mirror = None
            self.transcript.apply(entry, holder=self)
            if mirror is not None:  # an entry changes no message but the last
                unchanged = max(len(mirror) - 1, 0)
                mirror[unchanged:] = self.transcript.messages[unchanged:]
            self._mirror = mirror
            for follower in self.followers:
                follower(entry)

    def queue(self, message: Message) -> None:
        """Put a message in the inbox, unless it is there already."""
        with self._lock:
            if not self.transcript.has_message(message.id):
                self.check_takes_messages()
                self.record(Queued(message=message))

    def check_takes_messages(self) -> None:
        """Raise `RunEnded` if a message would not be read."""
        if not self.takes_messages:
            raise RunEnded("The run has ended, or has not begun. Start a run with this message.")

    def close_inbox(self) -> bool:
        """Take no more messages, unless one is unread. Say whether that was done."""
        with self._lock:
            self.takes_messages = bool(self.transcript.inbox)
            return not self.takes_messages

    def check(self) -> None:
        """Raise `TranscriptError` if someone else has changed the messages."""
        with self._lock:
            self._undo_tampering()
        if self._tampered:
            raise TranscriptError(TAMPERED)

    def release(self) -> None:
        """Give the transcript back."""
        with self._lock:
            if self._held:
                self._undo_tampering()
                self._held = self.takes_messages = False
                self.followers, self._mirror = [], None
                del holders[id(self.transcript)]

    def _undo_tampering(self) -> None:
        if self._mirror is not None and self._mirror != self.transcript.messages:
            self.transcript.messages, self._tampered = self._mirror.copy(), True
