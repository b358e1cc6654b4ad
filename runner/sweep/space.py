"""The settings that a sweep can try."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

from runner.config.overrides import Override
from runner.config.overrides import as_text as as_text
from runner.store.sweep_records import Params

Combination = tuple[Override, ...]
"""One value for each key that is varied: a point of the search space."""


def override_of(sign: str, key: str, value: object) -> Override:
    return Override(sign, key, as_text(value), value)


def identity(words: Iterable[Override | str]) -> frozenset[str]:
    """Equal for two combinations that set the same values, in whatever order."""
    return frozenset(str(word).lstrip("+") for word in words)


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
        """Before exclusions."""
        return math.prod(dimension.size for dimension in self.dimensions)

    def excludes(self, combination: Combination) -> bool:
        values = params_of(combination)
        return any(
            all(key in values and matches(values[key], unwanted) for key, unwanted in rule.items())
            for rule in self.exclusions
        )

    def grid(self) -> Iterator[Combination]:
        """In Hydra's order: the last key changes fastest."""
        return self._product([dimension.rows for dimension in self.dimensions])

    def examples(self) -> list[Combination]:
        """A few combinations that cover every listed value, and both ends of each interval."""
        columns = [
            d.rows if isinstance(d, Choices) else [d.at(d.low), d.at(d.high)]
            for d in self.dimensions
        ]
        found: dict[frozenset[str], Combination] = {}
        covered: set[str] = set()
        for index in range(max(map(len, columns), default=1)):
            rotated = [[*rows[index % len(rows) :], *rows[: index % len(rows)]] for rows in columns]
            # Hold each column's value in turn, in case an exclusion ruled it out before.
            for pinned in range(len(columns) or 1):
                if not columns or not identity(rotated[pinned][0]) <= covered:
                    rest = [rows[:1] if n == pinned else rows for n, rows in enumerate(rotated)]
                    for combination in itertools.islice(self._product(rest), 1):
                        found[identity(combination)] = combination
                        covered |= identity(combination)
        return list(found.values())

    def _product(self, columns: Sequence[Sequence[Combination]]) -> Iterator[Combination]:
        return itertools.filterfalse(self.excludes, product(columns))


def product(columns: Sequence[Sequence[Combination]]) -> Iterator[Combination]:
    return (sum(rows, ()) for rows in itertools.product(*columns))


def params_of(combination: Combination) -> Params:
    return cast(Params, {override.key: override.value for override in combination})


def matches(value: object, unwanted: object) -> bool:
    """An exclusion gives a key one value, or a list of values."""
    return value == unwanted or (isinstance(unwanted, list) and value in unwanted)
