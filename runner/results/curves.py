"""A run's metrics.jsonl as a curve for each metric."""

import io
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from runner.common.status import Status
from runner.results.entries import RunEntry, RunOrSweep, SweepEntry, read_entries
from runner.results.settings import SettingsReader
from runner.store.bucket import fetch_runs
from runner.store.metrics import MetricsReader, finite
from runner.store.timing import read_timing

_POLL_SECONDS = 0.5
_ARROW_FROM_BYTES = 2**19  # Below this, importing pyarrow takes longer than it saves.


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray

    def thinned(self, buckets: int) -> "Curve":
        """Downsample to the ends and each bucket's minimum and maximum, so that spikes survive."""
        count = len(self.steps)
        if count <= 2 * buckets + 2:
            return self
        size = -(-count // buckets)
        grid = np.pad(self.values, (0, -count % size), mode="edge").reshape(-1, size)
        starts = np.arange(len(grid)) * size
        picks = [[0, count - 1], starts + grid.argmin(axis=1), starts + grid.argmax(axis=1)]
        kept = np.unique(np.concatenate(picks))
        return Curve(self.steps[kept], self.values[kept])


Curves = dict[str, Curve]


class CurveReader(MetricsReader):
    """Follows a metrics file, and keeps its rows as curves."""

    def restart(self) -> None:
        super().restart()
        self.curves: Curves = {}

    def update(self) -> Curves:
        """Every curve so far, `epoch` among them."""
        added: dict[str, list[Curve]] = {}
        for block in self.new_blocks():
            for name, curve in self._curves_in(block).items():
                added.setdefault(name, []).append(curve)
        for name, parts in added.items():
            parts = [self.curves[name], *parts] if name in self.curves else parts
            self.curves[name] = Curve(*map(np.concatenate, zip(*parts, strict=True)))
        return self.curves

    def _curves_in(self, block: bytes) -> Curves:
        if len(block) >= _ARROW_FROM_BYTES:
            with suppress(ValueError, KeyError, TypeError, NotImplementedError):
                return _parse_with_arrow(block)
        points: dict[str, list[tuple[float, float | None]]] = {}
        for step, row in self.rows_in(block):
            for name, value in row.items():
                if name != "step" and finite(value) is not None:
                    points.setdefault(name, []).append((step, value))
        return {name: Curve(*np.array(pairs, dtype=float).T) for name, pairs in points.items()}


def read_curves(run: RunEntry, buckets: int | None = None, update_run: bool = False) -> Curves:
    """A run's curves, thinned to `buckets`. With `update_run`, a live run gets its last values."""
    reader = CurveReader(run.path / "metrics.jsonl")
    curves = reader.update()
    run.notes += reader.notes
    if update_run:
        _update_live_run(run, curves)
    return {name: curve.thinned(buckets) for name, curve in curves.items()} if buckets else curves


def saved_points(run: RunEntry) -> Curves:
    """Each value of `runner eval --save` as a curve of one point, at the step of its weights."""
    points = {}
    for name, value in run.saved_metrics.items():
        step = finite(run.saved[name.partition("/")[0]]["step"]) or 0
        if value is not None:
            points[name] = Curve(np.array([step], float), np.array([value], float))
    return points


def seconds_curve(run: RunEntry) -> Curve:
    """The time that the run had taken by each recorded step. Empty for an older release's run."""
    seconds = {row["step"]: row["seconds"] for row in read_timing(run.path / "timing.jsonl")[::-1]}
    return Curve(*np.array(sorted(seconds.items()), float).reshape(-1, 2).T)


def update_running_trials(sweep: SweepEntry) -> None:
    """Give each running trial its step and its best value so far, which sweep.json lags behind."""
    record = sweep.current_record()
    trials = record["trials"] if record else []
    for trial in (trial for trial in trials if trial.get("status") == Status.RUNNING):
        run = RunEntry(Path(trial["dir"]), SettingsReader())
        read_curves(run, update_run=True)
        sweep.running[run.path.name] = run


def curves_by(run: RunEntry, x: str) -> Curves:
    """A run's curves over epochs if `x` says so, and otherwise over steps."""
    curves = read_curves(run)
    epochs = curves.pop("epoch", None)
    if x != "epoch" or epochs is None:
        return curves
    # A row counts only complete epochs, so the row nearest an epoch's end gives their length.
    counts = [*zip(*epochs, strict=True), (run.steps, run.epochs)]
    length = min((steps / done for steps, done in counts if steps and done), default=None)
    if length is None:
        return {}
    return {name: Curve(curve.steps / length, curve.values) for name, curve in curves.items()}


def watch(entry: RunOrSweep) -> Iterator[tuple[RunOrSweep, Curves]]:
    """The run or sweep, read again and again for as long as it is running."""
    reader = CurveReader(entry.path / "metrics.jsonl")
    while entry.status is Status.RUNNING:
        if isinstance(entry, RunEntry):
            _update_live_run(entry, reader.update())
        else:
            update_running_trials(entry)
        yield entry, reader.curves
        time.sleep(_POLL_SECONDS)
        [entry] = read_entries(fetch_runs([entry.path], "curves"))


def _update_live_run(run: RunEntry, curves: Curves) -> None:
    """Update a live run from its curves, as result.json is only as new as the last checkpoint."""
    if run.status is not Status.RUNNING or not curves:
        return
    run.steps = int(max(curve.steps[-1] for curve in curves.values()))
    run.metrics = {name: float(curve.values[-1]) for name, curve in curves.items()}
    run.epochs = int(run.metrics.pop("epoch", None) or 0)
    metric = run.monitored
    if metric in curves and metric.startswith("val/") and (mode := run.direction(metric)):
        steps, values = curves[metric]
        losses = np.where(steps > 0, -values if mode == "max" else values, np.inf)
        if steps[at := losses.argmin()]:  # The starting weights are never the best.
            run.best = {"step": int(steps[at]), "metric": metric, "value": float(values[at])}


def _parse_with_arrow(block: bytes) -> Curves:
    """Parse several times as fast as line by line, but raise at any flaw."""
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
        # Read the buffers, as `to_numpy` imports pandas where that is installed.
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
