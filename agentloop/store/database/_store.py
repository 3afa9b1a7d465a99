"""A store as its users see it: give it to an agent, and read, steer and delete what it keeps."""

import os
from typing import Self, TypeVar

from pydantic import ValidationError

from agentloop.errors import ConfigurationError, RunEnded, StoreError, describe
from agentloop.store._protocols import ConversationInfo, ConversationNotFound, SteerableClaim
from agentloop.store.database._backend import Backend, Query
from agentloop.store.database._claim import DatabaseClaim, replay
from agentloop.store.database._steering import Listener, steer
from agentloop.summary import ConversationContext, ConversationStatus, ConversationSummary
from agentloop.transcript import Entry, Message, Prompt, Transcript, load_entry

STATUSES = ("running", "interrupted", *ConversationStatus)

Found = TypeVar("Found")


class DatabaseStore:
    """Conversations in a database. Threads, tasks and forked children may share one object.

    Every method blocks, so async code calls them through `asyncio.to_thread`.

    Args:
        backend: The database.
        location: What errors call it. It must hold no password.
    """

    def __init__(self, backend: Backend, location: str) -> None:
        self._backend, self.location = backend, location
        self._listeners: dict[int, Listener] = {}

    def claim(self, context: ConversationContext) -> SteerableClaim:
        """Take a conversation for one run. The agent calls this."""
        return DatabaseClaim(self._backend, self._listener(), context)

    def load(self, conversation_id: str) -> Transcript:
        """The conversation so far, even while it runs."""
        return replay(self._found(conversation_id, self._backend.entries(conversation_id, 0)))

    def entries(self, conversation_id: str, *, after: int = 0) -> list[Entry]:
        """The conversation's entries but the first `after`, at the cost of those alone.

        To follow a run, `apply` them to a transcript and add their number to `after`.
        """
        if after < 0:
            raise ConfigurationError(f"after must be at least 0, not {after}.")
        stored = self._found(conversation_id, self._backend.entries(conversation_id, after))
        return [load_entry(body) for body in stored]

    def info(self, conversation_id: str) -> ConversationInfo:
        """The conversation as a listing shows it, with its status."""
        listed = self._backend.conversations(Query(limit=1, id=conversation_id))
        return self._found(conversation_id, listed or None)[0]

    def summaries(self, conversation_id: str) -> list[ConversationSummary]:
        """The summary of each of its runs that ended, oldest first."""
        stored = self._found(conversation_id, self._backend.summaries(conversation_id))
        try:
            return [ConversationSummary.model_validate_json(body) for body in stored]
        except ValidationError as error:
            problem = f"A summary of {conversation_id!r} is damaged: {describe(error)}"
            raise StoreError(problem) from None

    def conversations(
        self,
        *,
        correlation_id: str | None = None,
        id_prefix: str | None = None,
        status: str | None = None,
        limit: int = 100,
        before: ConversationInfo | None = None,
    ) -> list[ConversationInfo]:
        """List the newest conversations first. For the next page, pass the last as `before`."""
        if status is not None and status not in STATUSES:
            raise ConfigurationError(f"{status!r} is no status. They are: {', '.join(STATUSES)}.")
        if limit < 1:
            raise ConfigurationError(f"limit must be at least 1, not {limit}.")
        query = Query(
            limit=limit,
            id_prefix=id_prefix,
            correlation_id=correlation_id,
            status=status,
            before=before.number if before else None,
        )
        return self._backend.conversations(query)

    def delete(self, conversation_id: str) -> None:
        """Erase a conversation and those of its sub-agents, unless one of them is running."""
        self._found(conversation_id, self._backend.delete(conversation_id) or None)

    def send(self, conversation_id: str, prompt: Prompt, *, timeout_seconds: float = 30.0) -> str:
        """Add a user's message to a run that is live in any process, and return its id.

        When this returns, the message has passed that run's guards and is stored. A `Message`
        whose id the conversation already has is not added again.

        Raises:
            Blocked: A guard denied it. The run goes on.
            RunEnded: No run is live, or it came too late. The message was not stored.
            StoreError: The store failed, or another process did not answer in time.
        """
        given = Message.from_prompt(prompt)
        message_id = given.id or os.urandom(12).hex()
        message = Message.from_prompt(given, id=message_id)
        try:
            steer(self._backend, self._listener(), conversation_id, message, timeout_seconds)
        except RunEnded:
            # The run may have stored it, and have ended or died before it could say so.
            if not replay(self._backend.entries(conversation_id, 0) or ()).has_message(message_id):
                raise
        return message_id

    def cancel(self, conversation_id: str, *, timeout_seconds: float = 30.0) -> bool:
        """Tell a run that is live in any process to stop, and say whether there was one.

        This does not wait for the run to end.
        """
        try:
            steer(self._backend, self._listener(), conversation_id, None, timeout_seconds)
        except RunEnded:
            return False
        return True

    def close(self) -> None:
        """Close the database. A run that is still under way stops at its next write."""
        self._backend.close()

    def __contains__(self, conversation_id: str) -> bool:
        return bool(self._backend.conversations(Query(limit=1, id=conversation_id)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.location!r})"

    def _listener(self) -> Listener:
        """A forked child has none of its parent's runs or threads, so it gets its own."""
        known = self._listeners.get(os.getpid())
        return known or self._listeners.setdefault(os.getpid(), Listener(self._backend.mailbox))

    def _found(self, conversation_id: str, found: Found | None) -> Found:
        if found is None:
            raise ConversationNotFound(
                f"{self.location} holds no conversation {conversation_id!r}."
            )
        return found
