"""Locks on open files. The system frees them however their holder dies."""

import errno
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


def try_lock(descriptor: int, shared: bool) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except OSError as error:
        # Some cluster file systems have no locks. There, run without one.
        return error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EBADF)
    return True


@contextmanager
def taking_turns(folder: Path, wait: float = 10.0) -> Iterator[None]:
    """For a moment's work in any folder. Where a folder can't be locked, the work goes ahead."""
    with ExitStack() as held:
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            held.callback(os.close, descriptor)
            deadline = time.monotonic() + wait
            while not try_lock(descriptor, shared=False) and time.monotonic() < deadline:
                time.sleep(0.01)
        yield


def mark_in_use(descriptor: int) -> None:
    """Until the file is closed. Windows needs no mark: it doesn't remove an open file."""
    if sys.platform != "win32":
        try_lock(descriptor, shared=True)


def is_in_use(path: Path) -> bool:
    with suppress(OSError), path.open("r+b") as file:
        return not try_lock(file.fileno(), shared=False)
    return False
