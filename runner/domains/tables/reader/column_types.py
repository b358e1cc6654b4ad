"""Infers each column's type, unless data.numeric, categorical, date or text declares it.

Some numbers are not quantities but dates, row numbers, or codes for a missing value.
"""

import re
from collections.abc import Callable

import numpy as np

from runner.data.frames.arrow import Strings, from_strings
from runner.data.frames.frame import Frame
from runner.data.frames.names import show, show_all
from runner.data.frames.parsing import DAY, MISSING, looks_numeric, read_date
from runner.data.frames.sources.base import Source
from runner.data.leaks import as_scores, unlikeness
from runner.data.misreads import SAMPLE, distinct_values, find_codes
from runner.domains.tables.reader.encoders import split_words
from runner.domains.tables.reader.options import ColumnType, Kinds
from runner.errors import DataError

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
    # The column names, the range for such a name, the range for any name, and units per day.
    (_DAY_NAME, (10_000, 55_000), (32_874, 49_310), 1),
    (_TIME_NAME, (6e8, 2.5e9), (1e9, 2.1e9), DAY),
    (_TIME_NAME, (6e11, 2.5e12), (1e12, 2.1e12), 1000 * DAY),
)
"""Spreadsheet serials from 1990, and Unix seconds and milliseconds from 2001, up to about 2035."""
_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|uuid|guid)|id[\W_].*|index|idx|key|row|#|column 1|unnamed: 0"
    r"|row[\W_]?(id|number|num|no)|__index_level_0__)|.*[a-z](Id|ID)"
)
_FEW_WORDS = 5


def detect_disguised_numbers(
    frame: Frame, kinds: Kinds, names: list[str], targets: np.ndarray
) -> dict[str, list[float]]:
    """Correct the `kinds` of these numeric columns. Returns each column's codes for no value."""
    source, coded = frame.source, {}
    for name in names:
        values = frame.numbers(name)
        distinct, counts = distinct_values(values)
        if form := _date_form(source, name, values, distinct, targets):
            numbers, places = np.unique(values, return_inverse=True)
            texts = from_strings([f"{number:.15g}" for number in numbers.tolist()])
            kinds[name], frame.columns[name] = "date", Strings(texts, places.astype(np.int32))
            undo = source.adding("numeric", name)
            source.decide(f"{show(name)} is read as {form} ({undo} undoes it).")
        elif len(kinds) > 1 and _are_row_numbers(values, distinct):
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


def _date_form(
    source: Source, name: str, values: np.ndarray, distinct: np.ndarray, targets: np.ndarray
) -> str | None:
    """If the numbers are dates, how they are written, in words for a message."""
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
            if _has_weekly_or_daily_cycle(values / per_day, targets):
                return form
            if is_varied and not _are_row_numbers(values, distinct):
                source.notes.append(
                    f"If column {show(name)} holds {form}, set {source.adding('date', name)}. "
                    f"Or confirm with {source.adding('numeric', name)}."
                )
    return None


def _has_weekly_or_daily_cycle(days: np.ndarray, targets: np.ndarray) -> bool:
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


def _are_row_numbers(values: np.ndarray, distinct: np.ndarray) -> bool:
    """Whether these are row numbers, even if rows were shuffled, removed or concatenated."""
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
    """Fail if shuffled row numbers predict the target, since they may be a real quantity."""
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


def infer_type(
    frame: Frame, name: str, max_categories: int, names_are_categories: bool
) -> ColumnType:
    """The type of an encoder, or "id" or "empty" for a column that makes no features.

    With `names_are_categories`, short texts that recur, as the names of places do, are categories.
    """
    adding = frame.source.adding
    if name in frame.source.lists:
        raise DataError(
            f"{frame.source.path}: column {show(name)} holds lists. Give each item its own column, "
            f"read them as words with {adding('text', name)}, or set {adding('drop', name)}."
        )
    column = frame.columns[name]
    if isinstance(column, np.ndarray):
        return _type_of_numbers(name, column)
    filled = column[~column.blank()].compact()
    if not len(filled):
        return "empty"
    texts = [text for text in filled.sample(1000).tolist() if text.lower() not in MISSING]
    is_code = all(map(str.isdecimal, texts)) and any(re.match(r"0\d", text) for text in texts)
    mostly_numbers = not is_code and 2 * sum(map(looks_numeric, texts)) >= len(texts)
    if mostly_numbers and _is_numeric(frame, name, filled):
        frame.columns[name] = values = frame.numbers(name)
        return _type_of_numbers(name, values)
    dated = sum(bool(read_date(text)) for text in texts)
    if 2 * dated > len(texts) and len(texts) - dated <= max(2, len(texts) / 10):
        return "date"
    if not is_code:
        _check_stray_words(frame, name, set(texts), looks_numeric, "numbers")
        if dated:
            _check_stray_words(frame, name, set(texts), read_date, "dates")
    return _type_of_words(name, column, filled, max_categories, names_are_categories)


