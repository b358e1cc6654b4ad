"""Slow preparation: its progress bar, and its arrays, kept under a digest of what made them."""

import hashlib
import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
from filelock import FileLock, Timeout

from runner.common import findings
from runner.common.files.locks import mark_in_use
from runner.common.files.paths import cache_folder, restrict
from runner.data.mapped import MappedFile, watch
from runner.errors import warn

FORMAT = 3
"""An entry of another format is prepared again."""

Values = TypeVar("Values")
Prepared = tuple[dict[str, np.ndarray], Values]
"""Arrays by name, and plain JSON values that go with them."""


def digest_files(paths: Iterable[Path]) -> str:
    """A digest of the files' content, in order. Their names play no part."""
    total = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()


def cached(
    kind: str, key: Mapping[str, object], prepare: Callable[[], Prepared[Values]], wait: bool = True
) -> Prepared[Values]:
    """What `prepare` gives, made once for each `key` however many runs ask at the same time.

    `key` holds everything that the result depends on: content digests, settings, and a version
    to raise when `prepare` changes. Cached arrays are copy-on-write memory maps, so concurrent
    runs share their pages. The findings of `prepare` are reported at every use. Unless it may
    `wait`, it raises `filelock.Timeout` while another run prepares the entry.
    """

    def recorded() -> Prepared[tuple[Values, list[findings.Finding]]]:
        with findings.recording() as found:
            arrays, values = prepare()
        return arrays, (values, found)

    # An entry is a copy of data that may be private, so each user of a shared cache has their own.
    owned = [key, os.getuid() if os.name == "posix" else None]
    name = hashlib.sha256(json.dumps(owned, sort_keys=True, default=str).encode()).hexdigest()[:32]
    entry = cache_folder() / "prepared" / f"{kind}-{name}"
    arrays, (values, found) = _read(entry) or _prepare_once(entry, recorded, wait)
    findings.replay(found)
    return arrays, values


@contextmanager
def progress_bar(
    title: str, total: int | None, *, in_bytes: bool = False
) -> Iterator[Callable[[int], None]]:
    """A progress bar, drawn only on a terminal. Yields a function that advances it."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda amount: None
        return
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn() if in_bytes else progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
    ) as bar:
        yield partial(bar.advance, bar.add_task(title, total=total))


def _prepare_once(
    entry: Path, prepare: Callable[[], Prepared[Values]], wait: bool
) -> Prepared[Values]:
    lock = FileLock(f"{entry}.lock")
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=wait)
    except Timeout:
        raise
    except OSError as error:
        _warn_unwritable(error)
        return prepare()
    try:
        found: Prepared[Values] | None = _read(entry)
        if found:  # Another run prepared it while this one waited.
            return found
        prepared = prepare()
        _write(entry, prepared)
        return _read(entry) or prepared
    finally:
        lock.release()


def _read(entry: Path) -> Prepared[Values] | None:
    """A cache entry, or None if it is absent or damaged and must be prepared again."""
    with suppress(Exception):  # A damaged header can fail in any way.
        index = json.loads((entry / "index.json").read_text(encoding="utf-8"))
        if index.get("format") != FORMAT:
            return None
        arrays, checksums = {}, []
        for number, name in enumerate(index["arrays"]):
            mapped = _map(entry / f"{number}.npy")
            file = watch(mapped)
            mark_in_use(file.descriptor)
            arrays[name] = np.asarray(mapped)
            checksums.append(file.checksum)
        if index["checksum"] == _checksum(index["arrays"], index["values"], checksums):
            return arrays, index["values"]
    return None


def _checksum(names: list[str], values: object, of_files: list[int | None]) -> int:
    return zlib.crc32(json.dumps([names, values, of_files]).encode())


def _map(path: Path) -> np.memmap:
    try:
        return np.lib.format.open_memmap(path, "c")
    except OSError:  # Linux refuses a copy-on-write map that is larger than memory.
        return np.lib.format.open_memmap(path, "r")


def _write(entry: Path, prepared: Prepared[object]) -> None:
    arrays, values = prepared
    draft = entry.with_name(f"{entry.name}.partial")
    try:
        for leftover in (draft, entry):
            shutil.rmtree(leftover, ignore_errors=True)
        draft.mkdir(0o700)
        checksums = []
        for number, array in enumerate(arrays.values()):
            np.save(draft / f"{number}.npy", array, allow_pickle=False)
            checksums.append(MappedFile(draft / f"{number}.npy").checksum)
        index = {"format": FORMAT, "arrays": list(arrays), "values": values}
        index["checksum"] = _checksum(list(arrays), json.loads(json.dumps(values)), checksums)
        (draft / "index.json").write_text(json.dumps(index), encoding="utf-8")
        restrict(draft, 0o077)
        draft.rename(entry)
    except OSError as error:
        shutil.rmtree(draft, ignore_errors=True)
        _warn_unwritable(error)


def _warn_unwritable(error: OSError) -> None:
    warn(
        f"Prepared data can't be cached in {cache_folder()} ({error.strerror}). "
        "Set RUNNER_CACHE to a writable folder."
    )
