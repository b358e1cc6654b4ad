"""Parquet files, and Arrow tables in memory. Structs give columns such as `user.age`."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from runner.data.frames.arrow import from_strings
from runner.data.frames.dialect import Dialect
from runner.data.frames.sources.base import Chunk, Source
from runner.errors import DataError


class Parquet(Source):
    unit = "row"
    has_types = True

    def __init__(self, path: Path, dialect: Dialect) -> None:
        super().__init__(path, dialect)
        with self._open() as file:
            table = _flattened(pa.Table.from_batches([], file.schema_arrow))
        _take_schema(self, table.schema)

    @contextmanager
    def _open(self) -> Iterator["pa.parquet.ParquetFile"]:
        from pyarrow.parquet import ParquetFile

        try:
            with ParquetFile(self.path, buffer_size=1 << 18, pre_buffer=False) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"{self.path} can't be read as Parquet: {error}") from None

    def read(self, verbatim: Collection[str]) -> Iterator[Chunk]:
        row = 1
        rows = max(1000, 1_000_000 // max(1, len(self.names)))
        with self._open() as file:
            for batch in file.iter_batches(rows, use_threads=False):
                columns = _flattened(pa.Table.from_batches([batch])).columns
                cells = [
                    _numbers_or_text(column.combine_chunks(), name in self.exact)
                    for name, column in zip(self.names, columns, strict=True)
                ]
                lines = np.arange(row, row + len(batch))
                yield Chunk(dict(zip(self.names, cells, strict=True)), lines)
                row += len(batch)


class InMemory(Source):
    """An Arrow table, read as a Parquet file of it would be."""

    unit = "row"
    reads_ahead = False

    def __init__(self, table: pa.Table, dialect: Dialect, with_nan: Collection[str] = ()) -> None:
        super().__init__(Path("The input"), dialect)
        self.table = _flattened(table)
        _take_schema(self, self.table.schema)
        names = zip(self.names, self.table.column_names, strict=True)
        self.with_nan = {name for name, given in names if given in with_nan}

    def read(self, verbatim: Collection[str]) -> Iterator[Chunk]:
        row = 1
        for batch in self.table.to_batches(max(1000, 1_000_000 // len(self.names))):
            cells = dict(zip(self.names, map(_numbers_or_text, batch.columns), strict=True))
            yield Chunk(cells, np.arange(row, row + len(batch)))
            row += len(batch)


def _take_schema(source: Source, schema: pa.Schema) -> None:
    source.name_columns(schema.names)
    types = zip(source.names, schema.types, strict=True)
    source.lists = {name for name, kind in types if pa.types.is_nested(kind)}


def _flattened(table: pa.Table) -> pa.Table:
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def _numbers_or_text(cells: pa.Array, exact: bool = False) -> pa.Array:
    if exact and pa.types.is_nested(cells.type):
        return from_strings(list(map(_as_text, _as_written(cells))))
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if pa.types.is_integer(cells.type) or cells.type in (pa.float32(), pa.float64()):
        return cells
    if pa.types.is_timestamp(cells.type):
        cells = cells.cast(pa.timestamp("us"), safe=False)  # In UTC, if it has a zone.
    try:
        return cells.cast(pa.string())
    except pa.ArrowException:
        return from_strings([_as_text(value) for value in cells.to_pylist()])


def _as_written(cells: pa.Array) -> list[object]:
    """Nested values, without what Arrow changes to give them all one type.

    A struct gets the keys of all the others, as nulls, and 3 becomes 3.0 beside 1.5.
    """
    kind = cells.type
    if pa.types.is_struct(kind):
        fields = [(kind[n].name, _as_written(own)) for n, own in enumerate(cells.flatten())]
        return [
            {key: own[row] for key, own in fields if own[row] is not None} if is_valid else None
            for row, is_valid in enumerate(cells.is_valid().to_pylist())
        ]
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        items, lengths = iter(_as_written(cells.flatten())), cells.value_lengths().to_pylist()
        return [None if length is None else list(islice(items, length)) for length in lengths]
    values = cells.to_pylist()
    if pa.types.is_map(kind):
        return [None if pairs is None else dict(pairs) for pairs in values]
    if getattr(kind, "extension_name", None) == "arrow.json":
        return [text and json.loads(text) for text in values]
    if pa.types.is_floating(kind) and any(value and not value.is_integer() for value in values):
        return [int(v) if v is not None and v.is_integer() else v for v in values]
    return list(values)


def _as_text(value: object) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else value.hex() if isinstance(value, bytes) else str(value)
