"""A split's rows as its file spells them, read again to show them or to group them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from runner.data.frames.arrow import Strings, as_text
from runner.data.frames.dialect import Dialect
from runner.data.frames.frame import Frame, read_strings
from runner.data.frames.names import fold_value, natural, shorten, show
from runner.data.frames.parsing import DAY
from runner.data.frames.sources import open_source
from runner.data.frames.sources.base import Source, name_by_position
from runner.data.frames.sources.files import table_files
from runner.errors import ConfigError, DataError, did_you_mean

Groups = dict[str, np.ndarray]
"""Each segment's rows, under its name."""
_MOST_VALUES, _MOST_NUMBERS, _RANGES = 20, 12, 5
_BLANK = "(blank)"


@dataclass
class TableCells:
    """Where a split's rows are. `lines` has each row's number in the file at `path`."""

    path: Path
    lines: np.ndarray
    dialect: Dialect
    header: list[str]
    targets: list[str]
    features: list[str]
    stamp: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        self.path = self.path.absolute()
        self.stamp = self.stamp or _stamp(self.path)

    def __getitem__(self, rows: np.ndarray) -> Self:
        return replace(self, lines=self.lines[rows])

    def open(self) -> Source:
        if _stamp(self.path) != self.stamp:
            raise DataError(f"{self.path} has changed since it was read.")
        expected = self.targets if self.dialect.binding else self.features + self.targets
        source = open_source(self.path, self.dialect, expected)
        if source.headerless:
            name_by_position(source, self.header, self.targets)
        return source

    def values(self) -> list[dict[str, str]]:
        """The cells that the model was given, for a few rows. Reading stops at the last of them."""
        source, found = self.open(), {}
        names = {name: source.match(name) or name for name in self.features}
        for chunk in source.chunks({*source.names, *names.values()}):
            chunk = chunk.where(np.isin(chunk.lines, self.lines))
            cells = [as_text(chunk[own]).to_pylist() for own in names.values()]
            for line, *row in zip(chunk.lines.tolist(), *cells, strict=True):
                found[line] = dict(zip(names, row, strict=True))
            if len(found) == len(np.unique(self.lines)):
                break
        return [found[line] for line in self.lines.tolist()]

    def segments(self, wanted: Sequence[str], types: Mapping[str, str]) -> dict[str, Groups]:
        """For `runner explain --by`. `types` has the type of each column that the model reads."""
        source, names = self.open(), {}
        known = {source.match(name): kind for name, kind in types.items()}
        for name in wanted:
            if (own := source.match(name)) is None:
                hint = did_you_mean(name, [shorten(each, 60) for each in source.names])
                raise ConfigError(f"{source.path} has no column {show(name)} (--by). {hint}")
            names[own] = known.get(own)
        frame = read_strings(source, names)
        frame = frame.where(np.searchsorted(frame.lines, self.lines))
        return {name: _group_rows(frame, name, kind) for name, kind in names.items()}


def _group_rows(frame: Frame, name: str, kind: str | None) -> Groups:
    """Groups the rows by a column, whose type is `kind`. With None, the type is inferred."""
    if kind in (None, "numeric"):
        with suppress(DataError):
            return _by_range(frame.numbers(name), _format_number)
    if kind in (None, "date"):
        with suppress(DataError):
            return _by_range(frame.dates(name), _format_time)
    return _by_value(frame.strings(name).compact())


def _by_range(values: np.ndarray, spell: Callable[[float], str]) -> Groups:
    """Each value if there are few, or else ranges with about as many rows each."""
    blank = np.isnan(values)
    tops = np.unique(values[~blank])
    if len(tops) > _MOST_NUMBERS:
        shares = np.arange(1, _RANGES + 1) / _RANGES
        tops = np.unique(np.quantile(values[~blank], shares, method="lower"))
    places, groups = np.searchsorted(tops, values), {}
    for place in range(len(tops)):
        rows = np.flatnonzero(places == place)
        ends = dict.fromkeys(map(spell, (values[rows].min(), values[rows].max())))
        groups[" to ".join(ends)] = rows
    return groups | ({_BLANK: np.flatnonzero(blank)} if blank.any() else {})


def _by_value(column: Strings) -> Groups:
    """A group for each common category, named as its first row spells it."""
    folded = column.mapped(fold_value)
    commonest = np.argsort(-folded.counts(), kind="stable")
    groups = {}
    for code in commonest[:_MOST_VALUES]:
        rows = np.flatnonzero(folded.codes == code)
        groups[column.at(rows[0])] = rows
    groups = {name: groups[name] for name in sorted(groups, key=lambda n: (not n, natural(n)))}
    named = {name or _unique_name(_BLANK, groups): rows for name, rows in groups.items()}
    if len(rest := commonest[_MOST_VALUES:]):
        others = _unique_name(f"({len(rest):,} more)", named)
        named[others] = np.flatnonzero(np.isin(folded.codes, rest))
    return named


def _unique_name(name: str, groups: Groups) -> str:
    return _unique_name(f"({name})", groups) if name in groups else name


def _format_number(value: float) -> str:
    short = f"{value:.15g}"
    return short if float(short) == value else repr(float(value))


def _format_time(seconds: float) -> str:
    unit = "D" if seconds % DAY == 0 else "s" if seconds % 1 == 0 else "us"
    moment = np.datetime64(round(seconds * 1e6), "us").astype(f"datetime64[{unit}]")
    return str(moment).replace("T", " ")


def _stamp(path: Path) -> tuple[int, int] | None:
    """The size and time of change. After an edit, line numbers may point to other rows."""
    try:
        files = [file.stat() for file in table_files(path)]
    except (OSError, DataError):
        return None
    return sum(file.st_size for file in files), max(file.st_mtime_ns for file in files)
