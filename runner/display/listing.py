"""The lines of `runner ls`. They are laid out here, as a Rich table of 1,000 rows takes seconds."""

import json
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.segment import Segment, Segments
from rich.style import Style

from runner.display.output import Output
from runner.display.results import STATUS_STYLES
from runner.display.text import number, printable
from runner.store.differences import keys_of, labels_of
from runner.store.entries import Entry

_UNITS = (("y", 365 * 86400), ("d", 86400), ("h", 3600), ("m", 60))
_MOST_COLUMNS = 8
_WIDEST = 40
Column = tuple[str, list[str]]


def one_line(value: Any) -> str:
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
    """`more` are columns that were asked for. A terminal's lines are cut to its width."""
    now = time.time()
    metrics = {entry.best["metric"] for entry in entries if entry.best}
    names = [
        label.removesuffix(f" {e.id}") for e, label in zip(entries, labels_of(entries), strict=True)
    ]
    columns: list[Column] = [
        ("id", [entry.id or "-" for entry in entries]),
        ("name", names),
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
    cells += _settings_columns(entries, settings, {name for name, _ in more}, left)
    _print(output, list(zip(*cells, strict=True)), [entry.status for entry in entries], room)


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
    entries: Sequence[Entry], settings: Sequence[dict[str, Any]], shown: set[str], room: int | None
) -> list[list[str]]:
    """A column a key where they fit. Otherwise each run's departures from the usual values."""
    texts = [{k: setting_text(v, 6) for k, v in row.items() if k not in shown} for row in settings]
    keys = keys_of(texts)
    swept = [_swept(entry) for entry in entries]
    if len(keys) <= _MOST_COLUMNS:
        columns: list[Column] = [(key, [row.get(key, "-") for row in texts]) for key in keys]
        padded = [_padded(column, False, room and 4 * _WIDEST) for column in columns]
        if room is None or sum(cell_len(column[0]) + 2 for column in padded) - 2 <= room:
            return [*padded, ["", *map(one_line, swept)]]
    usual = {key: _commonest([row[key] for row in texts if key in row]) for key in keys}
    lines = [
        text or " ".join(f"{key}={value}" for key, value in row.items() if value != usual[key])
        for row, text in zip(texts, swept, strict=True)
    ]
    return [["settings that stand out", *map(one_line, lines)]]


def _commonest(values: list[str]) -> str | None:
    """None unless most runs have it, so that leaving it out loses nothing."""
    value, count = Counter(values).most_common(1)[0]
    return value if count > 1 and 2 * count > len(values) else None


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
        segments += [
            Segment(f"{row[0]}  ", Style.parse("cyan")),
            Segment(f"{row[1]}  "),
            Segment(f"{row[2]}  ", Style.parse(status_style(status))),
            Segment(_cut("  ".join(row[3:]).rstrip(), rest) + "\n"),
        ]
    output.console.print(Segments(segments), crop=False)
