"""What `runner explain` found, in the terminal and as a section of the report."""

import math
import shlex
from typing import cast

from runner.common.files.json_files import read_json
from runner.common.words import counted
from runner.display import sections
from runner.display.board import Board, Cell, Column, number_cell, settings_table
from runner.display.output import Output
from runner.display.sections import Bar, BarChart, LineChart, Section
from runner.display.text import number, one_line
from runner.errors import StoreError
from runner.results.entries import DAMAGE_ERRORS
from runner.store.explanation import EXPLANATION_FILE, Explanation, Importances, has_named_columns

_COLUMNS_PRINTED, _COLUMNS_REPORTED, _MOST_BARS = 25, 500, 15
_LONGEST_NAME = 60


def show_explanation(output: Output, run: str, found: Explanation) -> None:
    lines = {"run": run, "weights": _weights_text(found), "data": _data_text(found)}
    if found["label"] is not None:
        lines["target" if found["kind"] == "numbers" else "positive"] = one_line(found["label"])
    lines |= {name: number(value) for name, value in found["scores"].items()}
    output.show(settings_table("Explanation", lines))
    beside_charts = [chart.board for chart in _charts(found, _COLUMNS_PRINTED) if chart.board]
    for board in (*beside_charts, *_segment_boards(found)):
        caption, board.caption = board.caption, ""
        output.show(board)
        if caption:
            output.note(str(caption))  # Unwrapped, as the table may be narrow.
    for note in found["notes"]:
        output.note(note)


def report_section(run: sections.ReportedRun) -> Section | None:
    """The stored explanation, of the sweep's mean or of the run. Else the command that makes it."""
    for folder, trial in ((run.folder.parent, run.folder.name), (run.folder, None)):
        file = folder / EXPLANATION_FILE
        if file.exists() and (found := read_json(file)) and found.get("shown_with") == trial:
            try:
                return _section(run, cast(Explanation, found))
            except DAMAGE_ERRORS:
                raise StoreError(f"{file} is damaged, so it is left out.") from None
    if not (run.result.best and has_named_columns(run.folder)):
        return None
    purpose = "To add importance, calibration and errors by segment"
    command = f"runner explain {shlex.quote(str(run.folder))}"
    return Section("Explanation", [sections.Command(purpose, command)])


def _section(run: sections.ReportedRun, found: Explanation) -> Section:
    notes, best = list(found["notes"]), run.result.best
    step = best["step"] if found["weights"] == "best" and best else run.result.steps
    if step != found["step"]:
        notes.insert(0, "The run has trained on since. Run runner explain again.")
    parts: list[sections.Part] = [sections.Notice("\n".join(notes))] if notes else []
    parts += _charts(found, _COLUMNS_REPORTED)
    segments, withheld = _segment_boards(found), []
    if run.rows:
        parts += segments
    elif segments:  # A segment is named by a value from the data.
        withheld.append("errors by segment")
    scores = ", ".join(f"{name} {number(value)}" for name, value in found["scores"].items())
    subtitle = f"Weights: {_weights_text(found)}. Data: {_data_text(found)}. Scores: {scores}."
    return Section("Explanation", parts, subtitle, withheld)


def _charts(found: Explanation, most_columns: int) -> list[BarChart | LineChart]:
    """Importance, calibration and thresholds, each with its table."""
    charts: list[BarChart | LineChart] = []
    if importance := found["importance"]:
        charts.append(_importance(importance, most_columns))
    if found["calibration"]:
        charts.append(_calibration(found))
    if found["thresholds"]:
        charts.append(_thresholds(found))
    return charts


def _importance(found: Importances, most: int) -> BarChart:
    bars = [Bar(c["column"], c["increase"], c["low"], c["high"]) for c in found["columns"]]
    largest = max(abs(bar.high) for bar in bars)
    # All rows get the same decimals, so that they can be compared at a glance.
    decimals = min(12, max(0, 3 - math.floor(math.log10(largest or 1))))
    rows = [
        [_shortened(name), *(Cell(f"{value:z,.{decimals}f}", value) for value in values)]
        for name, *values in bars[:most]
    ]
    caption = (
        f"How much {found['metric']} grows when a column is shuffled, with a 95% interval "
        f"({counted(found['rows'], 'row')}, {counted(found['repeats'], 'shuffle')})."
    )
    if more := len(bars) - len(rows):
        caption += f" --json has {counted(more, 'more column')}."
    increase = Column("increase", better="max")
    board = Board(["column", increase, "low", "high"], rows, title="Importance", caption=caption)
    return BarChart(board.title, f"increase of {found['metric']}", bars[:_MOST_BARS], board)


def _calibration(found: Explanation) -> LineChart:
    bins, is_number = found["calibration"], found["kind"] == "numbers"
    spell = number if is_number else "{:.1f}".format
    rows = []
    for each in bins:
        span = Cell(f"{spell(each['low'])} to {spell(each['high'])}", each["low"])
        rows.append([span, *map(number_cell, (each["rows"], each["predicted"], each["observed"]))])
    heads = ["prediction" if is_number else "probability", "rows", "predicted", "observed"]
    board = Board(heads, rows, title=f"Calibration of {_subject(found)}")
    points = [(each["predicted"], each["observed"]) for each in bins]
    return LineChart(board.title, "predicted", {"observed": points}, board, diagonal=True)


def _thresholds(found: Explanation) -> LineChart:
    thresholds, best = found["thresholds"], found["best_threshold"]
    rows = []
    for each in thresholds:
        threshold = each["threshold"]
        cells = map(number_cell, (each["flagged"], each["precision"], each["recall"]))
        f1 = number_cell(each["f1"], is_best=threshold == best)
        rows.append([Cell(str(threshold), threshold), *cells, f1])
    caption = "" if best is None else f"On these rows, F1 is highest at the threshold {best}."
    heads = ["threshold", "flagged", "precision", "recall", "f1"]
    board = Board(heads, rows, title=f"Thresholds for {_subject(found)}", caption=caption)
    lines = {
        "precision": [(each["threshold"], each["precision"]) for each in thresholds],
        "recall": [(each["threshold"], each["recall"]) for each in thresholds],
        "f1": [(each["threshold"], each["f1"]) for each in thresholds],
    }
    return LineChart(board.title, "threshold", lines, board)


def _segment_boards(found: Explanation) -> list[Board]:
    boards = []
    for column, segments in found["segments"].items():
        names, head = list(segments[0]["scores"]), _shortened(column)
        rows = [
            [_shortened(s["segment"]), s["rows"], *(number_cell(s["scores"][n]) for n in names)]
            for s in segments
        ]
        boards.append(Board([head, "rows", *names], rows, title=f"Errors by {head}"))
    return boards


def _subject(found: Explanation) -> str:
    if found["label"] is not None:
        name = _shortened(found["label"])
        return name if name.startswith("'") and name.endswith("'") else f"'{name}'"
    return "the likeliest class" if found["kind"] == "classes" else "all labels"


def _weights_text(found: Explanation) -> str:
    which = "the mean of the folds" if "shown_with" in found else f"step {found['step']:,}"
    return f"{found['weights']} ({which})"


def _data_text(found: Explanation) -> str:
    return f"{found['data']}, {counted(found['rows'], 'row')}"


def _shortened(name: object) -> str:
    text = one_line(name)
    return text if len(text) <= _LONGEST_NAME else f"{text[: _LONGEST_NAME - 3]}..."
