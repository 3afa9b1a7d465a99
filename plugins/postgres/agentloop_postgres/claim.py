"""One run's lease on a conversation.

The lease says when another run may take the conversation. The token is what keeps two writers
apart: every write changes the conversation's row, and only while that row has the writer's token.
"""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

from agentloop.errors import StoreError
from agentloop.store.database import Holder, claim_lost, conversation_busy
from agentloop.summary import ConversationContext, ConversationSummary
from agentloop.transcript import Entry
from agentloop_postgres.columns import compress, to_column
from agentloop_postgres.database import Database
from agentloop_postgres.leases import Leases
from agentloop_postgres.schema import IS_LIVE

_NAMES = "correlation_id", "parent_id", "agent_name", "provider", "model"

# The row may have this token already, from a try whose answer was lost. Calling `up_since`
# here and in renewals keeps a restart from being first noted when a lease lapses, days later.
_CLAIM = f"""
INSERT INTO {{schema}}.conversations AS old (
    id, correlation_id, parent_id, agent_name, provider, model, status, token, address, lease
) VALUES (
    %(id)s, %(correlation_id)s, %(parent_id)s, %(agent_name)s, %(provider)s, %(model)s, 'running',
    %(token)s, %(address)s, %(lease)s
) ON CONFLICT (id) DO UPDATE SET
    status_before = CASE WHEN old.token = %(token)s THEN old.status_before ELSE old.status END,
    parent_id = CASE WHEN old.length = 0 THEN excluded.parent_id ELSE old.parent_id END,
    status = 'running', token = excluded.token, address = excluded.address, lease = excluded.lease,
    renewed_at = now(), updated_at = now()
WHERE (SELECT token = %(token)s OR NOT {IS_LIVE} FROM (SELECT old.*) AS claim)
RETURNING number, length, {{schema}}.up_since()
"""
_OWN_ROW = "WHERE number = %(number)s AND token = %(token)s"
_APPEND = """
SELECT {schema}.append(
    %(number)s, %(token)s, %(length)s, %(body)s,
    %(correlation_id)s, %(agent_name)s, %(provider)s, %(model)s
)
"""
_RELEASE = f"""
WITH held AS (
    UPDATE {{schema}}.conversations SET
        status = coalesce(%(status)s, status_before, 'error'), token = NULL, address = NULL,
        updated_at = now(), correlation_id = coalesce(%(correlation_id)s, correlation_id),
        agent_name = coalesce(%(agent_name)s, agent_name),
        provider = coalesce(%(provider)s, provider), model = coalesce(%(model)s, model)
    {_OWN_ROW} RETURNING number
) INSERT INTO {{schema}}.summaries (conversation, token, body)
SELECT number, %(token)s, %(body)s FROM held RETURNING conversation
"""
_WAS_RELEASED = (
    "SELECT 1 FROM {schema}.summaries WHERE conversation = %(number)s AND token = %(token)s"
)
_RENEW = f"UPDATE {{schema}}.conversations SET renewed_at = now() {_OWN_ROW} RETURNING number"
_GIVE_UP = f"UPDATE {{schema}}.conversations SET token = NULL, address = NULL {_OWN_ROW}"
_DELETE_EMPTY = f"DELETE FROM {{schema}}.conversations {_OWN_ROW} AND length = 0"


class PostgresClaim:
    """An `agentloop.store.database.BackendClaim`.

    Attributes:
        length: How many entries the conversation is known to have.
    """

    def __init__(
        self, database: Database, leases: Leases, context: ConversationContext, holder: Holder
    ) -> None:
        self._database, self._leases, self._id = database, leases, context.conversation_id
        claim = {"id": to_column(self._id), "lease": timedelta(seconds=leases.seconds)}
        if not (claimed := database.run(_CLAIM, claim | holder._asdict() | _names(context))):
            raise conversation_busy(self._id)
        self.length: int = claimed[0]["length"]
        self._own_row = {"number": claimed[0]["number"], "token": holder.token}
        self._in_doubt: list[list[str]] = []
        self._process: int | None = os.getpid()
        leases.add(**self._own_row)

    def append(self, entries: Sequence[Entry], context: ConversationContext | None) -> None:
        """Store the entries.

        A caller repeats the entries of an append that failed, which may have been stored all the
        same. So each batch that was ever sent is sent again just as it was, under the same key.
        """
        lines = [entry.model_dump_json() for entry in entries]
        sent = [line for batch in self._in_doubt for line in batch]
        if lines[: len(sent)] != sent:
            raise StoreError("An append that failed must be repeated before any other.")
        if new := lines[len(sent) :]:
            self._in_doubt.append(new)
        began, length = time.monotonic(), self.length
        for batch in self._in_doubt:
            length += len(batch)
            values = {"length": length, "body": compress("\n".join(batch)), **_names(context)}
            if not self._write(_APPEND, values):
                raise claim_lost(self._id)
        self._confirm(began)
        self.length, self._in_doubt = length, []

    def _confirm(self, began: float) -> None:
        """A tool may start next. If this process was frozen, the last answer is out of date."""
        while time.monotonic() - began > self._leases.seconds / 2:
            began = time.monotonic()
            if not self._write(_RENEW, {}):
                raise claim_lost(self._id)

    def release(self, summary: ConversationSummary, context: ConversationContext | None) -> None:
        """Store the summary and the status."""
        body = compress(summary.model_dump_json())
        ending = {"body": body, "status": context and summary.status.value}
        if not (self.length or self._in_doubt):  # as after a mistyped id
            self._write(_DELETE_EMPTY, {})
        elif not self._write(_RELEASE, ending | _names(context)):
            if not self._write(_WAS_RELEASED, {}):
                raise claim_lost(self._id)
        self._process = None

    def abandon(self) -> None:
        """End the lease now if the database answers, or else let it lapse."""
        self._leases.remove(self._own_row["token"])
        if self._process == os.getpid():
            self._process = None
            with suppress(StoreError):
                self._database.run(_GIVE_UP, self._own_row, retry=False)

    def _write(self, statement: str, values: dict[str, Any]) -> bool:
        """Whether the statement found its row. A forked child does not share the claim."""
        if self._process != os.getpid():
            raise claim_lost(self._id)
        return bool(self._database.run(statement, values | self._own_row))


def _names(context: ConversationContext | None) -> dict[str, Any]:
    return {name: to_column(getattr(context, name)) if context else None for name in _NAMES}
