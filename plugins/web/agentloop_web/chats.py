"""A user's chat, and the stored conversations that hold it.

A conversation's id is made from its owner, so no request can name another owner's. A store only
appends: editing or regenerating begins the chat's next revision, which is a new conversation.
"""

import asyncio
import hashlib
import json
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain
from typing import TypeVar

from agentloop.errors import ConfigurationError
from agentloop.store import ConversationInfo, ConversationNotFound, was_stopped
from agentloop.store.database import DatabaseStore
from agentloop.transcript import Entry, Message, Transcript
from agentloop_web.state import PAUSED, STOPPED, ChatState

READING_THREADS = 8
STEERING_THREADS = 64
PAGE = 500

UNFINISHED = "interrupted"

_CONVERSATION_ID = re.compile(r"web-[0-9a-f]{32}-(?P<chat>.+)\.\d+")

T = TypeVar("T")


@dataclass(frozen=True)
class User:
    """Whom a request comes from.

    Attributes:
        owner: Requests with the same owner share their chats, and see nobody else's.
        deps: For the tools and hooks of the runs that the request starts. By default, the agent's.
    """

    owner: str
    deps: object = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not (isinstance(self.owner, str) and self.owner):
            raise ConfigurationError("A user's owner must be text that is not empty.")


class ChatStore:
    """One agent's chats in a store, for async code."""

    def __init__(self, store: DatabaseStore, agent_name: str | None) -> None:
        self._database, self._agent_name = store, agent_name
        self._readers = ThreadPoolExecutor(READING_THREADS, "agentloop-web")
        # Steering waits for another server, which may be frozen. That must not hold up reading.
        self._steerers = ThreadPoolExecutor(STEERING_THREADS, "agentloop-web-steering")

    async def read(self, function: Callable[[], T]) -> T:
        """Call a function that reads the store, as the blocking methods below do."""
        return await asyncio.wrap_future(self._readers.submit(function))

    async def send(self, conversation_id: str, message: Message) -> None:
        """Add a message to a live run, on any server."""
        await asyncio.wrap_future(
            self._steerers.submit(self._database.send, conversation_id, message)
        )

    async def cancel(self, conversation_id: str) -> None:
        """Tell a live run to stop, on any server."""
        await asyncio.wrap_future(self._steerers.submit(self._database.cancel, conversation_id))

    def prefix(self, owner: str, chat_id: str) -> str:
        """What the ids of a chat's conversations begin with."""
        digest = hashlib.sha256(json.dumps([self._agent_name, owner]).encode()).hexdigest()
        return f"web-{digest[:32]}-{chat_id}."

    def newest_revision(self, owner: str, prefix: str) -> int:
        """It is looked up and not counted up to, since earlier revisions may have been deleted."""
        for info in self._listed(1, correlation_id=owner, id_prefix=prefix):
            # The ids of the chat "a.1" also begin with the prefix of the chat "a".
            if (revision := info.id.removeprefix(prefix)).isdecimal():
                return int(revision)
        return 0

    def chats_with(self, status: str) -> Iterator[tuple[ConversationInfo, str]]:
        """This agent's conversations that have this status, each with the id of its chat."""
        for info in self._listed(PAGE, status=status):
            if (match := _CONVERSATION_ID.fullmatch(info.id)) and info.correlation_id:
                if info.id.startswith(self.prefix(info.correlation_id, match["chat"])):
                    yield info, match["chat"]

    def _listed(self, first_page: int, **filters: str) -> Iterator[ConversationInfo]:
        page = self._database.conversations(**filters, limit=first_page, before=None)
        while page:
            yield from page
            page = self._database.conversations(**filters, limit=PAGE, before=page[-1])

    def changes(self, conversation_id: str, after: int) -> tuple[str | None, list[Entry]]:
        """The status and the new entries. In that order, so that a run that has ended is whole."""
        try:
            status = self.status_of(self._database.info(conversation_id))
            return status, self._database.entries(conversation_id, after=after)
        except ConversationNotFound:
            return None, []

    def status_of(self, info: ConversationInfo) -> str:
        """A run that a user stopped stays so. One that its server left is to be resumed."""
        if info.status != "cancelled":
            return info.status
        return STOPPED if was_stopped(self._database, info) else UNFINISHED


class Chat:
    """One request's copy of a chat.

    Attributes:
        status: Of its last run, "running" or `UNFINISHED`; None if nothing is stored.
        last_prompt_id: The newest message that the request has found or brought.
    """

    def __init__(self, store: ChatStore, user: User, id: str, revision: int = 0) -> None:
        self.store, self.user, self._id = store, user, id
        self._prefix = store.prefix(user.owner, id)
        self.last_prompt_id: str | None = None
        self.switch_to(revision)

    def switch_to(self, revision: int) -> None:
        """Use this revision from now on, and forget what was read."""
        self.revision, self.conversation_id = revision, f"{self._prefix}{revision}"
        self.transcript, self._entries_read = Transcript(), 0
        self.status: str | None = None

    def copy(self) -> "Chat":
        """The same revision, of which nothing is read yet."""
        copy = Chat(self.store, self.user, self._id, self.revision)
        copy.last_prompt_id = self.last_prompt_id
        return copy

    def may_answer(self, transcript: Transcript) -> bool:
        """False once a later request has brought a message, whose `deps` may grant less."""
        last = _last_from_a_request(transcript)
        if last is None or last.id == self.last_prompt_id:
            return True
        return self.user.deps is None and not last.metadata["has_deps"]

    @property
    def is_under_way(self) -> bool:
        """Whether a run is going on, or should be."""
        return self.status in ("running", UNFINISHED)

    def state(self) -> ChatState:
        """The chat as last read."""
        state = ChatState(self.transcript, len(self.transcript.messages))
        if not self.is_under_way:
            state.end(self.status or "completed")
        return state

    def prompts(self) -> list[Message]:
        """The user's messages, read or not."""
        messages = [*self.transcript.messages, *self.transcript.inbox]
        return [message for message in messages if message.written_by_user]

    async def load_newest(self) -> None:
        """Read the newest revision."""

        def read_newest() -> tuple[int, str | None, list[Entry]]:
            revision = self.store.newest_revision(self.user.owner, self._prefix)
            after = self._entries_read if revision == self.revision else 0
            return revision, *self.store.changes(f"{self._prefix}{revision}", after)

        revision, status, entries = await self.store.read(read_newest)
        if revision != self.revision:
            self.switch_to(revision)
        self._apply(status, entries)
        last = _last_from_a_request(self.transcript)
        self.last_prompt_id = last.id if last else None

    async def refresh(self) -> None:
        """Read what is new in this revision."""
        id, after = self.conversation_id, self._entries_read
        status, entries = await self.store.read(lambda: self.store.changes(id, after))
        self._apply(status, entries)

    def _apply(self, status: str | None, entries: list[Entry]) -> None:
        for entry in entries:
            self.transcript.apply(entry)
        self._entries_read += len(entries)
        self.status = UNFINISHED if status == PAUSED and self.transcript.inbox else status


def _last_from_a_request(transcript: Transcript) -> Message | None:
    """The application may send messages too, through the store. Those bring no `deps`."""
    newest_first = chain(reversed(transcript.inbox), reversed(transcript.messages))
    return next((each for each in newest_first if "has_deps" in each.metadata), None)


def with_inbox_read(transcript: Transcript) -> Transcript:
    """A copy in which unread messages have given up the pending calls, as any new prompt does."""
    copy = transcript.working_copy()
    for entry in copy.closing_entries() if copy.inbox else ():
        copy.apply(entry)
    return copy
