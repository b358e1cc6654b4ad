"""How a file of rows is written: its sheet, header, delimiter, decimal mark and encoding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace

from runner.common.arguments import codec, flag, one_of, whole_number
from runner.data.frames.names import clean
from runner.errors import ConfigError

_DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "pipe": "|", "space": " "}
_DECIMALS = {"point": ".", "dot": ".", ".": ".", "comma": ",", ",": ","}
_DATE_ORDERS = ("dmy", "mdy", "ymd")


@dataclass
class Dialect:
    """How a file is written. A setting that is None is detected from the file."""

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
    """True for the training file. For other files, the settings only resolve ambiguities."""

    @classmethod
    def checked(cls, /, **given: object) -> Dialect:
        """A dialect from the user's `data.*` settings. Unrelated settings are ignored."""
        header, delimiter, decimal = map(given.get, ("header", "delimiter", "decimal"))
        encoding, date_order = given.get("encoding"), given.get("date_order")
        is_detected = header is None or header is True
        return cls(
            as_name("sheet", given.get("sheet")),
            None if is_detected else whole_number("data.header", header or 0, 0),
            None if delimiter is None else _delimiter(str(delimiter)),
            None if decimal is None else _decimal(decimal),
            None if encoding is None else codec("data.encoding", encoding),
            None if date_order is None else one_of("data.date_order", date_order, _DATE_ORDERS),
            flag("data.quoted", given.get("quoted", True)),
            [whole_number("data.skip", line) for line in _as_list(given.get("skip"))],
            as_names("missing", given.get("missing")),
        )

    def changed(self, options: Mapping[str, object]) -> Dialect:
        """The dialect of another file, for which these `data.*` settings were given."""
        known = {f.name for f in fields(Dialect)} - {"binding"}
        if unknown := sorted(set(options) - known):
            raise ConfigError(
                f"data.{unknown[0]} was fixed in training. What can change for another file: "
                f"{', '.join(sorted(known))}, missing_target, unseen_label."
            )
        kept = {key: getattr(self, key) for key in ("header", "quoted", "missing", "date_order")}
        return Dialect.checked(**kept | dict(options)) if options else self

    def for_other_files(self) -> Dialect:
        return replace(self, binding=False, skip=[], header=0 if self.header == 0 else None)


def as_names(key: str, value: object) -> list[str]:
    """The option `data.<key>` as a list of names, without duplicates."""
    items = _as_list(value)
    if any(item is None or isinstance(item, Mapping | list | tuple) for item in items):
        raise ConfigError(f"data.{key} takes a name or a list such as [a,b], but is {value!r}.")
    return list(dict.fromkeys(clean(str(item)) for item in items))


def as_name(key: str, value: object) -> str | None:
    names = as_names(key, value)
    if len(names) > 1:
        raise ConfigError(f"data.{key} takes one name, but has {len(names)}.")
    return names[0] if names else None


def _delimiter(text: str) -> str:
    text = _DELIMITERS.get(text.lower(), text)
    if len(text) != 1 or not text.isascii() or text in '"\r\n\0':
        raise ConfigError(
            "data.delimiter must be one ASCII character, or comma, semicolon, tab, pipe "
            f"or space, but is {text!r}."
        )
    return text


def _decimal(value: object) -> str:
    return _DECIMALS.get(str(value).lower()) or one_of("data.decimal", value, ("point", "comma"))


def _as_list(value: object) -> list[object]:
    if value is None:
        return []
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]
