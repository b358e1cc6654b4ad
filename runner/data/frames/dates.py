"""Dates and times in their usual spellings, as seconds since 1970. Offsets are turned into UTC."""

import datetime
import math
import re
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.data.frames.arrow import blank_to_null, from_strings, to_numpy

DAY = 86_400
_EPOCH = datetime.date(1970, 1, 1).toordinal()
_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
MONTHS = {
    name[:length]: number
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for length in (3, 4, 9)
}
_CLOCK = re.compile(
    r"(?:t|,? +(?:at )?)(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))?\s?([ap]m)?"
    r" ?(?:z|utc|gmt)? ?(?:([-+])(\d\d):?(\d\d)?)?$"
)
_IN_DIGITS = re.compile(r"(\d{1,4})([-/.年]) ?(\d\d?)(?:\2|月) ?(\d{4}|\d\d?)日?")
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +")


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
    """What the text means under each order of day and month that makes it a date.

    The key is "" where there is no order to choose, and nothing is there if it is no date.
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


@lru_cache(maxsize=1 << 15)
def _read_day(text: str) -> tuple[tuple[str, int], ...]:
    readings: dict[str, tuple[str, str | int, str]] = {}
    if match := _IN_DIGITS.fullmatch(text):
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


def numbered_date(text: str) -> float:
    """A date given as a number: a year, 20240131, a spreadsheet's serial, or Unix time."""
    if not re.fullmatch(r"\d{4,19}([.,]\d+)?|\d(\.\d+)?e\+1\d", text):
        return math.nan
    text = text.removesuffix(".0")  # As pandas writes whole numbers in a column with blanks.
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
