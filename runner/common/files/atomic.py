"""Files that are either whole or absent."""

import errno
import glob
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from runner.common.files.locks import FolderLostError, check_claims, claims_on
from runner.errors import StoreError, warn

PARTIAL = ".partial"
_ABANDONED_SECONDS = 86400
_FATAL = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1) if os.name == "posix" else ()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a failed write in plain words, and refuse one to a folder that is no longer ours."""
    check_claims(path)
    try:
        yield
    except FolderLostError:
        raise
    except OSError as error:
        check_claims(path)
        advice = ""
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            then = "resume" if claims_on(path) else "try again"
            advice = f" The disk is full, or a quota is reached: free some space, then {then}."
        raise StoreError(f"Can't write {path}: {error.strerror or error}.{advice}") from error


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yields a path to write, which replaces `path` once it is complete.

    With `durable`, the file is on the disk by then, and survives a power cut.
    """
    with writing(path), partial_for(path) as partial:
        with nullcontext() if claims_on(path) else noticing_other_writers(path):
            yield partial
            if durable:
                sync(partial)
        check_claims(path)
        with suppress(OSError):  # A file that was private stays so.
            partial.chmod(partial.stat().st_mode & (path.stat().st_mode | 0o700) & 0o777)
        _replace(partial, path)
        if durable and os.name == "posix":
            sync(path.parent)


@contextmanager
def partial_for(path: Path) -> Iterator[Path]:
    """A temporary path beside `path`, which is removed after the block, even on a signal."""
    # Each writer gets its own name. A name may have 255 bytes, and a character takes up to four.
    prefix = f".{path.name[:50]}."
    partial, process = path.with_name(f"{prefix}{os.urandom(6).hex()}{PARTIAL}"), os.getpid()

    def stop(number: int, _frame: object) -> None:
        if os.getpid() == process:
            _discard(partial)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    with ExitStack() as stack:
        stack.callback(_discard, partial)
        if not claims_on(path):  # A run handles signals and clears its folder itself.
            _remove_abandoned(path.parent, prefix)
            for number in _FATAL if threading.current_thread() is threading.main_thread() else ():
                if signal.getsignal(number) == signal.SIG_DFL:
                    stack.callback(signal.signal, number, signal.signal(number, stop))
        yield partial


def _discard(partial: Path) -> None:
    with suppress(OSError):
        if partial.is_dir():
            shutil.rmtree(partial)
        elif partial.exists():
            partial.unlink()


@contextmanager
def noticing_other_writers(path: Path) -> Iterator[None]:
    """Warn if another command writes `path` while the block makes its replacement."""

    def version() -> tuple[int, int] | None:
        with suppress(OSError):
            about = path.stat()
            return about.st_ino, about.st_mtime_ns
        return None

    before = version()
    yield
    if version() not in (before, None):
        warn(f"Another command wrote {path} meanwhile. This one's output replaces it.")


def _remove_abandoned(folder: Path, prefix: str) -> None:
    """Remove the partial files that a killed command left a day or more ago."""
    with suppress(OSError):
        for partial in folder.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 12}{PARTIAL}"):
            if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                _discard(partial)


def _replace(partial: Path, path: Path) -> None:
    """Rename, with retries on Windows, which refuses while a reader has the file open."""
    for _ in range(100 if sys.platform == "win32" else 0):
        with suppress(PermissionError):
            partial.replace(path)
            return
        time.sleep(0.05)
    partial.replace(path)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str, durable: bool = True) -> None:
    with replacing(path, durable) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def read_bytes(path: str | Path) -> bytes:
    """`path` may be a string, as making a Path costs more than reading a small file."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            return file.read()
    except OSError as error:
        raise StoreError(f"Can't read {path}: {error.strerror}.") from None
