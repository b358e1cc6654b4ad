"""Numbers and dates as people write them, such as 1.234,5 and (12) and 7 kg and 31 Jan 2024.

Dates become seconds since 1970, and offsets are turned into UTC.
"""

import datetime
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.data.frames import arrow
from runner.data.frames.arrow import blank_to_null, from_strings, may_contain, to_numpy

DAY = 86_400
_EPOCH = datetime.date(1970, 1, 1).toordinal()
_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
MONTHS = {name[:cut]: n for n, name in enumerate(_MONTH_NAMES.split(), 1) for cut in (3, 4, 9)}
_CLOCK = re.compile(
    r"(?:t|,? +(?:at )?)(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))?\s?([ap]m)?"
    r" ?(?:z|utc|gmt)? ?(?:([-+])(\d\d):?(\d\d)?)?$"
)
_NUMERIC_DATE = re.compile(r"(\d{1,4})([-/.年]) ?(\d\d?)(?:\2|月) ?(\d{4}|\d\d?)日?")
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +")

MISSING = frozenset(
    {"", "na", "n/a", "n.a.", "nan", "nat", "null", "none", "nil", "missing", "<na>", "\\n"}
    | {"?", "-", "--", ".", "\u2013", "\u2014"}
    | {"#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}
)
"""What stands for "no value" among numbers and dates, in lower case."""

SPELLINGS = sorted({case(text) for text in MISSING for case in (str, str.upper, str.title)})
"""`MISSING` in the usual letter cases, for exact matching."""

_COMMON_MISSING = from_strings(SPELLINGS)
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_OTHER_MARK = {".": ",", ",": "."}
_NUMBER_BY_MARK = {
    mark: rf"(?:(?:\d+|[1-9]\d{{0,2}}(?:(?:[{other} ']\d\d)*[{other} ']\d{{3}})+)(?:[{mark}]\d*)?"
    rf"|[{mark}]\d+)(?:[eE][-+]?\d+)?"
    for mark, other in _OTHER_MARK.items()
}
_IS_NUMBER = {mark: re.compile(pattern).fullmatch for mark, pattern in _NUMBER_BY_MARK.items()}
_CURRENCY = r"(?:[A-Z]{0,2}[$€£¥₹₩₽₺₪]|USD|EUR|GBP|CHF|JPY)"
_NUMBER_PARTS = re.compile(
    rf"(?P<sign>[-+]?) ?(?P<before>{_CURRENCY}?) ?(?P<inner>-?)"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?[.,]?(?:[eE][-+]?\d+)?)(?P<trailing>-?)"
    rf"(?P<after> ?(?:{_CURRENCY}|%|°[CF]?)"
    r"| (?![A-Z][a-z]{2})[^\W\d][\w/]{0,7}|[kcm]?[gml]|km|lbs?|ms)?"
)
_TYPOGRAPHY = str.maketrans({"\u2212": "-", "\u2013": "-", "\u2019": "'"})


