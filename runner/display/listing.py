"""The lines of `runner ls`, laid out without a `Board`: Rich takes seconds for 1,000 rows."""

import textwrap
import time
from collections import Counter
from collections.abc import Sequence
from datetime import datetime

from rich.cells import cell_len, set_cell_size
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from runner.common.status import Status
from runner.display.board import STATUS_STYLES
from runner.display.output import Output
from runner.display.results import bottleneck_note, timing_texts
from runner.display.text import age, number, one_line, setting_text
from runner.results.compare import keys_of, label_of
from runner.results.entries import SHORT_DIGEST, RunEntry, RunOrSweep, SweepEntry
from runner.results.settings import Settings
from runner.store.timing import PHASES

_MAX_COLUMNS = 8
_MAX_WIDTH = 40
_MAX_NOTE = 60
_ROOM_FOR_PHASES = 130
_Column = tuple[str, list[str]]


def show_listing(
    output: Output, entries: Sequence[RunOrSweep], settings: Sequence[Settings], keys: Sequence[str]
) -> None:
    """Each metric among `keys` gets a column. On a terminal, lines are fitted to its width."""
    now = time.time()
    monitored = {entry.best["metric"] for entry in entries if entry.best}
    best = f"best {min(monitored)}" if len(monitored) == 1 else "best"
    columns: list[_Column] = [
        ("id", [entry.id or "-" for entry in entries]),
        ("name", list(map(label_of, entries))),
        ("status", [entry.status for entry in entries]),
        ("age", [age(now - entry.created) for entry in entries]),
        ("steps", list(map(_progress, entries))),
        (best, [_best(entry, named=len(monitored) > 1) for entry in entries]),
    ]
    metrics = [entry.metrics if isinstance(entry, RunEntry) else {} for entry in entries]
    for key in dict.fromkeys(keys):
        if any(key in values for values in metrics):
            columns.append((key, [number(values.get(key)) for values in metrics]))
    room = output.console.width if output.console.is_terminal else None
    columns += _time_columns(entries, with_phases=room is None or room >= _ROOM_FOR_PHASES)
    cells = [_padded(column, place >= 3, room) for place, column in enumerate(columns)]
    cells += [_padded(column, False, room) for column in _label_columns(entries)]
    left = None if room is None else room - sum(cell_len(column[0]) + 2 for column in cells)
    rest, usual = _settings_columns(entries, settings, left)
    rows = list(zip(*cells, *rest, strict=True))
    _print(output, rows, [entry.status for entry in entries], room)
    if usual:
        footer = Text(one_line(f"Unless given: {usual}"), "dim")
        (output.line if room is None else output.show)(footer)
    if note := bottleneck_note({f"{label_of(e)} {e.id}": e.timing for e in entries}):
        output.line(Text(one_line(note), "dim"))
    if mixed := sum(len(entry.code_versions) > 1 for entry in entries):
        which = "1 run was" if mixed == 1 else f"{mixed:,} runs were"
        advice = "`runner show` lists the files that differ."
        output.line(Text(f"{which} trained by several versions of code. {advice}", "dim"))


def listed(entry: RunOrSweep, settings: Settings) -> dict[str, object]:
    """One item of `runner ls --json`."""
    created = datetime.fromtimestamp(entry.created).astimezone().isoformat(timespec="milliseconds")
    document = {"id": entry.id, "name": entry.name, "kind": entry.kind, **entry.result}
    document |= {"created": created, "settings": settings, "notes": entry.notes}
    document |= {"seconds": entry.seconds, "timing": entry.timing}
    return document | ({"trials": entry.trial_count} if isinstance(entry, SweepEntry) else {})


def _time_columns(entries: Sequence[RunOrSweep], with_phases: bool) -> list[_Column]:
    rows = [timing_texts(entry.seconds, entry.timing) for entry in entries]
    columns = {head: [row.get(head, "") for row in rows] for head in ("time", "samples/s")}
    if with_phases:
        shares = ("/".join(row[phase][:-1] for phase in PHASES if phase in row) for row in rows)
        columns["load/compute/eval/hooks%"] = list(shares)
    return [(head, [text or "-" for text in col]) for head, col in columns.items() if any(col)]


