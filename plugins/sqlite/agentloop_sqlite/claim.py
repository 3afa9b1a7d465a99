"""One run's claim on a conversation. Each write first proves that the claim is still this one."""

import sqlite3
import time
from collections.abc import Sequence

from agentloop.store.database import Holder, claim_lost, conversation_busy
from agentloop.summary import ConversationContext, ConversationStatus, ConversationSummary
from agentloop.transcript import Entry
from agentloop_sqlite import rows
from agentloop_sqlite.database import Database

_CLAIM = """
INSERT INTO conversations (
    id, correlation_id, parent_id, agent_name, provider, model, status, token, address,
    created_at, updated_at
) VALUES (
    :conversation_id, :correlation_id, :parent_id, :agent_name, :provider, :model, 'running',
    :token, :address, :now, :now
) ON CONFLICT (id) DO UPDATE SET
    status = 'running', token = :token, address = :address, updated_at = :now
"""
_DESCRIBE = """
UPDATE conversations SET
    correlation_id = coalesce(:correlation_id, correlation_id),
    agent_name = coalesce(:agent_name, agent_name), provider = :provider, model = :model
WHERE id = :conversation_id
"""


class SQLiteClaim:
    """An `agentloop.store.database.BackendClaim`."""

    def __init__(self, database: Database, conversation_id: str, holder: Holder) -> None:
        self._database, self._id, self._holder = database, conversation_id, holder
        self._token = holder.token
        self._status_before: str = ConversationStatus.ERROR

    def acquire(self, connection: sqlite3.Connection, context: ConversationContext) -> list[str]:
        """Claim the conversation within the caller's transaction, and give its entries' JSON."""
        row = rows.find(connection, self._id)
        if row and self._database.locks.is_alive(row["token"]):
            raise conversation_busy(self._id)
        if row and row["checksum"] is None:  # all that a mistyped id left behind
            connection.execute("DELETE FROM conversations WHERE id = ?", (self._id,))
        rows.upgrade(connection, self._id)
        stored = []
        if row := rows.find(connection, self._id):
            self._status_before, stored = row["status"], rows.read_entries(connection, row)
        self._database.locks.acquire(self._token)
        connection.execute(_CLAIM, {**vars(context), **self._holder._asdict(), "now": time.time()})
        return stored

    def append(self, entries: Sequence[Entry], context: ConversationContext | None) -> None:
        """Store the entries in one synced transaction."""
        encoded = rows.encode(entries)
        with self._database.transaction(write=True) as connection:
            row = self._touch(connection, context)
            rows.add_entries(connection, row, encoded, row["length"] or 0)

    def release(self, summary: ConversationSummary, context: ConversationContext | None) -> None:
        """Store the summary and the status."""
        with self._database.transaction(write=True) as connection:
            number = self._touch(connection, context)["number"]
            connection.execute(
                "INSERT INTO summaries (conversation, body) VALUES (?, ?)",
                (number, summary.model_dump_json()),
            )
            connection.execute(
                "UPDATE conversations SET status = ?, token = NULL, address = NULL "
                "WHERE number = ?",
                (summary.status if context else self._status_before, number),
            )

    def abandon(self) -> None:
        """Unlock the claim."""
        self._database.locks.release(self._token)

    def _touch(
        self, connection: sqlite3.Connection, context: ConversationContext | None
    ) -> sqlite3.Row:
        row = rows.find(connection, self._id)
        if not (row and row["token"] == self._token and self._token in self._database.locks.held):
            raise claim_lost(self._id)
        connection.execute(
            "UPDATE conversations SET updated_at = ? WHERE number = ?", (time.time(), row["number"])
        )
        if context:
            connection.execute(_DESCRIBE, vars(context))
        return row
