"""Tells a row of data from a row of column names."""

from collections.abc import Sequence

import numpy as np

from runner.data.frames.dates import read_date
from runner.data.frames.numbers import MISSING, looks_numeric, read_number

_MOST_COLUMNS, _MOST_ROWS = 50, 100


def looks_like_data(cells: Sequence[str], others: Sequence[Sequence[str]]) -> bool:
    """Whether half of the cells are like the others of their column, and none is like a name."""
    top = [cell.strip() for cell in cells[:_MOST_COLUMNS]]
    rows = [
        row for row in others[:_MOST_ROWS] if len(row) == len(cells) and _bare(row) != _bare(cells)
    ]
    alike, numbers, dated = 0, [], 0
    for place, cell in enumerate(top):
        below = [text for row in rows if (text := row[place].strip()).lower() not in MISSING]
        if cell.lower() in MISSING or not below:
            continue
        if _mostly([looks_numeric(text) for text in below[:20]]):
            if not looks_numeric(cell):
                return False
            numbers.append(_value(cell))
            alike += _is_near(numbers[-1], np.array([_value(text) for text in below]))
        elif _mostly([bool(read_date(text)) for text in below[:20]]):
            if not read_date(cell):
                return False
            dated += 1
        else:
            alike += cell in below
    filled = sum(cell.lower() not in MISSING for cell in top)
    return 2 * (alike + dated) >= max(filled, 2) and not _is_series(numbers)


def _bare(cells: Sequence[str]) -> list[str]:
    """A header that is repeated may bring its own byte-order mark."""
    return [cell.strip(' \ufeff"') for cell in cells[:_MOST_COLUMNS]]


def _mostly(flags: list[bool]) -> bool:
    return sum(flags) >= 0.8 * len(flags)


def _value(text: str) -> float:
    return float(np.fmax(read_number(text, ".")[0], read_number(text, ",")[0]))


def _is_near(value: float, values: np.ndarray) -> bool:
    least, most = np.fmin.reduce(values), np.fmax.reduce(values)
    return bool(2 * least - most - 1 <= value <= 2 * most - least + 1)


def _is_series(numbers: list[float]) -> bool:
    """Columns may be named 0, 1, 2, or by years or wavelengths."""
    steps = np.diff(numbers)
    if len(steps) >= 7:
        return bool((steps > 0).all() or (steps < 0).all())
    return len(steps) > 0 and bool((steps == 1).all())
