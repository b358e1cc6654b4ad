"""The lines of `runner ls`. They are laid out here, as a Rich table of 1,000 rows takes seconds."""

import json
import textwrap
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from runner.display.output import Output
from runner.display.results import STATUS_STYLES
from runner.display.text import number, printable
from runner.results.compare import keys_of, label_of
from runner.results.entries import Entry

_UNITS = (("y", 365 * 86400), ("d", 86400), ("h", 3600), ("m", 60))
_MOST_COLUMNS = 8
_WIDEST = 40
Column = tuple[str, list[str]]


def one_line(value: Any) -> str:
    if isinstance(value, str) and value.isprintable():
        return value
    return printable(value).replace("\n", "\\n").replace("\t", "\\t")


def setting_text(value: Any, digits: int = 15) -> str:
    """As it would be typed in an override."""
    if isinstance(value, str):
        return value or "''"
    if isinstance(value, list):
        return f"[{','.join(setting_text(item, digits) for item in value)}]"
    if isinstance(value, float):
        return f"{value:.{digits}g}"
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)


def age(seconds: float) -> str:
    unit, size = next((each for each in _UNITS if seconds >= each[1]), ("s", 1))
    return f"{max(0, int(seconds // size))}{unit}"


def status_style(status: str) -> str:
    return STATUS_STYLES.get(status, "red")


def progress(entry: Entry) -> str:
    if entry.kind == "run":
        return f"{entry.steps:,}"
    waiting = sum(trial.get("status") in ("pending", "interrupted") for trial in entry.trials)
    total = len(entry.trials)
    return f"{total - waiting}/{total} trials" if waiting else f"{total} trials"


def show_listing(
    output: Output, entries: Sequence[Entry], settings: Sequence[dict[str, Any]], more: list[Column]
) -> None:
    """`more` are columns that were asked for. A terminal's lines are fitted to its width."""
    now = time.time()
    metrics = {entry.best["metric"] for entry in entries if entry.best}
    columns: list[Column] = [
        ("id", [entry.id or "-" for entry in entries]),
        ("name", list(map(label_of, entries))),
        ("status", [entry.status for entry in entries]),
        ("age", [age(now - entry.created) for entry in entries]),
        ("steps", [progress(entry) for entry in entries]),
        (
            f"best {min(metrics)}" if len(metrics) == 1 else "best",
            [_best(entry, named=len(metrics) > 1) for entry in entries],
        ),
        *more,
    ]
    room = output.console.width if output.console.is_terminal else None
    right = range(3, len(columns))
    cells = [_padded(column, place in right, room) for place, column in enumerate(columns)]
    left = None if room is None else room - sum(cell_len(column[0]) + 2 for column in cells)
    rest, usual = _settings_columns(entries, settings, left)
    rows = list(zip(*cells, *rest, strict=True))
    _print(output, rows, [entry.status for entry in entries], room)
    if usual:
        footer = Text(one_line(f"Unless given: {usual}"), "dim")
        (output.line if room is None else output.show)(footer)


def _best(entry: Entry, named: bool) -> str:
    if not entry.best:
        return "-"
    return f"{entry.best['metric'] if named else ''} {number(entry.best['value'])}".strip()


def _padded(column: Column, to_right: bool, room: int | None) -> list[str]:
    texts = [one_line(text) for text in (column[0], *column[1])]
    if room is not None:
        most = max(12, min(_WIDEST, room // 4))
        texts[1:] = [_cut(text, most) for text in texts[1:]]
    sizes = [len(text) if text.isascii() else cell_len(text) for text in texts]
    width = max(sizes)
    pairs = zip(texts, (" " * (width - size) for size in sizes), strict=True)
    return [gap + text if to_right else text + gap for text, gap in pairs]


def _cut(text: str, width: int) -> str:
    return text if cell_len(text) <= width else set_cell_size(text, max(0, width - 2)) + ".."


def _settings_columns(
    entries: Sequence[Entry], settings: Sequence[dict[str, Any]], room: int | None
) -> tuple[list[list[str]], str]:
    """A column a key where they fit. Otherwise each run's departures, and the usual values."""
    texts = [{key: setting_text(value, 6) for key, value in row.items()} for row in settings]
    keys = keys_of(texts)
    swept = [_swept(entry) for entry in entries]
    if len(keys) <= _MOST_COLUMNS:
        absent = ["-" if entry.kind == "run" else "" for entry in entries]
        pairs = list(zip(texts, absent, strict=True))
        columns: list[Column] = [(key, [row.get(key, no) for row, no in pairs]) for key in keys]
        padded = [_padded(column, False, room and 4 * _WIDEST) for column in columns]
        if room is None or sum(cell_len(column[0]) + 2 for column in padded) - 2 <= room:
            return [*padded, ["", *map(one_line, swept)]], ""
    usual = {}
    for key in keys:
        value, count = Counter(row[key] for row in texts if key in row).most_common(1)[0]
        # One that some runs lack is always given, or they would seem to have it.
        if count > 1 and all(key in row for row in texts if row):
            usual[key] = value
    lines = [
        text or " ".join(f"{key}={value}" for key, value in row.items() if value != usual.get(key))
        for row, text in zip(texts, swept, strict=True)
    ]
    return [["settings", *map(one_line, lines)]], " ".join(f"{k}={v}" for k, v in usual.items())


def _swept(entry: Entry) -> str:
    if entry.kind != "sweep":
        return ""
    params = (trial.get("params") for trial in entry.trials)
    keys = dict.fromkeys(key for each in params if isinstance(each, dict) for key in each)
    return f"sweep over {', '.join(keys)}" if keys else "sweep"


def _print(output: Output, rows: list[Any], statuses: list[str], room: int | None) -> None:
    if room is None:
        output.console.file.write("".join("  ".join(row).rstrip() + "\n" for row in rows))
        return
    segments = [Segment(_cut("  ".join(rows[0]).rstrip(), room) + "\n", Style(bold=True))]
    for row, status in zip(rows[1:], statuses, strict=True):
        rest = room - sum(cell_len(cell) + 2 for cell in row[:3])
        first, *more = _wrapped("".join(f"{cell}  " for cell in row[3:-1]), row[-1], rest, room)
        segments += [
            Segment(f"{row[0]}  ", Style.parse("cyan")),
            Segment(f"{row[1]}  "),
            Segment(f"{row[2]}  ", Style.parse(status_style(status))),
            Segment("".join(f"{line}\n" for line in (_cut(first, rest), *more))),
        ]
    output.console.print(Segments(segments), crop=False)


def _wrapped(before: str, last: str, rest: int, room: int) -> list[str]:
    """The last cell goes on in its own column, or under the name where that is too narrow."""
    width = rest - cell_len(before)
    if not last or cell_len(last) <= width:
        return [(before + last).rstrip()]
    if width >= _WIDEST:
        first, *more = textwrap.wrap(last, width, break_on_hyphens=False)
        return [before + first, *(" " * (room - width) + line for line in more)]
    lines = textwrap.wrap(last, max(10, room - 12), break_on_hyphens=False)
    return [before.rstrip(), *(" " * 12 + line for line in lines)]
