"""Files that are either whole or absent, and strict JSON with a format version."""

import errno
import glob
import json
import math
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TypeVar, overload

from runner.common.claims import FolderLostError, check_claims, claims_on
from runner.common.types import Json
from runner.errors import StoreError, UserError, warn

FORMAT = 1
PARTIAL = ".partial"
_ABANDONED_SECONDS = 86400

_Record = TypeVar("_Record")


class NewerFormatError(UserError):
    """A file was written by a later version of runner."""


def check_format(found: int | str, path: str | Path, newest: int = FORMAT) -> None:
    if int(found) > newest:
        raise NewerFormatError(
            f"{path} has format {found}, from a newer runner; this one reads up to {newest}.\n"
            "Upgrade with: pip install --upgrade runner-ml"
        )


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
            advice = " The disk is full, or a quota is reached: free some space, then resume."
        raise StoreError(f"Can't write {path}: {error.strerror or error}.{advice}") from error


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yields a path to write, which replaces `path` once it is complete.

    With `durable`, the file is on the disk by then, and survives a power cut.
    """
    # Each writer has its own. A name may have 255 bytes, and a character takes up to four.
    prefix = f".{path.name[:50]}."
    partial = path.with_name(f"{prefix}{os.urandom(6).hex()}{PARTIAL}")
    is_shared = not claims_on(path)
    try:
        with writing(path):
            if is_shared:
                _remove_abandoned(path.parent, prefix)
            with noticing_other_writers(path) if is_shared else nullcontext():
                yield partial
                if durable:
                    sync(partial)
            check_claims(path)
            _replace(partial, path)
            if durable and os.name == "posix":
                sync(path.parent)
    except BaseException:
        with suppress(OSError):
            partial.unlink()
        raise


@contextmanager
def noticing_other_writers(path: Path) -> Iterator[None]:
    """For the time in which the file that will replace `path` is made."""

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
    """What a killed command left."""
    with suppress(OSError):
        for partial in folder.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 12}{PARTIAL}"):
            if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                partial.unlink()


def _replace(partial: Path, path: Path) -> None:
    """Windows refuses for as long as a reader, such as `runner ls`, has the file open."""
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
    """Takes a plain string too, as making a Path costs more than reading a small file."""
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
    """What `write_json` wrote. `record` names its TypedDict; only the format is checked."""
    try:
        content = json.loads(read_bytes(path))
        check_format(content["format"], path)
    except NewerFormatError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError, OverflowError):
        raise StoreError(f"{path} is damaged: it is not the JSON that runner wrote.") from None
    return content
