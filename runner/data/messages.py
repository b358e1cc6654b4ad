"""Warnings and refusals that all readers word alike."""

import warnings
from collections.abc import Collection

from runner.errors import ConfigError, RunnerWarning, did_you_mean


def warn(message: str) -> None:
    warnings.warn(message, RunnerWarning, stacklevel=3)


def check_choice(key: str, value: object, options: Collection[str]) -> None:
    if value not in list(options):
        raise ConfigError(f"data.{key} can't be '{value}'. {did_you_mean(str(value), options)}")
