"""One writer for a folder: its lock, and the claim that notices when the folder is replaced.

The system frees a lock however its holder dies. filelock can't stand in: readers need a shared
lock, and must probe one without creating or truncating its file.

A folder is known by its lock file. `atomic.writing` checks the claims before each write.
"""

from __future__ import annotations

import errno
import json
import os
import sys
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from runner.common.files.addresses import address_of
from runner.errors import StoreError

LOCK_FILE = ".runner.lock"
LEASE_FILE = ".runner.lease"
"""In a bucket, this stands for the lock. A copy of it has the time of its last renewal."""
_VARIABLE = "RUNNER_CLAIMS"  # Passes the claims on to child processes.
_claims: list[weakref.ref[Claim]] = []


class FolderLock:
    def __init__(self, folder: Path) -> None:
        self.path = folder / LOCK_FILE
        self._descriptor: int | None = None

    def acquire(self) -> bool:
        """Take the lock. Retries for a second, as `is_held` or an exiting process may hold it."""
        descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
        if not _wait_for_lock(descriptor, seconds=1):
            os.close(descriptor)
            return False
        self._descriptor = descriptor
        if hasattr(os, "register_at_fork"):
            # A forked child shares the lock, and would make a dead run look alive.
            release = weakref.WeakMethod(self.release)
            os.register_at_fork(after_in_child=lambda: (method := release()) and method())
        return True

    def token(self) -> str:
        """An id that tells this folder from a later one at its path. Needs the lock held."""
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
        with suppress(OSError, ValueError, LookupError, TypeError):
            lease = self.path.with_name(LEASE_FILE)
            seconds = json.loads(lease.read_bytes())["seconds"]
            return bool(seconds) and time.time() < lease.stat().st_mtime + seconds
        return False


class FolderLostError(StoreError, OSError):
    """The claimed folder is no longer at its path."""


class Claim:
    """A process's hold on one folder, until it is released or dropped. A pickled copy holds too.

    Args:
        folder: An absolute path.
        kind: What the folder holds, for the message.
        token: The content of the lock file. Until there is one, any write is allowed.
    """

    def __init__(self, folder: str, kind: str, token: str = "") -> None:
        self.folder, self.kind, self.token = folder, kind, token
        self._names = (os.path.join(folder, ""), os.path.join(os.path.realpath(folder), ""))  # noqa: PTH118
        self._lock_file = Path(folder, LOCK_FILE)
        self._pinned: tuple[int, os.stat_result] | None = None
        _claims[:] = [*(ref for ref in _claims if ref()), weakref.ref(self)]

    def __reduce__(self) -> tuple[type[Claim], tuple[str, str, str]]:
        return Claim, (self.folder, self.kind, self.token)

    def confirm(self, token: str) -> None:
        """Call this once the lock is taken, and its file holds `token`."""
        self.token = token
        self.check()
        _export_claims()

    def release(self) -> None:
        _claims[:] = [ref for ref in _claims if ref() not in (None, self)]
        _export_claims()

    def holds(self) -> bool:
        if not self.token:
            return True
        try:
            descriptor, known = self._pinned or self._pin()
            now = self._lock_file.stat()
            # Some network file systems renumber their files.
            return os.path.samestat(now, known) or os.path.samestat(now, os.fstat(descriptor))
        except OSError as error:
            return error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)

    def _pin(self) -> tuple[int, os.stat_result]:
        """Keep the lock file open, so that no other file can get its inode number."""
        descriptor = os.open(self._lock_file, os.O_RDONLY)
        if os.read(descriptor, 64).hex() != self.token:
            os.close(descriptor)
            raise FileNotFoundError(errno.ENOENT, "another folder")
        weakref.finalize(self, os.close, descriptor).atexit = False
        self._pinned = descriptor, os.fstat(descriptor)
        return self._pinned

    def check(self) -> None:
        if self.holds():
            return
        if address := address_of(self.folder):
            raise FolderLostError(
                f"This {self.kind} has lost its hold on {address}, so it stops, and writes nothing "
                "more there. Another process has taken it over, or its copy in the cache is gone."
            )
        raise FolderLostError(
            f"{self.folder} was removed, moved or replaced while this {self.kind} was using "
            f"it, so the {self.kind} stops, and writes nothing more there.\n"
            "If it was moved, go on with: runner resume NEW_FOLDER"
        )


def check_claims(path: str | Path) -> None:
    """Raise if `path` is in a claimed folder that is lost."""
    for claim in claims_on(path):
        claim.check()


def claimed_folders() -> list[str]:
    return [claim.folder for claim in _current_claims()]


def claims_on(path: str | Path) -> list[Claim]:
    try:
        name = os.path.abspath(path) + os.sep  # noqa: PTH100
    except FileNotFoundError:  # The working folder is gone.
        return []
    return [claim for claim in _current_claims() if name.startswith(claim._names)]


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
def taking_turns(folder: Path) -> Iterator[None]:
    """Lock any folder for a moment's work. Where it can't be locked, the work goes ahead."""
    with ExitStack() as held:
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            held.callback(os.close, descriptor)
            _wait_for_lock(descriptor, seconds=10)
        yield


def _wait_for_lock(descriptor: int, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (locked := try_lock(descriptor, shared=False)) and time.monotonic() < deadline:
        time.sleep(0.01)
    return locked


def mark_in_use(descriptor: int) -> None:
    """Mark a file as in use until it is closed. Windows already protects an open file."""
    if sys.platform != "win32":
        try_lock(descriptor, shared=True)


def is_in_use(path: Path) -> bool:
    with suppress(OSError), path.open("r+b") as file:
        return not try_lock(file.fileno(), shared=False)
    return False


def _current_claims() -> list[Claim]:
    """The live claims. A later claim to a folder hides an earlier one."""
    return list({claim.folder: claim for ref in _claims if (claim := ref())}.values())


def _export_claims() -> None:
    confirmed = [[each.folder, each.kind, each.token] for each in _current_claims() if each.token]
    if confirmed:
        os.environ[_VARIABLE] = json.dumps(confirmed)
    else:
        os.environ.pop(_VARIABLE, None)


_inherited = [Claim(*each) for each in json.loads(os.environ.get(_VARIABLE) or "[]")]
