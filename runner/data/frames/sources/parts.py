"""Several files as one table, as Spark, Dask and Arrow write them."""

import re
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from runner.common import findings
from runner.data.frames.arrow import from_numpy, from_strings
from runner.data.frames.dialect import Dialect
from runner.data.frames.names import show_all
from runner.data.frames.sources.base import Chunk, NoRows, Source
from runner.data.frames.sources.files import partition_of, table_files
from runner.errors import DataError


class Parts(Source):
    """Rows are counted through all the parts. An error names the part, and the line in it."""

    unit = "row"

    def __init__(self, path: Path, dialect: Dialect, open_file: Callable[[Path], Source]) -> None:
        super().__init__(path, dialect)
        self._open_file, self._files = open_file, table_files(path)
        self._starts: list[int] = []
        """The rows from which lines are consecutive."""
        self._places: list[tuple[Path, str, int]] = []
        """The file, unit and line of each of those."""
        self._report_names()
        if (first := next(self._parts(), None)) is None:
            raise NoRows(f"{path} has no rows of data.")
        self._first, self._keys = first, list(partition_of(first.path, path))
        self.names = [*first.names, *(key for key in self._keys if key not in first.names)]
        self.delimiter, self.sparse, self.lists = first.delimiter, first.sparse, set(first.lists)
        self.headerless, self.header_doubt = first.headerless, first.header_doubt
        self.names_look_like_data = first.names_look_like_data

    def _report_names(self) -> None:
        """A folder may as well hold tables that only happen to have the same columns."""
        names = [file.name for file in self._files]
        stems = {re.sub(r"[\da-f-]{16,}|\d+|\.gz$", "", name) for name in names}
        if len(stems) > 1 and self.path.is_dir():
            findings.decide(f"{len(names):,} files are read as one table: {show_all(names)}.")

    def _parts(self) -> Iterator[Source]:
        for file in self._files:
            with suppress(NoRows):  # A worker that had no rows still writes its part.
                yield self._open_file(file)

    def read(self, verbatim: Collection[str]) -> Iterator[Chunk]:
        done = 0
        for part in self._parts():
            partition = partition_of(part.path, self.path)
            self._check_columns(part, partition)
            # Without a header, a caller may have renamed the columns.
            own = dict(zip(self.names, [*part.names, *partition], strict=False))
            own = own if self.headerless else {}
            renamed = {theirs: ours for ours, theirs in own.items()}
            part.is_part = True
            with suppress(NoRows):
                for chunk in part.chunks({own.get(name, name) for name in verbatim}):
                    rows = len(chunk.lines)
                    zeros = from_numpy(np.zeros(rows, np.int32))
                    given = {key: from_strings([v]).take(zeros) for key, v in partition.items()}
                    columns = {renamed.get(n, n): c for n, c in (given | chunk.columns).items()}
                    self.names += [name for name in columns if name not in self.names]
                    self.lists |= part.lists
                    self._remember(part, chunk.lines, done + 1)
                    yield Chunk(columns, np.arange(done + 1, done + 1 + rows))
                    done += rows
                    part.numbers_hint = None if own else self.numbers_hint
        if not done:
            raise NoRows(f"{self.path} has column names but no rows of data.")

    def chunks(self, verbatim: Collection[str] = ()) -> Iterator[Chunk]:
        """Each part checks its own rows."""
        self.numbers_hint = None
        return self.read(verbatim)

    def _check_columns(self, part: Source, partition: dict[str, str]) -> None:
        first = self._first
        fix = "Choose the parts with a pattern, such as 'part-*'."
        if type(part) is not type(first) or part.delimiter != first.delimiter:
            raise DataError(f"{part.path} is not written as {first.path} is. {fix}")
        ours, theirs = [*first.names, *self._keys], [*part.names, *partition]
        if self.sparse:
            ours, theirs = self._keys, list(partition)
        if lacking := [name for name in ours if name not in theirs]:
            problem = f"lacks {show_all(lacking)}, which {first.path} has"
        elif extra := [name for name in theirs if name not in ours]:
            problem = f"has {show_all(extra)}, which {first.path} lacks"
        else:
            return
        if part.header_doubt:
            fix = "Every part needs the header, or none does, with data.header=false."
        raise DataError(f"{part.path} {problem}. {fix}")

    def _remember(self, part: Source, lines: np.ndarray, first_row: int) -> None:
        for start in np.flatnonzero(np.diff(lines, prepend=-1) != 1).tolist():
            if not self._starts or first_row + start > self._starts[-1]:  # Not on a second pass.
                self._starts.append(first_row + start)
                self._places.append((part.path, part.unit, int(lines[start])))

    def place(self, line: int) -> str:
        run = bisect_right(self._starts, line) - 1
        file, unit, first = self._places[run]
        return f"{file}, {unit} {first + line - self._starts[run]}"

    def error(self, line: int, problem: str) -> DataError:
        return DataError(f"{self.place(line)}: {problem.rstrip()}")

    def skip_advice(self, line: int) -> str:
        return "Delete the row if it is not data."
