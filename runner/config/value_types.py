"""The types of single values: pydantic's, with the spellings that command lines and YAML bring."""

import types
import typing
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Literal

from pydantic import Field, GetCoreSchemaHandler, TypeAdapter, WrapValidator
from pydantic_core import CoreSchema

PENDING = object()
"""Stands for a value that needs a fact about the data. Every type here reads it as None."""

_TRUTH = {"true": True, "yes": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False}


@dataclass(frozen=True)
class Accepts:
    """Annotates a type with its other spellings, and with its name in error messages.

    Args:
        read: Turns a value as given into one for pydantic to check. None makes it invalid.
        wanted: What follows "must be" in a message. A Literal needs none, as it lists its options.
    """

    read: Callable[[object], object]
    wanted: str = ""

    def __get_pydantic_core_schema__(self, kind: type, handler: GetCoreSchemaHandler) -> CoreSchema:
        return WrapValidator(self._validate).__get_pydantic_core_schema__(kind, handler)

    def _validate(self, given: object, check: Callable[[object], object]) -> object:
        if given is PENDING:
            return None
        checked = check(value := self.read(given))
        # An int stays an int, because checkpoints hold a digest of the settings' repr.
        return value if type(value) is int and type(checked) is float else checked


def as_number(value: object) -> float | None:
    """The number that a value stands for. Text counts, as the environment gives only that."""
    for kind in (int, float) if isinstance(value, str) else ():
        with suppress(ValueError):
            return kind(str(value))
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def as_text(value: object) -> str | None:
    return None if value in (None, "") or isinstance(value, dict | list) else str(value)


def as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def any_case(aliases: dict[str, str] | None = None) -> Accepts:
    """For a Literal whose options may be typed in capitals, or by the other names in `aliases`."""
    return Accepts(lambda value: (aliases or {}).get(str(value).lower(), str(value).lower()))


Whole = Annotated[int, Accepts(as_number, "a whole number")]
Whole0 = Annotated[int, Field(ge=0), Accepts(as_number, "a whole number, 0 or more")]
Whole1 = Annotated[int, Field(ge=1), Accepts(as_number, "a whole number, 1 or more")]
_Finite = Annotated[float, Field(allow_inf_nan=False)]
Number = Annotated[_Finite, Accepts(as_number, "a number")]
NonNegative = Annotated[_Finite, Field(ge=0), Accepts(as_number, "a number at least 0")]
Positive = Annotated[_Finite, Field(gt=0), Accepts(as_number, "a number above 0")]
Share = Annotated[float, Field(ge=0, lt=1), Accepts(as_number, "a number at least 0 and below 1")]
Flag = Annotated[bool, Accepts(lambda value: _TRUTH.get(str(value).lower()), "true or false")]
Text = Annotated[str, Accepts(as_text, "text")]
Texts = Annotated[list[Text], Accepts(lambda v: [] if v is None else as_list(v), "text")]
Auto = Annotated[Literal["auto"], any_case()]


adapter = cache(TypeAdapter[object])
"""The validator of one of these types, built at first use."""


def union_members(annotation: object) -> tuple[object, ...]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def choices(annotation: object) -> tuple[str, ...]:
    """The options of an annotated Literal, which may be optional."""
    inner = typing.get_args(union_members(annotation)[0])
    return typing.get_args(inner[0]) if inner and typing.get_origin(inner[0]) is Literal else ()


def wanted(annotation: object) -> str:
    """One of these types, or a union of them, in words."""
    if len(members := union_members(annotation)) > 1:
        return ", or ".join(map(wanted, members))
    if options := choices(annotation):
        return " or ".join(filter(None, [", ".join(options[:-1]), options[-1]]))
    return "null" if annotation is types.NoneType else str(typing.get_args(annotation)[-1].wanted)


def must_be(key: str, description: str, given: object) -> str:
    return f"{key} must be {description}, but is {'null' if given is None else repr(given)}."
