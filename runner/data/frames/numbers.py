"""Numbers as people write them: 1.234,5 and (12) and $3 and 7 kg."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.data.frames import arrow

MISSING = frozenset(
    {"", "na", "n/a", "n.a.", "nan", "nat", "null", "none", "nil", "missing", "<na>", "\\n"}
    | {"?", "-", "--", ".", "\u2013", "\u2014"}
    | {"#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}
)
"""What stands for "no value" among numbers and dates, in lower case."""

SPELLINGS = sorted({case(text) for text in MISSING for case in (str, str.upper, str.title)})
"""The same in the usual letter cases, for exact matching."""

_COMMON_MISSING = arrow.from_strings(SPELLINGS)
_LARGEST = float(np.finfo(np.float32).max)
_OTHER = {".": ",", ",": "."}
_DIGITS = {
    mark: rf"(?:(?:\d+|[1-9]\d{{0,2}}(?:(?:[{other} ']\d\d)*[{other} ']\d{{3}})+)(?:[{mark}]\d*)?"
    rf"|[{mark}]\d+)(?:[eE][-+]?\d+)?"
    for mark, other in _OTHER.items()
}
_IS_DIGITS = {mark: re.compile(pattern).fullmatch for mark, pattern in _DIGITS.items()}
_CURRENCY = r"(?:[A-Z]{0,2}[$€£¥₹₩₽₺₪]|USD|EUR|GBP|CHF|JPY)"
_PARTS = re.compile(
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
    if len(text) > 400 or not (m := _PARTS.fullmatch(text[1:-1] if bracketed else text)):
        return None
    negative = bracketed or "-" in m["sign"] + m["inner"] + m["trailing"]
    return -1 if negative else 1, m["digits"], m["before"] + (m["after"] or "").strip()


def read_number(text: str, decimal: str) -> tuple[float, str]:
    """The value, which is NaN if this is no number that float32 can hold, and the unit."""
    parts = split_number(text)
    if parts is None or not _IS_DIGITS[decimal](parts[1]):
        return math.nan, ""
    sign, digits, unit = parts
    for mark in (_OTHER[decimal], " ", "'"):
        digits = digits.replace(mark, "")
    value = sign * float(digits.replace(",", "."))
    if unit == "%":
        value /= 100
    return (value if abs(value) <= _LARGEST else math.nan), unit


def looks_numeric(text: str) -> bool:
    parts = split_number(text)
    return parts is not None and any(fits(parts[1]) for fits in _IS_DIGITS.values())


def decimal_votes(texts: Iterable[str]) -> tuple[dict[str, int], str | None]:
    """How many values fit one decimal mark alone, and a value that fits both, like 1,234."""
    votes, doubtful = {".": 0, ",": 0}, None
    for text in texts:
        if ("." in text or "," in text) and (parts := split_number(text)):
            marks = [mark for mark, fits in _IS_DIGITS.items() if fits(parts[1])]
            if len(marks) == 1:
                votes[marks[0]] += 1
            elif marks and re.search("[.,]", parts[1]) and "," not in (doubtful or ""):
                doubtful = text
    return votes, doubtful


def file_decimal(columns: Iterable[pa.Array]) -> str | None:
    """The decimal mark that the first values of a file's columns of numbers agree on."""
    marks: set[str] = set()
    for cells in filter(arrow.is_text, columns):
        if not arrow.may_contain(cells, ",") and (
            "." in marks or not arrow.may_contain(cells, ".")
        ):
            continue
        texts = [text.strip() for text in arrow.as_text(cells[:200]).to_pylist()]
        if all(text.lower() in MISSING or looks_numeric(text) for text in texts):
            marks.update(mark for mark, votes in decimal_votes(texts)[0].items() if votes)
    return marks.pop() if len(marks) == 1 else None


def plain_numbers(cells: pa.Array, marks: str, missing: Sequence[str]) -> np.ndarray | None:
    """The fast path: all cells as float64, or None if any needs a closer look.

    `marks` holds the decimal mark, if there may be one, and then the thousands mark, likewise.
    """
    if not arrow.is_text(cells) and not pa.types.is_boolean(cells.type):
        values = arrow.to_numpy(cells.cast(pa.float64(), safe=False))
    elif (parsed := _cast(arrow.as_text(cells), marks, missing)) is not None:
        values = parsed
    else:
        return None
    if codes := missing_codes(missing):
        values = np.where(np.isin(values, codes), np.nan, values)
    return None if (np.abs(values) > _LARGEST).any() else values


def missing_codes(missing: Sequence[str]) -> list[float]:
    """The numbers among the user's spellings of no value, so that -999 also covers -999.0."""
    return [float(s) for s in missing if re.fullmatch(r"[-+]?(\d+\.?\d*|inf)", s)]


def _cast(cells: pa.Array, marks: str, missing: Sequence[str]) -> np.ndarray | None:
    # A cast that fails costs far more than one that works, so the cells are tidied first.
    if arrow.may_contain(cells, " "):
        cells = pc.ascii_trim_whitespace(cells)
    absent = (
        pa.concat_arrays([_COMMON_MISSING, arrow.from_strings(missing)])
        if missing
        else _COMMON_MISSING
    )
    cells = arrow.blank_to_null(cells, pc.is_in(cells, value_set=absent))
    for mark in ".,":
        if mark != marks[:1] and arrow.may_contain(cells, mark):
            if mark not in marks:
                return None
            if pc.match_substring_regex(cells, rf"^[-+]?{_DIGITS[marks[0]]}$").false_count:
                return None
            cells = pc.replace_substring(cells, mark, "")
    if marks[:1] == ",":
        cells = pc.replace_substring(cells, ",", ".")
    try:
        cells[:16].cast(pa.float64())
        return arrow.to_numpy(cells.cast(pa.float64()))
    except pa.ArrowInvalid:
        return None
