"""The store as its users see it: give it to an agent, and list, load and delete what it keeps."""

import json
import os
import sqlite3
from typing import Self, TypeGuard

from pydantic import ValidationError

from agentloop.errors import ConfigurationError, StoreError, describe
from agentloop.store import Claim, ConversationInfo, ConversationNotFound
from agentloop.summary import ConversationContext, ConversationStatus, ConversationSummary
from agentloop.transcript import Transcript
from agentloop_sqlite.claim import SQLiteClaim, find, read_entries, refuse_if_running, replay
from agentloop_sqlite.database import Database
from agentloop_sqlite.locks import lock_file

STATUSES = ("running", "interrupted", *ConversationStatus)

_LIST = """
SELECT * FROM (
    SELECT number, id, correlation_id, parent_id, agent_name, provider, model, created_at,
        updated_at, status AS stored_status,
        CASE WHEN status = 'running' AND (claim IS NULL OR claim IN (
            SELECT value FROM json_each(:lapsed)
        )) THEN 'interrupted' ELSE status END AS status
    FROM conversations WHERE checksum IS NOT NULL
) WHERE {} ORDER BY number DESC LIMIT :limit
"""
_FILTERS = {
    "correlation_id": "correlation_id = :correlation_id",
    "status": "stored_status = replace(:status, 'interrupted', 'running') AND status = :status",
    "before": "number < :before",
}


class SQLiteStore:
    """Conversations in the file at `path`, which is made if need be. Use it in `with`.

    Threads, tasks and processes on one machine may share the file, and the object.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if os.fspath(path) in ("", ":memory:"):
            raise ConfigurationError("SQLiteStore needs the path of a file, such as 'agent.db'.")
        self.path = os.path.realpath(os.path.expanduser(path))
        self._database = Database(self.path)

    def claim(self, context: ConversationContext) -> Claim:
        """Take a conversation for one run. The agent calls this."""
        return SQLiteClaim(self._database, context)

    def load(self, conversation_id: str) -> Transcript:
        """The conversation so far, even while it runs."""
        with self._database.transaction(write=False) as connection:
            entries = read_entries(connection, self._stored(connection, conversation_id))
        return replay(entries)

    def summaries(self, conversation_id: str) -> list[ConversationSummary]:
        """The summary of each of its runs that ended, oldest first."""
        with self._database.transaction(write=False) as connection:
            rows = connection.execute(
                "SELECT body FROM summaries WHERE conversation = ? ORDER BY position",
                (self._stored(connection, conversation_id)["number"],),
            ).fetchall()
        try:
            return [ConversationSummary.model_validate_json(body) for (body,) in rows]
        except ValidationError as error:
            problem = f"A summary of {conversation_id!r} is damaged: {describe(error)}"
            raise StoreError(problem) from None

    def conversations(
        self,
        *,
        correlation_id: str | None = None,
        status: str | None = None,
        limit: int = 100,
        before: ConversationInfo | None = None,
    ) -> list[ConversationInfo]:
        """List the newest conversations first. For the next page, pass the last as `before`."""
        if status is not None and status not in STATUSES:
            raise ConfigurationError(f"{status!r} is no status. They are: {', '.join(STATUSES)}.")
        if limit < 1:
            raise ConfigurationError(f"limit must be at least 1, not {limit}.")
        wanted = {
            "correlation_id": correlation_id,
            "status": status,
            "before": before.number if before else None,
        }
        filters = [_FILTERS[name] for name, value in wanted.items() if value is not None]
        with self._database.connection() as connection:
            # Locks first and rows second, so that a run which ends meanwhile does not look dead.
            claims = connection.execute("SELECT claim FROM conversations WHERE status = 'running'")
            is_alive = lock_file(self.path).is_alive
            lapsed = [claim for (claim,) in claims.fetchall() if not is_alive(claim)]
            rows = connection.execute(
                _LIST.format(" AND ".join(filters) or "1"),
                {**wanted, "limit": limit, "lapsed": json.dumps(lapsed)},
            ).fetchall()
        fields = ConversationInfo.model_fields
        return [ConversationInfo(**{name: row[name] for name in fields}) for row in rows]

    def delete(self, conversation_id: str) -> None:
        """Erase a conversation and its summaries, unless it is running."""
        with self._database.transaction(write=True) as connection:
            refuse_if_running(self._database, self._stored(connection, conversation_id))
            connection.execute("DELETE FROM conversations WHERE id = ?", (conversation_id,))
        with self._database.connection() as connection:  # the log still holds the old pages
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()

    def close(self) -> None:
        """Close the file. A run that is still under way stops at its next write."""
        self._database.close()

    def __contains__(self, conversation_id: str) -> bool:
        with self._database.connection() as connection:
            return _has_entries(find(connection, conversation_id))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"SQLiteStore({self.path!r})"

    def _stored(self, connection: sqlite3.Connection, conversation_id: str) -> sqlite3.Row:
        row = find(connection, conversation_id)
        if not _has_entries(row):
            raise ConversationNotFound(f"{self.path} holds no conversation {conversation_id!r}.")
        return row


def _has_entries(row: sqlite3.Row | None) -> TypeGuard[sqlite3.Row]:
    return row is not None and row["checksum"] is not None
