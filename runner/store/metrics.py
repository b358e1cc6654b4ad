"""metrics.jsonl: one JSON object a line."""

import os
from pathlib import Path
from typing import Any

from runner.common.files import to_json, writing


class MetricsFile:
    """Appends rows. A checkpoint keeps `size`, so that a resume can drop the rows after it."""

    def __init__(self, path: Path, size: int = 0) -> None:
        self.path = path
        with writing(path):
            self._file = path.open("a+b", buffering=0)
            self.size = min(size, self._file.seek(0, os.SEEK_END))
            if self.size < size:  # The end was lost with the machine: go back to a whole line.
                self._file.seek(0)
                self.size = self._file.read().rfind(b"\n") + 1
            self._file.truncate(self.size)

    def append(self, row: dict[str, Any]) -> None:
        line = (to_json(row, indent=None) + "\n").encode()
        with writing(self.path):
            written = 0
            while written < len(line):
                written += self._file.write(line[written:])
        self.size += written

    def close(self) -> None:
        self._file.close()
