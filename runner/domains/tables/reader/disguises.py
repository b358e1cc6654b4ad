"""Numbers that are no quantities: dates, row numbers, and codes for a missing value."""

import re

import numpy as np

from runner.data.frames.arrow import Strings, from_strings
from runner.data.frames.dates import DAY
from runner.data.frames.frame import Frame
from runner.data.frames.names import show, show_all
from runner.data.frames.sources.base import Source
from runner.data.leaks import as_scores, unlikeness
from runner.data.misreads import SAMPLE, distinct_values, find_codes
from runner.domains.tables.reader.options import ColumnType

_DAY_NAME = re.compile(
    r"(?<!candi)(?<!vali)(?<!man)date(?![a-z])|^date|stamp$|datum|fecha|birthday"
    r"|^(day|dob|born|created|updated|week|month)$|[\W_](at|on|dt)$|^dt(?![a-z])",
    re.I,
)
_TIME_NAME = re.compile(rf"{_DAY_NAME.pattern}|time$|epoch|(^|[\W_])ts(?![a-z])", re.I)
_COUNTER_NAME = re.compile(
    r"(?<![a-z])(no?|nr|id|idx|sl|sn|obs|seq)(?![a-z])|num|index|row|case|record|serial|line|order"
    r"|sample|unnamed|column|^[\W_x]*\d?$",
    re.I,
)
_NUMBERED_DATES = (
    # A name, the span under such a name, the span under any, and the units in a day.
    (_DAY_NAME, (10_000, 55_000), (32_874, 49_310), 1),
    (_TIME_NAME, (6e8, 2.5e9), (1e9, 2.1e9), DAY),
    (_TIME_NAME, (6e11, 2.5e12), (1e12, 2.1e12), 1000 * DAY),
)
"""Spreadsheet serials from 1990, and Unix seconds and milliseconds from 2001, up to about 2035."""


def unmask(
    frame: Frame, kinds: dict[str, ColumnType], names: list[str], targets: np.ndarray
) -> dict[str, list[float]]:
    """Correct the `kinds` of these numeric columns. Gives the codes that were made missing."""
    source, coded = frame.source, {}
    for name in names:
        values = frame.numbers(name)
        distinct, counts = distinct_values(values)
        if form := _date_form(source, name, values, distinct, targets):
            numbers, places = np.unique(values, return_inverse=True)
            texts = from_strings([f"{number:.15g}" for number in numbers.tolist()])
            kinds[name], frame.columns[name] = "date", Strings(texts, places.astype(np.int32))
            source.decide(
                f"{show(name)} is read as {form} ({source.adding('numeric', name)} undoes it)."
            )
        elif len(kinds) > 1 and _numbers_the_rows(values, distinct):
            kinds[name] = "id"
            _check_not_a_quantity(source, name, values, targets)
        elif codes := find_codes(distinct, counts):
            coded[name] = codes
            frame.columns[name] = np.where(np.isin(values, codes), np.nan, values)
    if coded:
        listed = ", ".join(dict.fromkeys(f"{c:.15g}" for codes in coded.values() for c in codes))
        source.decide(
            f"{listed} is read as a code for no value in {show_all(list(coded))} "
            f"({source.adding('numeric', *list(coded)[:20])} undoes it)."
        )
    return coded


def check_target(source: Source, name: str, values: np.ndarray) -> None:
    """A feature's code is flagged, which loses nothing. A target's may be a real value."""
    if codes := find_codes(*distinct_values(values)):
        texts = [f"{code:.15g}" for code in codes]
        source.fail(
            "missing_code",
            f"The target {show(name)} is {' or '.join(texts)} in "
            f"{np.isin(values, codes).sum():,} of {len(values):,} rows, apart from its other "
            f"values. If that means no value, set {source.adding('missing', *texts)} "
            f"data.missing_target=drop. If it is real, set {source.adding('numeric', name)}.",
        )


