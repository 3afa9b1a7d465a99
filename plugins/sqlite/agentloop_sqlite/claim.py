"""One run's hold on a conversation, and the entries that it writes and reads back."""

import sqlite3
import time
import zlib
from collections.abc import Iterable, Sequence

from agentloop.errors import ConversationBusy, StoreError
from agentloop.summary import ConversationContext, ConversationStatus, ConversationSummary
from agentloop.transcript import Entry, Transcript, entry_kind, load_entry
from agentloop_sqlite.database import Database
from agentloop_sqlite.locks import lock_file

_TAKE = """
INSERT INTO conversations (
    id, correlation_id, parent_id, agent_name, provider, model, status, claim,
    created_at, updated_at
) VALUES (
    :conversation_id, :correlation_id, :parent_id, :agent_name, :provider, :model, 'running',
    :claim, :now, :now
) ON CONFLICT (id) DO UPDATE SET
    correlation_id = coalesce(:correlation_id, correlation_id),
    parent_id = coalesce(:parent_id, parent_id),
    agent_name = coalesce(:agent_name, agent_name),
    provider = :provider, model = :model, status = 'running', claim = :claim, updated_at = :now
"""


class SQLiteClaim:
    """An `agentloop.store.Claim`. Each write first proves that the claim is still this one."""

    def __init__(self, database: Database, context: ConversationContext) -> None:
        self._database, self._id = database, context.conversation_id
        self._appended = False
        with database.connection():  # so that a lock file that fails is explained too
            self._claim = lock_file(database.path).acquire()
        try:
            with database.transaction(write=True) as connection:
                row = find(connection, self._id)
                refuse_if_running(database, row)
                self._status_before = row["status"] if row else ConversationStatus.ERROR
                stored = read_entries(connection, row) if row else []
                values = {**vars(context), "claim": self._claim, "now": time.time()}
                connection.execute(_TAKE, values)
            self.transcript = replay(stored)
        except BaseException:
            lock_file(database.path).release(self._claim)
            raise

    def append(self, entries: Sequence[Entry]) -> None:
        """Store the entries in one synced transaction."""
        rows = [(entry_kind(entry), entry.model_dump_json()) for entry in entries]
        with self._database.transaction(write=True) as connection:
            row = self._own_row(connection)
            connection.executemany(
                "INSERT INTO entries (conversation, kind, body) VALUES (?, ?, ?)",
                [(row["number"], kind, body) for kind, body in rows],
            )
            connection.execute(
                "UPDATE conversations SET checksum = ?, updated_at = ? WHERE number = ?",
                (_checksum(rows, row["checksum"] or 0), time.time(), row["number"]),
            )
        self._appended = True

    def release(self, summary: ConversationSummary) -> None:
        """Store the summary and the status, and unlock even if that fails."""
        # A resume that was turned down, say for a wrong call id, must not hide a waiting approval.
        turned_down = summary.status == "error" and not (self._appended or summary.iterations)
        status = self._status_before if turned_down else summary.status
        try:
            with self._database.transaction(write=True) as connection:
                number = self._own_row(connection)["number"]
                connection.execute(
                    "INSERT INTO summaries (conversation, body) VALUES (?, ?)",
                    (number, summary.model_dump_json()),
                )
                connection.execute(
                    "UPDATE conversations SET status = ?, claim = NULL, updated_at = ? "
                    "WHERE number = ?",
                    (status, time.time(), number),
                )
        finally:
            lock_file(self._database.path).release(self._claim)

    def _own_row(self, connection: sqlite3.Connection) -> sqlite3.Row:
        row = find(connection, self._id)
        if not (row and row["claim"] == self._claim in lock_file(self._database.path).held):
            raise ConversationBusy(f"This run no longer holds the conversation {self._id!r}.")
        return row


def find(connection: sqlite3.Connection, conversation_id: str) -> sqlite3.Row | None:
    """A conversation's row."""
    rows = connection.execute("SELECT * FROM conversations WHERE id = ?", (conversation_id,))
    row: sqlite3.Row | None = rows.fetchone()
    return row


def refuse_if_running(database: Database, row: sqlite3.Row | None) -> None:
    """Raise `ConversationBusy` if a live run holds the conversation."""
    if row and lock_file(database.path).is_alive(row["claim"]):
        raise ConversationBusy(
            f"Another run is advancing the conversation {row['id']!r}. Try again when it has ended."
        )


def read_entries(connection: sqlite3.Connection, row: sqlite3.Row) -> list[tuple[str, str]]:
    """Each entry's kind and JSON. A lost tool start would let a call run twice, hence the check."""
    # As bytes, or sqlite3 would quote the text of a damaged entry in its error.
    entries = [
        (kind, body.decode(errors="replace"))
        for kind, body in connection.execute(
            "SELECT kind, CAST(body AS BLOB) FROM entries WHERE conversation = ? ORDER BY position",
            (row["number"],),
        )
    ]
    if _checksum(entries, 0) != (row["checksum"] or 0):
        raise StoreError(
            f"The stored conversation {row['id']!r} is damaged: its entries do not match their "
            "checksum. Restore the store from a backup, or delete the conversation."
        )
    return entries


def replay(entries: Iterable[tuple[str, str]]) -> Transcript:
    """The transcript that stored entries add up to."""
    transcript = Transcript()
    for _, body in entries:
        transcript.apply(load_entry(body))
    return transcript


def _checksum(entries: Iterable[tuple[str, str]], total: int) -> int:
    for kind, body in entries:
        total = zlib.crc32(f"{kind}{body}".encode(), total)
    return total
