"""Predictions as CSV, JSON Lines or Parquet, a block of rows at a time."""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from runner.common.files.atomic import strict
from runner.common.files.spreadsheet import escape_formula
from runner.data.frames.arrow import blank_to_null, from_numpy, from_strings
from runner.errors import UserError
from runner.tasks.decoders import Column, Columns

Writer = Callable[[BinaryIO, Iterator[Columns]], None]


def _write_csv(file: BinaryIO, blocks: Iterator[Columns], delimiter: str = ",") -> None:
    from pyarrow import csv

    for columns in blocks:
        arrays = list(map(_csv_array, columns.values()))
        table = pa.Table.from_arrays(arrays, names=[escape_formula(name) for name in columns])
        options = csv.WriteOptions(include_header=not file.tell(), delimiter=delimiter)
        csv.write_csv(table, file, options)


def _write_json_lines(file: BinaryIO, blocks: Iterator[Columns]) -> None:
    encode = json.JSONEncoder(ensure_ascii=False).encode
    for columns in blocks:
        plain = [_plain(cells) for cells in columns.values()]
        rows = (encode(dict(zip(columns, row, strict=True))) for row in zip(*plain, strict=True))
        text = "\n".join(rows) + "\n"
        # Valid in JSON as they are, but some readers would take them for the end of the line.
        text = re.sub("[\x85\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", text)
        file.write(text.encode(errors="replace"))


def _write_parquet(file: BinaryIO, blocks: Iterator[Columns]) -> None:
    from pyarrow import parquet

    tables = (pa.Table.from_arrays(list(map(_typed, b.values())), names=list(b)) for b in blocks)
    if (first := next(tables, None)) is not None:
        with parquet.ParquetWriter(file, first.schema) as writer:
            for table in chain([first], tables):
                writer.write_table(table.cast(first.schema))


_WRITERS: dict[str, Writer] = {".csv": _write_csv, ".tsv": partial(_write_csv, delimiter="\t")}
_WRITERS |= dict.fromkeys((".jsonl", ".ndjson"), _write_json_lines)
_WRITERS |= dict.fromkeys((".parquet", ".pq"), _write_parquet)


def writer_for(path: Path) -> Writer:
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
    return from_strings([escape_formula(c if type(c) is str else _text(c)) for c in cells])


def _text(cell: object) -> str:
    return "" if cell is None else json.dumps(strict(cell), ensure_ascii=False, default=str)


def _plain(cells: Column) -> list[object]:
    if isinstance(cells, np.ndarray):
        # By way of text, or the float32 0.1 would be written as 0.10000000149011612.
        return _floats(cells).cast(pa.string()).cast(pa.float64()).to_pylist()
    return list(map(strict, cells)) if isinstance(cells[0], list) else cells


def _typed(cells: Column) -> pa.Array:
    if isinstance(cells, np.ndarray):
        return _floats(cells)
    kinds = set(map(type, cells))
    if kinds == {int}:
        return from_numpy(np.array(cells, np.int64))
    if kinds == {str}:
        return from_strings(list(map(str, cells)))
    array = pa.array(cells)
    # The first block settles the file's types, also if it has no label to tell them from.
    unknown = {pa.null(): pa.string(), pa.list_(pa.null()): pa.list_(pa.string())}
    return array.cast(unknown.get(array.type, array.type))