def _date_form(
    source: Source, name: str, values: np.ndarray, distinct: np.ndarray, targets: np.ndarray
) -> str | None:
    least, most = distinct[0], distinct[-1]
    is_varied = len(distinct) >= 10 and np.mean(distinct % 10 == 0) <= 0.5  # Salaries are round.
    if least >= 1900_01_01 and most < 2100_00_00 and (is_varied or _TIME_NAME.search(name)):
        month, day = distinct // 100 % 100, distinct % 100
        if ((month >= 1) & (month <= 12) & (day >= 1) & (day <= 31) & (day % 1 == 0)).all():
            return f"dates such as {least:.0f}"
    for pattern, wide, narrow, per_day in _NUMBERED_DATES:
        form = "spreadsheet dates" if per_day == 1 else "Unix times"
        if pattern.search(name) and wide[0] <= least and most <= wide[1]:
            return form
        if narrow[0] <= least and most <= narrow[1] and (is_varied or per_day > 1):
            if _follows_the_calendar(values / per_day, targets):
                return form
            if is_varied and not _numbers_the_rows(values, distinct):
                source.notes.append(
                    f"If column {show(name)} holds {form}, set {source.adding('date', name)}. "
                    f"Or confirm with {source.adding('numeric', name)}."
                )
    return None


def _follows_the_calendar(days: np.ndarray, targets: np.ndarray) -> bool:
    """Whether the target depends on the day of the week or the time of day, by an F-test."""
    rows = np.flatnonzero(~np.isnan(days))[:: 1 + len(days) // SAMPLE]
    target = targets[rows].reshape(len(rows), -1)[:, 0].astype(float)
    for slots in (days[rows] // 1, days[rows] * 7 // 1):
        # A slot counts once: rows that share a postcode, say, are no independent evidence.
        distinct, places, sizes = np.unique(slots, return_inverse=True, return_counts=True)
        means, phases = np.bincount(places, target) / sizes, (distinct % 7).astype(int)
        if len(distinct) >= 28 and np.ptp(means):
            usual = (np.bincount(phases, means) / np.bincount(phases).clip(1))[phases]
            if usual.var() / 6 > 5 * (means - usual).var() / (len(distinct) - 7):
                return True
    return False


def _numbers_the_rows(values: np.ndarray, distinct: np.ndarray) -> bool:
    """Also after rows were shuffled or removed, or files joined that each count from 1."""
    sampled = len(values[:: 1 + len(values) // SAMPLE])
    are_years = distinct[0] >= 1600 and distinct[-1] <= 2100 and len(distinct) < 400
    if sampled < 20 or are_years or (distinct % 1).any():
        return False
    if len(distinct) >= sampled:
        span = distinct[-1] - distinct[0] + 1
        repeats_by_chance = sampled**2 / (2 * span)
        return bool(span == sampled or repeats_by_chance >= 10)
    return bool(np.mean(np.diff(values[:SAMPLE]) == 1) >= 0.99) and len(distinct) > 366


def _check_not_a_quantity(
    source: Source, name: str, values: np.ndarray, targets: np.ndarray
) -> None:
    """Shuffled numbers that tell the target may be an earlier order of the rows, or a setting."""
    rows = np.flatnonzero(~np.isnan(values))[:SAMPLE]
    if _COUNTER_NAME.search(name) or not 0.25 < np.mean(np.diff(values[rows]) > 0) < 0.75:
        return
    order = rows[np.argsort(values[rows])]
    near, far = np.stack([order[:-1], order[1:]]), np.stack([rows[:-1], rows[1:]])
    if np.median(unlikeness(as_scores(targets[: rows[-1] + 1]), near, far)) < 0.75:
        source.fail(
            "row_number",
            f"Column {show(name)} looks like shuffled row numbers, but tells of the target. If it "
            f"is a quantity, set {source.adding('numeric', name)}. If not, set "
            f"{source.adding('drop', name)}.",
        )
