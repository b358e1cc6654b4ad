"""metrics.jsonl: one JSON object a line."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from runner.common.files import to_json, writing
from runner.store.records import Metrics

_BLOCK_BYTES = 2**22
_TAIL_BYTES = 256


class MetricsFile:
    """Appends rows. A checkpoint keeps `size`, so that a resume can drop the rows after it."""

    def __init__(self, path: Path, size: int = 0) -> None:
        self.path = path
        with writing(path):
            self._file = path.open("a+b", buffering=0)
            self.size = min(size, self._file.seek(0, os.SEEK_END))
            if self.size < size:  # A crash lost the file's end: keep only whole lines.
                self._file.seek(0)
                self.size = self._file.read().rfind(b"\n") + 1
            self._file.truncate(self.size)

    def append(self, row: Mapping[str, float | None]) -> None:
        line = (to_json(row, indent=None) + "\n").encode()
        with writing(self.path):
            written = 0
            while written < len(line):
                written += self._file.write(line[written:])
        self.size += written

    def close(self) -> None:
        self._file.close()


class MetricsReader:
    """Reads what was appended since it last looked. Damage is skipped, and told in `notes`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._bad_lines = 0
        self._problem: str | None = None
        self._offset = 0
        self._tail = b""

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
            pass  # The run has not made a step.
        except OSError as error:
            self._problem = f"Can't read {self.path}: {error.strerror}."

    def restart(self) -> None:
        self._bad_lines, self._problem, self._offset, self._tail = 0, None, 0, b""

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


def finite(value: object) -> float | None:
    """A value read from JSON, if it is a number that a float can hold."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if type(value) is int and abs(value) < 1e300 else None
