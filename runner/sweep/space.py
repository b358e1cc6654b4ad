"""The settings that a sweep can try, and the limits on how many there may be."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from runner.common.words import as_text as as_text
from runner.config.overrides import Override
from runner.config.settings import SweepSettings
from runner.errors import ConfigError
from runner.store.migrations import upgraded_override
from runner.store.sweep_records import Params

MAX_TRIALS = 100_000
MAX_VALUES = 10_000
"""The most listed values, of all keys together. Each is checked before the first trial."""
MAX_KEYS = 100
MAX_WHOLE = 2**63
"""Optuna draws whole numbers of 64 bits."""
_MOST = {"seeds": 10_000, "folds": 10_000, "jobs": 10_000, "trials": MAX_TRIALS}
Combination = tuple[Override, ...]
"""One value for each key that is varied: a point of the search space."""
_MAX_MISSES = 200_000


@dataclass(frozen=True)
class Choices:
    """A list of values for one key, or of rows of values for keys that vary together."""

    rows: Sequence[Combination]
    ordered: bool = False
    """Whether neighbours in the list are alike, as the numbers of a range are."""

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(override.key for row in self.rows for override in row))

    @property
    def size(self) -> float:
        return len(self.rows)


@dataclass(frozen=True)
class Interval:
    """Numbers from `low` to `high`, both included. With a `step` they are whole."""

    sign: str
    key: str
    low: float
    high: float
    log: bool = False
    step: int | None = None

    @property
    def keys(self) -> list[str]:
        return [self.key]

    @property
    def size(self) -> float:
        return math.inf if self.step is None else (self.high - self.low) // self.step + 1

    @property
    def rows(self) -> list[Combination]:
        numbers = range(int(self.low), int(self.high) + 1, self.step or 1)
        return [self.at(number) for number in numbers]

    def at(self, number: float) -> Combination:
        if self.step is None:  # Six digits are plenty, and a person can retype them.
            number = min(max(float(f"{number:.6g}"), self.low), self.high)
        return (override_of(self.sign, self.key, number),)


Dimension = Choices | Interval


@dataclass
class Space:
    """All combinations of the dimensions' values, but for those that match an exclusion."""

    dimensions: list[Dimension] = field(default_factory=list)
    exclusions: list[Mapping[str, object]] = field(default_factory=list)

    @property
    def keys(self) -> list[str]:
        return [key for dimension in self.dimensions for key in dimension.keys]

    @property
    def size(self) -> float:
        """The number of combinations, before exclusions."""
        return math.prod(float(dimension.size) for dimension in self.dimensions)

    def excludes(self, combination: Combination) -> bool:
        values = params_of(combination)
        return any(
            all(key in values and matches(values[key], unwanted) for key, unwanted in rule.items())
            for rule in self.exclusions
        )

    def grid(self) -> Iterator[Combination]:
        """Every combination, in Hydra's order: the last key changes fastest."""
        return itertools.filterfalse(self.excludes, product([d.rows for d in self.dimensions]))

    def examples(self) -> list[Combination]:
        """A few combinations that cover every listed value, and both ends of each interval."""
        return list(self.iter_examples())

    def iter_examples(self) -> Iterator[Combination]:
        columns = [
            d.rows if isinstance(d, Choices) else [d.at(d.low), d.at(d.high)]
            for d in self.dimensions
        ]
        if not columns:
            yield ()
        named = {key for rule in self.exclusions for key in rule}
        ruled = {n for n, each in enumerate(self.dimensions) if named.intersection(each.keys)}
        covered: set[str] = set()
        misses = 0
        for index in range(max(map(len, columns), default=0)):
            # Hold each column's value in turn, in case an exclusion ruled it out before.
            for pinned, rows in enumerate(columns):
                if identity(rows[index % len(rows)]) <= covered:
                    continue
                free = ruled - {pinned}
                choices = [_rows_from(index, each, n in free) for n, each in enumerate(columns)]
                for combination in product(choices):
                    if not self.excludes(combination):
                        covered |= identity(combination)
                        yield combination
                        break
                    if (misses := misses + 1) > _MAX_MISSES:
                        raise ConfigError(
                            f"sweep.exclude ruled out {_MAX_MISSES:,} combinations before each "
                            "value had one left. List those to try in sweep.paired instead."
                        )


def check_options(options: SweepSettings) -> None:
    for name, most in _MOST.items():
        if isinstance(value := getattr(options, name), int) and value > most:
            raise ConfigError(f"sweep.{name} is {value:,}, but can be at most {most:,}.")


def check_trials(settings: int, options: SweepSettings) -> None:
    if (count := settings * options.seeds * options.folds) > MAX_TRIALS:
        raise ConfigError(
            f"That makes {count:,} trials (settings x sweep.seeds x sweep.folds is {settings:,} x "
            f"{options.seeds:,} x {options.folds:,}), but a sweep can have at most {MAX_TRIALS:,}."
        )


def check_values(count: float, source: str) -> None:
    if count > MAX_VALUES:
        raise ConfigError(
            f"{source} gives more than {MAX_VALUES:,} values, which is the most that a sweep can "
            "list. Give fewer, or sample interval(low,high) with sweep.sampler=tpe sweep.trials=20."
        )


def override_of(sign: str, key: str, value: object) -> Override:
    return Override(sign, key, as_text(value), value)


def identity(words: Iterable[Override | str]) -> frozenset[str]:
    """Equal for two combinations that set the same values, in whatever order."""
    return frozenset(upgraded_override(str(word)).lstrip("+") for word in words)


def product(columns: Sequence[Sequence[Combination]]) -> Iterator[Combination]:
    return (sum(rows, ()) for rows in itertools.product(*columns))


def params_of(combination: Combination) -> Params:
    return {override.key: override.value for override in combination}


def matches(value: object, unwanted: object) -> bool:
    """An exclusion gives a key one value, or a list of values."""
    return value == unwanted or (isinstance(unwanted, list) and value in unwanted)


def _rows_from(index: int, rows: Sequence[Combination], all_of_them: bool) -> list[Combination]:
    """The row at `index`, counted around the list, and maybe the others after it."""
    index %= len(rows)
    return [*rows[index:], *rows[:index]] if all_of_them else [rows[index]]
