"""A small pool, on which each statement is tried until the database answers.

Every statement is a transaction of its own. So a client that freezes holds no lock, and a pooler
may send each one to another backend. Every statement is also safe to repeat, because one whose
connection breaks may or may not have been committed.
"""

import os
import time
from collections.abc import Mapping
from typing import Any

import psycopg
from psycopg.rows import DictRow, dict_row
from psycopg_pool import ConnectionPool, PoolTimeout

from agentloop.errors import StoreError
from agentloop_postgres.dsn import Dsn
from agentloop_postgres.schema import migrate

Connection = psycopg.Connection[DictRow]

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.01, 0.25
POOL_WAIT_SECONDS = 1.0

# Connection failures, deadlocks and other conflicts, too many connections, and shutdowns.
_TRANSIENT_STATES = "08", "40", "53300", "57P0"
_ADVICE = {
    "42501": "Its role needs the right to create the schema, or to use the tables in it.",
    "53100": "Free some disk space, then resume the conversation.",
    "54000": "An id may be at most 2,000 bytes long.",
}


class Database:
    """The connections of each process that uses one store."""

    def __init__(self, dsn: Dsn, schema: str, max_connections: int, outage_seconds: float) -> None:
        self._dsn, self._schema = dsn, f'"{schema}"'
        self._max_connections, self._outage_seconds = max_connections, outage_seconds
        # A pooler in transaction mode may not know a statement that was prepared through it.
        options = {"autocommit": True, "prepare_threshold": None, "row_factory": dict_row}
        self._options: dict[str, Any] = dsn.parameters | options
        self._pools: dict[int, ConnectionPool[Connection]] = {}
        self._closed = False
        try:  # not from the pool, which would hide why it cannot connect
            with Connection.connect(**self._options) as connection:
                return migrate(connection, schema, dsn.location)
        except psycopg.Error as error:
            failure = self._failure(error)
        raise failure  # here, so that it is not chained to an error that holds the password

    def run(
        self, statement: str, values: Mapping[str, Any], *, retry: bool = True
    ) -> list[DictRow]:
        """Commit one statement, in which "{schema}" is ours, and give its rows."""
        query = statement.format(schema=self._schema)
        give_up_at = time.monotonic() + (self._outage_seconds if retry else 0)
        pause = FIRST_PAUSE_SECONDS
        while True:
            try:
                return self._run_once(query, values)
            except psycopg.Error as error:
                failure = self._failure(error)
                if not _is_transient(error) or time.monotonic() >= give_up_at:
                    break
            time.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
        raise failure

    def close(self) -> None:
        """Refuse all further use."""
        self._closed = True
        if pool := self._pools.get(os.getpid()):
            pool.close()

    def _run_once(self, query: str, values: Mapping[str, Any]) -> list[DictRow]:
        if self._closed:
            raise StoreError(f"The store {self._dsn.location} is closed.")
        with self._pool().connection(POOL_WAIT_SECONDS) as connection:
            cursor = connection.execute(query, values, binary=True)
            return cursor.fetchall() if cursor.rownumber is not None else []

    def _pool(self) -> ConnectionPool[Connection]:
        """A forked child makes its own, and leaves its parent's connections alone."""
        if (pool := self._pools.get(os.getpid())) is None:
            pool = ConnectionPool(
                connection_class=Connection,
                kwargs=self._options,
                min_size=0,
                max_size=self._max_connections,
                reconnect_timeout=0,  # `run` asks again, sooner than the pool's backoff would
                open=False,
            )
            pool = self._pools.setdefault(os.getpid(), pool)
        if pool.closed:
            pool.open()
        return pool

    def _failure(self, error: psycopg.Error) -> StoreError:
        cause = self._dsn.describe(error).rstrip(".")
        if isinstance(error, PoolTimeout):
            cause = "it gave no connection. The log of psycopg.pool says why"
        advice = _ADVICE.get(error.sqlstate or "", "")
        return StoreError(f"The store {self._dsn.location} failed: {cause}. {advice}".strip())


def _is_transient(error: psycopg.Error) -> bool:
    if error.sqlstate is None:
        return isinstance(error, psycopg.OperationalError)
    return error.sqlstate.startswith(_TRANSIENT_STATES)
