"""One run's claim on a conversation in a database."""

from collections.abc import Iterable, Sequence

from agentloop.store._protocols import LiveRun
from agentloop.store.database._backend import Backend, Holder
from agentloop.store.database._steering import Listener, random_id
from agentloop.summary import ConversationContext, ConversationSummary
from agentloop.transcript import Charge, Entry, Transcript, load_entry


class DatabaseClaim:
    """A `SteerableClaim`.

    A resume that is refused, say for a wrong call id or by a guard, must neither hide a waiting
    approval nor hand the conversation to another agent. So a run leaves its mark on the listing
    only once it has done something.
    """

    def __init__(self, backend: Backend, listener: Listener, context: ConversationContext) -> None:
        self._context, self._listener, self._token = context, listener, random_id()
        listener.expect(self._token)
        try:
            self._hold, stored = backend.take(context, Holder(self._token, listener.address))
        except BaseException:
            listener.forget(self._token)
            raise
        try:
            self.transcript = replay(stored)
        except BaseException:
            self._end()
            raise
        self._is_new, self._has_acted = not stored, False

    def listen(self, run: LiveRun) -> None:
        """Pass what is sent through the store on to `run`."""
        self._listener.connect(self._token, run)

    def append(self, entries: Sequence[Entry]) -> None:
        """Store all the entries durably, or none."""
        if entries:
            # A guard that refuses the run may have been charged for a model call.
            acts = self._is_new or not all(isinstance(entry, Charge) for entry in entries)
            self._hold.append(entries, self._context if acts and not self._has_acted else None)
            self._has_acted |= acts

    def release(self, summary: ConversationSummary) -> None:
        """Store the summary, and give up the claim even if that fails."""
        refused = summary.status in ("error", "blocked") and not summary.iterations
        try:
            self._hold.release(summary, None if refused and not self._has_acted else self._context)
        finally:
            self._end()

    def _end(self) -> None:
        self._listener.forget(self._token)
        self._hold.drop()


def replay(stored: Iterable[str]) -> Transcript:
    """The transcript that the JSON of these entries adds up to."""
    transcript = Transcript()
    for body in stored:
        transcript.apply(load_entry(body))
    return transcript
