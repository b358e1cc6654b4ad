"""Values for CSV files that people open in a spreadsheet."""

import json
import math
import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
# Spreadsheets skip leading blanks, and some accept the full-width forms of the four signs.
_FORMULA = re.compile(r"[\t\r]|[\s\0\ufeff]*[-=+@\uff1d\uff0b\uff0d\uff20]")
_NEGATIVE_NUMBER = re.compile(r"-(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)


def escape_formula(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text


def cell(value: object) -> str | float:
    """A safe cell: a number with every digit, or else text with no formula or control code."""
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return ""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    text = value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
    return escape_formula(_CONTROL.sub(lambda match: ascii(match[0])[1:-1], text))
