"""A run or sweep as it stands on disk. Whatever is damaged becomes a note, and the rest is read."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from runner.common.files import read_json
from runner.errors import RunnerError
from runner.store.lock import FolderLock

STATUSES = ("running", "finished", "early_stopped", "pruned", "interrupted", "failed", "damaged")


def field_of(content: Any, key: str, kind: Any, default: Any = None) -> Any:
    """A value from a stored file, if it is of the kind that it should be."""
    value = content.get(key) if isinstance(content, dict) else None
    return value if isinstance(value, kind) else default


def finite(value: Any) -> float | None:
    is_number = isinstance(value, float) or (type(value) is int and abs(value) < 1e300)
    return value if is_number and math.isfinite(value) else None


@dataclass
class Entry:
    path: Path
    kind: str
    """run or sweep."""
    record: dict[str, Any] = field(default_factory=dict)
    """run.json or sweep.json."""
    notes: list[str] = field(default_factory=list)
    id: str = ""
    name: str = ""
    created: float = 0.0
    started: float = 0.0
    """When it was last started or resumed."""
    status: str = "damaged"
    steps: int = 0
    epochs: int = 0
    metrics: dict[str, float | None] = field(default_factory=dict)
    best: dict[str, Any] | None = None
    """`metric`, `value` and, for a run, `step`."""
    error: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def identify(cls, path: Path) -> "Entry":
        """Only its names and times."""
        entry = cls(path, "sweep" if os.path.exists(f"{path}/sweep.json") else "run")  # noqa: PTH110
        record = entry.record = entry.read(f"{entry.kind}.json") or {}
        entry.id = field_of(record, "id", str, "")
        entry.name = field_of(record, "name", str) or path.absolute().name
        entry.created = _time(record.get("created")) or _modified(path)
        resumes = field_of(record, "resumes", list, [])
        entry.started = max([entry.created, *(_time(field_of(r, "time", str)) for r in resumes)])
        return entry

    def load(self) -> "Entry":
        """Add how it stands."""
        # Before the result: a run that ends between the two must not read as interrupted.
        is_running = FolderLock(self.path).is_held()
        result = self.record if self.kind == "sweep" else self.read("result.json")
        self.status = field_of(result, "status", str, "damaged") if self.record else "damaged"
        if self.status == "damaged" and not self.notes:
            self.notes.append(f"{self.path} is damaged: its status is missing.")
        if is_running and self.status in ("interrupted", "damaged", "failed"):
            self.status = "running"
        elif not is_running and self.status == "running":
            self.status = "interrupted"
        self.steps = field_of(result, "steps", int, 0)
        self.epochs = field_of(result, "epochs", int, 0)
        self.metrics = {k: finite(v) for k, v in field_of(result, "metrics", dict, {}).items()}
        self.error = field_of(result, "error", str)
        best = field_of(result, "best", dict, {})
        if finite(best.get("value")) is not None:
            metric = field_of(best, "metric", str) or field_of(result, "metric", str, "")
            step = field_of(best, "step", int, 0)
            self.best = {"step": step, "metric": metric, "value": best["value"]}
        return self

    def read(self, name: str) -> dict[str, Any] | None:
        try:
            return read_json(self.path / name)
        except RunnerError as error:
            self.notes.append(" ".join(str(error).splitlines()))
        except (RecursionError, OverflowError):
            self.notes.append(f"{self.path / name} is damaged.")
        return None

    @property
    def result(self) -> dict[str, Any]:
        """In the shape of result.json, with the status as it is now."""
        names = ("status", "steps", "epochs", "metrics", "best", "error")
        return {"dir": str(self.path.absolute())} | {name: getattr(self, name) for name in names}

    @property
    def trials(self) -> list[dict[str, Any]]:
        return [t for t in field_of(self.record, "trials", list, []) if isinstance(t, dict)]

    def direction(self, metric: str) -> str | None:
        """Whether min or max is better, as the run's evaluators and monitor declared."""
        if self.kind == "sweep":
            return self.record.get("mode") if metric == self.record.get("metric") else None
        declared = field_of(self.record, "directions", dict, {})
        name = metric.partition("/")[2]
        found = declared.get(metric) or declared.get(f"val/{name}")
        return found if found in ("min", "max") else "min" if name == "loss" else None

    def graph(self) -> dict[str, Any] | None:
        return self.read("graph.json") if (self.path / "graph.json").exists() else None

    def artefacts(self) -> dict[str, dict[str, Any]]:
        """By name: validation, then test, then the data's."""
        found = {}
        for file in sorted((self.path / "artefacts").rglob("[!.]*.json")):
            artefact = self.read(str(file.relative_to(self.path)))
            if artefact is not None and _is_whole(artefact):
                found[field_of(artefact, "name", str, file.stem)] = artefact
            elif artefact is not None:
                self.notes.append(f"{file} is damaged: its rows don't fit its columns.")
        order = {"val": 0, "test": 1, "data": 3}
        return dict(sorted(found.items(), key=lambda item: order.get(item[0].split("/")[0], 2)))


def _is_whole(artefact: dict[str, Any]) -> bool:
    kind, rows = artefact.get("kind"), field_of(artefact, "rows", list)
    if kind not in ("matrix", "table"):
        return True
    heads = artefact.get("labels") or rows if kind == "matrix" else artefact.get("columns")
    if rows is None or not isinstance(heads, list):
        return False
    if not all(isinstance(row, list) and len(row) == len(heads) for row in rows):
        return False
    return kind == "table" or (
        len(rows) == len(heads) and all(finite(cell) is not None for row in rows for cell in row)
    )


def _time(text: Any) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        return datetime.fromisoformat(text).timestamp()
    return 0.0


def _modified(path: Path) -> float:
    with suppress(OSError):
        return path.stat().st_mtime
    return 0.0
