"""What `compare` and `show` print about several runs, in each of their formats."""

import sys
from collections.abc import Sequence

from runner.cli.baseline import Gate
from runner.cli.command import Reporter
from runner.common.words import first_few
from runner.display import documents
from runner.display.board import Board
from runner.display.comparison import comparison_board, show_comparison
from runner.display.output import Output
from runner.display.results import bottleneck_note
from runner.display.scores import NOTATION, Notation
from runner.display.standings import caveats, conclusion, metric_board, overview_board
from runner.errors import UserError
from runner.results.compare import Comparison, provenance_of
from runner.results.entries import RunOrSweep, SweepEntry
from runner.results.groups import Selection, marked_label
from runner.results.metrics import mirrors_accuracy
from runner.results.standings import Standings

_ERROR_RATES = ("error_rate", "/wer", "/cer")


def set_notation(
    named: Sequence[RunOrSweep], form: str, spread: str, digits: int | None, percent: bool
) -> None:
    """`percent` is for the scores and error rates between 0 and 1, and so not for a small loss."""
    if form == "--json" and (percent or digits is not None):
        raise UserError("--json has every digit, as stored. Leave out --digits and --percent.")
    shares, others = set[str](), set[str]()
    for run in (run for entry in named if percent for run in Selection([entry]).runs):
        for name, value in run.metrics.items():
            is_rate = mirrors_accuracy(name, run.metrics) or name.endswith(_ERROR_RATES)
            if is_rate or run.direction(name.replace("train/", "val/")) == "max":
                (shares if value is None or 0 <= value <= 1 else others).add(name)
    if percent and shares <= others:
        raise UserError("--percent is for scores between 0 and 1, and these runs have none.")
    NOTATION.set(Notation(spread, digits, shares - others))


def compare_named(
    report: Reporter,
    named: list[RunOrSweep],
    keys: list[str],
    patterns: list[str],
    form: str,
    gate: Gate | None = None,
) -> Selection:
    """Print a comparison of the named runs. `form` is a flag such as `--csv`, or empty."""
    is_grouped = bool(keys or gate)
    selection = gate.selection if gate else Selection(named, repeats=is_grouped, keys=keys)
    if not selection.runs:
        raise UserError(f"{named[0].path} has no trial to compare yet.")
    runs = selection.runs
    comparison = Comparison(runs, labels=[marked_label(run, run.label) for run in runs])
    used = [run for run in runs if not (is_grouped and run.left_out)]
    provenance = provenance_of(used, [run.label for run in used])
    warnings = provenance.warnings + selection.caveats
    document = documents.comparison_document(comparison) if form == "--json" else {}
    notes = Output(sys.stderr) if form else report.output  # Keep a piped table clean.
    for choice in selection.choices:
        notes.note(choice)
    if is_grouped:
        standings = gate or Standings.of_runs(runs, keys)
        warnings += caveats(standings, standings.metrics(patterns))
        if not gate or gate.judged:
            document |= _print_standings(report, standings, patterns, form)
        if gate:
            document["baseline"] = _print_verdict(notes, gate)
    else:
        if names := first_few(run.label for run in runs if run.trained_further):
            warnings.append(f"Trained further since the sweep, and shown as it is now: {names}.")
        if form == "--csv":
            report.output.console.file.write(documents.comparison_csv(comparison))
        elif form in ("--markdown", "--latex"):
            _print_markup(report, comparison_board(comparison, patterns), [], form)
        elif not form:
            show_comparison(report.output, comparison, provenance, patterns)
    allowing = [f"{run.label} ({', '.join(run.allowed)})" for run in used if run.allowed]
    # The terminal's table of single runs and the JSON document list allowed checks themselves.
    if allowing and (is_grouped or form) and form != "--json":
        notes.note(f"Allowed checks: {first_few(allowing, 10)}.")
    if note := bottleneck_note({run.label: run.timing for run in runs}):
        notes.note(note)
    report.output.warn_each(warnings)
    report.document(document | {"choices": selection.choices, "warnings": warnings})
    return selection


def show_settings(
    report: Reporter, sweep: SweepEntry, patterns: Sequence[str], top: int | None, form: str
) -> dict[str, object] | None:
    """Test a sweep's finished settings against its best. Returns None if none has finished."""
    if not (record := sweep.current_record()):
        return None
    with sweep.noting_damage("sweep.json"):
        standings = Standings.of_sweep(record, top)
    if sweep.notes or not standings.groups:
        return None
    if form != "--json":  # The document has the caveats.
        report.output.warn_each(caveats(standings, standings.metrics(patterns)))
    return _print_standings(report, standings, patterns, form)


def _print_standings(
    report: Reporter, standings: Standings, patterns: Sequence[str], form: str
) -> dict[str, object]:
    """Print the groups' ranking. For `--json`, print nothing and return the document."""
    metrics = standings.on_each(patterns, every=form in ("--json", "--csv"))
    if form == "--json":
        return documents.standings_document(standings, metrics)
    if not metrics:
        raise UserError("None of these runs has finished with a metric. `runner ls` lists them.")
    if form == "--csv":
        report.output.console.file.write(documents.standings_csv(standings, metrics))
    elif form:
        remarks = [line for standing in metrics for line in conclusion(standings, standing)]
        _print_markup(report, overview_board(standings, metrics), remarks, form)
    else:
        for standing in metrics:
            report.output.show(metric_board(standings, standing))
            for line in conclusion(standings, standing):
                report.output.line(line)
    return {}


def _print_verdict(output: Output, gate: Gate) -> dict[str, list[str]]:
    worse, doubts = gate.verdict
    passed = f"Nothing is clearly worse than the baseline on {first_few(gate.judged)}."
    for line in [*worse, *(f"Can't judge. {doubt}" for doubt in doubts)] or [passed]:
        output.note(line)
    return {"metrics": gate.judged, "worse": worse, "doubts": doubts}


def _print_markup(report: Reporter, board: Board, remarks: Sequence[str], form: str) -> None:
    text = board.to_latex(remarks) if form == "--latex" else board.to_markdown(remarks)
    report.output.console.file.write(text)
