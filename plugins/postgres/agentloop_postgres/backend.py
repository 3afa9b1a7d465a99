"""Finds, lists and deletes the conversations in one schema."""

import os
from datetime import UTC

from psycopg.rows import DictRow

from agentloop.store import ConversationInfo
from agentloop.store.database import Holder, Query, conversation_busy
from agentloop.summary import ConversationContext
from agentloop_postgres.claim import PostgresClaim
from agentloop_postgres.columns import damaged, decompress, from_column, to_column
from agentloop_postgres.database import Database
from agentloop_postgres.leases import Leases
from agentloop_postgres.mailbox import PostgresMailbox
from agentloop_postgres.schema import IS_LIVE

_ESCAPED = "id", "correlation_id", "parent_id", "agent_name", "provider", "model"

_HOLDER = f"""
SELECT token, address, {IS_LIVE} AS is_live FROM {{schema}}.conversations
WHERE id = %(id)s AND token IS NOT NULL
"""
_REVOKE = f"""
UPDATE {{schema}}.conversations SET token = NULL, address = NULL WHERE id = %(id)s AND NOT {IS_LIVE}
"""
_ENTRIES = """
SELECT conversations.length, body FROM {schema}.conversations
LEFT JOIN {schema}.entries ON conversation = number AND entries.length > %(after)s
WHERE id = %(id)s AND conversations.length > 0 ORDER BY entries.length
"""
_SUMMARIES = """
SELECT body FROM {schema}.conversations LEFT JOIN {schema}.summaries ON conversation = number
WHERE id = %(id)s AND length > 0 ORDER BY position
"""
_STATUS = f"CASE WHEN status = 'running' AND NOT {IS_LIVE} THEN 'interrupted' ELSE status END"
_LIST = f"""
SELECT number, {", ".join(_ESCAPED)}, created_at, updated_at, {_STATUS} AS status
FROM {{schema}}.conversations WHERE length > 0
"""
_FILTERS = {
    "id": "id = %(id)s",
    "id_prefix": "starts_with(id, %(id_prefix)s)",
    "correlation_id": "correlation_id = %(correlation_id)s",
    "status": f"status = replace(%(status)s, 'interrupted', 'running') AND {_STATUS} = %(status)s",
    "before": "number < %(before)s",
}
_DELETE = f"""
WITH RECURSIVE family AS (
    SELECT id FROM {{schema}}.conversations WHERE number = %(number)s
    UNION
    SELECT child.id FROM {{schema}}.conversations AS child
    JOIN family ON child.parent_id = family.id
), locked AS (
    SELECT number, id, {IS_LIVE} AS is_live FROM {{schema}}.conversations
    WHERE id = ANY (ARRAY(SELECT id FROM family)) ORDER BY number FOR UPDATE
), deleted AS (
    DELETE FROM {{schema}}.conversations WHERE number = ANY (ARRAY(SELECT number FROM locked))
    AND NOT EXISTS (SELECT FROM locked WHERE is_live)
) SELECT id FROM locked WHERE is_live LIMIT 1
"""


class PostgresBackend:
    """An `agentloop.store.database.Backend`."""

    def __init__(self, database: Database, lease_seconds: float) -> None:
        self._database, self._run, self._lease_seconds = database, database.run, lease_seconds
        self.mailbox = PostgresMailbox(database)
        self._leases: dict[int, Leases] = {}

    def claim(
        self, context: ConversationContext, holder: Holder
    ) -> tuple[PostgresClaim, list[str]]:
        """Claim a conversation. A forked child renews its own claims, and never its parent's."""
        leases = self._leases.setdefault(os.getpid(), Leases(self._database, self._lease_seconds))
        claim = PostgresClaim(self._database, leases, context, holder)
        try:
            stored = self.entries(context.conversation_id, 0) if claim.length else []
        except BaseException:
            claim.abandon()
            raise
        return claim, stored or []

    def holder(self, conversation_id: str) -> Holder | None:
        """The live claim. One that has lapsed is revoked, in case its process is only frozen."""
        values = {"id": to_column(conversation_id)}
        while rows := self._run(_HOLDER, values):
            if rows[0]["is_live"]:
                return Holder(rows[0]["token"], rows[0]["address"])
            self._run(_REVOKE, values)
        return None

    def entries(self, conversation_id: str, after: int) -> list[str] | None:
        """The JSON of the entries but the first `after`."""
        if not (rows := self._run(_ENTRIES, {"id": to_column(conversation_id), "after": after})):
            return None
        lines = [line for body in _bodies(rows, conversation_id) for line in body.split("\n")]
        unwanted = len(lines) - max(rows[0]["length"] - after, 0)
        if unwanted < 0:  # a lost tool start would let a call run twice
            raise damaged(conversation_id)
        return lines[unwanted:]

    def summaries(self, conversation_id: str) -> list[str] | None:
        """The JSON of the summaries."""
        rows = self._run(_SUMMARIES, {"id": to_column(conversation_id)})
        return _bodies(rows, conversation_id) if rows else None

    def conversations(self, query: Query) -> list[ConversationInfo]:
        """The newest first."""
        wanted = query._asdict()
        wanted |= {name: to_column(wanted[name]) for name in ("id", "id_prefix", "correlation_id")}
        filters = [text for name, text in _FILTERS.items() if wanted[name] is not None]
        listing = " AND ".join([_LIST, *filters]) + " ORDER BY number DESC LIMIT %(limit)s"
        return [_info(row) for row in self._run(listing, wanted)]

    def delete(self, conversation_id: str) -> bool:
        """Delete by number, so that a repeat cannot hit a new conversation of the same id."""
        if not (found := self.conversations(Query(limit=1, id=conversation_id))):
            return False
        if running := self._run(_DELETE, {"number": found[0].number}):
            raise conversation_busy(str(from_column(running[0]["id"])))
        return True

    def close(self) -> None:
        """Close the connections."""
        self._database.close()


def _bodies(rows: list[DictRow], conversation_id: str) -> list[str]:
    """A conversation that has none gives one row without a body."""
    return [decompress(row["body"], conversation_id) for row in rows if row["body"] is not None]


def _info(row: DictRow) -> ConversationInfo:
    fields = {name: row[name] for name in ConversationInfo.model_fields}
    fields |= {name: from_column(row[name]) for name in _ESCAPED}
    fields |= {name: row[name].astimezone(UTC) for name in ("created_at", "updated_at")}
    return ConversationInfo(**fields)
