"""A chat at one moment: what is stored, and what only the server that runs it knows."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from agentloop.events import Delta
from agentloop.transcript import NEVER_RAN, Transcript

MAX_PROGRESS_KEPT = 1000

PAUSED = "awaiting_approval"
STOPPED = "stopped"
UNAVAILABLE = "unavailable"

NOT_RUN = "This call was not run."

_FAILURES = {
    "blocked": "The answer was blocked.",
    "deadline_exceeded": "The answer took too long.",
    "iteration_limit": "The answer took too many steps.",
    "provider_error": "The model could not answer.",
    "spend_limit": "The spending limit was reached.",
    "token_limit": "The answer was too long.",
    UNAVAILABLE: "The server is unavailable. Connect again to see the rest.",
}


def failure_of(ending: str | None) -> str | None:
    """What a user is told of a run that ended with this status, if that is a failure."""
    if ending in (None, "completed", "refused", "truncated", PAUSED, STOPPED):
        return None
    return _FAILURES.get(ending or "", "Something went wrong.")


@dataclass(eq=False)
class Draft:
    """One attempt at the reply that will stand at `index`."""

    index: int
    deltas: list[Delta] = field(default_factory=list)
    discarded: bool = False


class Progress(NamedTuple):
    """What a tool reported. `number` rises with each report in this process."""

    number: int
    call_id: str
    data: Any


@dataclass(eq=False)
class ChatState:
    """All that a stream can show. A live run updates its own.

    Attributes:
        stored: How many of the messages are in the store. A run that loses its claim may hold more.
        ending: The last run's status, or `STOPPED`; None while there is more to come.
        version: Rises whenever more than the draft has changed.
        starting_calls: The ids of the calls that the run has announced, before it records them.
    """

    transcript: Transcript
    stored: int
    ending: str | None = None
    version: int = 0
    draft: Draft | None = None
    progress: deque[Progress] = field(default_factory=lambda: deque(maxlen=MAX_PROGRESS_KEPT))
    starting_calls: set[str] = field(default_factory=set)

    def end(self, ending: str) -> None:
        """Nothing follows. Unless this is a pause, calls without a result are shown as given up."""
        if ending != PAUSED and (results := self.transcript.closing_results()):
            self.transcript = self.transcript.working_copy()
            for result in results:
                content = NOT_RUN if result.content == NEVER_RAN else result.content
                self.transcript.apply(result.model_copy(update={"content": content}))
        self.stored, self.ending = len(self.transcript.messages), ending
