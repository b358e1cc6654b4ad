"""The settings of `data=table`, checked and in one spelling."""

from __future__ import annotations

import codecs
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from runner.data.table.names import clean
from runner.errors import ConfigError

Names = str | float | Sequence[str | float] | None
"""One name or several. YAML turns a name such as 2024 into a number."""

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
    def checked(cls, **given: Any) -> Dialect:
        dialect = cls(**given)
        dialect.missing = as_names("missing", given.get("missing"))
        dialect.sheet = as_name("sheet", given.get("sheet"))
        dialect.skip = [whole("skip", line, 1) for line in _as_list(given.get("skip"))]
        if (header := given.get("header")) is not None:
            dialect.header = None if header is True else whole("header", header or 0, 0)
        if dialect.delimiter is not None:
            text = str(dialect.delimiter)
            dialect.delimiter = text = _DELIMITERS.get(text.lower(), text)
            if len(text) != 1 or not text.isascii() or text in '"\r\n\0':
                raise ConfigError(
                    "data.delimiter must be one ASCII character, or comma, semicolon, tab, pipe "
                    f"or space, but is {text!r}."
                )
        if dialect.decimal is not None:
            dialect.decimal = _DECIMALS.get(str(dialect.decimal).lower()) or one_of(
                "decimal", dialect.decimal, ("point", "comma")
            )
        if dialect.date_order is not None:
            dialect.date_order = one_of("date_order", dialect.date_order, ("dmy", "mdy", "ymd"))
        if dialect.encoding is not None:
            try:
                "".encode(str(dialect.encoding))
                dialect.encoding = codecs.lookup(str(dialect.encoding)).name
            except LookupError:
                raise ConfigError(
                    f"data.encoding={dialect.encoding} is not an encoding. "
                    "Common ones are utf-8, utf-16, cp1252, cp1251, shift_jis and gb18030."
                ) from None
        if not isinstance(dialect.quoted, bool):
            raise ConfigError(f"data.quoted must be true or false, but is {dialect.quoted!r}.")
        return dialect

    def for_other_files(self) -> Dialect:
        return replace(self, binding=False, skip=[], header=0 if self.header == 0 else None)


@dataclass
class Options:
    task: str
    target: list[str]
    weight: str | None
    group: str | None
    time: str | None
    features: list[str] | None
    drop: list[str]
    types: dict[str, list[str]]
    """The columns that the user has declared to be of each type."""
    max_categories: int
    text_features: int | None
    missing_target: str
    unseen_label: str
    dialect: Dialect


def as_names(key: str, value: Any) -> list[str]:
    items = _as_list(value)
    if any(item is None or isinstance(item, Mapping | list | tuple) for item in items):
        raise ConfigError(f"data.{key} takes a name or a list such as [a,b], but is {value!r}.")
    return list(dict.fromkeys(clean(str(item)) for item in items))


def as_name(key: str, value: Any) -> str | None:
    names = as_names(key, value)
    if len(names) > 1:
        raise ConfigError(f"data.{key} takes one name, but has {len(names)}.")
    return names[0] if names else None


def whole(key: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ConfigError(f"data.{key} must be a whole number from {least} up, but is {value!r}.")
    return value


def one_of(key: str, value: Any, choices: Sequence[str]) -> str:
    if str(value).lower() not in choices:
        raise ConfigError(f"data.{key} must be one of {', '.join(choices)}, but is {value!r}.")
    return str(value).lower()


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]
