"""The journal through which a run writes to its store."""

from collections import deque
from collections.abc import Callable
from threading import Lock
from typing import ParamSpec, TypeVar

from agentloop.errors import AgentLoopError, StoreError
from agentloop.store._protocols import Claim, Store
from agentloop.summary import ConversationContext, ConversationSummary
from agentloop.transcript import Entry, ToolResultPart, ToolStart, Transcript

P = ParamSpec("P")
R = TypeVar("R")


class Journal:
    """Writes one run's entries in order, even when a write is still under way as the run ends."""

    def __init__(self, store: Store, context: ConversationContext) -> None:
        self._store, self._context = store, context
        self._claim: Claim | None = None
        self._closed = False
        self._lock = Lock()
        self.unsaved: deque[Entry] = deque()

    def open(self, given: Transcript) -> Transcript:
        """Claim the conversation, and return the transcript to go on from."""
        with self._lock:
            if self._closed:
                return given
            self._claim = _guarded(self._store.claim, self._context)
            stored = self._claim.transcript
            if not given.messages:
                return stored
            results = _results_to_catch_up(stored, given)
            for result in results:
                stored.apply(result)
            if not _begins_with(given, stored):
                raise StoreError(
                    f"The stored conversation {self._context.conversation_id!r} has moved on from "
                    "this transcript, or differs from it. Pass an empty Transcript() to go on from "
                    "the stored one, or use a new conversation_id."
                )
            pending = {call.id for call in given.pending_tool_calls()}
            started = sorted(pending & {*given.started_calls, *stored.started_calls})
            self.unsaved.extend([*results, *given.messages[len(stored.messages) :]])
            self.unsaved.extend(ToolStart(call_id=call_id) for call_id in started)
            return Transcript(messages=given.messages, started_calls=started)

    def flush(self) -> None:
        """Write what is unsaved. What could not be written stays unsaved."""
        with self._lock:
            if self._claim and (entries := list(self.unsaved.copy())):
                _guarded(self._claim.append, entries)
                for _ in entries:
                    self.unsaved.popleft()

    def close(self, summarise: Callable[[StoreError | None], ConversationSummary]) -> None:
        """Write the rest and the summary, which tells if the rest failed, and end the claim."""
        failure = None
        try:
            self.flush()
        except StoreError as error:
            failure = error
            raise
        finally:
            with self._lock:
                self._closed, claim, self._claim = True, self._claim, None
                if claim:
                    _guarded(claim.release, summarise(failure))


def _begins_with(given: Transcript, stored: Transcript) -> bool:
    """Compared as JSON where need be, since a tuple in a client's reply is stored as a list."""
    return len(given.messages) >= len(stored.messages) and all(
        ours == theirs or ours.model_dump_json() == theirs.model_dump_json()
        for ours, theirs in zip(given.messages, stored.messages, strict=False)
    )


def _results_to_catch_up(stored: Transcript, given: Transcript) -> list[ToolResultPart]:
    """The rest of a half-stored batch, as after a write that failed."""
    if not 0 < len(stored.messages) <= len(given.messages) or stored.messages[-1].role != "user":
        return []
    pending = {call.id for call in stored.pending_tool_calls()}
    results = given.messages[len(stored.messages) - 1].tool_results
    return [result for result in results if result.call_id in pending]


def _guarded(action: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
    try:
        return action(*args, **kwargs)
    except AgentLoopError:
        raise
    except Exception as error:
        raise StoreError(f"The store failed: {type(error).__name__}: {error}") from error
