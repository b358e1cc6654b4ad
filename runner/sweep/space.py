"""The settings that a sweep can try."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from runner.config.overrides import Override

Point = tuple[Override, ...]
"""One value for each key that is varied."""
_PLAIN = re.compile(r"(?!(null|none|true|false|inf|nan)$)[a-z_/][\w./-]*", re.IGNORECASE | re.ASCII)


def as_text(value: Any) -> str:
    """A value in the grammar of overrides, such that it reads back the same."""
    if isinstance(value, list):
        return f"[{','.join(map(as_text, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{as_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, str):
        return value if _PLAIN.fullmatch(value) else QuotedString(value, Quote.double).with_quotes()
    return "null" if value is None else str(value).lower()


def assigned(sign: str, key: str, value: Any) -> Override:
    return Override(sign, key, as_text(value), value)


def identity(words: Iterable[Override | str]) -> frozenset[str]:
    """Equal for two points that set the same values, in whatever order."""
    return frozenset(str(word).lstrip("+") for word in words)


@dataclass(frozen=True)
class Options:
    """A list of values for one key, or of rows of values for keys that vary together."""

    rows: Sequence[Point]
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
    def rows(self) -> list[Point]:
        numbers = range(int(self.low), int(self.high) + 1, self.step or 1)
        return [self.at(number) for number in numbers]

    def at(self, number: float) -> Point:
        if self.step is None:  # Six digits are plenty, and a person can retype them.
            number = min(max(float(f"{number:.6g}"), self.low), self.high)
        return (assigned(self.sign, self.key, number),)


Dimension = Options | Interval


@dataclass
class Space:
    dimensions: list[Dimension] = field(default_factory=list)
    exclusions: list[Mapping[str, Any]] = field(default_factory=list)

    @property
    def keys(self) -> list[str]:
        return [key for dimension in self.dimensions for key in dimension.keys]

    @property
    def size(self) -> float:
        """Before exclusions."""
        return math.prod(dimension.size for dimension in self.dimensions)

    def excludes(self, point: Point) -> bool:
        values = params_of(point)
        return any(
            all(key in values and matches(values[key], unwanted) for key, unwanted in rule.items())
            for rule in self.exclusions
        )

    def grid(self) -> Iterator[Point]:
        """In Hydra's order: the last key changes fastest."""
        return self._product([dimension.rows for dimension in self.dimensions])

    def examples(self) -> list[Point]:
        """A few points that have every listed value, and both ends of each interval, among them."""
        columns = [
            d.rows if isinstance(d, Options) else [d.at(d.low), d.at(d.high)]
            for d in self.dimensions
        ]
        found: dict[frozenset[str], Point] = {}
        covered: set[str] = set()
        for index in range(max(map(len, columns), default=1)):
            turned = [[*rows[index % len(rows) :], *rows[: index % len(rows)]] for rows in columns]
            # More than the first is needed only where an exclusion stands in the way.
            for pinned in range(len(columns) or 1):
                if not columns or not identity(turned[pinned][0]) <= covered:
                    rest = [rows[:1] if n == pinned else rows for n, rows in enumerate(turned)]
                    for point in itertools.islice(self._product(rest), 1):
                        found[identity(point)] = point
                        covered |= identity(point)
        return list(found.values())

    def _product(self, columns: Sequence[Sequence[Point]]) -> Iterator[Point]:
        points = (sum(rows, ()) for rows in itertools.product(*columns))
        return (point for point in points if not self.excludes(point))


def params_of(point: Point) -> dict[str, Any]:
    return {override.key: override.value for override in point}


def matches(value: Any, unwanted: Any) -> bool:
    return value == unwanted or (isinstance(unwanted, list) and value in unwanted)
