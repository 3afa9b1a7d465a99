"""Writes one run's entries to its store. Every method blocks, and so is called on a thread."""

from collections import deque
from collections.abc import Callable
from threading import Lock
from typing import ParamSpec, TypeVar

from agentloop.errors import AgentLoopError, StoreError
from agentloop.store._protocols import Claim, LiveRun, Store
from agentloop.summary import ConversationContext, ConversationSummary
from agentloop.transcript import Entry, Transcript, missing_entries

P = ParamSpec("P")
R = TypeVar("R")


class StoreWriter:
    """Keeps the entries in order, even when a write is still under way as the run ends."""

    def __init__(self, store: Store, context: ConversationContext) -> None:
        self.store, self._context = store, context
        self._claim: Claim | None = None
        self._closed = False
        self._lock = Lock()
        self.unsaved: deque[Entry] = deque()

    def open(self, given: Transcript) -> Transcript:
        """Claim the conversation, and return the transcript to go on from."""
        with self._lock:
            if self._closed:
                return given
            self._claim = _guarded(self.store.claim, self._context)
            stored = self._claim.transcript
            pauses = [] if stored.identity else stored.version_1_pauses()
            for pause in pauses:
                stored.apply(pause)
            if (missing := missing_entries(stored, given)) is None:
                raise StoreError(
                    f"The stored conversation {self._context.conversation_id!r} has moved on from "
                    "this transcript, or differs from it. Pass an empty Transcript() to go on from "
                    "the stored one, or transcript.fork() to begin another."
                )
            for entry in missing:
                stored.apply(entry)
            self.unsaved.extend([*pauses, *missing])
            return stored

    def listen(self, run: LiveRun) -> None:
        """Have the claim pass on what other processes send, if it can. This does not block."""
        if listen := getattr(self._claim, "listen", None):
            _guarded(listen, run)

    def flush(self) -> None:
        """Write what is unsaved. What could not be written stays unsaved."""
        with self._lock:
            if entries := list(self.unsaved.copy()):
                if self._claim is None:
                    raise StoreError("The run ended before this could be stored.")
                _guarded(self._claim.append, entries)
                for _ in entries:
                    self.unsaved.popleft()

    def close(self, summarise: Callable[[StoreError | None], ConversationSummary]) -> None:
        """Write the rest and the summary, which tells if the rest failed, and end the claim."""
        failure = None
        try:
            if not self._closed:
                self.flush()
        except StoreError as error:
            failure = error
            raise
        finally:
            with self._lock:
                self._closed, claim, self._claim = True, self._claim, None
                if claim:
                    _guarded(claim.release, summarise(failure))


def _guarded(action: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
    try:
        return action(*args, **kwargs)
    except AgentLoopError:
        raise
    except Exception as error:
        raise StoreError(f"The store failed: {type(error).__name__}: {error}") from error
