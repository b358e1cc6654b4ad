"""A run's or sweep's side of uploading: the child process that does it, from start to end."""

import _thread
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from runner.common.files.addresses import local_copy
from runner.common.files.locks import LOCK_FILE, FolderLock
from runner.errors import StoreError
from runner.store.bucket.copies import locked
from runner.store.bucket.process import Apart, say
from runner.store.bucket.upload import PATIENCE, ShardUploader, Uploader
from runner.store.places import is_sweep


class Uploads:
    """Holds the address's lease, and uploads its local copy until it is closed."""

    def __init__(self, address: str, kind: str) -> None:
        self._path, self._is_closed = local_copy(address, "work"), False
        self.is_discarded = False
        """Whether the run was refused before its first step, so that nothing is to be left."""
        self._apart = Apart(Uploader(address, kind))
        try:
            # A mistyped endpoint should fail soon, but an outage must not fail a sweep's trials.
            self._apart.call(Uploader.open, PATIENCE if is_sweep(self._path.parent) else 0.5)
        except BaseException:
            self._apart.close()
            raise
        # This thread holds no lock that a fork needs, so it is hidden from the check before one.
        _thread.start_new_thread(self._watch, ())

    def flush(self, is_patient: bool = True, drop_all: bool = False) -> None:
        self._apart.call(Uploader.flush, PATIENCE if is_patient else 1, drop_all)

    def close(self) -> None:
        self._is_closed = True
        with closing(self._apart), suppress(StoreError):  # The lease then lapses by itself.
            self._apart.call(Uploader.close, self.is_discarded)

    def _watch(self) -> None:
        """Stop the run if the child is killed, or it would train on with nothing uploaded."""
        self._apart.process.wait()
        if not self._is_closed:
            say("Warning: The process that uploads has ended.")
            (self._path / LOCK_FILE).unlink(missing_ok=True)


@contextmanager
def following(address: str) -> Iterator[None]:
    """For a run's other processes. On a machine that lacks its copy, one of them keeps one."""
    lock = FolderLock(path := local_copy(address, "work"))
    with locked(path):  # The machine's other processes wait here until the files are there.
        path.mkdir(parents=True, exist_ok=True)
        apart = None if lock.is_held() or not lock.acquire() else Apart(ShardUploader(address))
        if apart:
            apart.call(ShardUploader.open)
    try:
        yield
    finally:
        if apart:
            with closing(apart), suppress(StoreError):
                apart.call(ShardUploader.close)
            lock.release()