def split_number(text: str) -> tuple[int, str, str] | None:
    """The sign, the digits with their marks, and the unit."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHY)
    bracketed = text[:1] == "(" and text[-1:] == ")"
    if len(text) > 400 or not (m := _NUMBER_PARTS.fullmatch(text[1:-1] if bracketed else text)):
        return None
    negative = bracketed or "-" in m["sign"] + m["inner"] + m["trailing"]
    return -1 if negative else 1, m["digits"], m["before"] + (m["after"] or "").strip()


def read_number(text: str, decimal: str) -> tuple[float, str]:
    """The value, which is NaN if this is no number that float32 can hold, and the unit."""
    parts = split_number(text)
    if parts is None or not _IS_NUMBER[decimal](parts[1]):
        return math.nan, ""
    sign, digits, unit = parts
    for mark in (_OTHER_MARK[decimal], " ", "'"):
        digits = digits.replace(mark, "")
    value = sign * float(digits.replace(",", "."))
    if unit == "%":
        value /= 100
    return (value if abs(value) <= _LARGEST_FLOAT32 else math.nan), unit


def looks_numeric(text: str) -> bool:
    parts = split_number(text)
    return parts is not None and any(fits(parts[1]) for fits in _IS_NUMBER.values())


def decimal_votes(texts: Iterable[str]) -> tuple[dict[str, int], str | None]:
    """How many values fit one decimal mark alone, and a value that fits both, like 1,234."""
    votes, ambiguous = {".": 0, ",": 0}, None
    for text in texts:
        if ("." in text or "," in text) and (parts := split_number(text)):
            marks = [mark for mark, fits in _IS_NUMBER.items() if fits(parts[1])]
            if len(marks) == 1:
                votes[marks[0]] += 1
            elif marks and re.search("[.,]", parts[1]) and "," not in (ambiguous or ""):
                ambiguous = text
    return votes, ambiguous


def file_decimal(columns: Iterable[pa.Array]) -> str | None:
    """The decimal mark that the first values of a file's columns of numbers agree on."""
    marks: set[str] = set()
    for cells in filter(arrow.is_text, columns):
        if not may_contain(cells, ",") and ("." in marks or not may_contain(cells, ".")):
            continue
        texts = [text.strip() for text in arrow.as_text(cells[:200]).to_pylist()]
        if all(text.lower() in MISSING or looks_numeric(text) for text in texts):
            marks.update(mark for mark, votes in decimal_votes(texts)[0].items() if votes)
    return marks.pop() if len(marks) == 1 else None


def plain_numbers(cells: pa.Array, marks: str, missing: Sequence[str]) -> np.ndarray | None:
    """The fast path: all cells as float64, or None if any cell needs `read_number`.

    `marks` is the decimal mark followed by the thousands mark. A mark that is unknown is left out.
    """
    if not arrow.is_text(cells) and not pa.types.is_boolean(cells.type):
        values = to_numpy(cells.cast(pa.float64(), safe=False))
    elif (parsed := _cast_to_floats(arrow.as_text(cells), marks, missing)) is not None:
        values = parsed
    else:
        return None
    if codes := missing_codes(missing):
        values = np.where(np.isin(values, codes), np.nan, values)
    return None if (np.abs(values) > _LARGEST_FLOAT32).any() else values


def missing_codes(missing: Sequence[str]) -> list[float]:
    """The numbers among the user's spellings of no value, so that -999 also covers -999.0."""
    return [float(s) for s in missing if re.fullmatch(r"[-+]?(\d+\.?\d*|inf)", s)]


def iso_dates(texts: pa.Array) -> np.ndarray | None:
    """The fast path: all values in seconds, or None if any is not ISO 8601."""
    texts = blank_to_null(texts, pc.is_in(texts, value_set=from_strings([""])))
    for zone in (None, "UTC"):
        try:
            texts[:16].cast(pa.timestamp("us", zone))
            micros = texts.cast(pa.timestamp("us", zone)).cast(pa.int64())
        except pa.ArrowInvalid:
            continue
        return to_numpy(micros.cast(pa.float64(), safe=False)) / 1e6
    return None


def read_date(text: str) -> dict[str, float]:
    """The date in seconds, for each order of day and month (such as `dmy`) that fits the text.

    The key is "" if the text is unambiguous. The result is empty if the text is no date.
    """
    text, seconds = text.lower(), 0.0
    if len(text) > 60:
        return {}
    if ":" in text and (clock := _CLOCK.search(text)):
        hour, minute, second, half, sign, zone_hours, zone_minutes = clock.groups("0")
        hours = int(hour) if half == "0" else int(hour) % 12 + 12 * (half == "pm")
        if hours > 24 or int(minute) > 59:
            return {}
        offset = (int(zone_hours) * 60 + int(zone_minutes)) * (-1 if sign == "-" else 1)
        seconds = (hours * 60 + int(minute) - offset) * 60 + float(second.replace(",", "."))
        text = text[: clock.start()]
    return {order: day * DAY + seconds for order, day in _read_day(text)}


