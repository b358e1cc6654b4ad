"""Errors whose message is all that a user needs, so the command shows no traceback."""

import difflib
import importlib
import warnings
from collections.abc import Iterable
from types import ModuleType


class RunnerError(Exception):
    """The work could not go on."""

    exit_code = 1


class UserError(RunnerError, ValueError):
    """A mistake in what the user gave. The message names the mistake and the fix."""

    exit_code = 2


class ConfigError(UserError):
    """A wrong key, option or value."""


class ArgumentError(ConfigError):
    """A constructor refuses its arguments. The builder adds the object's key in the config.

    Args:
        problem: What is wrong. With `argument`, the words that follow its name.
        argument: The parameter at fault, if it is just one.
    """

    def __init__(self, problem: str, argument: str | None = None) -> None:
        super().__init__(f"{argument} {problem}" if argument else problem)
        self.argument = argument


class DataError(UserError):
    """A file, row or batch that can't be used."""


class EmptyDataError(DataError):
    """Data without a batch. That is acceptable for a single process's shard."""


class StoreError(RunnerError):
    """A run's files could not be written or read."""


class NonFiniteError(RunnerError):
    """Training produced NaN or infinity."""


class RunnerWarning(UserWarning):
    """Something the user should know. The command prints it as one plain line."""


def warn(message: str) -> None:
    warnings.warn(message, RunnerWarning, stacklevel=2)


def closest(word: str, options: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_folded = {option.casefold(): option for option in options}
    matches = difflib.get_close_matches(word.casefold(), by_folded, n=1, cutoff=cutoff)
    return by_folded[matches[0]] if matches else None


def did_you_mean(word: str, options: Iterable[str]) -> str:
    """A sentence with the nearest option, or else with the options that there are."""
    names = list(options)
    if match := closest(word, names):
        return f"Did you mean '{match}'?"
    if not names:
        return "There are none to choose from."
    return f"Choose from: {', '.join(names[:20])}{', ...' if len(names) > 20 else ''}."


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"This needs the package '{error.name or module}', which is not installed.\n"
            f"Install it with: pip install 'runner-ml[{extra}]'"
        ) from error
