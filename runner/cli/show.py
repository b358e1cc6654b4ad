"""runner show"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

import typer

from runner.cli.common import Debug, Json, reporting
from runner.cli.looking import Metrics, show_notes

if TYPE_CHECKING:
    from runner.results.curves import Curve
    from runner.results.entries import Entry

_BUCKETS_IN_JSON = 1000


def show(
    run: Annotated[
        str, typer.Argument(metavar="[RUN_OR_SWEEP]", help="A folder, name, id prefix or `last`.")
    ] = "last",
    metric: Metrics = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Watch it until it stops.")
    ] = False,
    depth: Annotated[int, typer.Option(min=0, help="How deep the layer tree goes.")] = 3,
    top: Annotated[int, typer.Option(min=1, help="The rows of a sweep's leaderboard.")] = 20,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Show a run's results and curves, or a sweep's leaderboard."""
    with reporting(as_json, debug) as report:
        from runner.display import run_view
        from runner.results.curves import CurveReader
        from runner.results.find import locate
        from runner.results.read import current_sweep, read_entries

        [entry] = read_entries([locate(run)])
        reader = CurveReader(entry.path / "metrics.jsonl")
        if follow and entry.status == "running":
            entry = run_view.follow(report.output, entry, reader, metric or [])
        if entry.kind == "sweep" and as_json:
            report.document((current_sweep(entry) or entry.result) | {"notes": entry.notes})
        elif entry.kind == "sweep":
            run_view.show_sweep(report.output, entry, top)
        else:
            run_view.catch_up(entry, reader.update())
            entry.notes += reader.notes
            if as_json:
                report.document(_document(entry, reader.curves, metric or []))
            else:
                run_view.show_run(report.output, entry, reader.curves, metric or [], depth)
        show_notes(report, [entry])


def _document(entry: Entry, curves: dict[str, Curve], patterns: list[str]) -> dict[str, Any]:
    """result.json, and the rest beside it."""
    from runner.common.files import FORMAT
    from runner.display.plots import choose

    names = choose(list(curves), patterns) if patterns else [n for n in curves if n != "epoch"]
    thinned = {name: curves[name].thinned(_BUCKETS_IN_JSON) for name in names}
    return {
        "format": FORMAT,
        "id": entry.id,
        "name": entry.name,
        **entry.result,
        "settings": entry.settings,
        "curves": {
            name: {"step": list(map(int, curve.steps)), "value": curve.values.tolist()}
            for name, curve in thinned.items()
        },
        "artefacts": entry.artefacts(),
        "graph": entry.graph(),
        "notes": entry.notes,
    }
