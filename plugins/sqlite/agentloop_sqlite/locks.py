"""Tells whether the holder of a claim is alive, with no clock and no heartbeat.

A claim is a random number, and its holder locks the byte at that offset of an empty file. The
system drops the lock when the process dies, and at no other time; a forked child does not inherit
it. Any number of claims share one descriptor.

POSIX drops all of a process's locks on a file when it closes any descriptor of that file. So the
whole process shares one `LockFile` for each path.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock

if sys.platform == "win32":
    import msvcrt

    def _lock(descriptor: int, offset: int, *, shared: bool) -> None:
        os.lseek(descriptor, offset, os.SEEK_SET)
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

    def _unlock(descriptor: int, offset: int) -> None:
        os.lseek(descriptor, offset, os.SEEK_SET)
        msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)

else:
    import fcntl

    def _lock(descriptor: int, offset: int, *, shared: bool) -> None:
        kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        fcntl.lockf(descriptor, kind | fcntl.LOCK_NB, 1, offset)

    def _unlock(descriptor: int, offset: int) -> None:
        fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, offset)


class LockFile:
    """One process's locks beside one database. The file is open only while it holds any."""

    def __init__(self, database: str) -> None:
        self._database = database
        self._mutex = Lock()
        self._descriptor = -1
        self.held: set[int] = set()

    def acquire(self) -> int:
        """Make a new claim number, and lock it."""
        claim = int.from_bytes(os.urandom(8)) >> 2
        with self._opened() as descriptor:
            _lock(descriptor, claim, shared=False)
            self.held.add(claim)
        return claim

    def release(self, claim: int) -> None:
        """Unlock a claim, if this process holds it."""
        if claim in self.held:
            with self._opened() as descriptor:
                self.held.discard(claim)
                _unlock(descriptor, claim)

    def is_alive(self, claim: int | None) -> bool:
        """Whether any process holds the claim."""
        if claim is None or claim in self.held:
            return claim is not None
        with self._opened() as descriptor:
            try:  # shared, so that two who ask at once do not take each other for the holder
                _lock(descriptor, claim, shared=True)
            except (BlockingIOError, PermissionError):
                return True
            _unlock(descriptor, claim)
            return False

    @contextmanager
    def _opened(self) -> Iterator[int]:
        with self._mutex:
            if self._descriptor < 0:
                mode = os.stat(self._database).st_mode & 0o666
                self._descriptor = os.open(f"{self._database}-lock", os.O_RDWR | os.O_CREAT, mode)
            try:
                yield self._descriptor
            finally:
                if not self.held:
                    descriptor, self._descriptor = self._descriptor, -1
                    os.close(descriptor)


_FILES: dict[tuple[int, str], LockFile] = {}


def lock_file(database: str) -> LockFile:
    """This process's locks for the database at a resolved path."""
    return _FILES.setdefault((os.getpid(), database), LockFile(database))
