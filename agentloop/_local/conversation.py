"""What a client sees of the conversation that it is called for, and where its notes are kept."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import count

from pydantic import JsonValue

from agentloop._local.family import ParentLink, task_checksum, writers_of
from agentloop.client import Conversation
from agentloop.loop import Ledger
from agentloop.store._journal import Journal
from agentloop.store._writer import StoreWriter
from agentloop.transcript import Entry, Message, Note, Transcript

HOOK_RUN = "hook run"


@dataclass(repr=False)
class LocalConversation:
    """Keeps notes in its own transcript. It has no `Family`, which would make a cycle."""

    id: str | None
    transcript: Transcript
    record: Callable[[Entry], None]
    save: Callable[[], None]
    check_spending: Callable[[], None]

    @classmethod
    def of_run(
        cls,
        conversation_id: str,
        journal: Journal,
        ledger: Ledger,
        writer: StoreWriter | None,
        above: ParentLink | None,
    ) -> "LocalConversation":
        save = partial(_flush, writer, above)
        return cls(conversation_id, journal.transcript, journal.record, save, ledger.check)

    @property
    def notes(self) -> Mapping[str, JsonValue]:
        return self.transcript.notes.copy()

    def note(self, key: str, value: JsonValue) -> None:
        self.record(Note(key=key, value=value))


def _flush(writer: StoreWriter | None, above: ParentLink | None) -> None:
    for each in writers_of(writer, above):
        each.flush()


class HookConversation:
    """That of a run which a hook has started, such as a summariser's.

    Nobody resumes such a run: when its parent is resumed, the hook starts another. So the client's
    notes are kept in the parent, under a prefix, for that later run to find. The messages are not,
    since they may hold what a guard removes.
    """

    def __init__(
        self, own: Conversation, link: ParentLink, agent_name: str | None, prompt: Message
    ) -> None:
        self._link, self._parent = link, link.family.conversation
        self.id, self.transcript = self._parent.id, own.transcript
        self.save, self.check_spending = own.save, own.check_spending
        with link.family.lock:
            self._prefix = self._choose_prefix(task_checksum(agent_name, prompt))
            link.family.hook_runs[self._prefix] = link

    def _choose_prefix(self, task: int) -> str:
        """The one that this task had at this step, if it has left notes there.

        Otherwise the run takes over any notes of an earlier step, as no other run will want them.
        """
        parent, runs = self._parent, self._link.family.hook_runs
        taken = {prefix for prefix, link in runs.items() if not link.ended}
        step = f"{HOOK_RUN} {len(parent.transcript.messages)} "
        own = next(prefix for n in count() if (prefix := f"{step}{task} {n}/") not in taken)
        noted = [key[: key.find("/") + 1] for key in parent.notes if key.startswith(HOOK_RUN)]
        if own in noted:
            return own
        return next((old for old in noted if old not in taken and not old.startswith(step)), own)

    @property
    def notes(self) -> Mapping[str, JsonValue]:
        return {
            key.removeprefix(self._prefix): value
            for key, value in self._parent.notes.items()
            if key.startswith(self._prefix)
        }

    def note(self, key: str, value: JsonValue) -> None:
        if not self._link.ended:  # another run may have the prefix by now
            self._parent.note(self._prefix + key, value)
