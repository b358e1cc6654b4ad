"""Checks of single values. A rule returns the value in its proper type, or says what it wanted."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from runner.errors import closest


class UnwantedError(Exception):
    def __init__(self, wanted: str, advice: str = "") -> None:
        self.wanted, self.advice = wanted, advice


Rule = Callable[[Any], Any]
_TRUTH = {"true": True, "yes": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False}


def as_number(value: Any) -> float | None:
    """The number that a value stands for. Text counts, as the environment gives only that."""
    if isinstance(value, str):
        for kind in (int, float):
            try:
                return kind(value)
            except ValueError:
                continue
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def whole(least: int | None = None) -> Rule:
    def check(value: Any) -> int:
        found = as_number(value)
        if found is None or found % 1 != 0 or (least is not None and found < least):
            raise UnwantedError("a whole number" + ("" if least is None else f", {least} or more"))
        return int(found)

    return check


def number(
    least: float | None = None, *, above: float | None = None, below: float | None = None
) -> Rule:
    bounds = {"at least": least, "above": above, "below": below}
    said = " and ".join(f"{name} {bound:g}" for name, bound in bounds.items() if bound is not None)

    def check(value: Any) -> float:
        found = as_number(value)
        if (
            found is None
            or not math.isfinite(found)
            or (least is not None and found < least)
            or (above is not None and found <= above)
            or (below is not None and found >= below)
        ):
            raise UnwantedError(f"a number {said}".strip())
        return found

    return check


def flag(value: Any) -> bool:
    if str(value).lower() not in _TRUTH:
        raise UnwantedError("true or false")
    return _TRUTH[str(value).lower()]


def text(value: Any) -> str:
    if value is None or value == "" or isinstance(value, dict | list):
        raise UnwantedError("text")
    return str(value)


def texts(value: Any) -> list[str]:
    return [] if value is None else [text(v) for v in (value if type(value) is list else [value])]


def anything(value: Any) -> Any:
    return value


def mapping(value: Any) -> dict[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise UnwantedError("a mapping of names to values")
    return value or {}


def one_of(*options: str, aliases: dict[str, str] | None = None) -> Rule:
    def check(value: Any) -> str:
        word = (aliases or {}).get(str(value).lower(), str(value).lower())
        if word not in options:
            match = closest(word, options)
            wanted = f"{', '.join(options[:-1])} or {options[-1]}"
            raise UnwantedError(wanted, f"Did you mean '{match}'?" if match else "")
        return word

    vars(check)["options"] = options  # For shell completion.
    return check


@dataclass(frozen=True)
class Either:
    """A rule, or one special value: null, or a word such as "auto"."""

    special: str | None
    rule: Rule

    def __call__(self, value: Any) -> Any:
        if str(value).lower() == str(self.special).lower():
            return self.special
        try:
            return self.rule(value)
        except UnwantedError as error:
            wanted = f"{error.wanted}, or {self.special or 'null'}"
            raise UnwantedError(wanted, error.advice) from None


def optional(rule: Rule) -> Rule:
    return Either(None, rule)


def auto_or(rule: Rule) -> Rule:
    return Either("auto", rule)
