"""Rows in memory, read by the same code as the input of `runner predict`."""

import json
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import torch
from pyarrow import parquet

from runner.data.arrays.preprocessing import SeveralArrays
from runner.data.frames.names import show_all
from runner.data.frames.sources.memory import InMemory
from runner.data.preprocessing import Inputs, Preprocessing
from runner.domains.language.from_tables.examples import Wording
from runner.domains.language.from_tables.prompts import PromptPreprocessing
from runner.domains.tables.reader.preprocessing import TablePreprocessing
from runner.errors import DataError

_KINDS = "a DataFrame, an Arrow table, a list of dicts, an array, or the path of a file"


def is_pandas(rows: object) -> bool:
    return "pandas" in sys.modules and isinstance(rows, sys.modules["pandas"].DataFrame)


def read_rows(
    rows: object, preprocessing: Preprocessing, batch_size: int, *, are_prompts: bool
) -> Iterator[Inputs]:
    """A table's reader takes them as they are. Any other gets a temporary file."""
    if isinstance(preprocessing, TablePreprocessing):
        if (columns := _columns(rows)) is None:
            columns = _by_position(_array(rows, object), preprocessing)
        if len(table := _table(columns)):
            with_nan = [
                name
                for name, cells in columns.items()
                if table[name].null_count and (is_pandas(rows) or _has_nan(cells))
            ]
            source = InMemory(table, preprocessing.dialect, with_nan)
            yield from preprocessing.inputs(source, batch_size)
        return
    with TemporaryDirectory(prefix="runner-rows-") as scratch:
        if file := _write_rows(rows, preprocessing, Path(scratch)):
            read = preprocessing.prompts if are_prompts else preprocessing.inputs
            try:
                yield from read(file, batch_size)
            except DataError as error:
                raise DataError(str(error).replace(str(file), "The input")) from None


def _has_nan(cells: object) -> bool:
    """As the records or the values of a DataFrame have, where others would give None."""
    if not isinstance(cells, list | np.ndarray):
        return False
    return any(isinstance(cell, float) and math.isnan(cell) for cell in cells)


def _write_rows(rows: object, preprocessing: Preprocessing, folder: Path) -> Path | None:
    """None if there are no rows."""
    if isinstance(preprocessing, SeveralArrays):
        named = _columns(rows) if not isinstance(rows, tuple) else None
        if named is None and isinstance(rows, tuple):
            named = dict(zip(preprocessing.parts, rows, strict=False))
        arrays = {name: _array(cells) for name, cells in (named or {}).items()}
        np.savez(folder / "rows.npz", **arrays)  # type: ignore[arg-type]
        return folder / "rows.npz"
    if (columns := _columns(rows)) is None and isinstance(preprocessing, PromptPreprocessing):
        columns = _prompts(rows, preprocessing.wording)
    if columns is None:
        np.save(folder / "rows.npy", array := _array(rows))
        return folder / "rows.npy" if len(array) else None
    parquet.write_table(table := _table(columns), folder / "rows.parquet")
    return folder / "rows.parquet" if len(table) else None


def _prompts(rows: object, wording: Wording) -> dict[str, object]:
    """From a list of texts, or of chats."""
    names = wording.inputs
    if len(names) > 1 or not isinstance(rows, Iterable):
        raise DataError(f"rows must be a DataFrame or a list of dicts, with {show_all(names)}.")
    cells = list(rows)
    if wording.form != "chats" and not all(isinstance(cell, str) for cell in cells):
        raise DataError(f"rows must be a list of texts, or of dicts with {show_all(names)}.")
    return {names[0]: cells}


def _table(columns: dict[str, object]) -> pa.Table:
    arrow = {name: _column(name, cells) for name, cells in columns.items()}
    if len(set(map(len, arrow.values()))) > 1:
        raise DataError("The columns of rows must all have the same length.")
    return pa.table(arrow)


