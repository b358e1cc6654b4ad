"""Means, intervals and tests for programs: JSON and CSV."""

from collections.abc import Sequence
from itertools import product

from runner.display.documents import csv_text
from runner.display.standings import caveats, conclusion
from runner.results.overview import Overview
from runner.results.standings import Standing, Standings
from runner.results.uncertainty import LEVEL


def standings_document(standings: Standings, metrics: Sequence[Standing]) -> dict[str, object]:
    groups = [
        {
            "settings": group.settings,
            "runs": [str(member.run.path.absolute()) for member in group.members],
            "left_out": {
                str(m.run.path.absolute()): m.left_out for m in group.members if m.left_out
            },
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


def _figures(standing: Standing, place: int) -> dict[str, object] | None:
    found, tested = standing.estimates[place], standing.differences[place]
    return found._asdict() | {"difference": tested and tested._asdict()} if found else None


def standings_csv(standings: Standings, metrics: Sequence[Standing]) -> str:
    """A row for each group and metric."""
    heads = ["metric", "n", "mean", "sd", "low", "high", "difference", "difference low"]
    heads += ["difference high", "paired", "p", "p adjusted", "verdict"]
    rows: list[list[object]] = [[*standings.keys, *heads]]
    for standing, (place, group) in product(metrics, enumerate(standings.groups)):
        row = [*map(group.settings.get, standings.keys), standing.metric]
        if found := standing.estimates[place]:
            row += [found.n, found.mean, found.sd, *(found.interval or (None, None))]
        if tested := standing.differences[place]:
            row += [tested.mean, *(tested.interval or (None, None)), tested.paired, tested.p]
            row += [tested.p_adjusted, tested.verdict]
        rows.append(row + [None] * (len(rows[0]) - len(row)))
    return csv_text(rows)


def overview_statistics(overview: Overview) -> dict[str, object]:
    """What a report says of repeats: of the runs that were named, and of each sweep."""

    def whole(standings: Standings) -> dict[str, object]:
        return standings_document(standings, list(map(standings.on, standings.metrics(every=True))))

    sweeps = {}
    for sweep in overview.sweeps:
        if record := sweep.current_record():
            with sweep.noting_damage("sweep.json"):
                sweeps[record["dir"]] = whole(Standings.of_sweep(record))
    statistics = overview.standings and whole(overview.standings)
    return {"statistics": statistics, "sweeps": sweeps, "warnings": overview.provenance.warnings}
