"""One writer for a folder. The system frees the lock however its holder dies."""

import errno
import os
import sys
import time
import weakref
from contextlib import suppress
from pathlib import Path

LOCK_FILE = ".runner.lock"


def _try_lock(descriptor: int, shared: bool) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except OSError as error:
        # Some cluster file systems have no locks. There, run without one.
        return error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
    return True


class FolderLock:
    def __init__(self, folder: Path, name: str = LOCK_FILE) -> None:
        self.path = folder / name
        self._descriptor: int | None = None

    def acquire(self, wait: float = 1.0) -> bool:
        """Tries for `wait` seconds, as `is_held` or an exiting process may hold it briefly."""
        descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
        deadline = time.monotonic() + wait
        while not _try_lock(descriptor, shared=False):
            if time.monotonic() > deadline:
                os.close(descriptor)
                return False
            time.sleep(0.02)
        self._descriptor = descriptor
        if hasattr(os, "register_at_fork"):
            # A forked child shares the lock, and would make a dead run look alive.
            release = weakref.WeakMethod(self.release)
            os.register_at_fork(after_in_child=lambda: (method := release()) and method())
        return True

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def is_held(self) -> bool:
        with suppress(OSError):
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                return not _try_lock(descriptor, shared=True)
            finally:
                os.close(descriptor)
        return False
