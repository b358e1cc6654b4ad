"""metrics.jsonl, one JSON object a line: writing, reading, and recovering it after an edit."""

import io
import json
import math
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain, count, takewhile
from pathlib import Path

from runner.common.files.atomic import replacing, writing
from runner.common.files.encodings import detect_encoding
from runner.common.files.json_files import to_json
from runner.common.files.locks import claims_on
from runner.errors import warn
from runner.store.records import Metrics

_ROW = re.compile(r'\{(?:[^{}"]|"(?:[^"\\\n]|\\.)*+")*+\}')
_BLOCK_BYTES = 2**22
_TAIL_BYTES = 256
_SECONDS_TO_SETTLE = 1.0
"""The time for an editor to finish saving, or for `rm -r` to get through the whole folder."""


class MetricsFile:
    """Appends rows. A checkpoint keeps `size`, so that a resume can drop the rows after it.

    Each row also goes to a hidden copy, from which a deleted or edited file is made again.
    """

    def __init__(self, path: Path, size: int = 0) -> None:
        self.path, self._claims = path, claims_on(path)
        self._files: list[io.FileIO] = []
        with writing(path):
            self._reopen(history := rows_up_to(path, size))
        self._last_line = history[history.rfind(b"\n", 0, -1) + 1 :]

    def append(self, row: Mapping[str, float | None]) -> None:
        line = (to_json(row, indent=None) + "\n").encode()
        for claim in self._claims:
            claim.check()
        if not self._is_untouched():
            time.sleep(_SECONDS_TO_SETTLE)
            with writing(self.path):
                self._reopen(rows_up_to(self.path, self.size))
        if self._last_line:
            self._drop_repeated(row)
        try:
            for file in self._files:
                written = 0
                while written < len(line):
                    written += file.write(line[written:]) or 0
        except OSError:
            with writing(self.path):  # Entered only now, as it costs more than the write.
                raise
        self.size += len(line)

    def _is_untouched(self) -> bool:
        try:
            now = self.path.stat()
        except OSError:
            return False
        return now.st_size == self.size and os.path.samestat(now, os.fstat(self._files[0].fileno()))

    def _reopen(self, history: bytes) -> None:
        self.close()
        self._files = [_opened(each, history) for each in (self.path, copy_of(self.path))]
        self.size = len(history)

    def _drop_repeated(self, first: Mapping[str, float | None]) -> None:
        """Drop rows that a resume writes again. If earlier rows were lost, `size` keeps some."""

        def comes_again(line: bytes) -> bool:
            with suppress(ValueError, LookupError, TypeError):
                row = json.loads(line)
                is_alike = row.keys() == first.keys()
                return row["step"] > first["step"] or (row["step"] == first["step"] and is_alike)
            return False

        if comes_again(self._last_line):
            warn(f"{self.path} has lost earlier rows, so the run's history has a gap.")
            with writing(self.path):
                lines = self.path.read_bytes().splitlines(keepends=True)
                kept = list(takewhile(lambda line: not comes_again(line), lines))
                self._reopen(b"".join(kept))
        self._last_line = b""

    def close(self) -> None:
        for file in self._files:
            file.close()


class MetricsReader:
    """Reads what was appended since it last looked. Damage is skipped, and listed in `notes`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.restart()

    def restart(self) -> None:
        self._bad_lines, self._offset, self._tail = 0, 0, b""
        self._problem: str | None = None

    @property
    def notes(self) -> list[str]:
        skipped = f"{self.path} has lines that can't be read; {self._bad_lines:,} skipped."
        return [note for note in (self._problem, self._bad_lines and skipped) if note]

    def new_blocks(self, size: float = math.inf) -> Iterator[bytes]:
        """Blocks of whole lines within the file's first `size` bytes."""
        try:
            with self.path.open("rb") as file:
                file.seek(self._offset - len(self._tail))
                if file.read(len(self._tail)) != self._tail:  # A resume has truncated the file.
                    self.restart()
                    file.seek(0)
                while block := file.read(_BLOCK_BYTES) + file.readline():
                    end = int(min(len(block), size - self._offset))
                    lines = block[: block.rfind(b"\n", 0, end) + 1]
                    if lines:
                        self._offset += len(lines)
                        self._tail = lines[-_TAIL_BYTES:]
                        yield lines
                    if len(lines) < len(block):  # The last line is still being written.
                        return
        except FileNotFoundError:
            if (copy := copy_of(self.path)).exists():  # Without a copy, no step was taken.
                problem = f"{self.path} is missing, so the run's own copy of it is read."
                self.path = copy
                yield from self.new_blocks(size)
                self._problem = problem
        except OSError as error:
            self._problem = f"Can't read {self.path}: {error.strerror}."

    def rows_in(self, block: bytes) -> Iterator[tuple[int, Metrics]]:
        """Each line's step, and its row, which holds the step too."""
        for line in block.splitlines():
            try:
                row = json.loads(line)
                is_valid = finite(row["step"]) is not None
            except (ValueError, KeyError, TypeError, RecursionError):
                is_valid = False
            if is_valid:
                yield row["step"], row
            else:
                self._bad_lines += bool(line.strip())


def read_rows(path: Path, size: float = math.inf, from_step: int = 0) -> Iterator[Metrics]:
    """The readable rows in the file's first `size` bytes. A missing file has none."""
    reader = MetricsReader(path)
    for block in reader.new_blocks(size):
        yield from (row for step, row in reader.rows_in(block) if step >= from_step)


def row_at(path: Path, step: int) -> Metrics:
    """What was recorded at a step. Only the lines that start with its number are parsed."""
    reader, digits, row = MetricsReader(path), str(step).encode(), {}
    for block in reader.new_blocks():
        likely = (line for line in block.splitlines() if digits in line.partition(b",")[0])
        for found, values in reader.rows_in(b"\n".join(likely)):
            if found == step:
                row.update(values)
    return row


def finite(value: object) -> float | None:
    """A value read from JSON, if it is a number that a float can hold."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if type(value) is int and abs(value) < 1e300 else None


def numbered_suffixes() -> Iterator[str]:
    """The suffixes to try for a free file name: nothing, then -2, -3 and so on."""
    return chain([""], (f"-{number}" for number in count(2)))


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
    rows = _normalised(found)
    if len(copy) == size and _normalised(copy) == copy:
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
    left = max(rows, _normalised(copy), key=len)
    return left[: left.rfind(b"\n", 0, size) + 1]


def _normalised(content: bytes) -> bytes:
    """Undoes what an editor does: other line ends, encodings, spaces and indentation."""
    text = content.decode(detect_encoding(io.BytesIO(content)), "replace")
    lines = []
    for found in _ROW.finditer(text):  # Rows hold no objects, so braces outside strings bound them.
        with suppress(ValueError, RecursionError):
            lines.append(to_json(json.loads(found[0]), indent=None) + "\n")
    return "".join(lines).encode()


def _content(path: Path) -> bytes:
    with suppress(FileNotFoundError):
        return path.read_bytes()
    return b""


def _set_aside(path: Path) -> str:
    names = (path.with_name(f"{path.name}.found{suffix}") for suffix in numbered_suffixes())
    kept = next(name for name in names if not name.exists())
    shutil.copyfile(path, kept)
    return f" What it held is kept as {kept.name}."


def _opened(path: Path, content: bytes) -> io.FileIO:
    """The file with this content, ready to append to."""
    if content and not (path.exists() and path.read_bytes().startswith(content)):
        with replacing(path) as partial:
            partial.write_bytes(content)
    file = io.FileIO(path, "a")
    file.truncate(len(content))
    return file
