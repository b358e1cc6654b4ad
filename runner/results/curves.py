"""metrics.jsonl as one curve a metric."""

import io
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from runner.store.metrics import MetricsReader, finite

_ARROW_FROM_BYTES = 2**19  # Below this, importing pyarrow takes longer than it saves.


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


class CurveReader(MetricsReader):
    """Follows a metrics file, and keeps its rows as curves."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.curves: dict[str, Curve] = {}

    def restart(self) -> None:
        super().restart()
        self.curves = {}

    def update(self) -> dict[str, Curve]:
        """Every curve so far, `epoch` among them."""
        added: dict[str, list[Curve]] = {}
        for block in self.new_blocks():
            for name, curve in self._curves_in(block).items():
                added.setdefault(name, []).append(curve)
        for name, parts in added.items():
            parts = [self.curves[name], *parts] if name in self.curves else parts
            self.curves[name] = Curve(*map(np.concatenate, zip(*parts, strict=True)))
        return self.curves

    def _curves_in(self, block: bytes) -> dict[str, Curve]:
        if len(block) >= _ARROW_FROM_BYTES:
            with suppress(ValueError, KeyError, TypeError, NotImplementedError):
                return _parse_with_arrow(block)
        points: dict[str, list[tuple[float, float | None]]] = {}
        for step, row in self.rows_in(block):
            for name, value in row.items():
                if name != "step" and finite(value) is not None:
                    points.setdefault(name, []).append((step, value))
        return {name: Curve(*np.array(pairs, dtype=float).T) for name, pairs in points.items()}


def _parse_with_arrow(block: bytes) -> dict[str, Curve]:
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