def _label_columns(entries: Sequence[RunOrSweep]) -> list[_Column]:
    """The code, tags and note. Omit empty columns, and the code if all runs share it."""
    code = list(map(_code, entries))
    is_mixed = any(len(entry.code_versions) > 1 for entry in entries)
    columns = {
        "code": code if is_mixed or len(set(code) - {""}) > 1 else [],
        "tags": [",".join(entry.tags) for entry in entries],
        "note": [_cut(one_line(entry.note), _MAX_NOTE) for entry in entries],
    }
    return [(head, [text or "-" for text in col]) for head, col in columns.items() if any(col)]


def _code(entry: RunOrSweep) -> str:
    versions = entry.code_versions
    latest = versions[-1]["digest"][:SHORT_DIGEST] if versions else ""
    return f"{latest} ({len(versions)} versions)" if len(versions) > 1 else latest


def _progress(entry: RunOrSweep) -> str:
    if isinstance(entry, RunEntry):
        return f"{entry.steps:,}"
    done, total = entry.trials_done, entry.trial_count
    return f"{done}/{total} trials" if done < total else f"{total} trials"


def _best(entry: RunOrSweep, named: bool) -> str:
    if not entry.best:
        return "-"
    return f"{entry.best['metric'] if named else ''} {number(entry.best['value'])}".strip()


def _padded(column: _Column, align_right: bool, room: int | None) -> list[str]:
    texts = [one_line(text) for text in (column[0], *column[1])]
    if room is not None:
        most = max(12, min(_MAX_WIDTH, room // 4))
        texts[1:] = [_cut(text, most) for text in texts[1:]]
    sizes = [len(text) if text.isascii() else cell_len(text) for text in texts]
    width = max(sizes)
    pairs = zip(texts, (" " * (width - size) for size in sizes), strict=True)
    return [gap + text if align_right else text + gap for text, gap in pairs]


def _cut(text: str, width: int) -> str:
    return text if cell_len(text) <= width else set_cell_size(text, max(0, width - 2)) + ".."


def _settings_columns(
    entries: Sequence[RunOrSweep], settings: Sequence[Settings], room: int | None
) -> tuple[list[list[str]], str]:
    """A column for each key if all fit; else one of unusual values, and a footer of usual ones."""
    texts = [{key: setting_text(value, 6) for key, value in row.items()} for row in settings]
    keys = keys_of(texts)
    swept = [_swept(entry) if isinstance(entry, SweepEntry) else "" for entry in entries]
    if len(keys) <= _MAX_COLUMNS:
        pairs = [(row, "" if sweep else "-") for row, sweep in zip(texts, swept, strict=True)]
        columns: list[_Column] = [(key, [row.get(key, gap) for row, gap in pairs]) for key in keys]
        padded = [_padded(column, False, room and 4 * _MAX_WIDTH) for column in columns]
        if room is None or sum(cell_len(column[0]) + 2 for column in padded) - 2 <= room:
            return [*padded, ["", *map(one_line, swept)]], ""
    usual = {}
    for key in keys:
        value, count = Counter(row[key] for row in texts if key in row).most_common(1)[0]
        # A key that some runs lack gets no usual value, as those runs would seem to have it.
        if count > 1 and all(key in row for row in texts if row):
            usual[key] = value
    lines = [
        text or " ".join(f"{key}={value}" for key, value in row.items() if value != usual.get(key))
        for row, text in zip(texts, swept, strict=True)
    ]
    return [["settings", *map(one_line, lines)]], " ".join(f"{k}={v}" for k, v in usual.items())


def _swept(sweep: SweepEntry) -> str:
    return f"sweep over {', '.join(sweep.swept_keys)}" if sweep.swept_keys else "sweep"


def _print(
    output: Output, rows: list[tuple[str, ...]], statuses: list[Status], room: int | None
) -> None:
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
            Segment(f"{row[2]}  ", Style.parse(STATUS_STYLES[status])),
            Segment("".join(f"{line}\n" for line in (_cut(first, rest), *more))),
        ]
    output.console.print(Segments(segments), crop=False)


def _wrapped(before: str, last: str, rest: int, room: int) -> list[str]:
    """Wrap the last cell within its column, or below the name if that column is too narrow."""
    width = rest - cell_len(before)
    if not last or cell_len(last) <= width:
        return [(before + last).rstrip()]
    if width >= _MAX_WIDTH:
        first, *more = textwrap.wrap(last, width, break_on_hyphens=False)
        return [before + first, *(" " * (room - width) + line for line in more)]
    lines = textwrap.wrap(last, max(10, room - 12), break_on_hyphens=False)
    return [before.rstrip(), *(" " * 12 + line for line in lines)]
