"""Where the runs of a working folder are: under runs/, beside it, or wherever run.dir said."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from runner.common.files.locks import LOCK_FILE
from runner.common.files.paths import cache_folder

RUNS = Path("runs")
MAX_DEPTH = 4


def is_sweep(path: str | Path) -> bool:
    return _has(path, "sweep.json")


def is_run_or_sweep(path: str | Path) -> bool:
    """Whether the folder holds a run or a sweep, even a half-written or damaged one."""
    if _has(path, "run.json") or is_sweep(path):
        return True
    has_begun = _has(path, LOCK_FILE) or _has(path, "config.yaml")
    return has_begun and (_has(path, "result.json") or _has(path, "metrics.jsonl"))


def is_folder(word: str) -> bool:
    """Unlike Path's methods, this accepts an unknown ~user and a word too long for a name."""
    return os.path.isdir(os.path.expanduser(word))  # noqa: PTH111, PTH112


def _has(folder: str | Path, name: str) -> bool:
    return os.path.isfile(f"{folder}/{name}")  # noqa: PTH113  A Path costs more than the call.


def folders_under(parent: Path, depth: int = MAX_DEPTH) -> Iterator[Path]:
    """The runs and sweeps in a folder and its subfolders. A sweep is not entered."""
    try:
        with os.scandir(parent) as found:
            names = sorted(each.name for each in found if each.name[0] != "." and _is_dir(each))
    except OSError:
        return
    for name in names:
        if is_run_or_sweep(f"{parent}/{name}"):
            yield parent / name
        elif depth > 1:
            yield from folders_under(parent / name, depth - 1)


def _is_dir(entry: os.DirEntry[str]) -> bool:
    with suppress(OSError):
        return entry.is_dir()
    return False


def folders_here() -> list[Path]:
    """The runs and sweeps of the working folder."""
    remembered = [path for path in _remembered() if is_run_or_sweep(path)]
    return distinct([*folders_under(RUNS), *folders_under(Path(), depth=1), *remembered])


def distinct(folders: list[Path]) -> list[Path]:
    """Each folder once, whatever links lead to it."""
    found: dict[object, Path] = {}
    for folder in folders:
        with suppress(OSError):
            about = folder.stat()
            found.setdefault((about.st_dev, about.st_ino or folder.resolve()), folder)
    return list(found.values())


def remember(folder: Path) -> None:
    """Note a run or sweep outside runs/, so that `ls` and `last` know of it. Never fails."""
    with suppress(OSError, RuntimeError):
        path = Path(os.path.abspath(folder))  # noqa: PTH100  Links stay as the user named them.
        shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
        is_trial = any(map(is_sweep, path.parents[:2]))
        if shown.parent != RUNS and not is_trial and shown not in _remembered():
            _list_file().parent.mkdir(parents=True, exist_ok=True)
            with _list_file().open("a", encoding="ascii") as file:
                file.write(json.dumps(str(shown)) + "\n")


def _list_file() -> Path:
    """The file of remembered folders. It is in the cache, as run.dir must not create runs/."""
    name = hashlib.sha256(bytes(Path.cwd())).hexdigest()[:16]
    return cache_folder() / "places" / f"{name}.jsonl"


def _remembered() -> list[Path]:
    paths = []
    with suppress(OSError, RuntimeError):
        for line in _list_file().read_bytes().splitlines():
            with suppress(ValueError, TypeError):
                paths.append(Path(json.loads(line)))
    return paths
