"""A file's columns in compact form, and their conversion to numbers, dates and strings.

Cells are never all held as strings: a column is kept as float64 while every cell is plainly a
number, and as distinct values with an index otherwise.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.data.frames import parsing
from runner.data.frames.arrow import Strings, as_text, from_strings, is_text, to_numpy
from runner.data.frames.names import show
from runner.data.frames.parsing import SPELLINGS, format_date, plain_numbers, read_date
from runner.data.frames.sources.base import Chunk, NumbersHint, Source
from runner.errors import DataError

PADDING = " \t\n\r\x0b\x0c\0\xa0\u2009\u200b\u202f\u3000\ufeff"
Column = np.ndarray | Strings


class AmbiguousDates(DataError):
    """The order of day and month is unknown. Reading another column first may settle it."""


@dataclass
class Conventions:
    """How a file writes numbers and dates, as far as the cells read so far show."""

    decimal: str | None = None
    date_order: str | None = None
    date_orders: dict[str, str] = field(default_factory=dict)
    """The order that each column has been read in, which later chunks must keep to."""
    units: dict[str, str] = field(default_factory=dict)
    largest_percents: dict[str, float] = field(default_factory=dict)
    """The largest value that each column in percent is known to have."""


@dataclass
class Frame:
    """Rows of a source, by column. `lines` has each row's number in the file."""

    source: Source
    conventions: Conventions
    columns: dict[str, Column]
    lines: np.ndarray

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def marks(self) -> str:
        """The decimal and thousands marks that the fast path may take for granted."""
        decimal, delimiter = self.conventions.decimal, self.source.delimiter
        if decimal == "," and delimiter:  # In other formats, real numbers still have points.
            return ",."
        return ".," if decimal == "." else "" if delimiter == ";" else "."

    def where(self, keep: np.ndarray) -> Frame:
        """Selects rows. To save memory, this frame's columns are replaced: don't use it again."""
        for name, column in self.columns.items():
            self.columns[name] = column[keep]
        return replace(self, lines=self.lines[keep])

    def error(self, row: int, problem: str) -> DataError:
        return self.source.error(int(self.lines[row]), problem)

    def skip_advice(self, row: int) -> str:
        """How to leave a row out, if it is where units, notes and totals tend to be."""
        return self.source.skip_advice(int(self.lines[row])) if row in (0, len(self) - 1) else ""

    def strings(self, name: str) -> Strings:
        column = self.columns[name]
        assert isinstance(column, Strings), f"{name} was not collected verbatim"
        return column

    def numbers(self, name: str, fix: str = "") -> np.ndarray:
        """The column as float64, with NaN for no value. `fix` is advice for any error."""
        values, bad = self.try_numbers(name)
        if bad.any():
            unit = self.conventions.units.get(name)
            wanted = f"a number in {unit}" if unit else "a finite number"
            raise self.bad_cell(name, bad, wanted, fix)
        return values

    def try_numbers(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The values, and which rows hold something else than a number."""
        column = self.columns[name]
        if isinstance(column, np.ndarray):
            return column, np.zeros(len(column), bool)
        column = column.compact()
        missing = self.source.dialect.missing
        if (values := plain_numbers(column.values, self.marks, missing)) is not None:
            self.check_percents(name, values)
            return values[column.codes], np.zeros(len(column), bool)
        texts = column.values.to_pylist()
        decimal = self._decimal(name, column, texts)
        read = [parsing.read_number(text, decimal) for text in texts]
        values = np.array([value for value, _ in read])
        if units := Counter(unit for _, unit in read if unit):
            usual = self.conventions.units.setdefault(name, units.most_common(1)[0][0])
            values[[unit not in ("", usual) for _, unit in read]] = np.nan
        bad = np.isnan(values) & ~_are_missing(texts)
        values[np.isin(values, parsing.missing_codes(missing))] = np.nan
        if "%" in units:
            largest, marked = self.conventions.largest_percents, [unit == "%" for _, unit in read]
            largest[name] = np.fmax.reduce(np.abs(values[marked]), initial=largest.get(name, 0))
        self.check_percents(name, values[[not unit for _, unit in read]])
        return values[column.codes], bad[column.codes]

    def check_percents(self, name: str, bare: np.ndarray) -> None:
        """Fail if `bare`, the cells without a % sign, look like percents, as 15 for 15% does."""
        most = max(1, 2 * self.conventions.largest_percents.get(name, 0))
        if self.conventions.units.get(name) == "%" and (np.abs(bare) > most).any():
            self.source.fail(
                "percent_sign",
                f"Column {show(name)} is in percent, but some cells have no % sign, and a bare 15 "
                "means 1500%. Add the sign, or write shares such as 0.15.",
            )

    def _decimal(self, name: str, column: Strings, texts: list[str]) -> str:
        dialect = self.source.dialect
        if dialect.decimal and dialect.binding:
            return dialect.decimal
        votes, ambiguous = parsing.decimal_votes(texts)
        if any(votes.values()):
            return "," if votes[","] > votes["."] else "."
        if ambiguous is None or ("," not in ambiguous and self.marks[:1] == "."):
            return "."
        if known := self.conventions.decimal or dialect.decimal:
            return known
        whole = ambiguous.replace(",", "").replace(".", "")
        raise self.error(
            int(np.argmax(column.codes == texts.index(ambiguous))),
            f"{show(ambiguous)} in column {show(name)} could be {whole} or a number with "
            "three decimals. Name the decimal mark: data.decimal=point or data.decimal=comma.",
        )

    def dates(self, name: str, fix: str = "") -> np.ndarray:
        """The column in seconds since 1970, with NaN for no value."""
        column = self.strings(name).compact()
        if (values := parsing.iso_dates(column.values)) is not None:
            return values[column.codes]
        texts = column.values.to_pylist()
        order = self._date_order(name, column, texts)
        values = np.empty(len(texts))
        for place, text in enumerate(texts):
            reading = read_date(text)
            seconds = reading.get("", reading.get(order))
            values[place] = parsing.numbered_date(text) if seconds is None else seconds
        if (bad := np.isnan(values) & ~_are_missing(texts)).any():
            wanted = f"a date in the order {order}" if order else "a date"
            raise self.bad_cell(name, bad[column.codes], wanted, fix)
        return values[column.codes]

    def _date_order(self, name: str, column: Strings, texts: list[str]) -> str:
        dialect = self.source.dialect
        if dialect.date_order and dialect.binding:
            return dialect.date_order
        if name in self.conventions.date_orders:
            return self.conventions.date_orders[name]
        # Parse each day once: the time of day says nothing about the order.
        days = {text.partition(" ")[0] if ":" in text else text: text for text in texts}
        readings = {text: r for text in days.values() if (r := read_date(text)) and "" not in r}
        votes = Counter(order for reading in readings.values() for order in reading)
        orders = [order for order in votes if votes[order] == max(votes.values())]
        known = self.conventions.date_order or dialect.date_order
        if known in orders:
            orders = [known]
        if len(orders) > 1 and not any("-" in text[:3] for text in readings):
            orders = [order for order in orders if order != "ymd"]  # 24/01/31 is rarely meant.
        if len(orders) == 1:
            self.conventions.date_order = self.conventions.date_orders[name] = orders[0]
        for text, reading in readings.items():
            meanings = {order: format_date(reading[order]) for order in orders if order in reading}
            if len(set(meanings.values())) > 1:
                choices = " or ".join(f"{day} (data.date_order={o})" for o, day in meanings.items())
                problem = f"{show(text)} in column {show(name)} could be {choices}. Set one."
                row = int(np.argmax(column.codes == texts.index(text)))
                raise AmbiguousDates(self.error(row, problem))
        return orders[0] if orders else ""

    def bad_cell(self, name: str, bad: np.ndarray, wanted: str, fix: str) -> DataError:
        row = int(np.argmax(bad))
        text = self.strings(name).at(row)
        others = f" (the first of {bad.sum():,} such cells)" if bad.sum() > 1 else ""
        absent = self.source.adding("missing", text)
        advice = [f"Correct it, or set {absent} if it means no value.", fix, self.skip_advice(row)]
        problem = f"{show(text)} in column {show(name)} is not {wanted}{others}."
        return self.error(row, f"{problem}\n{' '.join(filter(None, advice))}")


def read_frame(source: Source, verbatim: Collection[str], ignore: Collection[str]) -> Frame:
    """All rows. The `verbatim` columns stay strings even if they hold numbers."""
    chunks = source.chunks(verbatim)
    first = next(chunks)
    conventions = _conventions(source, first)
    names = [name for name in source.names if name not in ignore]
    codes = {name for name in names if _has_leading_zeros(first[name])}
    frame = _collect(source, conventions, chain([first], chunks), names, {*verbatim, *codes})
    # Read again the columns that stopped being plain numbers, and JSON keys that appeared late.
    if again := [n for n in source.names if n not in ignore and n not in frame.columns]:
        frame.columns |= _collect(source, conventions, source.chunks(again), again, again).columns
    return frame


def read_strings(source: Source, names: Collection[str]) -> Frame:
    """All rows of just these columns, as strings."""
    return read_frame(source, names, set(source.names) - set(names))


def stream_frames(
    source: Source, names: Collection[str], verbatim: Collection[str], units: Mapping[str, str]
) -> Iterator[Frame]:
    """A frame for each chunk, with the columns in `names`. `units` are known from training."""
    conventions = None
    for chunk in source.chunks(verbatim):
        conventions = conventions or _conventions(source, chunk)
        conventions.units.update(units)
        yield _collect(source, conventions, [chunk], names, verbatim)


def _conventions(source: Source, first: Chunk) -> Conventions:
    given = source.dialect.decimal if source.dialect.binding else None
    return Conventions(given or parsing.file_decimal(first.columns.values()))


def _has_leading_zeros(cells: pa.Array) -> bool:
    """Whether cells have leading zeros, as postcodes do, which reading as numbers would lose."""
    return is_text(cells) and pc.match_substring_regex(cells[:2000], r"^\s*0\d+\s*$").true_count > 0


def _collect(
    source: Source,
    conventions: Conventions,
    chunks: Iterable[Chunk],
    names: Collection[str],
    verbatim: Collection[str],
) -> Frame:
    frame = Frame(source, conventions, {}, np.empty(0))
    missing = source.dialect.missing
    # A bytearray grows in place, where joining chunks would need the memory twice.
    floats = {name: bytearray() for name in names if name not in verbatim}
    texts = {name: _StringsBuilder() for name in names if name in verbatim}
    lines = bytearray()
    for chunk in chunks:
        for name in list(floats):
            if (values := plain_numbers(chunk[name], frame.marks, missing)) is not None:
                floats[name] += values.data
                continue
            del floats[name]
            if not lines:
                texts[name] = _StringsBuilder()
        for name, column in texts.items():
            column.add(chunk[name])
        if floats and frame.marks:
            source.numbers_hint = NumbersHint(list(floats), frame.marks[0], [*SPELLINGS, *missing])
        lines += chunk.lines.astype(np.int64).data
    columns: dict[str, Column] = {name: np.frombuffer(data) for name, data in floats.items()}
    while texts:
        name, column = texts.popitem()
        columns[name] = column.finish(missing, source.has_types and name in source.exact)
    frame.columns, frame.lines = columns, np.frombuffer(lines, np.int64)
    return frame


class _StringsBuilder:
    """Gathers a column's chunks as `Strings`."""

    def __init__(self) -> None:
        self.values: list[pa.Array] = []
        self.codes = bytearray()
        self.count = 0

    def add(self, cells: pa.Array) -> None:
        encoded = as_text(cells).dictionary_encode()
        self.codes += (to_numpy(encoded.indices) + np.int32(self.count)).data
        self.values.append(encoded.dictionary.cast(pa.large_string()))
        self.count += len(encoded.dictionary)

    def finish(self, missing: list[str], exact: bool) -> Strings:
        values = pa.concat_arrays(self.values)
        self.values.clear()
        written, values = values if exact else None, pc.utf8_trim(values, PADDING)
        if pc.string_is_ascii(values).false_count:
            values = pc.utf8_normalize(values, "NFC")
        if missing:
            absent = pc.is_in(values, value_set=from_strings(missing))
            values = pc.if_else(absent, from_strings([""]).cast(values.type)[0], values)
        if written is not None:
            values = pc.if_else(pc.binary_length(values).cast(pa.bool_()), written, values)
        return Strings.of(values, np.frombuffer(self.codes, np.int32))


def _are_missing(texts: list[str]) -> np.ndarray:
    return np.array([text.lower() in parsing.MISSING for text in texts], bool)
