"""What `ls`, `show` and `compare` print for programs: JSON and CSV."""

from __future__ import annotations

import csv
import io
from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING

from runner.common.files.atomic import FORMAT
from runner.common.files.spreadsheet import cell
from runner.results.compare import Comparison
from runner.results.entries import RunEntry, RunOrSweep, SweepEntry
from runner.results.settings import Settings

if TYPE_CHECKING:
    from runner.results.curves import Curves


def listed(entry: RunOrSweep, settings: Settings) -> dict[str, object]:
    created = datetime.fromtimestamp(entry.created).astimezone().isoformat(timespec="milliseconds")
    document = {"id": entry.id, "name": entry.name, "kind": entry.kind, **entry.result}
    document |= {"created": created, "settings": settings, "notes": entry.notes}
    return document | ({"trials": entry.trial_count} if isinstance(entry, SweepEntry) else {})


def run_document(run: RunEntry, curves: Curves) -> dict[str, object]:
    points = {
        name: {"step": list(map(int, curve.steps)), "value": curve.values.tolist()}
        for name, curve in curves.items()
    }
    document = {"format": FORMAT, "id": run.id, "name": run.name, **run.result}
    document |= {"settings": run.settings, "curves": points, "artefacts": run.read_artefacts()}
    return document | {"graph": run.read_graph(), "notes": run.notes}


def comparison_document(comparison: Comparison) -> dict[str, object]:
    """Each list under `settings` and `metrics` has a value for each of `runs`, in order."""
    runs, settings, scores = comparison.runs, comparison.settings, comparison.scores
    return {
        "runs": [_compared(run) for run in runs],
        "settings": {key: [row.get(key) for row in settings] for key in comparison.keys},
        "metrics": {score.name: score.values for score in scores},
        "best": {score.name: score.best for score in scores if score.best},
        "at_best": {score.name: score.values for score in comparison.at_best},
    }


def _compared(run: RunEntry) -> dict[str, object]:
    document = {"id": run.id, "name": run.name, **run.result, "notes": run.notes}
    code = [{"digest": each["digest"], "step": each["step"]} for each in run.code_versions]
    return document | {"tags": run.tags, "note": run.note, "code": code}


def comparison_csv(comparison: Comparison) -> str:
    """A row for each run, with every digit."""
    keys, scores = comparison.keys, list(comparison.scores)
    scores += [score._replace(name=f"{score.name} at best") for score in comparison.at_best]
    heads = ["id", "name", "dir", "status", "steps", "epochs", *keys]
    rows: list[list[object]] = [[*heads, *(score.name for score in scores), "tags", "note"]]
    for place, run in enumerate(comparison.runs):
        row: list[object] = [run.id, run.name, str(run.path), run.status, run.steps, run.epochs]
        row += map(comparison.settings[place].get, keys)
        rows.append(
            [*row, *(score.values[place] for score in scores), ",".join(run.tags), run.note]
        )
    return csv_text(rows)


def csv_text(rows: Sequence[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(cell, row) for row in rows)
    return text.getvalue()
