"""Edits to the cells of a table, such as new labels: a DataFrame, or a long list of rows.

A table is too large to visit cell by cell, so whole columns are compared.
"""

from collections.abc import Hashable, Iterator
from itertools import chain, compress, count
from operator import is_, is_not
from typing import TYPE_CHECKING, cast

import numpy as np
from torch import Tensor

from runner.common.tensors.walk import Kind, Node, Walk, kind_of_class
from runner.common.trees import ABSENT, is_within

if TYPE_CHECKING:
    from pandas import DataFrame

Edit = tuple[Hashable, list[int] | str, list[object]]
"""A column's key; the places of its changed cells, or a whole column's type; and the values."""
_MOST_COLUMNS = 64
_LARGEST_COPY = 2**28
_LONGEST_TEXT = 200


class RowList:
    """A data set's list of dicts, lists or objects, with its cells as they were before training."""

    def __init__(self, rows: list[object]) -> None:
        self._rows, self._initial = rows, _columns(rows)

    def edits(self, now: Node) -> Iterator[Edit]:
        if len(now.items) != len(self._rows) or not all(map(is_, now.items, self._rows)):
            return  # The list is saved whole.
        edits, filled = [], set[int]()
        for key, column in _columns(self._rows).items():
            old = self._initial.get(key, [ABSENT] * len(column))
            edits.append((key, places := [*compress(count(), map(is_not, old, column))], column))
            filled.update(place for place in places if not _is_label(column[place]))
        for key, places, column in edits:
            # A row that has gained an image or its tokens is a cache, and so are its flags.
            if places := [place for place in places if place not in filled]:
                yield key, places, [column[place] for place in places]


class Frame:
    """A DataFrame as it was before training."""

    def __init__(self, frame: "DataFrame") -> None:
        import pandas

        # From version 3, pandas copies a column only when it is written to.
        self._initial = frame.copy(deep=pandas.__version__ < "3")

    def edits(self, now: Node) -> Iterator[Edit]:
        frame, old = cast("DataFrame", now.value), self._initial
        for key in () if frame.equals(old) else frame.columns:
            has_changed = key not in old or not frame[key].equals(old[key])
            if has_changed and all(map(_is_label, cells := frame[key].tolist())):
                yield key, str(frame[key].dtype), cells

    def has_other_rows(self, now: Node) -> bool:
        return not cast("DataFrame", now.value).index.equals(self._initial.index)


def table_of(node: Node, walk: Walk) -> RowList | Frame | None:
    if not walk.compares_tables or id(node.value) in walk.closed:
        return None
    if node.is_data and type(node.value) is list and walk.skips_rows(node):
        return RowList(node.items) if _cells(node.items[0]) is not None else None
    kind = type(node.value)
    if kind.__name__ == "DataFrame" and is_within(kind.__module__, "pandas"):
        frame = cast("DataFrame", node.value)
        if frame.columns.is_unique and frame.size * 8 <= _LARGEST_COPY:
            return Frame(frame)
    return None


def apply_edit(table: object, key: Hashable, form: list[int] | str, values: list[object]) -> None:
    if isinstance(form, list):
        for place, value in zip(form, values, strict=True):
            cast(dict[Hashable, object], _cells(cast(list[object], table)[place]))[key] = value
        return
    from pandas import Series

    frame = cast("DataFrame", table)
    is_same_type = key in frame and str(frame[key].dtype) == form  # Then its categories stay.
    frame[key] = Series(values, frame.index, frame[key].dtype if is_same_type else form)


def _cells(row: object) -> dict[Hashable, object] | list[object] | None:
    if isinstance(row, dict | list):
        return row
    is_object = kind_of_class(cast(type, type(row))) is Kind.MUTABLE
    return getattr(row, "__dict__", None) if is_object else None


def _columns(rows: list[object]) -> dict[Hashable, list[object]]:
    """Nothing for rows that are unalike or very wide, such as lists of tokens."""
    if len(set(map(type, rows))) > 1:
        return {}
    if isinstance(rows[0], list):
        lists = cast(list[list[object]], rows)
        is_narrow = set(map(len, lists)) == {len(lists[0])} and len(lists[0]) <= _MOST_COLUMNS
        return dict(enumerate(map(list, zip(*lists, strict=True)))) if is_narrow else {}
    dicts = cast(
        list[dict[Hashable, object]], rows if isinstance(rows[0], dict) else [*map(vars, rows)]
    )
    if len(keys := dict.fromkeys(chain.from_iterable(dicts))) > _MOST_COLUMNS:
        return {}
    return {key: [row.get(key, ABSENT) for row in dicts] for key in keys}


def _is_label(cell: object) -> bool:
    if type(cell) is Tensor:
        return not cell.dim()
    if isinstance(cell, str):
        return len(cell) <= _LONGEST_TEXT
    return cell is None or isinstance(cell, int | float | np.number | np.bool_)
