"""The rows that a checkpoint counts on, from a .jsonl file that may have been deleted or edited."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from runner.common.files.atomic import to_json
from runner.errors import warn

_ROW = re.compile(r'\{(?:[^{}"]|"(?:[^"\\\n]|\\.)*+")*+\}')


def copy_name(name: str) -> str:
    return f".{name}.copy"


def copy_of(path: Path) -> Path:
    return path.with_name(copy_name(path.name))


def rows_up_to(path: Path, size: int) -> bytes:
    """The first `size` bytes as runner wrote them. If they are lost, the rows that are left."""
    if not size:
        return b""
    found, copy = _content(path), _content(copy_of(path))[:size]
    if len(copy) == size and copy.endswith(b"\n") and found.startswith(copy):
        return copy
    rows = as_written(found)
    if len(copy) == size and as_written(copy) == copy:
        if not rows.startswith(copy):
            problem = "was changed" if path.exists() else "is missing"
            kept = _set_aside(path) if not copy.startswith(rows) else ""
            warn(f"{path} {problem}, so it is restored from the run's own copy.{kept}")
        return copy
    if rows[size - 1 : size] == b"\n":
        return rows[:size]
    problem = "has lost rows, or was edited" if path.exists() else "is missing"
    kept = _set_aside(path) if rows != found or len(rows) > size else ""
    warn(
        f"{path} {problem}, and there is no whole copy, so the run's history has a gap. "
        f"Training is not affected.{kept}"
    )
    left = max(rows, as_written(copy), key=len)
    return left[: left.rfind(b"\n", 0, size) + 1]


def as_written(content: bytes) -> bytes:
    """Undoes what an editor does: other line ends, encodings, spaces and indentation."""
    text = content.decode(json.detect_encoding(content), "replace")
    return "".join(to_json(row, indent=None) + "\n" for row in _rows(text)).encode()


def _rows(text: str) -> Iterator[object]:
    """Rows hold no objects, so the braces outside strings are where they start and end."""
    for found in _ROW.finditer(text):
        with suppress(ValueError, RecursionError):
            yield json.loads(found[0])


def _content(path: Path) -> bytes:
    with suppress(FileNotFoundError):
        return path.read_bytes()
    return b""


def _set_aside(path: Path) -> str:
    names = (path.with_name(f"{path.name}.found{f'-{n}' * (n > 1)}") for n in count(1))
    kept = next(name for name in names if not name.exists())
    shutil.copyfile(path, kept)
    return f" What it held is kept as {kept.name}."
