"""runner compare"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from runner.cli.common import Debug, Json, Report, reporting
from runner.cli.looking import Metrics, Runs, open_entries, show_notes

if TYPE_CHECKING:
    from runner.display.comparison import Comparison
    from runner.results.entries import Entry


def compare(
    runs: Runs,
    metric: Metrics = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, a row for each run.")] = False,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Put runs' settings, metrics and curves side by side."""
    with reporting(as_json, debug) as report:
        from runner.display.comparison import Comparison
        from runner.errors import UserError

        if as_csv and as_json:
            raise UserError("Give either --csv or --json.")
        named = open_entries(runs)
        entries = _runs_of(named)
        if not entries:
            raise UserError(f"{named[0].path} has no trial to compare yet.")
        comparison = Comparison(entries)
        if as_json:
            report.document(comparison.document())
        elif as_csv:
            report.output.console.file.write(comparison.to_csv())
        else:
            _show(report, comparison, metric or [])
        show_notes(report, [*named, *entries])


def _runs_of(named: list[Entry]) -> list[Entry]:
    """A sweep alone stands for its trials, best first; beside others, for its best trial."""
    from runner.results.read import ranked_trials

    runs = []
    for entry in named:
        if entry.kind == "run":
            runs.append(entry)
        else:
            runs += ranked_trials(entry)[: None if len(named) == 1 else 1]
    return runs


def _show(report: Report, comparison: Comparison, patterns: list[str]) -> None:
    from runner.display.plots import COLOURS, Plots, overlaid_panels
    from runner.display.run_view import monitored_by
    from runner.results.curves import CurveReader

    curves = {}
    for entry, label in zip(comparison.entries[: len(COLOURS)], comparison.labels, strict=False):
        reader = CurveReader(entry.path / "metrics.jsonl")
        curves[label] = {name: curve.thinned(1000) for name, curve in reader.update().items()}
        entry.notes += reader.notes
    panels = overlaid_panels(curves, monitored_by(comparison.entries[0]), patterns)
    report.output.show(comparison)
    if panels:
        report.output.show(Plots(panels, one_legend=True))
    if panels and len(curves) < len(comparison.entries):
        report.output.note(f"The curves are those of the first {len(curves)}.")
