"""TRANSITIONAL: use `adapter(Texts).validate_python` from value_types, and delete this file."""

from typing import cast

from pydantic import ValidationError as UnwantedError

from runner.config.value_types import Texts, adapter

__all__ = ["UnwantedError", "texts"]


def texts(value: object) -> list[str]:
    return cast(list[str], adapter(Texts).validate_python(value))
