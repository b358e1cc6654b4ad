"""Groups of rows by the value of one of the file's columns."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from runner.data.frames.arrow import Strings, from_strings
from runner.data.frames.dates import DAY
from runner.data.frames.frame import Frame
from runner.data.frames.names import natural
from runner.domains.tables.reader.encoders import fold_value
from runner.errors import DataError

Groups = dict[str, np.ndarray]
"""Each segment's rows, under its name."""
_MOST_VALUES, _MOST_NUMBERS, _RANGES = 20, 12, 5
_BLANK = "(blank)"


def group_rows(frame: Frame, name: str, kind: str | None) -> Groups:
    """`kind` is the column's type. With None it is inferred."""
    if kind in (None, "numeric"):
        with suppress(DataError):
            return _by_range(frame.numbers(name), _number)
    if kind in (None, "date"):
        with suppress(DataError):
            return _by_range(frame.dates(name), _moment)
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
    """Spellings that the model takes for one category go together, under that of the first row."""
    folded = column.mapped(from_strings([fold_value(v) for v in column.values.to_pylist()]))
    commonest = np.argsort(-folded.counts(), kind="stable")
    groups = {}
    for code in commonest[:_MOST_VALUES]:
        rows = np.flatnonzero(folded.codes == code)
        groups[column.at(rows[0])] = rows
    groups = {name: groups[name] for name in sorted(groups, key=lambda n: (not n, natural(n)))}
    named = {name or _unused(_BLANK, groups): rows for name, rows in groups.items()}
    if len(rest := commonest[_MOST_VALUES:]):
        named[_unused(f"({len(rest):,} more)", named)] = np.flatnonzero(np.isin(folded.codes, rest))
    return named


def _unused(name: str, groups: Groups) -> str:
    return _unused(f"({name})", groups) if name in groups else name


def _number(value: float) -> str:
    short = f"{value:.15g}"
    return short if float(short) == value else repr(float(value))


def _moment(seconds: float) -> str:
    unit = "D" if seconds % DAY == 0 else "s" if seconds % 1 == 0 else "us"
    moment = np.datetime64(round(seconds * 1e6), "us").astype(f"datetime64[{unit}]")
    return str(moment).replace("T", " ")
