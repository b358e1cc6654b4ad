"""metrics.jsonl as one curve a metric."""

import io
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from runner.results.entries import finite

_BLOCK = 2**22
_WORTH_ARROW = 2**19
_TAIL = 256


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray

    def thinned(self, buckets: int) -> "Curve":
        """The ends, and the lowest and highest point of each stretch, so that spikes survive."""
        count = len(self.steps)
        if count <= 2 * buckets + 2:
            return self
        size = -(-count // buckets)
        grid = np.pad(self.values, (0, -count % size), mode="edge").reshape(-1, size)
        starts = np.arange(len(grid)) * size
        picks = [[0, count - 1], starts + grid.argmin(axis=1), starts + grid.argmax(axis=1)]
        kept = np.unique(np.concatenate(picks))
        return Curve(self.steps[kept], self.values[kept])


class CurveReader:
    """Reads what was added since it last looked. Lines that can't be read are counted."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._restart()

    def _restart(self) -> None:
        self.curves: dict[str, Curve] = {}
        self.bad_lines = 0
        self.problem: str | None = None
        self._offset = 0
        self._tail = b""

    @property
    def notes(self) -> list[str]:
        skipped = f"{self.path} has lines that can't be read; {self.bad_lines:,} skipped."
        return [note for note in (self.problem, self.bad_lines and skipped) if note]

    def update(self) -> dict[str, Curve]:
        """Every curve so far, `epoch` among them. A last line without its end is left for later."""
        parts: dict[str, list[Curve]] = {}
        try:
            for block in self._new_blocks():
                for name, curve in self._parse(block).items():
                    parts.setdefault(name, []).append(curve)
        except FileNotFoundError:
            pass  # A run that has not made a step.
        except OSError as error:
            self.problem = f"Can't read {self.path}: {error.strerror}."
        for name, pieces in parts.items():
            whole = [self.curves[name], *pieces] if name in self.curves else pieces
            self.curves[name] = Curve(*map(np.concatenate, zip(*whole, strict=True)))
        return self.curves

    def _new_blocks(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            file.seek(self._offset - len(self._tail))
            if file.read(len(self._tail)) != self._tail:  # A resume has cut it back.
                self._restart()
                file.seek(0)
            while block := file.read(_BLOCK) + file.readline():
                whole = block[: block.rfind(b"\n") + 1]
                if whole:
                    self._offset += len(whole)
                    self._tail = whole[-_TAIL:]
                    yield whole
                if len(whole) < len(block):
                    return

    def _parse(self, block: bytes) -> dict[str, Curve]:
        if len(block) >= _WORTH_ARROW:
            with suppress(ValueError, KeyError, TypeError, NotImplementedError):
                return _parse_clean(block)
        points: dict[str, list[tuple[float, float]]] = {}
        for line in block.splitlines():
            try:
                row = json.loads(line)
                step = finite(row.pop("step"))
            except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
                step = None
            if step is None:
                self.bad_lines += bool(line.strip())
                continue
            for name, value in row.items():
                if finite(value) is not None:
                    points.setdefault(name, []).append((step, value))
        return {name: Curve(*np.array(pairs, dtype=float).T) for name, pairs in points.items()}


def _parse_clean(block: bytes) -> dict[str, Curve]:
    """Several times as fast as line by line, but it raises at any flaw."""
    import pyarrow as pa
    import pyarrow.json

    table = pyarrow.json.read_json(io.BytesIO(block))
    columns = {}
    for name, chunks in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_null(chunks.type):
            continue
        column = pa.concat_arrays(chunks.chunks)
        if column.type not in (pa.int64(), pa.float64()):
            raise TypeError(name)
        # From the buffers, as `to_numpy` imports pandas where that is installed.
        present, data = column.buffers()
        kind = np.int64 if column.type == pa.int64() else np.float64
        columns[name] = np.frombuffer(data, kind, len(column)).astype(float)
        if column.null_count:
            bits = np.frombuffer(present, np.uint8)
            columns[name][np.unpackbits(bits, count=len(column), bitorder="little") == 0] = np.nan
    steps = columns.pop("step")
    if not np.isfinite(steps).all():
        raise ValueError("a row has no step")
    masks = {name: np.isfinite(values) for name, values in columns.items()}
    return {name: Curve(steps[m], columns[name][m]) for name, m in masks.items() if m.any()}
