"""Spreadsheets: xlsx, and also xls, xlsb and ods."""

from __future__ import annotations

import datetime
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cache, reduce
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING
from xml.etree import ElementTree

from runner.data.frames.dialect import Dialect
from runner.data.frames.names import fold, override, show, show_all
from runner.data.frames.sources.base import Chunk, Row, Source, filled_rows
from runner.errors import DataError, did_you_mean

if TYPE_CHECKING:
    from python_calamine import CalamineSheet, CalamineWorkbook

_MOST_EMPTY_CELLS = 4_000_000
_SPAN = re.compile(rb'<(?:\w+:)?dimension ref="\w+:([A-Z]+)(\d+)"')
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c\b[^>]*? r="([A-Z]+)(\d+)"[^>]*(?<!/)>(?!</)')


class Sheet(Source):
    unit = "row"

    def __init__(self, path: Path, dialect: Dialect, expected: Sequence[str]) -> None:
        from python_calamine import CalamineError, CalamineWorkbook

        super().__init__(path, dialect)
        try:
            with path.open("rb") as file:
                book = CalamineWorkbook.from_filelike(file)
            self.sheet = self._choose(book, expected)
        except CalamineError as error:
            raise DataError(
                f"{path} can't be read as a spreadsheet ({error}). If it is a zip archive, unpack "
                "it. If it has a password, save a copy without one."
            ) from None
        above = self.take_header(top := self._top_rows(self.sheet), expected)
        self.header_row = top[above - 1][0] if above else top[0][0] - 1

    def _choose(self, book: CalamineWorkbook, expected: Sequence[str]) -> CalamineSheet:
        """The sheet that was asked for, or else the first with the most expected columns."""
        names, asked = book.sheet_names, self.dialect.sheet
        if asked is not None:
            numbered = {str(number): name for number, name in enumerate(names, 1)}
            if name := (numbered | {fold(name): name for name in names}).get(fold(asked)):
                names = [name]
            elif self.dialect.binding:
                hint = did_you_mean(asked, names)
                raise DataError(f"{self.path} has no sheet {show(asked)} (data.sheet). {hint}")
        found: list[tuple[int, set[str], CalamineSheet]] = []
        for name in names:
            _refuse_far_cell(self.path, name)
            sheet = book.get_sheet_by_name(name)
            if top := self._top_rows(sheet):
                place, count = self.find_header(top, expected)
                found.append((max(0, count), set(map(fold, top[place or 0][1])) - {""}, sheet))
        if not found:
            raise DataError(f"{self.path} has no cells in {show_all(names)}.")
        most, header, best = max(found, key=lambda each: each[0])
        # A small sheet that names the target may be just a summary or a list of the columns.
        rivals = []
        for count, own, sheet in found:
            is_tied = sheet is not best and count == most and (count or self.dialect.header == 0)
            is_large = sheet.width >= best.width or sheet.height > best.height
            if is_tied and (is_large or 2 * len(own & header) > len(header)):
                rivals.append(sheet.name)
        if rivals:
            self.fail(
                "other_sheets",
                f"The sheets {show_all([best.name, *rivals])} could each be the table. Choose one, "
                f"as in {override('sheet', best.name)}, or join them.",
            )
        elif len(found) > 1:
            self.decide(f"The sheet {show(best.name)} is read (data.sheet chooses).")
        return best

    def _top_rows(self, sheet: CalamineSheet) -> list[Row]:
        rows = filled_rows(self._rows(sheet), keep_gaps=False)
        return list(islice(rows, self.header_search))

    def _rows(self, sheet: CalamineSheet) -> Iterator[Row]:
        if sheet.start is None:
            return
        for number, values in enumerate(sheet.iter_rows(), 1):
            if number not in self.dialect.skip:
                yield number, [_as_text(value) for value in values]

    def read(self, verbatim: Collection[str]) -> Iterator[Chunk]:
        below = (row for row in self._rows(self.sheet) if row[0] > self.header_row)
        rows = filled_rows(below, self.keeps_empty)
        while some := list(islice(rows, max(100, 500_000 // len(self.names)))):
            yield Chunk.from_rows(self.names, some)


def _refuse_far_cell(path: Path, name: str) -> None:
    """Refuse a stray, distant cell: a sheet loads as one rectangle, which could fill memory."""
    cells = right = lowest = 0
    # Other formats and damaged files are left to calamine.
    with (
        suppress(zipfile.BadZipFile, zlib.error, KeyError, ElementTree.ParseError),
        zipfile.ZipFile(path) as book,
    ):
        sheets = ElementTree.fromstring(book.read("xl/workbook.xml")).iterfind(".//{*}sheet")
        links = ElementTree.fromstring(book.read("xl/_rels/workbook.xml.rels"))
        ids = {each.get("name"): v for each in sheets for k, v in each.items() if k.endswith("}id")}
        target = {each.get("Id"): each.attrib["Target"] for each in links}[ids[name]]
        part = book.getinfo(target[1:] if target.startswith("/") else f"xl/{target}")
        with book.open(part) as file:
            span = _SPAN.search(block := file.read(1 << 22))
            harmless = max(_MOST_EMPTY_CELLS, part.file_size / 10)
            if span and _column_number(span[1]) * int(span[2]) <= harmless:
                return
            while block:
                for letters, row in _FILLED_CELL.findall(block):
                    right, lowest = max(right, _column_number(letters)), max(lowest, int(row))
                    cells += 1
                block = file.read(1 << 22)
    if right * lowest > max(_MOST_EMPTY_CELLS, 50 * cells):
        raise DataError(
            f"{path}: the sheet {show(name)} has only {cells:,} filled cells, but they reach row "
            f"{lowest:,} and column {right:,}. Delete those that lie outside the table, or "
            "choose another sheet with data.sheet."
        )


@cache
def _column_number(letters: bytes) -> int:
    return reduce(lambda number, letter: 26 * number + letter - ord("A") + 1, letters, 0)


def _as_text(value: object) -> str:
    """A cell as the sheet would show it without formatting."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)
