"""One writer for a folder. The system frees the lock however its holder dies."""

import os
import sys
import time
import weakref
from contextlib import suppress
from pathlib import Path

from runner.common.files.locks import LOCK_FILE as LOCK_FILE
from runner.common.files.locks import try_lock


class FolderLock:
    def __init__(self, folder: Path) -> None:
        self.path = folder / LOCK_FILE
        self._descriptor: int | None = None

    def acquire(self, wait: float = 1.0) -> bool:
        """Tries for `wait` seconds, as `is_held` or an exiting process may hold it briefly."""
        descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
        deadline = time.monotonic() + wait
        while not try_lock(descriptor, shared=False):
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

    def token(self) -> str:
        """What tells this folder from a later one at the same path. The holder asks for it."""
        if self._descriptor is None or sys.platform == "win32":
            return ""  # Windows neither moves nor removes a folder with an open file.
        if not os.pread(self._descriptor, 1, 0):
            os.write(self._descriptor, f"{os.urandom(8).hex()}\n".encode())
            os.fsync(self._descriptor)  # Processes on other machines read it.
        return os.pread(self._descriptor, 64, 0).hex()

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def is_held(self) -> bool:
        with suppress(OSError):
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                return not try_lock(descriptor, shared=True)
            finally:
                os.close(descriptor)
        return False
