"""What `compare` and `show` print about several runs, in each of their formats."""

import sys
from collections.abc import Sequence

from runner.cli.command import Reporter
from runner.common.words import first_few
from runner.display import documents, markup
from runner.display.board import Board
from runner.display.comparison import comparison_board, show_comparison, show_standings
from runner.display.output import Output
from runner.display.standings import caveats, conclusion, overview_board
from runner.display.standings_documents import standings_csv, standings_document
from runner.errors import UserError
from runner.results.compare import Comparison
from runner.results.entries import RunOrSweep, SweepEntry
from runner.results.provenance import provenance_of
from runner.results.selection import Selection
from runner.results.standings import Standings


def compare_named(
    report: Reporter,
    named: Sequence[RunOrSweep],
    keys: Sequence[str],
    patterns: Sequence[str],
    form: str,
) -> Selection:
    """`form` is a flag such as `--csv`, or empty for the terminal."""
    selection = Selection(named, repeats=bool(keys), keys=keys)
    if not selection.runs:
        raise UserError(f"{named[0].path} has no trial to compare yet.")
    comparison = Comparison(selection.runs, labels=selection.marked_labels)
    used = [member for member in selection.members() if not (keys and member.left_out)]
    provenance = provenance_of([m.run for m in used], [m.label for m in used])
    warnings = provenance.warnings + selection.caveats
    document = documents.comparison_document(comparison) if form == "--json" else {}
    for choice in selection.choices:
        (Output(sys.stderr) if form else report.output).note(choice)
    if keys:
        standings = Standings.of_runs(selection.members(), keys)
        warnings += caveats(standings, standings.metrics(patterns))
        document |= print_standings(report, standings, patterns, form)
    else:
        warnings += selection.warnings
        if form == "--csv":
            report.output.console.file.write(documents.comparison_csv(comparison))
        elif form in ("--markdown", "--latex"):
            _print_markup(report, comparison_board(comparison, patterns), [], form)
        elif not form:
            show_comparison(report.output, comparison, provenance, list(patterns))
    if (keys or form) and form != "--json":  # The plain table and the document have a place for it.
        allowing = [f"{m.label} ({', '.join(m.run.allowed)})" for m in used if m.run.allowed]
        for line in [f"Allowed checks: {first_few(allowing, 10)}."] if allowing else ():
            (Output(sys.stderr) if form else report.output).note(line)
    for warning in warnings:
        report.output.warn(warning)
    report.document(document | {"choices": selection.choices, "warnings": warnings})
    return selection


def show_settings(
    report: Reporter, sweep: SweepEntry, patterns: Sequence[str], top: int | None, form: str
) -> dict[str, object] | None:
    """A sweep's finished settings against its best. None if it has none."""
    if record := sweep.current_record():
        with sweep.noting_damage("sweep.json"):
            standings = Standings.of_sweep(record, top)
        if not sweep.notes and standings.groups:
            for caveat in caveats(standings, standings.metrics(patterns)) * (form != "--json"):
                report.output.warn(caveat)
            return print_standings(report, standings, patterns, form)
    return None


def print_standings(
    report: Reporter, standings: Standings, patterns: Sequence[str], form: str
) -> dict[str, object]:
    """For `--json` nothing is printed, and the document is returned."""
    metrics = list(
        map(standings.on, standings.metrics(patterns, every=form in ("--json", "--csv")))
    )
    if form == "--json":
        return standings_document(standings, metrics)
    if not metrics:
        raise UserError("None of these runs has finished with a metric. `runner ls` lists them.")
    if form == "--csv":
        report.output.console.file.write(standings_csv(standings, metrics))
    elif form:
        remarks = [line for standing in metrics for line in conclusion(standings, standing)]
        _print_markup(report, overview_board(standings, metrics, narrow=True), remarks, form)
    else:
        show_standings(report.output, standings, metrics)
    return {}


def _print_markup(report: Reporter, board: Board, remarks: Sequence[str], form: str) -> None:
    write = markup.latex if form == "--latex" else markup.markdown
    report.output.console.file.write(write(board, remarks))