def _check_stray_words(
    frame: Frame, name: str, texts: set[str], fits: Callable[[str], object], what: str
) -> None:
    """Fail for a column of many different numbers or dates that also has a few words."""
    words = sorted(text for text in texts if not fits(text))
    others = texts.difference(words)
    if not words or len(others) <= 10 or len(others) <= len(words):
        return
    with_decimals = sum(bool(re.search(r"\d[.,]\d", text)) for text in others)
    are_amounts = what == "dates" or 2 * with_decimals > len(others)
    if len(words) > _FEW_WORDS and not are_amounts:
        return
    source, cells = frame.source, frame.strings(name)
    row = np.argmax(cells.codes == cells.values.to_pylist().index(words[0]))
    source.fail(
        "stray_words",
        f"Column {show(name)} has {what}, but also {show_all(words, 3)} "
        f"({source.place(frame.lines[row])}). If that means no value, set "
        f"{source.adding('missing', *words[:_FEW_WORDS])}. For a column of categories, set "
        f"{source.adding('categorical', name)}.",
    )


def _is_numeric(frame: Frame, name: str, filled: Strings) -> bool:
    """Whether a column with many numbers is numeric. A few cells that aren't are mistakes."""
    _, bad = frame.try_numbers(name)
    if not bad.any():
        return True
    few_values = len(filled.values) <= min(10, len(filled) / 5)  # Such as 0, 1, 2 and 3+.
    if bad.sum() <= (1 if few_values else max(2, len(filled) / 10)):
        fix = f"For a column of categories, set {frame.source.adding('categorical', name)}."
        frame.numbers(name, fix)  # Raises the error for the first such cell.
    frame.conventions.units.pop(name, None)
    return False


def _type_of_numbers(name: str, values: np.ndarray) -> ColumnType:
    if np.isnan(values[0]) and np.isnan(values).all():
        return "empty"
    if not _ID_NAME.fullmatch(name):
        return "numeric"
    head = values[:100]
    if (head > 2**53).all():
        return "id"  # Too long for a float to tell one from the next.
    differ = len(values) > 2 and (head == head.round()).all() and len(np.unique(head)) == len(head)
    return "id" if differ and len(np.unique(values)) >= 0.95 * len(values) else "numeric"


def _type_of_words(
    name: str, column: Strings, filled: Strings, max_categories: int, names_are_categories: bool
) -> ColumnType:
    """`filled` has the column's cells that have a value."""
    distinct = len(filled.values)
    share = distinct / len(filled)
    if share >= 0.95 and distinct > 2 and _ID_NAME.fullmatch(name):
        return "id"
    cells = filled.sample(1000).to_arrow()
    # Parts of a code such as AB-12-X are no words, but characters of a script without spaces are.
    texts = cells.to_pylist()
    spaced = 2 * sum(" " in t or max(t) > "\u2e7f" for t in texts) >= len(texts)
    words = len(split_words(cells)[0]) / len(cells) if spaced else 1
    if names_are_categories and words < 5 and share <= 0.2:
        return "categorical"
    if words >= 2.5 and (distinct > max_categories or (share > 0.5 and distinct >= 10)):
        return "text"
    if words >= 5 and share > 0.5:
        return "text"
    if share >= 0.95 and distinct >= 20:
        return "text" if spaced else "id" if 2 * len(filled) > len(column) else "categorical"
    return "categorical"
