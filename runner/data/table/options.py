"""The settings of `data=table`, checked and in one spelling."""

from __future__ import annotations

import codecs
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias, TypeVar

from runner.common.targets import Targets
from runner.data.table.names import clean
from runner.errors import ConfigError

Names = str | float | Sequence[str | float] | None
"""One name or several. YAML turns a name such as 2024 into a number."""
ColumnType: TypeAlias = Literal["numeric", "categorical", "date", "text", "id", "empty", "unused"]
"""The last three make no features."""
Policy: TypeAlias = Literal["error", "drop"]
POLICIES: tuple[Policy, ...] = ("error", "drop")
_Choice = TypeVar("_Choice", bound=str)

_DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "pipe": "|", "space": " "}
_DECIMALS = {"point": ".", "dot": ".", ".": ".", "comma": ",", ",": ","}


@dataclass
class Dialect:
    """How a file is written. What is None is detected."""

    sheet: str | None = None
    header: int | None = None
    """The header's line number, or 0 if there is none."""
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    date_order: str | None = None
    quoted: bool = True
    skip: list[int] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    binding: bool = True
    """False for other files than the training file: the settings then only settle doubts."""

    @classmethod
    def checked(
        cls,
        sheet: object = None,
        header: object = None,
        delimiter: object = None,
        decimal: object = None,
        encoding: object = None,
        date_order: object = None,
        quoted: object = True,
        skip: object = None,
        missing: object = None,
    ) -> Dialect:
        """From the values as a user gives them."""
        if not isinstance(quoted, bool):
            raise ConfigError(f"data.quoted must be true or false, but is {quoted!r}.")
        return cls(
            as_name("sheet", sheet),
            None if header is None or header is True else whole_number("header", header or 0, 0),
            None if delimiter is None else _delimiter(str(delimiter)),
            None if decimal is None else _decimal(decimal),
            None if encoding is None else _codec(str(encoding)),
            None if date_order is None else one_of("date_order", date_order, ("dmy", "mdy", "ymd")),
            quoted,
            [whole_number("skip", line, 1) for line in _as_list(skip)],
            as_names("missing", missing),
        )

    def for_other_files(self) -> Dialect:
        return replace(self, binding=False, skip=[], header=0 if self.header == 0 else None)


@dataclass
class Options:
    task: Targets
    target: list[str]
    weight: str | None
    group: str | None
    time: str | None
    features: list[str] | None
    drop: list[str]
    types: dict[ColumnType, list[str]]
    """The columns that the user has declared to be of each type."""
    max_categories: int
    text_features: int | None
    missing_target: Policy
    unseen_label: Policy
    dialect: Dialect


def as_names(key: str, value: object) -> list[str]:
    items = _as_list(value)
    if any(item is None or isinstance(item, Mapping | list | tuple) for item in items):
        raise ConfigError(f"data.{key} takes a name or a list such as [a,b], but is {value!r}.")
    return list(dict.fromkeys(clean(str(item)) for item in items))


def as_name(key: str, value: object) -> str | None:
    names = as_names(key, value)
    if len(names) > 1:
        raise ConfigError(f"data.{key} takes one name, but has {len(names)}.")
    return names[0] if names else None


def whole_number(key: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ConfigError(f"data.{key} must be a whole number from {least} up, but is {value!r}.")
    return value


def one_of(key: str, value: object, choices: Sequence[_Choice]) -> _Choice:
    for choice in choices:
        if choice == str(value).lower():
            return choice
    raise ConfigError(f"data.{key} must be one of {', '.join(choices)}, but is {value!r}.")


def _delimiter(text: str) -> str:
    text = _DELIMITERS.get(text.lower(), text)
    if len(text) != 1 or not text.isascii() or text in '"\r\n\0':
        raise ConfigError(
            "data.delimiter must be one ASCII character, or comma, semicolon, tab, pipe "
            f"or space, but is {text!r}."
        )
    return text


def _decimal(value: object) -> str:
    return _DECIMALS.get(str(value).lower()) or one_of("decimal", value, ("point", "comma"))


def _codec(name: str) -> str:
    try:
        "".encode(name)  # Refuses codecs that are not for text, such as base64.
        return codecs.lookup(name).name
    except LookupError:
        raise ConfigError(
            f"data.encoding={name} is not an encoding. "
            "Common ones are utf-8, utf-16, cp1252, cp1251, shift_jis and gb18030."
        ) from None


def _as_list(value: object) -> list[object]:
    if value is None:
        return []
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]
