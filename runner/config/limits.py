"""Refusing a config that is nested too deeply, or that a few lines make enormous."""

import re
from itertools import accumulate
from typing import NoReturn

import yaml

from runner.common.files.yaml_files import check_size
from runner.common.trees import MOST_CHARACTERS, MOST_LEVELS, MOST_VALUES, dotted
from runner.errors import ConfigError

MOST_INCLUSIONS = 1_000
"""How often defaults lists may name a file, all together."""
_MOST_LOOKUPS, _LOOKUPS_FOR_EACH = 2_000, 10
_QUOTED = re.compile(r"""(?<![^\[{(,:=\s])("(\\.|[^"\\])*+"|'(\\.|[^'\\])*+')|\\.""")


def check_brackets(key: str, text: str) -> None:
    """Limit the nesting of brackets, as Hydra's and OmegaConf's parsers recurse for each."""
    brackets = re.findall(r"[][{}()]", text if "${" in text else _QUOTED.sub("", text))
    if max(accumulate(1 if each in "[{(" else -1 for each in brackets), default=0) > MOST_LEVELS:
        raise ConfigError(
            f"The value of {key} has brackets nested more than {MOST_LEVELS} deep, which is the "
            "limit. Check that each is closed, and put plain text in quotes."
        )


def check_depth(value: object, path: tuple[object, ...] = ()) -> None:
    """Limit the nesting of the value at `path`. This also catches a value that contains itself."""
    if len(path) > MOST_LEVELS:
        raise ConfigError(
            f"{dotted(tuple(map(str, path[:4])))}... is nested more than {MOST_LEVELS} levels "
            "deep, which is the limit."
        )
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            check_depth(item, (*path, key))


class Copies:
    """Counts what references or repeated files add to a config. `what` names them in errors."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._values = self._characters = 0
        self.refusal: ConfigError | None = None

    def add(self, value: object, where: str) -> None:
        waiting = [value]
        while waiting:
            self._values += 1
            if isinstance(item := waiting.pop(), str):
                self._characters += len(item)
            elif isinstance(item, dict):
                self._characters += sum(len(str(key)) for key in item)
                waiting += item.values()
            elif isinstance(item, list):
                waiting += item
            if self._values > MOST_VALUES or self._characters > MOST_CHARACTERS:
                amount = f"{MOST_VALUES:,} values or {MOST_CHARACTERS:,} characters"
                self.refuse(f"copy more than {amount}", where)

    def refuse(self, problem: str, where: str) -> NoReturn:
        self.refusal = ConfigError(
            f"{self._what} {problem}, which is the limit. It was reached at {where}. Look for "
            "some that repeat one another, level upon level."
        )
        raise self.refusal


class Lookups(Copies):
    """Bounds the work of resolving one config.

    OmegaConf resolves a `${...}` anew wherever it is used, so each line can double the work.
    """

    def __init__(self, expressions: int) -> None:
        super().__init__("The config's ${...}")
        self._left = self._most = _MOST_LOOKUPS + _LOOKUPS_FOR_EACH * expressions

    def spend(self, lookups: int, key: str) -> None:
        self._left -= lookups
        if self._left < 0:
            self.refuse(f"take more than {self._most:,} look-ups", key)

    def check_yaml(self, text: str, key: str) -> None:
        try:
            check_size(text)
        except yaml.MarkedYAMLError as error:
            self.refusal = ConfigError(f"In the YAML text of {key}, {error.problem}.")
            raise self.refusal from None
