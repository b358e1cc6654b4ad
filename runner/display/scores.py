"""How a metric's value is written: its digits, whether in percent, and the spread after its ±."""

import re
from collections.abc import Collection
from contextvars import ContextVar
from typing import NamedTuple

from runner.display.text import number


class Notation(NamedTuple):
    spread: str = "sd"
    """sd, or ci for half the width of the mean's confidence interval."""
    digits: int | None = None
    shares: Collection[str] = ()
    """The metrics to write in percent."""


NOTATION = ContextVar("notation", default=Notation())  # noqa: B039  # A tuple can't change.
"""`show` and `compare` set it from their flags."""


def is_percent(metric: str) -> bool:
    """`metric` may be a table's heading, as in `last val/accuracy` or `val/accuracy at best`."""
    return re.sub(r"^(last|best) | at best$", "", metric) in NOTATION.get().shares


def heading(metric: str) -> str:
    return f"{metric} (%)" if is_percent(metric) else metric


def score(metric: str, value: float | None) -> str:
    digits = NOTATION.get().digits
    if value is not None and is_percent(metric):
        value, digits = 100 * value, 2 if digits is None else digits
    return number(value) if digits is None or value is None else f"{value:.{digits}f}"


def csv_score(metric: str, value: float | None) -> float | None:
    """The value as a number, with every digit unless `--digits` was given."""
    if value is None:
        return None
    value, digits = 100 * value if is_percent(metric) else value, NOTATION.get().digits
    return value if digits is None else round(value, digits)
