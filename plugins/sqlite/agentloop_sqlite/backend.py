"""Finds, lists and deletes the conversations in one file."""

from contextlib import closing

from agentloop.store import ConversationInfo
from agentloop.store.database import Holder, Query, conversation_busy
from agentloop.summary import ConversationContext
from agentloop_sqlite import rows
from agentloop_sqlite.claim import SQLiteClaim
from agentloop_sqlite.database import Database
from agentloop_sqlite.mailbox import SQLiteMailbox

_FILTERS = {
    "id": "id = :id",
    "id_prefix": "id >= :id_prefix AND id < :id_prefix || x'ff'",  # no UTF-8 has that byte
    "correlation_id": "correlation_id = :correlation_id",
    "status": "status = replace(:status, 'interrupted', 'running')",
    "before": "number < :before",
}
_FAMILY = """
WITH RECURSIVE family (id, token) AS (
    SELECT id, token FROM conversations WHERE id = ?
    UNION
    SELECT child.id, child.token FROM conversations AS child
    JOIN family ON child.parent_id = family.id
) SELECT id, token FROM family
"""


class SQLiteBackend:
    """An `agentloop.store.database.Backend`."""

    def __init__(self, database: Database) -> None:
        self._database, self._is_alive = database, database.locks.is_alive
        self.mailbox = SQLiteMailbox(database)

    def claim(self, context: ConversationContext, holder: Holder) -> tuple[SQLiteClaim, list[str]]:
        """Claim a conversation."""
        claim = SQLiteClaim(self._database, context.conversation_id, holder)
        try:
            with self._database.transaction(write=True) as connection:
                return claim, claim.acquire(connection, context)
        except BaseException:
            claim.abandon()
            raise

    def holder(self, conversation_id: str) -> Holder | None:
        """The claim whose lock is held."""
        with self._database.transaction(write=False) as connection:
            row = rows.find(connection, conversation_id)
            if row and self._is_alive(row["token"]):
                return Holder(row["token"], row["address"])
        return None

    def entries(self, conversation_id: str, after: int) -> list[str] | None:
        """The JSON of the entries but the first `after`."""
        with self._database.transaction(write=False) as connection:
            row = rows.find_stored(connection, conversation_id)
            if row is None or row["length"] is not None:
                return rows.read_entries(connection, row, after) if row else None
        with self._database.transaction(write=True) as connection:
            rows.upgrade(connection, conversation_id)
        return self.entries(conversation_id, after)

    def summaries(self, conversation_id: str) -> list[str] | None:
        """The JSON of the summaries."""
        with self._database.transaction(write=False) as connection:
            row = rows.find_stored(connection, conversation_id)
            return rows.read_summaries(connection, row) if row else None

    def conversations(self, query: Query) -> list[ConversationInfo]:
        """The newest first. A run is stored as running, and only its lock tells if it has died."""
        wanted = query._asdict()
        filters = [text for name, text in _FILTERS.items() if wanted[name] is not None]
        where = " AND ".join(["checksum IS NOT NULL", *filters])
        listing = f"SELECT * FROM conversations WHERE {where} ORDER BY number DESC"  # noqa: S608
        found: list[ConversationInfo] = []
        with (
            self._database.transaction(write=False) as connection,
            closing(connection.execute(listing, wanted)) as matches,
        ):
            while len(found) < query.limit and (row := matches.fetchone()):
                fields = {name: row[name] for name in ConversationInfo.model_fields}
                if row["status"] == "running" and not self._is_alive(row["token"]):
                    fields["status"] = "interrupted"
                if query.status in (None, fields["status"]):
                    found.append(ConversationInfo(**fields))
        return found

    def delete(self, conversation_id: str) -> bool:
        """Erase the conversation and its descendants from every file."""
        with self._database.transaction(write=True) as connection:
            if not rows.find_stored(connection, conversation_id):
                return False
            for member, token in connection.execute(_FAMILY, (conversation_id,)).fetchall():
                if self._is_alive(token):
                    raise conversation_busy(member)
                connection.execute("DELETE FROM conversations WHERE id = ?", (member,))
        with self._database.connection(write=True) as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()  # it has the old pages
        return True

    def close(self) -> None:
        """Close the file."""
        self._database.close()
