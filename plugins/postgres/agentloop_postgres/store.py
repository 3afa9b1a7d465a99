"""The store, and its settings."""

import re

from agentloop.errors import ConfigurationError
from agentloop.store.database import DatabaseStore
from agentloop_postgres.backend import PostgresBackend
from agentloop_postgres.database import Database
from agentloop_postgres.dsn import Dsn

LONGEST_WAIT_SECONDS = 86_400


class PostgresStore(DatabaseStore):
    """Conversations in a PostgreSQL database, whose tables are made if need be. Use it in `with`.

    Args:
        dsn: A "postgresql://" URL, or libpq's `key=value` pairs. It may name a pgbouncer.
        schema: The schema that holds the tables.
        max_connections: For each process, however many runs it has.
        lease_seconds: How long the claims of a dead or frozen process last.
        outage_seconds: How long a read or write waits for a database that is down.
    """

    def __init__(
        self,
        dsn: str,
        *,
        schema: str = "agentloop",
        max_connections: int = 8,
        lease_seconds: float = 30.0,
        outage_seconds: float = 60.0,
    ) -> None:
        if not re.fullmatch(r"[a-z_][a-z0-9_]{0,62}", schema):
            raise ConfigurationError(
                f"schema must be up to 63 small letters, digits and underscores, not {schema!r}."
            )
        if max_connections < 1:
            raise ConfigurationError(f"max_connections must be at least 1, not {max_connections}.")
        for name, seconds in ("lease_seconds", lease_seconds), ("outage_seconds", outage_seconds):
            if not 0 < seconds <= LONGEST_WAIT_SECONDS:
                raise ConfigurationError(
                    f"{name} must be above 0 and at most a day, not {seconds}."
                )
        target = Dsn(dsn)
        database = Database(target, schema, max_connections, outage_seconds)
        super().__init__(PostgresBackend(database, lease_seconds), target.location)
