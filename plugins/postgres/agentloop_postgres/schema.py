"""The tables, and the steps that bring those of any earlier version up to date."""

import psycopg
from psycopg.rows import DictRow

from agentloop.errors import StoreError

MIGRATION_LOCK = int.from_bytes(b"agntloop")

# A claim is live while this holds for its row. No lease can be renewed while the database is down,
# so each gets a fresh term after a restart or a failover. The server's own start would be too early
# for that, as it precedes recovery, so `up_since` notes when we first reached it.
IS_LIVE = """(
    token IS NOT NULL AND (renewed_at + lease > now() OR {schema}.up_since() + lease > now())
)"""

# A row of `entries` is one append: a line of JSON for each entry, compressed, and the
# conversation's `length` after it. The free room in `conversations` lets most updates of a row stay
# on its page, and so touch no index. `append` is a function so that the server keeps its plans,
# which take longer to make than to run: behind a pooler, we cannot prepare statements.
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
    body bytea NOT NULL,
    PRIMARY KEY (conversation, length)
);
ALTER TABLE {schema}.entries ALTER body SET STORAGE EXTERNAL;
CREATE TABLE {schema}.summaries (
    conversation bigint REFERENCES {schema}.conversations ON DELETE CASCADE,
    position bigint GENERATED ALWAYS AS IDENTITY,
    token bigint NOT NULL,
    body bytea NOT NULL,
    PRIMARY KEY (conversation, position)
);
CREATE TABLE {schema}.letters (
    id bigint PRIMARY KEY,
    address bytea NOT NULL,
    answered boolean NOT NULL DEFAULT false,
    expires_at timestamptz NOT NULL,
    body bytea NOT NULL
);
CREATE TABLE {schema}.server_starts (
    started_at timestamptz PRIMARY KEY,
    reached_at timestamptz NOT NULL
);
CREATE FUNCTION {schema}.up_since() RETURNS timestamptz LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO {schema}.server_starts VALUES (pg_postmaster_start_time(), now())
    ON CONFLICT DO NOTHING;
    RETURN (
        SELECT reached_at FROM {schema}.server_starts WHERE started_at = pg_postmaster_start_time()
    );
END $$;
CREATE FUNCTION {schema}.append(
    own_number bigint, own_token bigint, new_length integer, new_body bytea,
    new_correlation_id text, new_agent_name text, new_provider text, new_model text
) RETURNS SETOF bigint LANGUAGE plpgsql AS $$ BEGIN
    UPDATE {schema}.conversations SET
        length = greatest(length, new_length), renewed_at = now(), updated_at = now(),
        correlation_id = coalesce(new_correlation_id, correlation_id),
        agent_name = coalesce(new_agent_name, agent_name),
        provider = coalesce(new_provider, provider), model = coalesce(new_model, model)
    WHERE number = own_number AND token = own_token;
    IF FOUND THEN
        INSERT INTO {schema}.entries VALUES (own_number, new_length, new_body)
        ON CONFLICT DO NOTHING;
        RETURN NEXT own_number;
    END IF;
END $$;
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
