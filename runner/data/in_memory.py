"""Rows in memory, such as a DataFrame or a list of dicts, as an Arrow table or an array."""

import json
import math
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from pyarrow import parquet

from runner.errors import DataError

_KINDS = "a DataFrame, an Arrow table, a list of dicts, an array, or the path of a file"


def is_pandas(rows: object) -> bool:
    return "pandas" in sys.modules and isinstance(rows, sys.modules["pandas"].DataFrame)


def write_rows(rows: object, folder: Path) -> Path | None:
    """Write a Parquet file for named columns, or else a .npy file. None if there are no rows."""
    if (columns := named_columns(rows)) is None:
        np.save(folder / "rows.npy", array := as_array(rows))
        return folder / "rows.npy" if len(array) else None
    parquet.write_table(table := as_table(columns), folder / "rows.parquet")
    return folder / "rows.parquet" if len(table) else None


def as_table(columns: dict[str, object]) -> pa.Table:
    arrow = {name: _column(name, cells) for name, cells in columns.items()}
    if len(set(map(len, arrow.values()))) > 1:
        raise DataError("The columns of rows must all have the same length.")
    return pa.table(arrow)


def has_nan(cells: object) -> bool:
    """Whether a column marks missing values with NaN, as one taken from a DataFrame does."""
    if not isinstance(cells, list | np.ndarray):
        return False
    return any(isinstance(cell, float) and math.isnan(cell) for cell in cells)


def named_columns(rows: object) -> dict[str, object] | None:
    """The columns by name, or None for rows that have no column names."""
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
    elif hasattr(rows, "dtype") or isinstance(rows, pa.ChunkedArray):
        return None  # One column, which offers itself to Arrow as a table does.
    elif hasattr(rows, "__arrow_c_stream__"):
        table = pa.table(rows)
        pairs = list(zip(table.column_names, table.columns, strict=True))
    else:
        return None
    if len(columns := {str(name): cells for name, cells in pairs}) < len(pairs):
        raise DataError("Two columns of rows have the same name. Drop or rename one.")
    return columns


def as_array(rows: object, dtype: type | None = None) -> np.ndarray:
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


def _column(name: str, cells: object) -> pa.Array | pa.ChunkedArray:
    if isinstance(cells, pa.Array | pa.ChunkedArray):
        return cells
    if isinstance(cells, str | bytes) or not hasattr(cells, "__len__"):
        raise DataError(f"'{name}' is a single value. For one row, give a list: predict([row]).")
    cells = cells.numpy(force=True) if isinstance(cells, torch.Tensor) else cells
    try:
        column = pa.array(cells, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # Mixed types become text, as in a file.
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
