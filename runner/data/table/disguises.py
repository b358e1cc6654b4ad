"""Numbers that are no quantities: dates, row numbers, and codes for a missing value."""

import re

import numpy as np

from runner.data.table.names import show, show_all
from runner.data.table.sources.base import Source

_SAMPLE = 20_000
_DATE_NAME = re.compile(
    r"date|stamp|datum|fecha|day$|^time$|^(dob|born|created|updated|period|week|month)$"
    r"|[\W_](at|on|dt|ts|time)$|^(dt|ts)\b",
    re.I,
)
_UNDER_A_DATE_NAME = ((10_000, 55_000), (6e8, 2.5e9), (6e11, 2.5e12))
_UNDER_ANY_NAME = ((32_874, 49_310), (1e9, 2.1e9), (1e12, 2.1e12))
"""Spreadsheet serials from 1990, and Unix seconds and milliseconds from 2001, up to about 2035."""
_POSITIVE_CODE = re.compile(r"9{2,}[78]?|8{3,}|7{3,}|32767|65535|2147483647")


def disguise_notes(source: Source, columns: dict[str, np.ndarray], targets: list[str]) -> list[str]:
    """Warnings about the numeric columns whose type the user has not declared."""
    notes, adding = [], source.adding
    coded: dict[int, dict[str, float]] = {}
    for name, values in columns.items():
        sample = values[:: 1 + len(values) // _SAMPLE]
        distinct, counts = np.unique(sample[~np.isnan(sample)], return_counts=True)
        if not len(distinct):
            continue
        if name not in targets and (form := _date_form(name, distinct)):
            notes.append(
                f"Column {show(name)} is read as numbers, but they look like {form}. "
                f"Set {adding('date', name)}, or confirm {adding('numeric', name)}."
            )
        elif name not in targets and _numbers_the_rows(values, distinct, len(sample)):
            notes.append(
                f"Column {show(name)} numbers the rows, like an id. Leave it out with "
                f"{adding('drop', name)}, or confirm it with {adding('numeric', name)}."
            )
        elif (end := _code_place(distinct, counts)) is not None:
            coded.setdefault(int(distinct[end]), {})[name] = counts[end] / len(sample)
    return notes + [_code_note(source, code, shares, targets) for code, shares in coded.items()]


def _date_form(name: str, distinct: np.ndarray) -> str | None:
    least, most = distinct[0], distinct[-1]
    is_named = bool(_DATE_NAME.search(name))
    if not is_named and (len(distinct) < 10 or np.mean(distinct % 10 == 0) > 0.5):
        return None  # Round numbers are more likely salaries.
    if least >= 1900_01_01 and most < 2100_00_00:
        month, day = distinct // 100 % 100, distinct % 100
        if ((month >= 1) & (month <= 12) & (day >= 1) & (day <= 31) & (day % 1 == 0)).all():
            return f"dates such as {least:.0f}"
    spans = _UNDER_A_DATE_NAME if is_named else _UNDER_ANY_NAME
    is_dated = any(low <= least and most <= high for low, high in spans)
    return "spreadsheet dates or Unix times" if is_dated else None


def _numbers_the_rows(values: np.ndarray, distinct: np.ndarray, sampled: int) -> bool:
    """Also after rows were shuffled or removed, or files joined that each count from 1."""
    if sampled < 20 or (distinct % 1).any():
        return False
    if len(distinct) == sampled:
        span = distinct[-1] - distinct[0] + 1
        repeats_by_chance = sampled**2 / (2 * span)
        return bool(span == sampled or repeats_by_chance >= 10)
    return bool(np.mean(np.diff(values[:_SAMPLE]) == 1) >= 0.99) and len(distinct) > 366


def _code_place(distinct: np.ndarray, counts: np.ndarray) -> int | None:
    """0 or -1, if the least or the greatest value recurs, and stands apart from the others."""
    if len(distinct) < 6:
        return None
    for end, rest in ((0, distinct[1:]), (-1, distinct[:-1])):
        value, gap = distinct[end], abs(rest[end] - distinct[end])
        if value % 1 or counts[end] < max(3, counts.sum() / 500):
            continue
        is_apart = gap >= (rest[-1] - rest[0]) / 2
        if end == 0 and value < 0:
            # A scale may run from -1 to 5, but then -1 is a step like the others.
            is_step = gap <= np.median(np.diff(rest)) and len(rest) < 10
            if is_apart or (rest[0] >= 0 and not is_step):
                return end
        elif end == -1 and is_apart and _POSITIVE_CODE.fullmatch(f"{value:.0f}"):
            return end
    return None


def _code_note(source: Source, code: int, shares: dict[str, float], targets: list[str]) -> str:
    names = sorted(shares, key=lambda name: (name not in targets, -shares[name]))
    others = f", and also recurs in {show_all(names[1:])}" if names[1:] else ""
    drop = " data.missing_target=drop" if names[0] in targets else ""
    return (
        f"{code} fills {shares[names[0]]:.1%} of column {show(names[0])}, apart from its other "
        f"values{others}. If it means no value, in every column, set "
        f"{source.adding('missing', str(code))}{drop}. Or confirm with "
        f"{source.adding('numeric', *names[:20])}."
    )