def numbered_date(text: str) -> float:
    """A date given as a number: a year, 20240131, a spreadsheet's serial, or Unix time."""
    if not re.fullmatch(r"\d{4,19}([.,]\d+)?|\d(\.\d+)?e\+1\d", text):
        return math.nan
    text = text.removesuffix(".0")  # pandas adds this in a column with blanks.
    if re.fullmatch(r"(1[89]|2[01])\d\d(\d{4})?", text):
        day = _day_number(text[:4], text[4:6] or 1, text[6:] or "1")
        return math.nan if day is None else float(day * DAY)
    value = float(text.replace(",", "."))
    if value < 100_000:
        return float(round((value - 25_569) * DAY))
    while value > 1e11:  # Milliseconds, microseconds or nanoseconds.
        value /= 1000
    return value


def format_date(seconds: float) -> str:
    return str(np.datetime64(math.floor(seconds / DAY), "D"))


@lru_cache(maxsize=1 << 15)
def _read_day(text: str) -> tuple[tuple[str, int], ...]:
    readings: dict[str, tuple[str, str | int, str]] = {}
    if match := _NUMERIC_DATE.fullmatch(text):
        first, mark, second, third = match.groups()
        if len(first) == 4:
            readings[""] = (first, second, third)
        elif len(third) == 4 or (len(third) == 2 and (mark != "." or len(first + second) == 4)):
            readings["dmy"] = (third, second, first)
            if mark != "." or int(second) > 12:  # Dates with points have the day first.
                readings["mdy"] = (third, first, second)
            if len(first) == len(third) == 2:
                readings["ymd"] = (first, second, third)
    elif match := re.fullmatch(r"(\d{4})-(\d\d)", text):
        readings[""] = (match[1], match[2], "1")
    else:
        words = re.split(r"[-/., ]+", re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", _WEEKDAY.sub("", text)))
        months = [MONTHS[word] for word in words if word in MONTHS]
        digits = [word for word in words if word.isdecimal()]
        if len(words) == 3 and len(months) == 1 and len(digits) == 2:
            year, day = digits if len(digits[0]) == 4 else digits[::-1]
            readings[""] = (year, months[0], day)
    days = ((order, _day_number(*parts)) for order, parts in readings.items())
    return tuple((order, day) for order, day in days if day is not None)


def _day_number(year: str, month: str | int, day: str) -> int | None:
    century = 0 if len(year) > 2 else 1900 if int(year) > 68 else 2000
    try:
        return datetime.date(int(year) + century, int(month), int(day)).toordinal() - _EPOCH
    except (ValueError, OverflowError):
        return None


def _cast_to_floats(cells: pa.Array, marks: str, missing: Sequence[str]) -> np.ndarray | None:
    # A cast that fails costs far more than one that works, so the cells are tidied first.
    if may_contain(cells, " "):
        cells = pc.ascii_trim_whitespace(cells)
    absent = from_strings([*SPELLINGS, *missing]) if missing else _COMMON_MISSING
    cells = blank_to_null(cells, pc.is_in(cells, value_set=absent))
    for mark in ".,":
        if mark != marks[:1] and may_contain(cells, mark):
            if mark not in marks:
                return None
            if pc.match_substring_regex(cells, rf"^[-+]?{_NUMBER_BY_MARK[marks[0]]}$").false_count:
                return None
            cells = pc.replace_substring(cells, mark, "")
    if marks[:1] == ",":
        cells = pc.replace_substring(cells, ",", ".")
    try:
        cells[:16].cast(pa.float64())
        return to_numpy(cells.cast(pa.float64()))
    except pa.ArrowInvalid:
        return None
