"""Metrics, settings and tables as CSV files in the run's folder."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from runner.common.files import replacing
from runner.common.spreadsheet import cell
from runner.common.trees import flatten
from runner.hooks.loggers.base import Artefact, Row, Tracker, as_table


class CSV(Tracker):
    """`file` has a line for each row of metrics.jsonl. The other files go into csv/ beside it."""

    title = "The CSV logger"

    def __init__(self, file: str = "metrics.csv") -> None:
        super().__init__()
        self.file = file

    def open(self) -> int:
        """The file is written afresh, so it never keeps a row that a resume has taken back."""
        self._path = self.run.folder / Path(self.file).expanduser()
        self._columns = {"step": None, "epoch": None}
        _write(self._path, [list(self._columns)])
        self._write_table(
            "config", ["key", "value"], flatten(self.run.config, keep_empty=False).items()
        )
        return 0

    def send_rows(self, rows: list[Row]) -> None:
        columns = self._columns | {name: None for row in rows for name in row}
        if len(columns) > len(self._columns):
            self._widen(list(columns))
            self._columns = columns
        with self._path.open("a", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([cell(row.get(name)) for name in columns] for row in rows)

    def _widen(self, columns: list[str]) -> None:
        with (
            replacing(self._path, durable=False) as partial,
            partial.open("w", newline="", encoding="utf-8") as new,
            self._path.open(newline="", encoding="utf-8") as old,
        ):
            lines, writer = csv.reader(old), csv.writer(new)
            next(lines, None)
            writer.writerow(map(cell, columns))
            writer.writerows(line + [""] * (len(columns) - len(line)) for line in lines)

    def send_artefact(self, name: str, artefact: Artefact, step: int) -> None:
        if table := as_table(artefact):
            self._write_table(name, *table)

    def _write_table(self, name: str, columns: list[str], rows: Iterable[Iterable[Any]]) -> None:
        stem = re.sub(r"[^\w-]+", "_", name)
        _write(self._path.parent / "csv" / f"{stem}.csv", [columns, *rows])


def _write(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        replacing(path, durable=False) as partial,
        partial.open("w", newline="", encoding="utf-8") as file,
    ):
        csv.writer(file).writerows(map(cell, row) for row in rows)
