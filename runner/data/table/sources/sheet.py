"""Spreadsheets: xlsx, and also xls, xlsb and ods."""

from __future__ import annotations

import datetime
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from runner.data.table.names import fold, show, show_all
from runner.data.table.options import Dialect
from runner.data.table.sources.base import HEADER_SEARCH, Chunk, Row, Source, find_header, is_empty
from runner.errors import DataError, did_you_mean

if TYPE_CHECKING:
    from python_calamine import CalamineSheet, CalamineWorkbook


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
        self.above = self.take_header(self._top(self.sheet), expected)

    def _choose(self, book: CalamineWorkbook, expected: Sequence[str]) -> CalamineSheet:
        """The sheet that was asked for, or else the first with the most expected columns."""
        names, asked = book.sheet_names, self.dialect.sheet
        if asked is not None:
            numbered = {str(number): name for number, name in enumerate(names, 1)}
            if name := (numbered | {fold(name): name for name in names}).get(fold(asked)):
                names = [name]
            elif self.dialect.binding:
                raise DataError(
                    f"{self.path} has no sheet {show(asked)} (data.sheet). "
                    f"{did_you_mean(asked, names)}"
                )
        best, most = None, -1
        rivals: list[str] = []
        for name in names:
            sheet = book.get_sheet_by_name(name)
            if not (top := self._top(sheet)):
                continue
            found = max(0, find_header(top, expected, self.dialect.header)[1])
            if found > most:
                best, most, rivals = sheet, found, []
            elif found == most:
                rivals.append(name)
        if best is None:
            raise DataError(f"{self.path} has no cells in {show_all(names)}.")
        if rivals:
            self.notes.append(
                f"Only the sheet {show(best.name)} is read, not {show_all(rivals)}. "
                "data.sheet chooses one."
            )
        return best

    def _top(self, sheet: CalamineSheet) -> list[Row]:
        return list(islice(self._rows(sheet), HEADER_SEARCH + (self.dialect.header or 0)))

    def _rows(self, sheet: CalamineSheet) -> Iterator[Row]:
        if sheet.start is None:
            return
        for number, values in enumerate(sheet.iter_rows(), 1):
            cells = [_as_text(value) for value in values]
            if not is_empty(cells) and number not in self.dialect.skip:
                yield number, cells

    def read(self, verbatim: Collection[str]) -> Iterator[Chunk]:
        rows = islice(self._rows(self.sheet), self.above, None)
        while some := list(islice(rows, max(100, 500_000 // len(self.names)))):
            yield Chunk.from_rows(self.names, some)


def _as_text(value: object) -> str:
    """A cell as the sheet would show it without formatting."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)
