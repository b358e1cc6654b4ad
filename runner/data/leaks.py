"""Finds rows that give each other away, so that no score is measured on what was trained on."""

import math
from collections.abc import Hashable, Sequence

import numpy as np

Input = np.ndarray | Sequence[Hashable]
"""One of the model's inputs, for every row: an array of numbers, or a list of whole contents,
such as texts or the digests of files. Equal contents are never put down to chance."""

_NARROW = 64
"""A row of more numbers than this is a whole content."""
_COMMON = 20
"""What more than one row in this many has, such as a blank, new data will have too."""


def find_copies(inputs: Sequence[Input]) -> np.ndarray | None:
    """For each row, the first row of which it is a copy, or itself. None if there are no copies.

    Rows that may be equal by chance, as in a table of a few yes/no columns, are not copies.
    """
    columns, contents = [], []
    for each in inputs:
        if not isinstance(each, np.ndarray):
            contents.append(np.fromiter(map(hash, each), np.int64, len(each)))
        elif (width := math.prod(each.shape[1:])) > _NARROW:
            contents.append(_digests(each))
        else:
            columns += list(each.reshape(len(each), width).T)
    if not (columns or contents):
        return None
    keys = _keys([*columns, *contents])
    if not (np.diff(np.sort(keys)) == 0).any():
        return None
    _, first, which, sizes = np.unique(keys, True, True, True)
    others, rows = sizes[which] - 1, len(keys)
    chance = np.zeros(rows) if contents else _expected(columns, keys, others) / others.clip(1)
    rare = (chance < 0.1) & (others < max(2, rows // _COMMON))
    copied, expected = rare & (others > 0), chance[rare].sum()
    if copied.sum() <= 4 * expected + 8 * math.sqrt(expected):
        return None
    return np.where(copied, first[which], np.arange(rows))


def _expected(columns: list[np.ndarray], keys: np.ndarray, others: np.ndarray) -> np.ndarray:
    """How many other rows would equal each row by chance."""
    rows = len(keys)
    expected, commonness = np.full(rows, rows - 1.0), []
    for place, column in enumerate(columns):
        shares = _shares(_hashed(column, place))
        expected *= shares
        commonness.append(shares.mean())
    # Columns depend on each other, so rows that differ in one column alone are a second witness.
    for place in np.argsort(commonness, kind="stable")[:6].tolist():
        hashed = _hashed(columns[place], place)
        _, which, sizes = np.unique(keys - hashed, return_inverse=True, return_counts=True)
        shares = _shares(hashed).clip(max=0.75)
        expected = np.maximum(expected, (sizes[which] - 1 - others) * shares / (1 - shares))
    return expected


def _shares(hashed: np.ndarray) -> np.ndarray:
    """The share of rows that have each row's value. Buckets are much quicker than sorting."""
    buckets = (hashed >> np.uint64(44)).astype(np.intp)
    return np.bincount(buckets)[buckets] / len(buckets)


def _keys(columns: Sequence[np.ndarray]) -> np.ndarray:
    keys = np.zeros(len(columns[0]), np.uint64)
    for place, column in enumerate(columns):
        keys += _hashed(column, place)
    return keys


def _hashed(column: np.ndarray, place: int) -> np.ndarray:
    """SplitMix64 of each value, different for each place in the row."""
    if column.dtype.kind in "fc":
        column = (column.real.astype(np.float64) + 0.0).view(np.uint64)  # Adding turns -0 into 0.
    bits = column.astype(np.uint64) + np.uint64((place + 1) * 0x9E3779B97F4A7C15 % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    return bits ^ (bits >> np.uint64(31))


def _digests(array: np.ndarray) -> np.ndarray:
    """A number for each wide row. Only rows that agree in a few places are read whole."""
    spread = np.linspace(0, math.prod(array.shape[1:]) - 1, _NARROW // 2).astype(int)
    keys = _keys(list(array[:, *np.unravel_index(spread, array.shape[1:])].T))
    _, which, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    alike = np.flatnonzero(sizes[which] > 1)
    keys[alike] = np.array([hash(array[row].tobytes()) for row in alike], np.int64).view(np.uint64)
    return keys
