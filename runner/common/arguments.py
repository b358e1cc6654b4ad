"""Checks of the built-in models' and readers' arguments, which Python callers get too.

`key` is the argument's name in a config. Each check returns the value.
"""

import codecs
from collections.abc import Collection, Sequence
from numbers import Real
from typing import TypeVar

from runner.errors import ConfigError, did_you_mean

_Choice = TypeVar("_Choice", bound=str)


def one_of(key: str, value: object, choices: Collection[_Choice]) -> _Choice:
    """The choice that the value names, in any letter case."""
    for choice in choices:
        if choice == str(value).lower():
            return choice
    raise ConfigError(f"{key} can't be '{value}'. {did_you_mean(str(value), choices)}")


def whole_number(key: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ConfigError(f"{key} must be a whole number from {least} up, but is {value!r}.")
    return value


def sizes(key: str, values: Sequence[int]) -> list[int]:
    if not isinstance(values, Sequence) or not all(type(n) is int and n > 0 for n in values):
        raise ConfigError(
            f"{key} must be a list of whole numbers above 0, not {values!r}. "
            f"For example: '{key}=[2,4]'."
        )
    return list(values)


def share(key: str, value: float) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < 1:
        raise ConfigError(f"{key} must be at least 0 and below 1, but is {value!r}.")
    return value


def flag(key: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(f"{key} must be true or false, but is {value!r}.")
    return value


def codec(key: str, name: object) -> str:
    try:
        "".encode(str(name))  # Refuses codecs that are not for text, such as base64.
        return codecs.lookup(str(name)).name
    except LookupError:
        raise ConfigError(
            f"{key}={name} is not an encoding. "
            "Common ones are utf-8, utf-16, cp1252, cp1251, shift_jis and gb18030."
        ) from None
