"""Values as text. A user's text is never interpreted as markup or as a control code."""

import json
import math
import os
import re
import textwrap
from pathlib import Path

from rich.text import Text

from runner.common.files.addresses import with_addresses

_TIME_UNITS = (("y", 365 * 86400), ("d", 86400), ("h", 3600), ("m", 60))
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(value: object) -> str:
    """The value's text, with control codes written as escapes."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], with_addresses(str(value)))


def one_line(value: object) -> str:
    """As `printable`, with line breaks and tabs escaped too."""
    if isinstance(value, str) and value.isprintable():
        return with_addresses(value)
    return printable(value).replace("\n", "\\n").replace("\t", "\\t")


def literal(value: object, style: str = "") -> Text:
    """The value as Rich text in which nothing is interpreted."""
    return Text(printable(value), style=style)


def number(value: object) -> str:
    """Four decimals where that shows the value well; an undefined one is a dash."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "-"
    if isinstance(value, bool) or not isinstance(value, int | float):
        return printable(value)
    if isinstance(value, int):
        return f"{value:,}"
    if value == 0 or 1e-3 <= abs(value) < 1000:
        return f"{value:.4f}"
    return f"{value:,.1f}" if 1000 <= abs(value) < 1e7 else f"{value:.2e}"


def cell_text(value: object) -> str:
    """As `number`, but a whole float, such as a weighted count, has no decimals."""
    if isinstance(value, list):  # A tensor in a cell may be long.
        items = setting_text(value, 4).replace(",", ", ")
        return printable(textwrap.shorten(items, 80, placeholder=" ..."))
    return number(int(value) if isinstance(value, float) and value.is_integer() else value)


def setting_text(value: object, digits: int = 15) -> str:
    """The value as it would be typed in an override."""
    if isinstance(value, str):
        return value or "''"
    if isinstance(value, list):
        return f"[{','.join(setting_text(item, digits) for item in value)}]"
    if isinstance(value, float):
        return f"{value:.{digits}g}"
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)


def age(seconds: float) -> str:
    unit, size = next((each for each in _TIME_UNITS if seconds >= each[1]), ("s", 1))
    return f"{max(0, int(seconds // size))}{unit}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{rest:02}" if hours else f"{minutes}:{rest:02}"


def elapsed(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return duration(seconds) if seconds >= 60 else f"{seconds:.{1 if seconds >= 1 else 2}f}s"


def short_path(path: str | Path) -> str:
    """The path from the working folder, if it lies within that."""
    return with_addresses(str(path)).removeprefix(f"{Path.cwd()}{os.sep}")
