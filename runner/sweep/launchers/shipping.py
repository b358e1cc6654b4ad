"""The user's code, gathered for machines that don't have it."""

import filecmp
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from runner.errors import ConfigError

_NOT_CODE = {"pyvenv.cfg", "conda-meta", "run.json", "sweep.json"}
"""A folder that holds one of these is an environment or a result."""


def gather(home: Path, more: Sequence[str], destination: Path) -> list[str]:
    """Copy the Python files under `home`, and the paths in `more`. Returns their relative names."""
    files = [path for path in _walk(home) if path.suffix == ".py"]
    for name in more:
        path = Path(os.path.normpath(home / name))
        if not (path.exists() and path.is_relative_to(home)):
            raise ConfigError(f"launcher.ship names '{name}', which is not in the working folder.")
        files += _walk(path) if path.is_dir() else [path]
    names = [path.relative_to(home).as_posix() for path in dict.fromkeys(files)]
    for name in names:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(home / name, destination / name)
    return names


def _walk(top: Path) -> Iterator[Path]:
    for folder, folders, files in os.walk(top):
        if Path(folder) != top and _NOT_CODE & {*folders, *files}:
            folders.clear()
            continue
        folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
        yield from (path for name in files if (path := Path(folder, name)).is_file())


def has_the_same(home: Path, shipped: Path, names: Sequence[str]) -> bool:
    """Whether this machine has the working folder too, just as it was sent."""
    return home.is_dir() and len(filecmp.cmpfiles(home, shipped, names, False)[0]) == len(names)
