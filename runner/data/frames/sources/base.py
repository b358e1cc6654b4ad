"""What all file formats share: chunks of cells, finding the header and columns, naming a row."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.common import findings
from runner.common.words import counted
from runner.data.frames.arrow import as_text, from_numpy, from_strings, is_text, to_numpy
from runner.data.frames.dialect import Dialect
from runner.data.frames.names import clean, fold, override, shorten, show, show_all
from runner.data.frames.parsing import MISSING, looks_numeric, read_date, read_number
from runner.errors import DataError, closest, did_you_mean

_SAMPLED_COLUMNS, _SAMPLED_ROWS = 50, 100
MAX_COLUMNS = 20_000

Row = tuple[int, list[str]]
"""A line number and its cells."""

_TOTAL = re.compile(
    r"((grand|sub) ?)?(totals?|totale|totaal|sum|summe|gesamt|итого|合计|合計):?", re.I
)


class NoRows(DataError):
    """A file has no data. A table of several parts skips such a file."""


@dataclass
class Chunk:
    """A block of rows. A column holds strings, or numbers where the format has them."""

    columns: dict[str, pa.Array]
    lines: np.ndarray

    @classmethod
    def from_rows(cls, names: Sequence[str], rows: Sequence[Row]) -> Chunk:
        columns = zip(*(cells for _, cells in rows), strict=True)
        lines = np.array([line for line, _ in rows], np.int64)
        return cls(dict(zip(names, map(from_strings, columns), strict=False)), lines)

    def __getitem__(self, name: str) -> pa.Array:
        cells = self.columns.get(name)
        return pa.nulls(len(self.lines), pa.string()) if cells is None else cells

    def where(self, keep: np.ndarray) -> Chunk:
        rows = from_numpy(np.flatnonzero(keep))
        return Chunk({name: c.take(rows) for name, c in self.columns.items()}, self.lines[keep])


class NumbersHint(NamedTuple):
    """Columns that have held plain numbers so far, which a reader may parse as it goes."""

    names: list[str]
    decimal: str
    missing: list[str]


class Source(ABC):
    """An open table, with its column names. There is a subclass for each file format."""

    unit = "line"
    """What messages call a row's position: `line`, `row` or `item`."""
    delimiter: str | None = None
    headerless = False
    header_problem: str | None = None
    """The error message, if the row that was taken for the header looks like data."""
    names_look_like_data = False
    takes_skip = True
    """Whether `data.skip` can name a row. In a table of several files, it can't."""
    keeps_empty = False
    """Whether a row without any value is a row, as it must be for predictions to line up."""
    reads_ahead = True
    """Whether the next chunk is parsed on a second core while this one is used."""
    sparse = False
    """Whether a row may leave a column out, so that `names` can grow while the file is read."""
    has_types = False
    """Whether the format tells text from numbers, so that spaces around a text are part of it."""

    def __init__(self, path: Path, dialect: Dialect) -> None:
        self.path = path
        self.dialect = dialect
        self.header_search = 100 + (dialect.header or 0)
        """How many rows at the top of the file are searched for the header."""
        self.names: list[str] = []
        self.lists: set[str] = set()
        """Columns whose cells are lists, which are given as JSON text."""
        self.exact: set[str] = set()
        """Columns to give as they were written, if `has_types`: texts are neither trimmed nor
        normalised, and the values in lists keep their types."""
        self.with_nan: set[str] = set()
        """Columns whose missing cells are pandas' NaN, and may have been words such as `None`."""
        self.notes: list[str] = []
        """Warnings about the file, which are cached with the prepared arrays."""
        self.numbers_hint: NumbersHint | None = None
        self.listed: dict[str, list[str]] = {"missing": dialect.missing}
        """The current values of the options that take a list, for the advice in messages."""
        self.repeated: dict[str, str] = {}
        """For each name that several columns share, the new name of the last such column."""

    @abstractmethod
    def read(self, verbatim: Collection[str]) -> Iterator[Chunk]:
        """All rows. Numbers in the `verbatim` columns keep their spelling."""

    def chunks(self, verbatim: Collection[str] = ()) -> Iterator[Chunk]:
        """The rows of data, less those to skip. Stops at a repeated header or a row of totals."""
        kept = self.read(verbatim)
        if skip := self.dialect.skip:
            kept = (chunk.where(~np.isin(chunk.lines, skip)) for chunk in kept)
        parts = (chunk for chunk in kept if len(chunk.lines))
        last = self.numbers_hint = None
        for chunk in _read_ahead(parts) if self.reads_ahead else parts:
            self._refuse_second_header(chunk)
            yield (last := chunk)
        if last is None:
            raise NoRows(f"{self.path} has column names but no rows of data.")
        self._refuse_totals(last)

    def _refuse_second_header(self, chunk: Chunk) -> None:
        """Refuse a repeated header, as concatenated files have, which would be read as data."""
        same = np.full(len(chunk.lines), len(self.names) > 1 and not self.headerless)
        for name, cells in chunk.columns.items():
            if not is_text(cells) or not same.any():
                return
            # A repeated header may have a byte-order mark and padding.
            bare = pc.utf8_trim(cells, ' \t\xa0\ufeff"')
            same &= to_numpy(pc.is_in(bare, value_set=from_strings([name.strip('"')])))
        if same.any():
            line = int(chunk.lines[np.argmax(same)])
            raise self.error(line, f"the header is repeated. {self.skip_advice(line)}")

    def _refuse_totals(self, chunk: Chunk) -> None:
        """Refuse a last row whose first filled cell is a word such as `Total`."""
        line = int(chunk.lines[-1])
        for cells in chunk.columns.values():
            if word := as_text(cells[-1:])[0].as_py().strip():
                is_total = is_text(cells) and _TOTAL.fullmatch(word) and len(cells) > 1
                if is_total and word not in map(str.strip, as_text(cells[:-1]).to_pylist()):
                    advice = self.skip_advice(line)
                    raise self.error(line, f"{show(word)} starts a row of totals. {advice}")
                return

    def decide(self, message: str) -> None:
        """Tell the user of a choice that was made about this file."""
        findings.decide(self.with_file_name(message))

    def fail(self, check: str, message: str) -> None:
        """Report a failed check, which the user can allow by its name."""
        findings.fail(check, self.with_file_name(message))

    def report_dropped(self, lines: Sequence[int], reason: str) -> None:
        listed = ", ".join(map(str, lines[:5])) + (" and more" if len(lines) > 5 else "")
        self.decide(f"Left out {counted(len(lines), 'row')} with {reason}: {self.unit} {listed}.")

    def with_file_name(self, message: str) -> str:
        """The message with the file's name before it, unless this is the training file."""
        return message if self.dialect.binding else f"{self.path.name}: {message}"

    def place(self, line: int) -> str:
        return f"{self.unit} {line}"

    def error(self, line: int, problem: str) -> DataError:
        return DataError(f"{self.path}, {self.place(line)}: {problem.rstrip()}")

    def skip_advice(self, line: int) -> str:
        if not (self.takes_skip and self.dialect.binding):
            return f"Delete the {self.unit} if it is not data."
        lines = ",".join(map(str, [*self.dialect.skip, line]))
        setting = f"'data.skip=[{lines}]'" if self.dialect.skip else f"data.skip={lines}"
        return f"If the {self.unit} is not data, leave it out with {setting}."

    def adding(self, key: str, *values: str) -> str:
        """The override that adds these values to the list `data.<key>`, for a message."""
        return override(key, *self.listed.get(key, ()), *values)

    def match(self, name: str) -> str | None:
        """The column of this name, or else the only one that differs in case or spacing."""
        if name in self.names:
            return name
        wanted = fold(name)
        matches = [own for own in self.names if fold(own) == wanted]
        return matches[0] if len(matches) == 1 else None

    def find(self, name: str, key: str) -> str:
        """As `match`, for a column that the option `data.<key>` names, so it must exist."""
        if (found := self.match(name)) is not None:
            return found
        hint = did_you_mean(name, [shorten(own, 60) for own in self.names])
        if self.headerless:
            hint = f"Without a header, the columns are named 1 to {len(self.names)}."
        elif self.header_problem or sum(map(is_number, self.names)) * 2 > len(self.names):
            hint += " If the file has no header, set data.header=false and count columns from 1."
        elif len(self.names) == 1 and self.delimiter:
            hint += " Only one column was found, so data.delimiter may need setting."
        raise DataError(f"{self.path} has no column {show(name)} (data.{key}). {hint}")

    def name_columns(self, cells: Sequence[str]) -> None:
        if len(cells) > MAX_COLUMNS:
            raise DataError(
                f"{self.path} has more than {MAX_COLUMNS:,} columns, which is the limit. "
                "Save such data as arrays and use data=arrays."
            )
        names: dict[str, None] = {}
        for number, cell in enumerate(cells, 1):
            name = own = clean(cell) or f"column {number}"
            while name in names:
                name = self.repeated[own] = f"{name} ({number})"
            names[name] = None
        self.names = list(names)
        if later := list(self.repeated.values()):
            self.decide(f"Columns share a name. The later ones are {show_all(later)}.")

    def check_unique(self, name: str | None, known: Collection[str]) -> None:
        """Fail if a later column has the same name, unless that column is in `known`."""
        if name in self.repeated and (later := self.repeated[name]) not in known:
            fix = "Remove or rename all but one."
            if self.dialect.binding:
                fix = f"If the first is meant, set {self.adding('drop', later)}."
            self.fail("repeated_column", f"Several columns are named {show(name)}. {fix}")

    def find_header(self, rows: Sequence[Row], expected: Sequence[str]) -> tuple[int | None, int]:
        """Which row is the header, and how many of the expected names it has.

        Titles and export details above a table fill fewer cells than it does, and lack its names.
        """
        wanted, line = set(map(fold, expected)), self.dialect.header
        filled = [len(cells) - cells.count("") for _, cells in rows]
        typical = sorted(filled)[len(filled) // 2] if rows else 0
        best: tuple[int | None, int] = (None, -1)
        for place, (number, cells) in enumerate(rows):
            if line and number != line:
                continue
            numeric = sum(map(is_number, cells[:50])) * 2 > len(cells[:50])
            if numeric and best[0] is not None and filled[best[0]] >= filled[place]:
                break  # The data has begun, and a value in it may equal a name.
            found = len(wanted.intersection(map(fold, cells)))
            wide = filled[place] * 2 > typical or (found == len(wanted) and len(cells) == 1)
            if (line or wide) and found > best[1]:
                best = (place, found)
                if found == len(wanted):
                    break
        return best

    def take_header(self, rows: Sequence[Row], expected: Sequence[str]) -> int:
        """Name the columns from the first non-empty rows. Returns how many rows aren't data."""
        line = self.dialect.header
        if line == 0 and rows:
            self.name_columns([str(number + 1) for number in range(len(rows[0][1]))])
            self.headerless = True
            return 0
        place, _ = self.find_header(rows, expected)
        if place is None:
            raise DataError(f"{self.path} has no column names on {self.unit} {line or 1}.")
        self.name_columns(rows[place][1])
        if line is None:
            problem = self._header_problem(rows, place)
            self.names_look_like_data = problem is not None or len(rows) == 1
            self.header_problem = problem if self.dialect.binding else None
        if place and line is None:
            self.decide(
                f"The header is on {self.unit} {rows[place][0]}, below "
                f"{counted(place, self.unit)} of other text (data.header chooses)."
            )
        return place + 1

    def refuse_data_as_header(self) -> None:
        if self.header_problem:
            raise DataError(f"{self.path}: {self.header_problem}")

    def _header_problem(self, rows: Sequence[Row], place: int) -> str | None:
        line, cells = rows[place]
        below = [row for _, row in rows[place + 1 :]]
        above = [row for _, row in rows[:place] if len(row) == len(cells)]
        if not looks_like_data(cells, below + above[1:]):
            return None
        place_of = f"{self.unit} {line}"
        if above and not looks_like_data(above[0], [*above[1:], cells, *below]):
            return (
                f"data.target names no column, but a value on {place_of}. Choose from "
                f"{show_all(above[0], 20)}. If the header is on {place_of}, set data.header={line}."
            )
        return (
            f"data.target is on {place_of}, which looks like data: {show_all(cells)}.\nIf the file "
            "has no header, set data.header=false, and give data.target a column's number, from 1 "
            f"to {len(cells)}. If those are column names, set data.header={line}."
        )


def looks_like_data(cells: Sequence[str], others: Sequence[Sequence[str]]) -> bool:
    """Whether half of the cells are like the others of their column, and none is like a name."""
    top = [cell.strip() for cell in cells[:_SAMPLED_COLUMNS]]
    rows = [row for row in others[:_SAMPLED_ROWS] if len(row) == len(cells)]
    rows = [row for row in rows if _stripped(row) != _stripped(cells)]
    alike, numbers, dated = 0, [], 0
    for place, cell in enumerate(top):
        below = [text for row in rows if (text := row[place].strip()).lower() not in MISSING]
        if cell.lower() in MISSING or not below:
            continue
        if np.mean([looks_numeric(text) for text in below[:20]]) >= 0.8:
            if not looks_numeric(cell):
                return False
            own, *rest = map(_as_number, [cell, *below])
            least, most = np.fmin.reduce(rest), np.fmax.reduce(rest)
            alike += bool(2 * least - most - 1 <= own <= 2 * most - least + 1)
            numbers.append(own)
        elif np.mean([bool(read_date(text)) for text in below[:20]]) >= 0.8:
            if not read_date(cell):
                return False
            dated += 1
        else:
            alike += cell in below
    filled = sum(cell.lower() not in MISSING for cell in top)
    return 2 * (alike + dated) >= max(filled, 2) and not _is_series(numbers)


def is_number(cell: str) -> bool:
    return re.fullmatch(r"\s*[-+]?[\d.,]*\d([eE][-+]?\d+)?\s*", cell) is not None


def is_empty(cells: Sequence[str]) -> bool:
    return not any(map(str.strip, cells))


def filled_rows(rows: Iterable[Row], keep_gaps: bool) -> Iterator[Row]:
    """The rows that aren't empty. With `keep_gaps`, only trailing empty rows are dropped."""
    gap: list[Row] = []
    for row in rows:
        if not is_empty(row[1]):
            yield from (*gap, row)
            gap.clear()
        elif keep_gaps:
            gap.append(row)


def match_columns(source: Source, wanted: list[str], header: list[str]) -> list[str]:
    """The file's own name for each wanted column. `header` is all of the training file's."""
    own = {fold(name): name for name in source.names} | {name: name for name in source.names}
    taken = set(header) - set(wanted)
    found = {name: own.get(name) or own.get(fold(name)) for name in wanted}
    shared = Counter(found.values())
    # `a` does not stand in for `A` if the training file had both.
    unclear = taken | {match for match in shared if shared[match] > 1} | {None}
    absent = [name for name, match in found.items() if match != name and match in unclear]
    if absent and (not source.sparse or len(absent) == len(wanted)):
        near = closest(absent[0], sorted(set(source.names) - set(shared) - taken))
        hint = f"Is {show(near)} meant? Rename it." if near else f"It has {show_all(source.names)}."
        if not near and len(absent) == len(wanted) and source.names_look_like_data:
            hint += " If it has no header, add data.header=false."
        raise DataError(
            f"{source.path} lacks {show_all(absent)}, which the model was trained on. {hint}"
        )
    for own_name in found.values():
        source.check_unique(own_name, header)
    return [match or name for name, match in (found | dict.fromkeys(absent)).items()]


def name_by_position(source: Source, header: list[str], targets: list[str]) -> None:
    """Name a headerless file's columns after the training file's, with or without the targets."""
    for names in (header, [name for name in header if name not in targets]):
        if len(names) == len(source.names):
            source.names = list(names)
            return
    raise DataError(
        f"{source.path} has no header and {counted(len(source.names), 'column')}, but the "
        f"training file had {len(header)}."
    )


def _stripped(cells: Sequence[str]) -> list[str]:
    """The cells without padding, quotation marks, or a repeated header's byte-order mark."""
    return [cell.strip(' \ufeff"') for cell in cells[:_SAMPLED_COLUMNS]]


def _as_number(text: str) -> float:
    return float(np.fmax(read_number(text, ".")[0], read_number(text, ",")[0]))


def _is_series(numbers: list[float]) -> bool:
    """Whether the numbers could be column names, such as 0, 1, 2, or years or wavelengths."""
    steps = np.diff(numbers)
    if len(steps) >= 7:
        return bool((steps > 0).all() or (steps < 0).all())
    return len(steps) > 0 and bool((steps == 1).all())


def _read_ahead(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    with ThreadPoolExecutor(1) as pool:
        ahead = pool.submit(next, chunks, None)
        while (chunk := ahead.result()) is not None:
            ahead = pool.submit(next, chunks, None)
            yield chunk
