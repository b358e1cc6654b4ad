"""The files of a table: one, or the parts that a folder holds or a pattern matches."""

import hashlib
import json
import os
import re
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from runner.common import findings
from runner.common.files.paths import fixed_folder, is_pattern, matches
from runner.data.cache import digest_files
from runner.data.frames.arrow import from_numpy, from_strings
from runner.data.frames.dialect import Dialect
from runner.data.frames.names import natural, show_all
from runner.data.frames.sources.base import Chunk, NoRows, Source
from runner.errors import DataError, closest

FORMATS = "CSV, TSV, Parquet, JSON Lines or xlsx"
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


def existing_table(path: str | Path) -> Path:
    """The path of a table, once it is known that its files can be read."""
    table = Path(str(path)).expanduser()
    for file in table_files(table):
        existing_file(file)
    return table


def existing_file(path: str | Path) -> Path:
    file = Path(str(path)).expanduser()
    if file.is_dir():
        raise DataError(f"{file} is a folder. Name one file.")
    if not file.exists():
        near = closest(file.name, [each.name for each in file.parent.glob("*")], cutoff=0.75)
        hint = f" Did you mean {file.with_name(near)}?" if near else ""
        raise DataError(f"There is no file {file.absolute()}.{hint}")
    if not file.is_file():
        raise DataError(f"{file} is a pipe or a device. Save the table to a file first.")
    try:
        file.open("rb").close()
    except OSError as error:
        _unreadable(error)
    return file


def has_parts(path: Path) -> bool:
    return path.is_dir() or is_pattern(path)


def table_files(path: Path) -> list[Path]:
    """A table's files in natural order, without hidden files and markers such as `_SUCCESS`."""
    if not has_parts(path):
        return [path]
    root = fixed_folder(path)
    found = {file for match in matches(path) for file in _files_in(match, root)}
    if not found and path.is_dir():
        raise DataError(f"{path} is a folder with no table in it: no file of {FORMATS}.")
    if not found:
        raise DataError(f"There is no file that matches {path.absolute()}.")
    return sorted(found, key=lambda file: [natural(part) for part in file.parts])


def partition_of(file: Path, table: Path) -> dict[str, str]:
    """The columns that folders such as `year=2024` give to the rows of a part."""
    folders = file.relative_to(fixed_folder(table)).parts[:-1]
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
    return {unquote(key): "" if value == _NO_VALUE else unquote(value) for key, value in pairs}


def digest_table(path: Path) -> str:
    """A hash of the table's content, and of the values in its partition folders' names."""
    files = table_files(path)
    digest = digest_files(files)
    if not has_parts(path):
        return digest
    partitions = json.dumps([partition_of(file, path) for file in files])
    return hashlib.sha256((digest + partitions).encode()).hexdigest()


class Parts(Source):
    """Several files as one table, as Spark, Dask and Arrow write them.

    Rows are numbered through all the parts. An error names the part, and the line in it.
    """

    unit = "row"
    takes_skip = False

    def __init__(self, path: Path, dialect: Dialect, open_file: Callable[[Path], Source]) -> None:
        super().__init__(path, dialect)
        self._open_file, self._files = open_file, table_files(path)
        self._starts: list[int] = []
        """The first row of each run of consecutive lines."""
        self._places: list[tuple[Path, str, int]] = []
        """The file, unit and line of each of `_starts`."""
        # Files with unlike names may be unrelated tables with the same columns.
        names = [file.name for file in self._files]
        stems = {re.sub(r"[\da-f-]{16,}|\d+|\.gz$", "", name) for name in names}
        if len(stems) > 1 and path.is_dir():
            findings.decide(f"{len(names):,} files are read as one table: {show_all(names)}.")
        if (first := next(self._parts(), None)) is None:
            raise NoRows(f"{path} has no rows of data.")
        self._first, self._keys = first, list(partition_of(first.path, path))
        self.names = [*first.names, *(key for key in self._keys if key not in first.names)]
        self.delimiter, self.sparse, self.lists = first.delimiter, first.sparse, set(first.lists)
        self.headerless, self.header_problem = first.headerless, first.header_problem
        self.names_look_like_data, self.has_types = first.names_look_like_data, first.has_types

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
            part.takes_skip, part.exact = False, self.exact
            with suppress(NoRows):
                for chunk in part.chunks({own.get(name, name) for name in verbatim}):
                    rows = len(chunk.lines)
                    zeros = from_numpy(np.zeros(rows, np.int32))
                    given = {key: from_strings([v]).take(zeros) for key, v in partition.items()}
                    columns = {renamed.get(n, n): c for n, c in (given | chunk.columns).items()}
                    self.names += [name for name in columns if name not in self.names]
                    self.lists |= part.lists
                    self._record_places(part, chunk.lines, done + 1)
                    yield Chunk(columns, np.arange(done + 1, done + 1 + rows))
                    done += rows
                    part.numbers_hint = None if own else self.numbers_hint
        if not done:
            raise NoRows(f"{self.path} has column names but no rows of data.")

    def chunks(self, verbatim: Collection[str] = ()) -> Iterator[Chunk]:
        """The rows of data. Each part has checked its own for a second header and totals."""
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
        if part.header_problem:
            fix = "Every part needs the header, or none does, with data.header=false."
        raise DataError(f"{part.path} {problem}. {fix}")

    def _record_places(self, part: Source, lines: np.ndarray, first_row: int) -> None:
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


def _files_in(path: Path, root: Path) -> list[Path]:
    if any(map(_is_hidden, path.relative_to(root).parts)):
        return []
    if not path.is_dir():
        return [path]
    if any((path / log).is_dir() for log in ("_delta_log", ".hoodie")):
        raise DataError(
            f"{path} is a Delta or Hudi table, whose files also hold deleted rows. Write its "
            "current rows to another folder as Parquet."
        )
    found = []
    for folder, folders, names in os.walk(path, onerror=_unreadable, followlinks=True):
        folders[:] = [name for name in folders if not _is_hidden(name)]
        found += [Path(folder, name) for name in names if not _is_hidden(name)]
    return found


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or (name.startswith("_") and "=" not in name)


def _unreadable(error: OSError) -> None:
    raise DataError(f"{error.filename} can't be read: {error.strerror}.") from None
