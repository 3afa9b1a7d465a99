"""Locks on bytes of a file, which belong to the descriptor that took them.

POSIX's classic locks belong to the process, which loses them all when any of its code opens and
closes the file, as a tool that searches the folder does. Open-file-description locks and Windows's
locks end only when their own descriptor is closed, or their process dies.
"""

import os
import sys
import weakref

from agentloop.errors import StoreError

if sys.platform == "win32":
    import msvcrt

    def _set_lock(descriptor: int, offset: int, kind: str) -> None:
        """Windows has no shared locks here, so readers take turns."""
        os.lseek(descriptor, offset, os.SEEK_SET)
        msvcrt.locking(descriptor, msvcrt.LK_UNLCK if kind == "none" else msvcrt.LK_NBLCK, 1)

else:
    import fcntl
    import struct

    _KINDS = {"shared": fcntl.F_RDLCK, "exclusive": fcntl.F_WRLCK, "none": fcntl.F_UNLCK}
    _DARWIN_F_OFD_SETLK = 90  # builds of Python for older versions of macOS do not name it

    def _set_lock(descriptor: int, offset: int, kind: str) -> None:
        """The two systems order the fields of `struct flock` differently."""
        if sys.platform == "linux":
            request = struct.pack("hhqqi0q", _KINDS[kind], os.SEEK_SET, offset, 1, 0)
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, request)
        elif sys.platform == "darwin":
            request = struct.pack("qqihh", offset, 1, 0, _KINDS[kind], os.SEEK_SET)
            fcntl.fcntl(descriptor, _DARWIN_F_OFD_SETLK, request)
        else:
            raise StoreError("SQLiteStore needs the file locks of Linux, macOS or Windows.")


class LockableFile:
    """An open file and its locks. A forked child shares both, until it closes its copy."""

    def __init__(self, path: str, flags: int, mode: int = 0o600) -> None:
        self.descriptor = os.open(path, flags | getattr(os, "O_BINARY", 0), mode)
        self.identity = os.fstat(self.descriptor)
        self.close = weakref.finalize(self, os.close, self.descriptor)
        self.close.atexit = False  # runs may still be ending then

    def try_lock(self, offset: int, *, shared: bool) -> bool:
        """Lock one byte, unless another descriptor's lock is in the way."""
        try:
            _set_lock(self.descriptor, offset, "shared" if shared else "exclusive")
        except (BlockingIOError, PermissionError):
            return False
        return True

    def unlock(self, offset: int) -> None:
        """Unlock one byte."""
        _set_lock(self.descriptor, offset, "none")


def is_still_there(path: str, identity: os.stat_result) -> bool:
    """Whether the path still names that file."""
    try:
        return os.path.samestat(os.stat(path), identity)
    except FileNotFoundError:
        return False
