"""Files that are either whole or absent, and strict JSON with a format version."""

import errno
import glob
import json
import math
import mmap
import os
import re
import shutil
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from itertools import islice
from pathlib import Path
from typing import TypeVar, overload

from runner.common.files.locks import FolderLostError, check_claims, claims_on
from runner.common.files.patterns import matches
from runner.common.types import Json
from runner.errors import StoreError, UserError, warn


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "runner"
    return local_path(os.environ.get("RUNNER_CACHE") or usual, "RUNNER_CACHE")


FORMAT = 1
PARTIAL = ".partial"
_ABANDONED_SECONDS = 86400
_ADDRESS = re.compile(r"[A-Za-z][\w+.-]+(::[\w+.-]+)*:/")  # A Path keeps only one slash of two.
_MOST_INSPECTED = 200
_FATAL = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1) if os.name == "posix" else ()

_Record = TypeVar("_Record")


class NewerFormatError(UserError):
    """A file was written by a later version of runner."""


def check_format(found: int | str, path: str | Path, newest: int = FORMAT) -> None:
    if int(found) > newest:
        raise NewerFormatError(
            f"{path} has format {found}, from a newer runner; this one reads up to {newest}.\n"
            "Upgrade with: pip install --upgrade runner-ml"
        )


def local_path(given: str | Path, what: str = "") -> Path:
    """A path as the user gave it, which must be no address. `what` is its key or option."""
    if _ADDRESS.match(str(given)):
        raise UserError(
            f"{what or 'The path'} is {given}, which is an address. runner reads and writes only "
            "local files: give a local path, and copy the files or mount the storage."
        )
    return Path(os.path.expanduser(given))  # noqa: PTH111  Path's own refuses an unknown ~user.


def refuse_foreign(path: Path, mark: bytes) -> None:
    """A default output name may replace only runner's own output, which has `mark` in it."""
    if not os.path.lexists(path):
        return
    with (
        suppress(OSError, ValueError),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        if content.find(mark) >= 0:
            return
    raise UserError(
        f"{path} exists, and is no output of runner's, so it would be lost. "
        "Move it, or name the output with -o."
    )


def withheld_permissions(source: Path, copy: Path) -> int:
    """The mode bits that `copy` must lack, to be as private as a file, a folder or a pattern.

    A closed folder around the source counts too, unless the copy is in it as well.
    """
    mask = 0
    with suppress(OSError, ValueError):
        copy = copy.resolve()
        place = next(each for each in (copy, *copy.parents) if each.exists()).stat()
        group = place.st_gid if place.st_mode & 0o2000 else os.getegid()
        found = list(islice(matches(source), _MOST_INSPECTED))
        inside = (file for each in found if each.is_dir() for file in each.rglob("[!.]*"))
        paths = {path.resolve() for path in (*found, *islice(inside, _MOST_INSPECTED))}
        around = {folder for path in paths for folder in path.parents} - {copy, *copy.parents}
        for path in filter(Path.exists, paths | around):
            about, needed = path.stat(), 0o1 if path.is_dir() else 0o4
            if not about.st_mode & needed:
                mask |= 0o007 if about.st_mode & needed << 3 and about.st_gid == group else 0o077
    return mask


@contextmanager
def as_private_as(sources: Iterable[Path], copy: Path) -> Iterator[int]:
    """Files that are made inside get no wider permissions than `sources`. Yields the bits denied.

    It works through the umask, so that it also covers libraries, hooks and child processes.
    """
    mask = 0
    for source in sources if os.name == "posix" else ():
        mask |= withheld_permissions(source, copy)
    if not mask:
        yield 0
        return
    usual = os.umask(0o077)
    os.umask(usual | mask)
    try:
        yield mask
    finally:
        os.umask(usual)


def restrict(folder: Path, mask: int) -> None:
    """Take these mode bits from a folder and from all that is in it."""
    for path in (folder, *folder.rglob("*")) if mask else ():
        with suppress(OSError):
            if not path.is_symlink() or path == folder:
                path.chmod(path.stat().st_mode & 0o7777 & ~mask)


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
    """A name beside `path` for a file or folder, which is gone after the block, even if stopped."""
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


def size_of(path: Path) -> int:
    """The bytes in a file, or in a folder's files. A link counts as itself."""
    paths = [str(path)]
    if path.is_dir() and not path.is_symlink():
        paths = [f"{folder}/{name}" for folder, _, names in os.walk(path) for name in names]
    total = 0
    for each in paths:
        with suppress(OSError):
            total += os.lstat(each).st_size
    return total


def write_text(path: Path, text: str, durable: bool = True) -> None:
    with replacing(path, durable) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


@overload
def strict(value: Mapping[str, float | None]) -> dict[str, float | None]: ...
@overload
def strict(value: Mapping[str, object]) -> dict[str, object]: ...
@overload
def strict(value: object) -> object: ...
def strict(value: object) -> object:
    """The same values with null for NaN and infinity, which JSON doesn't have."""
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return value


def to_json(value: object, indent: int | None = 2) -> str:
    return json.dumps(strict(value), indent=indent, default=str)


def write_json(path: Path, content: Mapping[str, object], durable: bool = True) -> None:
    write_text(path, to_json({"format": FORMAT, **content}) + "\n", durable)


def read_bytes(path: str | Path) -> bytes:
    """`path` may be a string, as making a Path costs more than reading a small file."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            return file.read()
    except OSError as error:
        raise StoreError(f"Can't read {path}: {error.strerror}.") from None


@overload
def read_json(path: str | Path) -> dict[str, Json]: ...
@overload
def read_json(path: str | Path, record: type[_Record]) -> _Record: ...
def read_json(path: str | Path, record: object = None) -> object:
    """Read a file of `write_json`. `record` names its TypedDict; only the format is checked."""
    try:
        content = json.loads(read_bytes(path))
        check_format(content["format"], path)
    except NewerFormatError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError, OverflowError):
        raise StoreError(f"{path} is damaged: it is not the JSON that runner wrote.") from None
    return content
