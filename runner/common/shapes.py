"""Whether a value read from JSON has the type of a record.

pydantic could tell, but it takes the standard TypedDict only from Python 3.12 on.
"""

from collections.abc import Iterable, Mapping
from enum import EnumType
from functools import cache
from types import UnionType
from typing import Literal, Union, get_args, get_origin, get_type_hints, is_typeddict


def misfit(value: object, shape: object) -> str | None:
    """The dotted key of the first part that is missing or of another type. "" is `value` itself."""
    origin, arguments = get_origin(shape), get_args(shape)
    if origin in (Union, UnionType):
        found = [misfit(value, each) for each in arguments]
        return None if None in found else max(map(str, found))
    if isinstance(value, dict) and isinstance(shape, type) and is_typeddict(shape):
        wanted = {k: v for k, v in _fields(shape).items() if k in value or k in required(shape)}
        return misfit_among(value, wanted)
    if isinstance(value, dict) and origin is dict:
        return _first((key, item, arguments[1]) for key, item in value.items())
    if isinstance(value, list) and origin is list:
        return _first((str(number), item, arguments[0]) for number, item in enumerate(value))
    if origin is Literal or isinstance(shape, EnumType):
        options = list(shape) if isinstance(shape, EnumType) else arguments
        return None if value in options else ""
    return None if shape in (object, type(value)) or (shape, type(value)) == (float, int) else ""


def misfit_among(content: Mapping[str, object], shapes: Mapping[str, object]) -> str | None:
    """As `misfit`, for a mapping that must have each of these keys."""
    missing = next((key for key in shapes if key not in content), None)
    return missing or _first((key, content[key], shape) for key, shape in shapes.items())


@cache
def required(record: type) -> list[str]:
    """`__required_keys__` alone overlooks NotRequired where annotations are text."""
    keys, written = getattr(record, "__required_keys__", ()), record.__annotations__
    return [key for key in written if key in keys and "NotRequired" not in str(written[key])]


@cache
def _fields(record: type) -> dict[str, object]:
    return get_type_hints(record, localns={"Json": object})


def _first(parts: Iterable[tuple[str, object, object]]) -> str | None:
    paths = ((key, misfit(item, shape)) for key, item, shape in parts)
    return next((f"{key}.{path}" if path else key for key, path in paths if path is not None), None)