def _columns(rows: object) -> dict[str, object] | None:
    """None for rows that have no column names."""
    if isinstance(rows, list | tuple) and all(isinstance(row, Mapping) for row in rows):
        names = dict.fromkeys(name for row in rows for name in row)
        if rows and not names:
            raise DataError("The rows are all empty.")
        return {str(name): [row.get(name) for row in rows] for name in names}
    if isinstance(rows, np.ndarray) and rows.dtype.names:
        return {name: rows[name] for name in rows.dtype.names}
    pairs: list[tuple[object, object]]
    if isinstance(rows, Mapping):
        pairs = list(rows.items())
    elif is_pandas(rows) and hasattr(rows, "items"):  # Arrow is slow to unwrap a Series.
        pairs = [(n, c.to_numpy() if isinstance(c.dtype, np.dtype) else c) for n, c in rows.items()]
    elif hasattr(rows, "__arrow_c_stream__") and _has_columns(rows):
        table = pa.table(rows)
        pairs = list(zip(table.column_names, table.columns, strict=True))
    else:
        return None
    if len(columns := {str(name): cells for name, cells in pairs}) < len(pairs):
        raise DataError("Two columns of rows have the same name. Drop or rename one.")
    return columns


def _has_columns(rows: object) -> bool:
    """A Series offers itself to Arrow as a table does."""
    return not hasattr(rows, "dtype") and not isinstance(rows, pa.ChunkedArray)


def _by_position(array: np.ndarray, table: TablePreprocessing) -> dict[str, object]:
    features = {encoder.name for encoder in table.encoders}
    orders = [
        [name for name in table.header if name in features],
        [name for name in table.header if name not in table.target_names],
        table.header,
    ]
    array = array[:, None] if array.ndim == 1 and len(features) == 1 else array
    for names in orders:
        if array.shape[1:] == (len(names),):
            return dict(zip(names, array.T.tolist(), strict=True))
    if array.ndim == 1:
        raise DataError(
            "rows is one row or one column. For a row, give predict([row]) or frame.iloc[[0]]."
        )
    shown = ", ".join(orders[0][:12]) + ", ..." * (len(orders[0]) > 12)
    raise DataError(
        f"rows has shape {array.shape}, but the model takes (N, {len(orders[0])}): the table's "
        f"own columns {shown}. A DataFrame or a list of dicts may have them in any order."
    )


def _column(name: str, cells: object) -> pa.Array | pa.ChunkedArray:
    if isinstance(cells, pa.Array | pa.ChunkedArray):
        return cells
    if isinstance(cells, str | bytes) or not hasattr(cells, "__len__"):
        raise DataError(f"'{name}' is a single value. For one row, give a list: predict([row]).")
    cells = cells.numpy(force=True) if isinstance(cells, torch.Tensor) else cells
    try:
        column = pa.array(cells, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # Values of several types, as text in a file is.
        return pa.array(map(_text, np.asarray(cells, object)), pa.string())
    if column.null_count and pa.types.is_float64(column.type):
        # A blank makes pandas read whole numbers as floats, and a long code would get an exponent.
        with suppress(pa.ArrowInvalid):
            return column.cast(pa.int64())
    return column


def _text(cell: object) -> str | None:
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return None if pa.array([cell], from_pandas=True).null_count else str(cell)


def _array(rows: object, dtype: type | None = None) -> np.ndarray:
    if isinstance(rows, torch.Tensor):
        rows = (rows.float() if rows.dtype == torch.bfloat16 else rows).numpy(force=True)
    if not (isinstance(rows, Sequence) or hasattr(rows, "__array__")):
        raise DataError(f"rows must be {_KINDS}, not {type(rows).__name__}.")
    try:
        array = np.asarray(rows, dtype)
        array = np.asarray(array.tolist()) if array.dtype == object and not dtype else array
    except ValueError:
        raise DataError("The rows must all have the same shape.") from None
    if not array.ndim or (dtype is None and array.dtype.kind not in "biufc"):
        raise DataError("This model was trained on arrays, so rows must hold rows of numbers.")
    return array
