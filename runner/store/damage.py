"""Which of a run's larger files are damaged. Nothing here imports torch."""

import os
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from runner.common.files.atomic import read_json
from runner.errors import RunnerError
from runner.store.history import copy_name
from runner.store.tensor_files import damage_in, is_cut_off

_LARGEST_CHECKED = 2**28
"""Of a larger file only the length is checked, until it is loaded."""


def damaged_files(run: Path, closely: bool) -> Iterator[str]:
    """A sentence for each. Unless it looks `closely`, it goes by the files' lengths."""
    for folder in (f"{run}/weights", f"{run}/checkpoints"):
        for name in _names_in(folder):
            if name.endswith(".safetensors") and name[0] != ".":
                yield from _tensor_file(f"{folder}/{name}", closely)
    if closely:
        yield from _data_files(run)


def lost_history(run: Path, expected: bool) -> Iterator[str]:
    """For a run that is not writing. Rows are `expected` of one that has trained."""
    path = f"{run}/metrics.jsonl"
    written = _size(f"{run}/{copy_name('metrics.jsonl')}")
    if not (written or expected):
        return
    if (size := _size(path)) is None:
        then = "the run's own copy of it is read" if written else "there are no curves"
        yield f"{path} is missing, so {then}."
    elif size < (written or 0):
        yield f"{path} is damaged or was edited: it is shorter than what the run wrote."


def _size(path: str) -> int | None:
    try:
        return os.stat(path).st_size  # noqa: PTH116  A Path costs more than the call.
    except OSError:
        return None


def _names_in(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))  # noqa: PTH208
    except OSError:
        return []


def _tensor_file(path: str, closely: bool) -> Iterator[str]:
    try:
        if is_cut_off(path):
            yield f"{path} is damaged: it is cut off or unreadable."
        elif closely and (problem := damage_in(Path(path), _LARGEST_CHECKED)):
            yield f"{path} is damaged: {problem}."
    except FileNotFoundError:
        pass  # The run has pruned it.
    except OSError as error:
        yield f"Can't read {path}: {error.strerror}."


def _data_files(run: Path) -> Iterator[str]:
    try:
        if (path := run / "preprocessing.json").exists():
            read_json(path)
    except RunnerError as error:
        yield " ".join(str(error).splitlines())
    if (path := run / "splits.npz").exists():
        with suppress(Exception), zipfile.ZipFile(path) as archive:  # It can fail in any way.
            if archive.testzip() is None:
                return
        yield f"{path} is damaged: it is cut off or unreadable."
