"""The file: its schema, its privacy, and transactions that any thread or forked child may make."""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from threading import Lock
from weakref import WeakSet

from agentloop.errors import StoreError

APPLICATION_ID = int.from_bytes(b"AgLp")
SCHEMA_VERSION = 1
BUSY_SECONDS = 30.0

# `checksum` is the CRC-32 of a conversation's entries, and NULL until it has any.
SCHEMA = f"""
CREATE TABLE conversations (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    correlation_id TEXT,
    parent_id TEXT,
    agent_name TEXT,
    provider TEXT NOT NULL,
    model TEXT NOT NULL,
    status TEXT NOT NULL,
    claim INTEGER,
    checksum INTEGER,
    created_at REAL NOT NULL,
    updated_at REAL NOT NULL
);
CREATE INDEX by_status ON conversations (status);
CREATE INDEX by_correlation ON conversations (correlation_id);
CREATE INDEX by_correlation_and_status ON conversations (correlation_id, status);
CREATE TABLE entries (
    position INTEGER PRIMARY KEY,
    conversation INTEGER NOT NULL REFERENCES conversations ON DELETE CASCADE,
    kind TEXT NOT NULL,
    body TEXT NOT NULL
);
CREATE INDEX entries_by_conversation ON entries (conversation);
CREATE TABLE summaries (
    position INTEGER PRIMARY KEY,
    conversation INTEGER NOT NULL REFERENCES conversations ON DELETE CASCADE,
    body TEXT NOT NULL
);
CREATE INDEX summaries_by_conversation ON summaries (conversation);
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {SCHEMA_VERSION}
"""

# FULL syncs each commit, and fullfsync makes macOS mean it.
SETTINGS = "synchronous = FULL", "fullfsync = ON", "foreign_keys = ON", "secure_delete = ON"

_ADVICE = {
    sqlite3.SQLITE_FULL: "Free some disk space, then resume the conversation.",
    sqlite3.SQLITE_IOERR: "The disk may be full, over a quota or failing.",
    sqlite3.SQLITE_BUSY: "Another program is keeping a transaction open on it.",
    sqlite3.SQLITE_CORRUPT: "The file is damaged: restore it from a backup.",
    sqlite3.SQLITE_NOTADB: "It is damaged, or it is some other kind of file.",
    sqlite3.SQLITE_CANTOPEN: "The path must name a file that you may read and write.",
}


class Database:
    """One connection, which threads take turns on."""

    def __init__(self, path: str) -> None:
        self.path, self._log = path, f"{path}-wal"
        self.mutex = Lock()
        self._connection: sqlite3.Connection | None = None
        self._closed = False
        with _OPENING, self._explained():
            _create_private(Path(path))
            self._files = {path: os.stat(path)}
            _guard_forks()
            _DATABASES.add(self)
        with self.connection():
            pass

    @contextmanager
    def connection(self) -> Iterator[sqlite3.Connection]:
        """The connection, for this thread alone. Failures become `StoreError`."""
        with self.mutex, self._explained():
            if self._closed:
                raise StoreError(f"The store {self.path} is closed.")
            # SQLite would go on committing to a file that nobody can open again.
            for path, identity in self._files.items():
                if not _is_still_there(path, identity):
                    raise StoreError(f"{path} was removed or replaced. Open the store again.")
            self._connection = self._connection or self._connect()
            yield self._connection

    @contextmanager
    def transaction(self, *, write: bool) -> Iterator[sqlite3.Connection]:
        """One view of the data. What is written is on disk when the block ends."""
        with self.connection() as connection, connection:
            connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            yield connection

    def close(self) -> None:
        """Refuse all further use."""
        with self.mutex:
            self._closed = True
            self.disconnect()

    def disconnect(self) -> None:
        """Close the connection until it is next needed. The caller holds `mutex`."""
        connection, self._connection = self._connection, None
        self._files.pop(self._log, None)
        if connection:
            connection.close()

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(
            self.path, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            for setting in SETTINGS:
                connection.execute(f"PRAGMA {setting}")
            if self._is_blank(connection):
                os.chmod(self.path, 0o600)  # someone else may have made the empty file
                with connection:
                    connection.execute("BEGIN IMMEDIATE")
                    if self._is_blank(connection):  # another process may have been quicker
                        for statement in SCHEMA.split(";"):
                            connection.execute(statement)
            _use_write_ahead_log(connection)
            self._files[self._log] = os.stat(self._log)
        except BaseException:
            connection.close()
            raise
        connection.row_factory = sqlite3.Row
        return connection

    def _is_blank(self, connection: sqlite3.Connection) -> bool:
        """Whether the schema has yet to be made. A file that is not ours to write is refused."""
        application, version, tables = connection.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if not (application or version or tables):
            return True
        if application != APPLICATION_ID:
            raise StoreError(f"{self.path} is another program's database. Choose another path.")
        if version > SCHEMA_VERSION:
            raise StoreError(
                f"The store {self.path} has schema version {version}, and this agentloop-sqlite "
                f"reads up to version {SCHEMA_VERSION}. Upgrade agentloop."
            )
        return False

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            advice = _ADVICE.get(_code(error), "")
            raise StoreError(f"The store {self.path} failed: {error}. {advice}".strip()) from error


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _is_still_there(path: str, identity: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.stat(path), identity)
    except FileNotFoundError:
        return False


def _create_private(path: Path) -> None:
    """SQLite gives its side files the mode of this one."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(FileExistsError):
        path.touch(mode=0o600, exist_ok=False)


def _use_write_ahead_log(connection: sqlite3.Connection) -> None:
    """SQLite does not wait for its lock here, so processes that start together must retry."""
    give_up_at = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL").fetchall()
            connection.execute("PRAGMA user_version").fetchall()  # a read opens the log
            return
        except sqlite3.OperationalError as error:
            if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > give_up_at:
                raise
            time.sleep(0.005)


_OPENING = Lock()
_DATABASES: WeakSet[Database] = WeakSet()


@cache
def _guard_forks() -> None:
    """Let no connection cross a fork.

    SQLite in the child would believe that it holds the parent's file locks, on a new connection
    too, and the two would then lose each other's commits.
    """
    held: list[ExitStack] = []

    def before() -> None:
        stack = ExitStack()
        stack.enter_context(_OPENING)
        held.append(stack)
        for database in _DATABASES:
            stack.enter_context(database.mutex)
            database.disconnect()

    def after() -> None:
        held.pop().close()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_parent=after, after_in_child=after)
