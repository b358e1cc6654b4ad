"""An explanation as tables, for the terminal and the report."""

import math
from typing import NamedTuple

from runner.common.words import counted
from runner.display.board import Board, Cell, board_table, number_cell, settings_table
from runner.display.output import Output
from runner.display.text import number, one_line
from runner.store.explanation import Explanation, Importances, Segment

_COLUMNS_PRINTED, _LONGEST_NAME = 25, 60


class Titled(NamedTuple):
    title: str
    board: Board


def show_explanation(output: Output, run: str, found: Explanation) -> None:
    lines = {"run": run, "weights": weights_text(found), "data": data_text(found)}
    if found["label"] is not None:
        lines["target" if found["kind"] == "numbers" else "positive"] = one_line(found["label"])
    lines |= {name: number(value) for name, value in found["scores"].items()}
    output.show(settings_table("Explanation", lines))
    for title, board in boards(found, _COLUMNS_PRINTED).values():
        output.show(board_table(board._replace(caption=""), title))
        if board.caption:
            output.note(board.caption)
    for note in found["notes"]:
        output.note(note)


def weights_text(found: Explanation) -> str:
    return f"{found['weights']} (step {found['step']:,})"


def data_text(found: Explanation) -> str:
    return f"{found['data']}, {counted(found['rows'], 'row')}"


def boards(found: Explanation, most_columns: int) -> dict[str, Titled]:
    """Under `importance`, `calibration`, `thresholds`, and `by COLUMN` for each segmentation."""
    made = {}
    if importance := found["importance"]:
        made["importance"] = _importance(importance, most_columns)
    if found["calibration"]:
        made["calibration"] = _calibration(found)
    if found["thresholds"]:
        made["thresholds"] = _thresholds(found)
    return made | {f"by {name}": _segments(name, each) for name, each in found["segments"].items()}


def _name(text: str) -> Cell:
    text = one_line(text)
    return Cell(text if len(text) <= _LONGEST_NAME else f"{text[: _LONGEST_NAME - 3]}...")


def _importance(found: Importances, most: int) -> Titled:
    largest = max(abs(each["high"]) for each in found["columns"])
    decimals = min(12, max(0, 3 - math.floor(math.log10(largest or 1))))  # Alike, to compare.
    rows = []
    for each in found["columns"][:most]:
        values = (each["increase"], each["low"], each["high"])
        rows.append([_name(each["column"]), *(Cell(f"{v:z,.{decimals}f}", v) for v in values)])
    caption = (
        f"How much {found['metric']} grows when a column is shuffled, with a 95% interval "
        f"({counted(found['rows'], 'row')}, {counted(found['repeats'], 'shuffle')})."
    )
    if more := len(found["columns"]) - len(rows):
        caption += f" --json has {counted(more, 'more column')}."
    heads = ["column", "increase", "low", "high"]
    return Titled("Importance", Board(heads, rows, {"increase": "max"}, caption))


def _subject(found: Explanation) -> str:
    if found["label"] is not None:
        name = _name(found["label"]).text
        return name if name.startswith("'") and name.endswith("'") else f"'{name}'"
    return "the likeliest class" if found["kind"] == "classes" else "all labels"


def _calibration(found: Explanation) -> Titled:
    is_number = found["kind"] == "numbers"
    spell = number if is_number else "{:.1f}".format
    rows = [
        [
            Cell(f"{spell(each['low'])} to {spell(each['high'])}", each["low"]),
            *map(number_cell, (each["rows"], each["predicted"], each["observed"])),
        ]
        for each in found["calibration"]
    ]
    heads = ["prediction" if is_number else "probability", "rows", "predicted", "observed"]
    return Titled(f"Calibration of {_subject(found)}", Board(heads, rows))


def _thresholds(found: Explanation) -> Titled:
    best = found["best_threshold"]
    rows = [
        [
            Cell(str(each["threshold"]), each["threshold"]),
            *map(number_cell, (each["flagged"], each["precision"], each["recall"])),
            number_cell(each["f1"], is_best=each["threshold"] == best),
        ]
        for each in found["thresholds"]
    ]
    caption = "" if best is None else f"On these rows, F1 is highest at the threshold {best}."
    heads = ["threshold", "flagged", "precision", "recall", "f1"]
    return Titled(f"Thresholds for {_subject(found)}", Board(heads, rows, caption=caption))


def _segments(column: str, segments: list[Segment]) -> Titled:
    names = list(segments[0]["scores"])
    rows = [
        [
            _name(each["segment"]),
            number_cell(each["rows"]),
            *(number_cell(each["scores"][name]) for name in names),
        ]
        for each in segments
    ]
    head = _name(column).text
    return Titled(f"Errors by {head}", Board([head, "rows", *names], rows))
