"""Reads and writes one conversation's rows, within the caller's transaction."""

import sqlite3
import zlib
from collections.abc import Iterable, Sequence

from agentloop.errors import StoreError
from agentloop.transcript import Entry, entry_kind
from agentloop_sqlite.version_1 import implied_entries

Encoded = tuple[str, str]
"""An entry's kind and JSON."""


def find(connection: sqlite3.Connection, conversation_id: str) -> sqlite3.Row | None:
    """A conversation's row, even if it has no entries yet."""
    rows = connection.execute("SELECT * FROM conversations WHERE id = ?", (conversation_id,))
    row: sqlite3.Row | None = rows.fetchone()
    return row


def find_stored(connection: sqlite3.Connection, conversation_id: str) -> sqlite3.Row | None:
    """A conversation's row, if it has entries."""
    row = find(connection, conversation_id)
    return row if row and row["checksum"] is not None else None


def encode(entries: Iterable[Entry]) -> list[Encoded]:
    """The entries as they are stored."""
    return [(entry_kind(entry), entry.model_dump_json()) for entry in entries]


def add_entries(
    connection: sqlite3.Connection, row: sqlite3.Row, entries: Sequence[Encoded], count: int
) -> None:
    """Append to a conversation that has `count` entries."""
    connection.executemany(
        "INSERT INTO entries (conversation, kind, body) VALUES (?, ?, ?)",
        [(row["number"], kind, body) for kind, body in entries],
    )
    connection.execute(
        "UPDATE conversations SET checksum = ?, length = ? WHERE number = ?",
        (_checksum(entries, row["checksum"] or 0), count + len(entries), row["number"]),
    )


def read_entries(connection: sqlite3.Connection, row: sqlite3.Row, after: int = 0) -> list[str]:
    """The JSON of the entries. A lost tool start would let a call run twice, hence the check."""
    # As bytes, or sqlite3 would quote the text of a damaged entry in its error.
    newest_first = connection.execute(
        "SELECT kind, CAST(body AS BLOB) FROM entries WHERE conversation = ? "
        "ORDER BY position DESC LIMIT ?",
        (row["number"], max(row["length"] - after, 0) if after else -1),
    ).fetchall()
    entries = [(kind, body.decode(errors="replace")) for kind, body in reversed(newest_first)]
    if not after and _checksum(entries, 0) != (row["checksum"] or 0):
        raise StoreError(
            f"The stored conversation {row['id']!r} is damaged: its entries do not match their "
            "checksum. Restore the store from a backup, or delete the conversation."
        )
    return [body for _, body in entries]


def read_summaries(connection: sqlite3.Connection, row: sqlite3.Row) -> list[str]:
    """The JSON of the summaries, oldest first."""
    rows = connection.execute(
        "SELECT body FROM summaries WHERE conversation = ? ORDER BY position", (row["number"],)
    )
    return [body for (body,) in rows]


def upgrade(connection: sqlite3.Connection, conversation_id: str) -> None:
    """Complete a conversation, if it is still as version 1 left it."""
    if (row := find_stored(connection, conversation_id)) and row["length"] is None:
        stored = read_entries(connection, row)
        implied = implied_entries(row, stored, read_summaries(connection, row))
        add_entries(connection, row, encode(implied), len(stored))


def _checksum(entries: Iterable[Encoded], total: int) -> int:
    for kind, body in entries:
        total = zlib.crc32(body.encode(), zlib.crc32(kind.encode(), total))
    return total
