"""What `show`, `compare` and `report` print for programs: JSON and CSV."""

import csv
import io
from collections.abc import Sequence
from functools import partial
from itertools import product

from runner.common.files.addresses import with_addresses
from runner.common.files.json_files import FORMAT
from runner.common.files.spreadsheet import cell
from runner.display.scores import csv_score, heading
from runner.display.standings import caveats, conclusion, spread, spread_name
from runner.results.compare import Comparison
from runner.results.curves import Curves
from runner.results.entries import RunEntry
from runner.results.standings import Standing, Standings
from runner.results.uncertainty import LEVEL


def run_document(run: RunEntry, curves: Curves) -> dict[str, object]:
    points = {
        name: {"step": list(map(int, curve.steps)), "value": curve.values.tolist()}
        for name, curve in curves.items()
    }
    document = {"format": FORMAT, "id": run.id, "name": run.name, **run.result}
    document |= {"settings": run.settings, "curves": points, "artefacts": run.read_artefacts()}
    return document | {"graph": run.read_graph(), "timing": run.timing, "notes": run.notes}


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


def comparison_csv(comparison: Comparison) -> str:
    """A row for each run, with every digit."""
    keys, scores = comparison.keys, list(comparison.scores)
    scores += [score._replace(name=f"{score.name} at best") for score in comparison.at_best]
    heads = ["id", "name", "dir", "status", "steps", "epochs", *keys]
    heads += [*(heading(score.name) for score in scores), "tags", "note", *comparison.runs[0].costs]
    rows: list[list[object]] = [[*heads]]
    for place, run in enumerate(comparison.runs):
        row: list[object] = [
            run.id,
            run.name,
            with_addresses(str(run.path)),
            run.status,
            run.steps,
            run.epochs,
        ]
        row += map(comparison.settings[place].get, keys)
        row += [csv_score(score.name, score.values[place]) for score in scores]
        rows.append([*row, ",".join(run.tags), run.note, *run.costs.values()])
    return _csv_text(rows)


def standings_document(standings: Standings, metrics: Sequence[Standing]) -> dict[str, object]:
    groups = [
        {
            "settings": group.settings,
            "runs": [str(run.path.absolute()) for run in group.runs],
            "left_out": {str(r.path.absolute()): r.left_out for r in group.runs if r.left_out},
            "metrics": {each.metric: _figures(each, place) for each in metrics},
        }
        for place, group in enumerate(standings.groups)
    ]
    return {
        "group_by": standings.keys,
        "level": LEVEL,
        "groups": groups,
        "leader": {each.metric: each.leader for each in metrics},
        "conclusions": [line for each in metrics for line in conclusion(standings, each)],
        "caveats": caveats(standings, [each.metric for each in metrics]),
    }


def standings_csv(standings: Standings, metrics: Sequence[Standing]) -> str:
    """A row for each group and metric."""
    heads = ["metric", "n", "mean", spread_name(), "low", "high", "difference", "difference low"]
    heads += ["difference high", "paired", "p", "p adjusted", "verdict"]
    rows: list[list[object]] = [[*standings.keys, *heads]]
    for standing, (place, group) in product(metrics, enumerate(standings.groups)):
        row = [*map(group.settings.get, standings.keys), heading(standing.metric)]
        shown = partial(csv_score, standing.metric)
        if found := standing.estimates[place]:
            row += [found.n, shown(found.mean), shown(spread(found))]
            row += map(shown, found.interval or (None, None))
        if tested := standing.differences[place]:
            row += map(shown, (tested.mean, *(tested.interval or (None, None))))
            row += [tested.paired, tested.p, tested.p_adjusted, tested.verdict]
        rows.append(row + [None] * (len(rows[0]) - len(row)))
    return _csv_text(rows)


def _compared(run: RunEntry) -> dict[str, object]:
    document = {"id": run.id, "name": run.name, **run.result, "notes": run.notes}
    code = [{"digest": each["digest"], "step": each["step"]} for each in run.code_versions]
    return document | {"tags": run.tags, "note": run.note, "code": code, "timing": run.timing}


def _figures(standing: Standing, place: int) -> dict[str, object] | None:
    found, tested = standing.estimates[place], standing.differences[place]
    return found._asdict() | {"difference": tested and tested._asdict()} if found else None


def _csv_text(rows: Sequence[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(cell, row) for row in rows)
    return text.getvalue()
