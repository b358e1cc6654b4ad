"""Metrics, settings and tables as CSV files in the run's folder."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from runner.common.artefacts import Artefact
from runner.common.files.atomic import replacing
from runner.common.files.spreadsheet import cell
from runner.hooks.loggers.base import Row, TrackedRun, Tracker, as_table


class CSV(Tracker):
    """Writes the metrics to one file, and the config and the tables into csv/ beside it.

    Args:
        file: Gets a line for each row of metrics.jsonl. A relative path is in the run's folder.
    """

    title = "The CSV logger"

    def __init__(self, file: str = "metrics.csv") -> None:
        super().__init__(rows=True)  # By default its files are in the run's folder.
        self.file = file
        self._path = Path(file)
        self._columns: list[str] = []

    def open(self, run: TrackedRun) -> int:
        """The file is written afresh, so it never keeps a row that a resume has taken back."""
        self._path, self._columns = run.folder / Path(self.file).expanduser(), ["step", "epoch"]
        _write(self._path, [self._columns])
        with self.attempt("artefacts", "the config"):
            self._write_table("config", ["key", "value"], run.settings.items())
        return 0

    def send_rows(self, rows: list[Row]) -> None:
        columns = list(dict.fromkeys([*self._columns, *(name for _, row in rows for name in row)]))
        if added := [""] * (len(columns) - len(self._columns)):
            _write(self._path, chain([map(cell, columns)], _padded_lines(self._path, added)))
            self._columns = columns
        with self._path.open("a", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([cell(row.get(name)) for name in columns] for _, row in rows)

    def send_artefact(self, name: str, artefact: Artefact, step: int) -> None:
        if table := as_table(artefact):
            self._write_table(name, *table)

    def _write_table(self, name: str, columns: list[str], rows: Iterable[Iterable[object]]) -> None:
        path = self._path.parent / "csv" / (re.sub(r"[^\w-]+", "_", name) + ".csv")
        _write(path, (map(cell, row) for row in (columns, *rows)))


def _padded_lines(path: Path, padding: list[str]) -> Iterator[list[str]]:
    with path.open(newline="", encoding="utf-8") as file:
        yield from (line + padding for line in islice(csv.reader(file), 1, None))


def _write(path: Path, rows: Iterable[Iterable[object]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        replacing(path, durable=False) as partial,
        partial.open("w", newline="", encoding="utf-8") as file,
    ):
        csv.writer(file).writerows(rows)
