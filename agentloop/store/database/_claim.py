"""One run's claim on a conversation in a database."""

from collections.abc import Iterable, Sequence

from agentloop.store._protocols import LiveRun
from agentloop.store.database._backend import Backend, Holder
from agentloop.store.database._steering import Listener, random_id
from agentloop.summary import ConversationContext, ConversationSummary
from agentloop.transcript import Charge, Entry, Handoff, Transcript, load_entry
from agentloop.transcript._entries import last_reply_charge


class DatabaseClaim:
    """A `SteerableClaim`.

    A resume that is refused, say for a wrong call id or by a guard, must neither hide a waiting
    approval nor hand the conversation to another agent. So a run leaves its mark on the listing
    only once it has done something.

    A run's context names the model of the agent that was run. After a handoff another agent may
    answer, so from then on the listing names the model of the last reply.
    """

    def __init__(self, backend: Backend, listener: Listener, context: ConversationContext) -> None:
        self._context, self._listener, self._token = context, listener, random_id()
        listener.expect(self._token)
        try:
            self._claim, stored = backend.claim(context, Holder(self._token, listener.address))
        except BaseException:
            listener.forget(self._token)
            raise
        try:
            self.transcript = replay(stored)
        except BaseException:
            self._end()
            raise
        self._is_new, self._is_handed_off = not stored, bool(self.transcript.handoffs)
        self._last_reply = last_reply_charge(self.transcript.charges)
        self._listed: ConversationContext | None = None

    def listen(self, run: LiveRun) -> None:
        """Pass what is sent through the store on to `run`."""
        self._listener.connect(self._token, run)

    def append(self, entries: Sequence[Entry]) -> None:
        """Store all the entries durably, or none."""
        if not entries:
            return
        self._is_handed_off |= any(isinstance(entry, Handoff) for entry in entries)
        self._last_reply = last_reply_charge(entries) or self._last_reply
        # A guard that refuses the run may have been charged for a model call.
        acts = self._is_new or not all(isinstance(entry, Charge) for entry in entries)
        listing = self._listing() if acts else self._listed
        self._claim.append(entries, None if listing == self._listed else listing)
        self._listed = listing

    def release(self, summary: ConversationSummary) -> None:
        """Store the summary, and give up the claim even if that fails."""
        refused = summary.status in ("error", "blocked") and not summary.iterations
        try:
            self._claim.release(summary, None if refused and not self._listed else self._listing())
        finally:
            self._end()

    def _listing(self) -> ConversationContext:
        if not (self._is_handed_off and (reply := self._last_reply)):
            return self._context
        return self._context.model_copy(update={"provider": reply.provider, "model": reply.model})

    def _end(self) -> None:
        self._listener.forget(self._token)
        self._claim.abandon()


def replay(stored: Iterable[str]) -> Transcript:
    """The transcript that the JSON of these entries adds up to."""
    transcript = Transcript()
    for body in stored:
        transcript.apply(load_entry(body))
    return transcript
