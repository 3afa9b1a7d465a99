"""The file beside a database through which its processes take turns and see each other.

- A claim's holder locks the byte at the offset of its token. The system drops the lock when the
  process dies and at no other time, so a claim needs no clock and no heartbeat.
- Each use of the database locks the byte `ACCESS`: shared to read, and otherwise exclusive.
  SQLite's own locks cannot be relied on for that, as any tool can make the process lose them. It
  also rules out the WAL-reset bug of SQLite up to 3.51.2, in which a write races a checkpoint.
- The file's only content is a marker, which changes with each letter. So a process can wait for
  mail without touching the database, and holds up nobody if it is suspended meanwhile.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock

from agentloop_sqlite.locks import LockableFile, is_still_there

MARKER_BYTES = 8
ACCESS = 1 << 30
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.0002, 0.005


class LockFile:
    """One store's locks. The file is opened when it is first needed.

    Attributes:
        held: The tokens of this store's claims.
    """

    def __init__(self, database: str) -> None:
        self._database, self._path = database, f"{database}-lock"
        self._file: LockableFile | None = None
        self._mutex, self._is_closing = RLock(), False
        self.held: set[int] = set()

    @contextmanager
    def access(self, *, write: bool, timeout_seconds: float) -> Iterator[None]:
        """Keep writers out, and with `write` readers too. One thread at a time may call this."""
        file, pause = self._current(), FIRST_PAUSE_SECONDS
        give_up_at = time.monotonic() + timeout_seconds
        while not file.try_lock(ACCESS, shared=not write):
            if time.monotonic() > give_up_at:
                raise TimeoutError("another process is stuck in the middle of using it")
            time.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
        try:
            yield
        finally:
            file.unlock(ACCESS)

    def acquire(self, token: int) -> None:
        """Lock a new claim's byte. The caller holds `access`."""
        with self._mutex:
            if not (self._file and self._file.try_lock(token, shared=False)):
                raise BlockingIOError("a new claim could not be locked")
            self.held.add(token)

    def release(self, token: int) -> None:
        """Unlock a claim, if it is held here."""
        with self._mutex:
            if self._file and token in self.held:
                self.held.discard(token)
                self._file.unlock(token)
            if self._is_closing:
                self.close()

    def is_alive(self, token: int | None) -> bool:
        """Whether any process holds the claim. The caller holds `access`."""
        with self._mutex:
            if token is None or token in self.held or not self._file:
                return token is not None
            # Shared, so that two who ask at once do not take each other for the holder.
            if is_free := self._file.try_lock(token, shared=True):
                self._file.unlock(token)
            return not is_free

    def mail_marker(self, *, change: bool = False) -> bytes:
        """The marker, after changing it if asked."""
        with self._mutex:
            if not self._file:
                return b""
            if change:
                os.lseek(self._file.descriptor, 0, os.SEEK_SET)
                os.write(self._file.descriptor, os.urandom(MARKER_BYTES))
            os.lseek(self._file.descriptor, 0, os.SEEK_SET)
            return os.read(self._file.descriptor, MARKER_BYTES)

    def close(self) -> None:
        """Close the file once no claim is left: a run's tools may still be at work."""
        with self._mutex:
            self._is_closing = True
            if self._file and not self.held:
                self._file.close()
                self._file = None

    def after_fork(self) -> None:
        """In the child, let go of the parent's locks, which would otherwise outlive the parent."""
        if self._file:
            self._file.close()
        self._file, self._mutex, self.held = None, RLock(), set()

    def _current(self) -> LockableFile:
        """If the file was removed, the claims move to the one that others will open."""
        with self._mutex:
            if not (self._file and is_still_there(self._path, self._file.identity)):
                # It is as private as the database, which is about to be made so if it is blank.
                database = os.stat(self._database)
                mode = database.st_mode & (0o666 if database.st_size else 0o600)
                self._file = LockableFile(self._path, os.O_RDWR | os.O_CREAT, mode)
                self.held = {each for each in self.held if self._file.try_lock(each, shared=False)}
            return self._file
