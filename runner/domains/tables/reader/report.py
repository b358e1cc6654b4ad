"""What the user is shown before training: the table of columns, and signs of a leak."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from runner.common.artefacts import Artefact, Cell
from runner.common.words import counted
from runner.data.frames.arrow import Strings
from runner.data.frames.frame import Column, Frame
from runner.data.frames.names import shorten, show_all
from runner.data.frames.sources.base import Source
from runner.domains.tables.reader.options import ColumnType
from runner.domains.tables.reader.preprocessing import TablePreprocessing
from runner.domains.tables.reader.roles import Roles

MAX_ROWS = 30


class Line(NamedTuple):
    name: str
    type: str
    missing: int = 0
    features: int = 0
    detail: str = ""


def columns_table(
    frame: Frame,
    roles: Roles,
    kinds: dict[str, ColumnType],
    columns: dict[str, Column],
    preprocessing: TablePreprocessing,
) -> Artefact:
    encoders = {encoder.name: encoder for encoder in preprocessing.encoders}
    target, lines = preprocessing.target, []
    for name in frame.source.names:
        if encoder := encoders.get(name):
            column = columns[name]
            absent = column.blank() if isinstance(column, Strings) else np.isnan(column)
            unit = preprocessing.units.get(name)
            detail = f"in {unit}, " * bool(unit) + encoder.summary()
            lines.append(Line(name, encoder.type, int(absent.sum()), encoder.width, detail))
        elif name in target.names:
            lines.append(Line(name, "target", detail=target.summary(name)))
        elif name == roles.group:
            groups = len(frame.strings(name).values)
            lines.append(Line(name, "group", detail=counted(groups, "group")))
        elif kinds.get(name) == "empty":
            if not name.startswith("column "):  # A delimiter at the end of each line is no column.
                lines.append(Line(name, "empty", len(frame), detail="left out"))
        else:
            detail = "" if name == roles.weight else "left out"
            lines.append(Line(name, roles.of(name) or kinds[name], detail=detail))
    return _abridged(lines)


def _abridged(lines: list[Line]) -> Artefact:
    """At most about MAX_ROWS rows of 80 characters. The commonest types are summed up first."""
    allowed = Counter(line.type for line in lines)
    while allowed.total() > MAX_ROWS:
        allowed[allowed.most_common(1)[0][0]] -= 1
    shown: list[Line] = []
    rest: dict[str, list[Line]] = {}
    for line in lines:
        allowed[line.type] -= 1
        (shown if allowed[line.type] >= 0 else rest.setdefault(line.type, [])).append(line)
    for kind, more in rest.items():
        missing, features = sum(m.missing for m in more), sum(m.features for m in more)
        summed = Line(f"... {len(more):,} more", kind, missing, features, f"up to {more[-1].name}")
        shown.append(summed if len(more) > 1 else more[0])
    rows: list[list[Cell]] = [
        [shorten(line.name, 18), line.type, line.missing, line.features, shorten(line.detail, 24)]
        for line in shown
    ]
    headings = ["Column", "Type", "Missing", "Inputs", "Detail"]
    return {"kind": "table", "columns": headings, "rows": rows}


def leak_notes(
    source: Source, columns: dict[str, Column], targets: np.ndarray, train: np.ndarray
) -> list[str]:
    """A warning of columns that give the target away by themselves, in a sample of `train`."""
    # Shuffled, so that the order of a file sorted by class can't settle ties.
    rows = np.random.default_rng(0).permutation(train)[:3000]
    sampled = targets[rows].reshape(len(rows), -1).T[:10]
    are_classes = targets.dtype.kind == "i"
    leaks = [
        name
        for name, column in columns.items()
        if any(_gives_away(column[rows], target, are_classes) for target in sampled)
    ]
    if not leaks:
        return []
    return [
        f"{show_all(leaks)} alone {'gives' if len(leaks) == 1 else 'each give'} the target almost "
        "exactly, which may be a leak. Leave out what is not known at the time of prediction: "
        f"{source.adding('drop', *leaks[:5])}."
    ]


def _gives_away(column: Column, target: np.ndarray, are_classes: bool) -> bool:
    if isinstance(column, Strings):
        values = column.codes
    else:
        values, target = column[~np.isnan(column)], target[~np.isnan(column)]
    if len(values) < 20 or np.ptp(values) == 0 or np.ptp(target) == 0:
        return False
    if not are_classes and not isinstance(column, Strings):
        return bool(abs(np.corrcoef(values, target)[0, 1]) > 0.998)
    # Does each row's neighbour in the column's order have the same target?
    order = np.argsort(values, kind="stable")
    values, target = values[order], target[order]
    sizes = np.unique(target, return_counts=True)[1]
    if len(sizes) > len(values) / 5 or len(values) - sizes.max() < 5:
        return False
    changes = np.diff(target) != 0
    tolerance = 0.02 * (len(values) - sizes.max())
    if isinstance(column, Strings):
        same = np.diff(values) == 0
        return bool(same.mean() > 0.8 and (changes & same).sum() <= tolerance)
    return bool(changes.sum() <= len(sizes) - 1 + tolerance)
