"""Conversions between Arrow and NumPy that go through buffers, and `Strings`, a column of text.

`pa.array`, `pa.scalar` and `to_numpy` import pandas wherever it is installed, which costs a second
and 60 MB. So does passing a Python value to a compute function.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def from_strings(values: Sequence[str]) -> pa.Array:
    encoded = [value.encode(errors="replace") for value in values]
    offsets = np.zeros(len(encoded) + 1, np.int32)
    np.cumsum(np.fromiter(map(len, encoded), np.int32, len(encoded)), out=offsets[1:])
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(encoded), buffers)


def from_numpy(values: np.ndarray) -> pa.Array:
    buffers = [None, pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def to_numpy(array: pa.Array) -> np.ndarray:
    """Convert numbers or booleans. Nulls become NaN, so only floats may have them."""
    if pa.types.is_boolean(array.type):
        return to_numpy(array.cast(pa.uint8())).view(bool)
    if array.null_count:
        array = array.fill_null(from_numpy(np.array([np.nan]))[0])
    return np.from_dlpack(array) if len(array) else np.empty(0, np.int32)


def is_text(array: pa.Array) -> bool:
    return bool(pa.types.is_string(array.type) or pa.types.is_large_string(array.type))


def as_text(array: pa.Array) -> pa.Array:
    """Any flat array as strings, with "" for no value."""
    if pa.types.is_floating(array.type):
        array = blank_to_null(array, pc.is_nan(array))
    text = array if is_text(array) else array.cast(pa.string())
    return text.fill_null(from_strings([""]).cast(text.type)[0]) if text.null_count else text


def blank_to_null(array: pa.Array, blank: pa.Array) -> pa.Array:
    return pc.if_else(blank, pa.nulls(1, array.type)[0], array) if blank.true_count else array


def may_contain(text: pa.Array, character: str) -> bool:
    """Whether the array's whole buffer has the character. A slice may lack it even so."""
    data = text.buffers()[2]
    return data is not None and character.encode() in data.to_pybytes()


@dataclass
class Strings:
    """A column of text, as its distinct values and each row's index into them."""

    values: pa.Array
    codes: np.ndarray

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: np.ndarray | slice) -> Strings:
        return Strings(self.values, self.codes[rows])

    def at(self, row: int) -> str:
        return str(self.values[int(self.codes[row])].as_py())

    def to_arrow(self) -> pa.Array:
        return self.values.take(from_numpy(self.codes))

    def sample(self, most: int) -> Strings:
        return self[:: 1 + len(self) // most]

    def tolist(self) -> list[str]:
        return self.to_arrow().to_pylist()

    def counts(self) -> np.ndarray:
        return np.bincount(self.codes, minlength=len(self.values))

    def blank(self) -> np.ndarray:
        return (to_numpy(pc.binary_length(self.values)) == 0)[self.codes]

    def compact(self) -> Strings:
        """The same rows, without the values that none of them has."""
        used = self.counts() > 0
        renumber = (np.cumsum(used) - 1).astype(np.int32)
        return Strings(self.values.take(from_numpy(np.flatnonzero(used))), renumber[self.codes])

    def mapped(self, change: Callable[[str], str]) -> Strings:
        return Strings.of(from_strings(list(map(change, self.values.to_pylist()))), self.codes)

    @staticmethod
    def of(values: pa.Array, codes: np.ndarray) -> Strings:
        """A column from `values` that may repeat."""
        if len(values) == 1:
            return Strings(values, codes)
        merged = values.dictionary_encode()
        return Strings(merged.dictionary, to_numpy(merged.indices)[codes])
