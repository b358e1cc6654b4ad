"""Strict JSON with a format version."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar, overload

from runner.common.files.atomic import read_bytes, write_text
from runner.common.types import Json
from runner.errors import StoreError, UserError

FORMAT = 1
_Record = TypeVar("_Record")


class NewerFormatError(UserError):
    """A file was written by a later version of runner."""


def check_format(found: int | str, path: str | Path, newest: int = FORMAT) -> None:
    if int(found) > newest:
        raise NewerFormatError(
            f"{path} has format {found}, from a newer runner; this one reads up to {newest}.\n"
            "Upgrade with: pip install --upgrade runner-ml"
        )


@overload
def strict(value: Mapping[str, float | None]) -> dict[str, float | None]: ...
@overload
def strict(value: Mapping[str, object]) -> dict[str, object]: ...
@overload
def strict(value: object) -> object: ...
def strict(value: object) -> object:
    """The same values with null for NaN and infinity, which JSON doesn't have."""
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return value


def to_json(value: object, indent: int | None = 2) -> str:
    return json.dumps(strict(value), indent=indent, default=str)


def write_json(path: Path, content: Mapping[str, object], durable: bool = True) -> None:
    write_text(path, to_json({"format": FORMAT, **content}) + "\n", durable)


@overload
def read_json(path: str | Path) -> dict[str, Json]: ...
@overload
def read_json(path: str | Path, record: type[_Record]) -> _Record: ...
def read_json(path: str | Path, record: object = None) -> object:
    """Read a file of `write_json`. `record` names its TypedDict; only the format is checked."""
    try:
        content = json.loads(read_bytes(path))
        check_format(content["format"], path)
    except NewerFormatError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError, OverflowError):
        raise StoreError(f"{path} is damaged: it is not the JSON that runner wrote.") from None
    return content
