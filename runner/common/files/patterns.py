"""Paths with wildcards, such as `parts/*.csv`."""

import os
import re
from collections.abc import Iterator
from glob import iglob
from pathlib import Path


def is_pattern(path: Path) -> bool:
    """Whether the path has wildcards. In the name of a file that exists, they are plain text."""
    return re.search(r"[*?]|\[.+\]", str(path.relative_to(fixed_folder(path)))) is not None


def fixed_folder(path: Path) -> Path:
    """The longest start of the path that exists as it is written."""
    return next((each for each in (path, *path.parents) if os.path.lexists(each)), path)


def matches(path: Path) -> Iterator[Path]:
    """What a pattern matches, or else the path itself if it exists."""
    if is_pattern(path):
        root = fixed_folder(path)
        names = iglob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
        yield from (root / name for name in names)
    elif path.exists():
        yield path
