"""Predictions as CSV, JSON Lines or Parquet, a block of rows at a time."""

import json
import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
import pyarrow as pa

from runner.common.files import strict
from runner.common.spreadsheet import escape_formula
from runner.data.table.arrow import blank_to_null, from_numpy, from_strings
from runner.errors import UserError
from runner.tasks.decoders import Column, Columns

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetWriter


class Writer(ABC):
    def __init__(self, path: Path) -> None:
        self.file = path.open("wb")

    @abstractmethod
    def write(self, columns: Columns) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.file.close()


class Csv(Writer):
    delimiter = ","

    def write(self, columns: Columns) -> None:
        from pyarrow import csv

        arrays = list(map(_csv_array, columns.values()))
        table = pa.Table.from_arrays(arrays, names=[escape_formula(name) for name in columns])
        options = csv.WriteOptions(include_header=not self.file.tell(), delimiter=self.delimiter)
        csv.write_csv(table, self.file, options)


class Tsv(Csv):
    delimiter = "\t"


class JsonLines(Writer):
    def write(self, columns: Columns) -> None:
        encode = json.JSONEncoder(ensure_ascii=False).encode
        plain = [_plain(cells) for cells in columns.values()]
        rows = (encode(dict(zip(columns, row, strict=True))) for row in zip(*plain, strict=True))
        text = "\n".join(rows) + "\n"
        # Valid in JSON as they are, but some readers would take them for the end of the line.
        text = re.sub("[\x85\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", text)
        self.file.write(text.encode(errors="replace"))


class Parquet(Writer):
    _writer: "ParquetWriter | None" = None

    def write(self, columns: Columns) -> None:
        from pyarrow import parquet

        arrays = [
            _floats(cells) if isinstance(cells, np.ndarray) else _typed(cells)
            for cells in columns.values()
        ]
        table = pa.Table.from_arrays(arrays, names=list(columns))
        if self._writer is None:
            self._writer = parquet.ParquetWriter(self.file, table.schema)
        self._writer.write_table(table.cast(self._writer.schema))

    def __exit__(self, *_: object) -> None:
        try:
            if self._writer is not None:
                self._writer.close()
        finally:
            self.file.close()


_WRITERS: dict[str, type[Writer]] = {".csv": Csv, ".tsv": Tsv, ".parquet": Parquet, ".pq": Parquet}
_WRITERS |= {".jsonl": JsonLines, ".ndjson": JsonLines}


def writer_for(path: Path) -> type[Writer]:
    if path.suffix.lower() not in _WRITERS:
        raise UserError(
            f"The format can't be told from the name {path.name}. "
            "End it in .csv, .tsv, .jsonl or .parquet."
        )
    return _WRITERS[path.suffix.lower()]


def _floats(cells: np.ndarray) -> pa.Array:
    undefined = from_numpy((~np.isfinite(cells)).view(np.uint8)).cast(pa.bool_())
    return blank_to_null(from_numpy(cells), undefined)


def _csv_array(cells: Column) -> pa.Array:
    if isinstance(cells, np.ndarray):
        return _floats(cells)
    if set(map(type, cells)) == {int}:
        return from_numpy(np.array(cells, np.int64))
    return from_strings(
        [escape_formula(cell if type(cell) is str else _text(cell)) for cell in cells]
    )


def _text(cell: object) -> str:
    return "" if cell is None else json.dumps(strict(cell), ensure_ascii=False, default=str)


def _plain(cells: Column) -> list[object]:
    if isinstance(cells, np.ndarray):
        # By way of text, or the float32 0.1 would be written as 0.10000000149011612.
        return _floats(cells).cast(pa.string()).cast(pa.float64()).to_pylist()
    return list(map(strict, cells)) if isinstance(cells[0], list) else cells


def _typed(cells: list[object]) -> pa.Array:
    kinds = set(map(type, cells))
    if kinds == {int}:
        return from_numpy(np.array(cells, np.int64))
    if kinds == {str}:
        return from_strings(list(map(str, cells)))
    array = pa.array(cells)
    # The first block settles the file's types, also if it has no label to tell them from.
    unknown = {pa.null(): pa.string(), pa.list_(pa.null()): pa.list_(pa.string())}
    return array.cast(unknown.get(array.type, array.type))
