"""CSV, TSV and other delimited text.

Arrow parses each block of lines in which a line is one row or empty. A block with anything else
(a line break in a cell, a ragged row) goes through `csv`, which is slower but counts lines, so
that every row can be named by its line in the file.
"""

import csv
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import IO, TYPE_CHECKING, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from runner.common.words import counted
from runner.data.frames.arrow import is_text, to_numpy
from runner.data.frames.dialect import Dialect
from runner.data.frames.names import show
from runner.data.frames.sources.base import MAX_COLUMNS, Chunk, NumbersHint, Row, Source, is_empty
from runner.data.frames.sources.text import BLOCK, TextFile, filled_lines
from runner.errors import DataError

if TYPE_CHECKING:
    from _csv import Reader

MAX_CELL = 1 << 24
_SNIFFED_LENGTH = 1 << 20
"""How many characters of a line are used to detect the delimiter."""


class Delimited(Source):
    delimiter: str

    def __init__(self, text: TextFile, dialect: Dialect, expected: Sequence[str]) -> None:
        super().__init__(text.path, dialect)
        self.text = text
        self.misses = 0
        """The number of consecutive blocks for which `numbers_hint` was wrong."""
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
        with text.open() as file:
            head = list(islice(file, self.header_search))
        declared = re.fullmatch(r'"?sep=([ -~\t])"?[,;\t]*\s*', head[0], re.I)
        if declared:
            head[0] = "\n"
        if dialect.delimiter and dialect.binding:
            self.delimiter = dialect.delimiter
        else:
            candidates = declared[1] if declared else (dialect.delimiter or "") + ",;\t|"
            starts = [line[:_SNIFFED_LENGTH] for line in head]
            scores = {mark: self._delimiter_score(starts, mark, expected) for mark in candidates}
            self.delimiter = max(scores, key=scores.__getitem__)
        rows = self._top_rows(head, self.delimiter)
        above = self.take_header(rows, expected)
        self.first_line = rows[above][0] if above < len(rows) else len(head) + 1
        line, cells = rows[above - 1] if above else (0, [])
        self.after_header = line + 1 + "".join(cells).count("\n")

    def _reader(self, lines: Iterable[str], delimiter: str, strict: bool = False) -> "Reader":
        quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if self.dialect.quoted else csv.QUOTE_NONE
        return csv.reader(
            lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=strict
        )

    def _top_rows(self, head: list[str], delimiter: str) -> list[Row]:
        reader, rows, line = self._reader(head, delimiter), [], 1
        with suppress(csv.Error):
            for cells in reader:
                if not is_empty(cells) and line not in self.dialect.skip:
                    rows.append((line, cells[: MAX_COLUMNS + 1]))
                line = reader.line_num + 1
        return rows

    def _delimiter_score(
        self, head: list[str], delimiter: str, expected: Sequence[str]
    ) -> tuple[float, ...]:
        """How well a delimiter explains the top of the file."""
        rows = self._top_rows(head, delimiter)
        place, found = self.find_header(rows, expected)
        if place is None:
            return (-1,)
        width = len(rows[place][1])
        regular = sum(len(cells) == width for _, cells in rows[place:]) / len(rows[place:])
        if self.dialect.header == 0:
            # In 1,5;2,5 either mark splits every line evenly, but only a comma is part of numbers.
            return (width > 1, regular, delimiter != ",", width)
        return (found, width > 1, regular, width)

    def read(self, verbatim: Collection[str]) -> Iterator[Chunk]:
        """All rows, except the trailing rows of bare delimiters that spreadsheets leave."""
        gap: list[Chunk] = []
        for chunk in self._blocks():
            empty = _empty_rows(chunk)
            if not self.keeps_empty:
                yield chunk.where(~empty) if empty.any() else chunk
            elif len(self.names) == 1 or not (gap or empty[-1:].any()):
                yield chunk
            elif empty.all():
                gap.append(chunk)
            else:
                is_last = np.logical_and.accumulate(empty[::-1])[::-1]
                yield from (*gap, chunk.where(~is_last))
                gap = [chunk.where(is_last)] if is_last.any() else []

    def _blocks(self) -> Iterator[Chunk]:
        size = BLOCK * min(1 + len(self.names) // 200, 8)  # A chunk has a cost for each column.
        with self.text.open() as file:
            line = self.after_header if self.keeps_empty else self.first_line
            for _ in range(line - 1):
                file.readline()
            while block := file.read(size) + file.readline():
                has_gaps = self._keeps_blank_lines and re.search(r"^[ \t]*\n", block, re.M)
                if has_gaps:
                    block += file.read()  # Blank lines are cells only if data follows them.
                if not block.lstrip("\n"):
                    line += len(block)
                elif not has_gaps and (chunk := self._read_with_arrow(block, line)):
                    line = int(chunk.lines[-1]) + len(block) - len(block.rstrip("\n"))
                    yield chunk
                else:
                    rows, line = self._read_with_csv(block, line, file)
                    yield Chunk.from_rows(self.names, rows)

    @property
    def _keeps_blank_lines(self) -> bool:
        """In a table of one column, a blank line is a blank cell."""
        return self.keeps_empty and len(self.names) == 1

    def _read_with_arrow(self, block: str, line: int) -> Chunk | None:
        quotes = self.dialect.quoted and '"' in block
        if self.delimiter == " " or (quotes and f'{self.delimiter} "' in block):
            return None
        if quotes:
            last = block[block.rstrip("\n").rfind("\n") + 1 :]
            try:
                list(self._reader([last], self.delimiter, strict=True))
            except csv.Error:  # A quoted cell may run on into the next block.
                return None
        data = block.encode()
        lines = filled_lines(data, line)
        if (hint := self.numbers_hint) and self.misses < 3:
            chunk = self._parse(data, lines, quotes, hint)
            # As numbers, a row of NA would look like an empty row.
            if chunk and not _empty_rows(chunk).any():
                self.misses = 0
                return chunk
            self.misses += 1
        return self._parse(data, lines, quotes, NumbersHint([], ".", []))

    def _parse(
        self, data: bytes, lines: np.ndarray, quotes: bool, hint: NumbersHint
    ) -> Chunk | None:
        types = dict.fromkeys(self.names, pa.string()) | dict.fromkeys(hint.names, pa.float64())
        read = arrow_csv.ReadOptions(block_size=len(data) // 2 + 4096, column_names=self.names)
        parse = arrow_csv.ParseOptions(delimiter=self.delimiter, newlines_in_values=quotes)
        parse.quote_char = '"' if quotes else False
        convert = arrow_csv.ConvertOptions(check_utf8=False, column_types=types)
        convert.null_values, convert.decimal_point = hint.missing, hint.decimal
        try:
            table = arrow_csv.read_csv(pa.BufferReader(data), read, parse, convert)
        except pa.ArrowInvalid:
            return None
        columns = dict(zip(self.names, (c.combine_chunks() for c in table.columns), strict=True))
        return Chunk(columns, lines) if len(table) == len(lines) else None

    def _read_with_csv(self, block: str, first: int, file: IO[str]) -> tuple[list[Row], int]:
        """The block's rows and the next line's number. A quoted cell may run on into the file."""
        lines = re.findall(r"[^\n]*\n|[^\n]+", block)
        end, filled = len(lines), block.rstrip().count("\n")

        def beyond() -> Iterator[str]:
            for text in iter(file.readline, ""):
                lines.append(text)
                yield text
            lines.append("")  # Only an open quotation mark asks for a line after the last.
            yield ""

        reader = self._reader(chain(lines[:], beyond()), self.delimiter)
        rows, width = [], len(self.names)
        while (start := reader.line_num) < end:
            line = first + start
            try:
                cells = next(reader)
                if reader.line_num > start + 1:  # A row of several lines must be well quoted.
                    list(self._reader(lines[start : reader.line_num], self.delimiter, strict=True))
            except csv.Error:
                raise self.error(
                    line,
                    "a quotation mark opens a cell and is not properly closed. Close it, or set "
                    "data.quoted=false if quotation marks are ordinary characters in this file.",
                ) from None
            if line in self.dialect.skip:
                continue
            if is_empty(cells):
                is_row = len(cells) > 1 or '"' in lines[start]
                if self.keeps_empty and (is_row or (self._keeps_blank_lines and start < filled)):
                    rows.append((line, [""] * width))
                continue
            if len(cells) > width and is_empty(cells[width:]) and self._all_have_extra_cells(lines):
                del cells[width:]
            elif len(cells) < width and self._unnamed_from(len(cells)):
                cells += [""] * (width - len(cells))
            if len(cells) != width:
                raise self._ragged_error(line, len(cells), lines[start])
            rows.append((line, cells))
        return rows, first + reader.line_num

    def _all_have_extra_cells(self, lines: list[str]) -> bool:
        """Whether the first rows all have extra cells. In just one row, they'd be a mistake."""
        sample = self._reader(lines[:3], self.delimiter)
        return all(len(cells) > len(self.names) for cells in sample if not is_empty(cells))

    def _unnamed_from(self, start: int) -> bool:
        return all(self.names[n] == f"column {n + 1}" for n in range(start, len(self.names)))

    def _ragged_error(self, line: int, cells: int, text: str) -> DataError:
        fix = "Put quotation marks around a cell that holds the delimiter, or add to the header"
        if cells < len(self.names):
            fix = "Add the cells that it lacks"
        return self.error(
            line,
            f"{show(text.strip())} has {counted(cells, 'cell')}, but the table has "
            f"{counted(len(self.names), 'column')} separated by {self.delimiter!r}. {fix}. "
            f"{self.skip_advice(line)}",
        )


def _empty_rows(chunk: Chunk) -> np.ndarray:
    empty = np.ones(len(chunk.lines), bool)
    for cells in chunk.columns.values():
        if is_text(cells):
            empty &= to_numpy(pc.binary_length(pc.utf8_trim_whitespace(cells))) == 0
        else:
            empty &= to_numpy(cells.is_null())
        if not empty.any():
            break
    return empty
