"""The file: its privacy, and transactions that any thread or forked child may make."""

import os
import sqlite3
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from threading import Lock
from weakref import WeakSet

from agentloop.errors import StoreError
from agentloop_sqlite.lock_file import LockFile
from agentloop_sqlite.locks import LockableFile, is_still_there
from agentloop_sqlite.schema import SCHEMA_VERSION, migrate, version_of

BUSY_SECONDS = 30.0

# By the file's suffix, a byte that each open connection keeps locked. Whoever finds the first free
# removes the log, and whoever finds the second free empties the log's index. A process loses
# SQLite's locks when a tool opens and closes the file, so we lock the same bytes in a way that
# lasts. See sqlite.org/walformat.html. On Windows, SQLite's own locks last.
IN_USE_BYTES = {} if sys.platform == "win32" else {"": 0x40000002, "-shm": 128}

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
        self.mutex, self.locks = Lock(), LockFile(path)
        self._connection: sqlite3.Connection | None = None
        self._in_use_locks: list[LockableFile] = []
        self._closed = False
        with _OPENING, self.as_store_errors():
            _create_private(Path(path))
            self._files = {path: os.stat(path)}
            _register_fork_handlers()
            _DATABASES.add(self)
        with self.connection(write=True):
            pass

    @contextmanager
    def connection(self, *, write: bool) -> Iterator[sqlite3.Connection]:
        """The connection, for this thread alone. Failures become `StoreError`."""
        with self.mutex, self.as_store_errors():
            if self._closed:
                raise StoreError(f"The store {self.path} is closed.")
            # SQLite would go on committing to a file that nobody can open again.
            for path, identity in self._files.items():
                if not is_still_there(path, identity):
                    raise StoreError(f"{path} was removed or replaced. Open the store again.")
            write = write or self._connection is None
            with self.locks.access(write=write, timeout_seconds=BUSY_SECONDS):
                yield self._connection or self._connect()

    @contextmanager
    def transaction(self, *, write: bool) -> Iterator[sqlite3.Connection]:
        """One view of the data. What is written is on disk when the block ends."""
        with self.connection(write=write) as connection, connection:
            connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            yield connection

    def close(self) -> None:
        """Refuse all further use."""
        with self.mutex:
            self._closed = True
            self.disconnect()
            self.locks.close()

    def disconnect(self) -> None:
        """Close the connection until it is next needed. The caller holds `mutex`."""
        if self._connection:
            with ExitStack() as stack:
                # The last to close makes a checkpoint, which is a write. If the lock cannot be had,
                # the files are gone or someone else has them open, so it makes none.
                with suppress(OSError):
                    stack.enter_context(self.locks.access(write=True, timeout_seconds=BUSY_SECONDS))
                self._close_files()

    def _close_files(self) -> None:
        while self._in_use_locks:  # first, or SQLite would take them for another connection's
            self._in_use_locks.pop().close()
        connection, self._connection = self._connection, None
        self._files.pop(self._log, None)
        if connection:
            connection.close()

    def _connect(self) -> sqlite3.Connection:
        self._connection = connection = sqlite3.connect(
            self.path, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            for setting in SETTINGS:
                connection.execute(f"PRAGMA {setting}")
            if (version := version_of(connection, self.path)) == 0:
                os.chmod(self.path, 0o600)  # someone else may have made the empty file
            if version < SCHEMA_VERSION:
                migrate(connection, self.path, self.locks.is_alive)
            _use_write_ahead_log(connection)
            self._files[self._log] = os.stat(self._log)
            for suffix, offset in IN_USE_BYTES.items():
                self._in_use_locks.append(LockableFile(self.path + suffix, os.O_RDONLY))
                if not self._in_use_locks[-1].try_lock(offset, shared=True):
                    raise BlockingIOError("another program has locked it")
        except BaseException:
            self._close_files()
            raise
        connection.row_factory = sqlite3.Row
        return connection

    @contextmanager
    def as_store_errors(self) -> Iterator[None]:
        """Turn failures into `StoreError`s that say what to do."""
        try:
            yield
        except (sqlite3.Error, OSError, UnicodeError) as error:
            advice = _ADVICE.get(_code(error), "")
            raise StoreError(f"The store {self.path} failed: {error}. {advice}".strip()) from error


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _create_private(path: Path) -> None:
    """SQLite gives its side files the mode of this one."""
    if path.is_dir():
        raise StoreError(f"{path} is a folder. The path of a store must name a file.")
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(FileExistsError):
        path.touch(mode=0o600, exist_ok=False)


def _use_write_ahead_log(connection: sqlite3.Connection) -> None:
    """SQLite does not wait for its lock here, and another program may be reading."""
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
def _register_fork_handlers() -> None:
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

    def after_in_child() -> None:
        for database in _DATABASES:
            database.locks.after_fork()
        after()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_parent=after, after_in_child=after_in_child)
