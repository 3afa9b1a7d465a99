"""The tables, and the steps that bring those of any earlier version up to date."""

import psycopg
from psycopg.rows import DictRow

from agentloop.errors import StoreError

MIGRATION_LOCK = int.from_bytes(b"agntloop")

# A claim is live while this holds for its row. No lease can be renewed while the database is down,
# so each gets a fresh term when it comes back.
IS_LIVE = "(token IS NOT NULL AND greatest(renewed_at, pg_postmaster_start_time()) + lease > now())"

# A row of `entries` is one append: a line of JSON for each entry, and the conversation's `length`
# after it. The JSON is text because jsonb refuses NUL. The free room in `conversations` lets most
# updates of a row stay on its page, and so touch no index.
_VERSION_1 = """
CREATE TABLE {schema}.conversations (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    created_at timestamptz NOT NULL DEFAULT now(),
    updated_at timestamptz NOT NULL DEFAULT now(),
    renewed_at timestamptz NOT NULL DEFAULT now(),
    length integer NOT NULL DEFAULT 0,
    lease interval NOT NULL,
    token bigint,
    address bytea,
    id text NOT NULL UNIQUE,
    correlation_id text,
    parent_id text,
    agent_name text,
    provider text NOT NULL,
    model text NOT NULL,
    status text NOT NULL,
    status_before text
) WITH (fillfactor = 80);
CREATE INDEX ON {schema}.conversations (status, number);
CREATE INDEX ON {schema}.conversations (correlation_id, number) WHERE correlation_id IS NOT NULL;
CREATE INDEX ON {schema}.conversations (parent_id) WHERE parent_id IS NOT NULL;
CREATE TABLE {schema}.entries (
    conversation bigint REFERENCES {schema}.conversations ON DELETE CASCADE,
    length integer,
    body text NOT NULL,
    PRIMARY KEY (conversation, length)
);
CREATE TABLE {schema}.summaries (
    conversation bigint REFERENCES {schema}.conversations ON DELETE CASCADE,
    position bigint GENERATED ALWAYS AS IDENTITY,
    token bigint NOT NULL,
    body text NOT NULL,
    PRIMARY KEY (conversation, position)
);
CREATE TABLE {schema}.letters (
    id bigint PRIMARY KEY,
    address bytea NOT NULL,
    answered boolean NOT NULL DEFAULT false,
    expires_at timestamptz NOT NULL,
    body bytea NOT NULL
);
CREATE TABLE {schema}.agentloop_versions (version integer PRIMARY KEY);
"""

_STEPS = (_VERSION_1,)
SCHEMA_VERSION = len(_STEPS)


def migrate(connection: psycopg.Connection[DictRow], schema: str, location: str) -> None:
    """Make or upgrade the tables. Where they are up to date, this needs no right to create."""
    quoted = f'"{schema}"'
    with connection.transaction():
        # Whoever has waited for the lock must see what its holder made, and a holder that freezes
        # must not keep every other server from starting.
        connection.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        connection.execute("SET LOCAL idle_in_transaction_session_timeout = '10s'")
        connection.execute("SELECT pg_advisory_xact_lock(%s)", [MIGRATION_LOCK])
        version = _version(connection, schema)
        if version > SCHEMA_VERSION:
            raise StoreError(
                f"The store {location} has schema version {version}, and this agentloop-postgres "
                f"reads up to version {SCHEMA_VERSION}. Upgrade agentloop."
            )
        # IF NOT EXISTS would ask for the right to create it even when it is there.
        if not connection.execute("SELECT FROM pg_namespace WHERE nspname = %s", [schema]).rowcount:
            connection.execute(f"CREATE SCHEMA {quoted}")
        for number, step in enumerate(_STEPS[version:], version + 1):
            connection.execute(step.format(schema=quoted))
            connection.execute(f"INSERT INTO {quoted}.agentloop_versions VALUES (%s)", [number])


def _version(connection: psycopg.Connection[DictRow], schema: str) -> int:
    table = "SELECT FROM pg_tables WHERE schemaname = %s AND tablename = 'agentloop_versions'"
    if not connection.execute(table, [schema]).rowcount:
        return 0
    rows = connection.execute(f'SELECT version FROM "{schema}".agentloop_versions')
    return max((int(row["version"]) for row in rows), default=0)
