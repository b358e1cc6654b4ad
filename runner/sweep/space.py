"""The settings that a sweep can try, read from Hydra's sweep grammar or its YAML counterpart."""

import itertools
import math
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from hydra.core.override_parser.types import Glob, IntervalSweep, QuotedString, RangeSweep

from runner.common.trees import Tree, flatten
from runner.common.words import as_text
from runner.config.overrides import Override, parse_overrides
from runner.config.settings import SweepSettings
from runner.config.sources import Sources
from runner.errors import ConfigError, did_you_mean
from runner.store.migrations import upgraded_override
from runner.store.sweep_records import Params

MAX_TRIALS = 100_000
MAX_VALUES = 10_000
"""The most listed values, of all keys together. Each is checked before the first trial."""
MAX_KEYS = 100
MAX_WHOLE = 2**63
"""Optuna draws whole numbers of 64 bits."""
Combination = tuple[Override, ...]
"""One value for each key that is varied: a point of the search space."""
_MAX_MISSES = 200_000
_TAGS, _NOTE = "run.tags", "run.note"
_PAIRED = (
    "sweep.paired is a list of keys whose values go together, as in [optimizer,optimizer.lr], or "
    "a list of rows, as in [{optimizer:sgd,optimizer.lr:0.1},{optimizer:adam,optimizer.lr:0.001}]."
)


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

    dimensions: list[Dimension]
    exclusions: list[Tree] = field(default_factory=list)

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
            all(key in values and _matches(values[key], unwanted) for key, unwanted in rule.items())
            for rule in self.exclusions
        )

    def grid(self) -> Iterator[Combination]:
        """Every combination, in Hydra's order: the last key changes fastest."""
        return itertools.filterfalse(self.excludes, product([d.rows for d in self.dimensions]))

    def is_new(self, combination: Combination, known: Container[frozenset[str]]) -> bool:
        return identity(combination) not in known and not self.excludes(combination)

    def untried(self, known: Container[frozenset[str]]) -> list[Combination]:
        """The combinations that are not `known`. Empty for a space that is too large to list."""
        listed = self.grid() if self.size <= MAX_TRIALS else ()
        return [each for each in listed if identity(each) not in known]

    def examples(self) -> Iterator[Combination]:
        """A few combinations that cover every listed value, and both ends of each interval."""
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


def check_trials(settings: int, options: SweepSettings) -> None:
    if (count := settings * options.first_seeds * options.folds) > MAX_TRIALS:
        raise ConfigError(
            f"That makes {count:,} trials (settings x sweep.seeds x sweep.folds is {settings:,} x "
            f"{options.first_seeds:,} x {options.folds:,}), "
            f"but a sweep can have at most {MAX_TRIALS:,}."
        )


def _check_values(count: float, source: str) -> None:
    if count > MAX_VALUES:
        raise ConfigError(
            f"{source} gives more than {MAX_VALUES:,} values, which is the most that a sweep can "
            "list. Give fewer, or search interval(low,high): sweep.sampler=auto sweep.budget=10"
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


def _matches(value: object, unwanted: object) -> bool:
    """An exclusion gives a key one value, or a list of values."""
    return value == unwanted or (isinstance(unwanted, list) and value in unwanted)


def _rows_from(index: int, rows: Sequence[Combination], all_of_them: bool) -> list[Combination]:
    """The row at `index`, wrapping around. With `all_of_them`, the other rows follow it."""
    index %= len(rows)
    return [*rows[index:], *rows[:index]] if all_of_them else [rows[index]]


def overrides_in(params: Tree, lists_are_choices: bool = True) -> list[Override]:
    """A YAML mapping as overrides. Text is read as on the command line."""
    words = []
    for key, value in flatten(params).items():
        is_tags = key == _TAGS and isinstance(value, list) and list not in map(type, value)
        if isinstance(value, list) and lists_are_choices and not is_tags:
            if not value:
                raise ConfigError(f"The sweep has no values for {key}. For an empty list: [[]]")
            value = f"choice({','.join(map(as_text, value))})"
        words.append(f"{key}={value if isinstance(value, str) else as_text(value)}")
    return [override for word in words for override in parse_sweeps([word])]


def parse_sweeps(words: Sequence[str]) -> list[Override]:
    """As `parse_overrides`, but commas also separate text that Hydra can't read, such as `é,è`."""
    found = parse_overrides([word.replace(",\xa0", ", ") for word in words])
    for number, override in enumerate(found):
        text = override.text or ""
        if override.value == text and "," in text and "${" not in text and "(" not in text:
            parts = ",".join(as_text(part.strip()) for part in text.split(","))
            (found[number],) = parse_overrides([f"{override.sign}{override.key}={parts}"])
    return [_as_label(o) if o.key in (_TAGS, _NOTE) else o for o in found]


def _as_label(override: Override) -> Override:
    """Commas separate tags, and are part of a note. To vary either, one writes `choice(...)`."""
    text = override.text or ""
    if override.sweep is None or text.startswith(("choice(", "[", "'", '"')):
        return override
    value = text if override.key == _NOTE else [tag.strip() for tag in text.split(",")]
    return override_of(override.sign, override.key, value)


def build_space(
    swept: Sequence[Override], section: Tree, sources: Sources, pinned: set[str], is_extension: bool
) -> Space:
    """The search space of the `swept` overrides and of `section`, which is the config's `sweep`.

    No file can vary the `pinned` keys, which have one value. When a resume extends a sweep, an
    exclusion may name a value that only the sweep's earlier settings had.
    """
    if len(swept) > MAX_KEYS:
        raise ConfigError(f"A sweep can vary at most {MAX_KEYS} keys, not {len(swept):,}.")
    by_key: dict[str, Dimension] = {}
    for override in swept:
        by_key[override.key] = _dimension(override, sources)
        listed = sum(each.size for each in by_key.values() if isinstance(each, Choices))
        _check_values(listed, f"With {override.key}, the search space")
    if not isinstance(paired := section.get("paired") or [], list):
        raise ConfigError(_PAIRED)
    groups = paired if all(isinstance(group, list) for group in paired) else [paired]
    for group in filter(None, groups):
        if all(isinstance(key, str) for key in group):
            by_key[group[0]] = _paired_keys(group, by_key)
        elif all(isinstance(row, dict) and row for row in group):
            rows = _paired_rows(group, sources, pinned)
            if twice := set(rows.keys) & set(Space(list(by_key.values())).keys):
                raise ConfigError(f"{min(twice)} is varied in sweep.paired and outside it too.")
            by_key |= dict.fromkeys(rows.keys[:1], rows)
        else:
            raise ConfigError(_PAIRED)
    space = Space(list(by_key.values()))
    space.exclusions = _exclusions(section.get("exclude") or [], space, pinned, is_extension)
    if next(space.examples(), None) is None:
        raise ConfigError("sweep.exclude leaves nothing to try.")
    return space


def _dimension(override: Override, sources: Sources) -> Dimension:
    assert override.sweep is not None
    sign, key, sweep = override.sign, override.key, override.sweep.value()
    log = "log" in getattr(sweep, "tags", ())
    if isinstance(sweep, IntervalSweep):
        whole = isinstance(sweep.start, int) and isinstance(sweep.end, int)
        assert sweep.start is not None and sweep.end is not None
        _check_size(override, sweep.start, sweep.end)
        step = 1 if whole else None
        return _checked(Interval(sign, key, sweep.start, sweep.end, log, step), override)
    values: Sequence[object]
    if isinstance(sweep, Glob):
        group = key.partition("@")[0]
        if not sources.group_exists(group):
            raise ConfigError(f"In {override}, glob needs a config group, and {key} is not one.")
        values = sweep.filter(list(sources.options(group)))
        if not values:
            raise ConfigError(f"{override} matches none of: {', '.join(sources.options(group))}.")
    elif isinstance(sweep, RangeSweep):
        if not sweep.step:
            raise ConfigError(f"In {override}, the step can't be 0.")
        assert sweep.start is not None and sweep.stop is not None
        _check_size(override, sweep.start, sweep.stop, sweep.step)
        numbers, count = sweep.range(), (sweep.stop - sweep.start) / sweep.step
        if isinstance(numbers, range) and count > 1 and sweep.step > 0 and not sweep.shuffle:
            log = log and numbers.step == 1
            interval = Interval(sign, key, numbers[0], numbers[-1], log, numbers.step)
            return _checked(interval, override)
        _check_values(count, str(override))
        # Hydra sums binary fractions, which gives 0.30000000000000004.
        values = [
            float(f"{value:.12g}") if isinstance(value, float) else value
            for value in override.sweep.sweep_iterator()
        ]
    else:
        values = [_plain(value) for value in override.sweep.sweep_iterator()]
    if not values:
        raise ConfigError(f"{override} gives no values. A range stops before its second number.")
    return Choices([(override_of(sign, key, v),) for v in values], isinstance(sweep, RangeSweep))


def _check_size(override: Override, *numbers: float) -> None:
    for number in numbers:
        if not abs(number) < (MAX_WHOLE if isinstance(number, int) else math.inf):
            raise ConfigError(f"In {override}, numbers must be finite, and whole ones below 2^63.")


def _checked(interval: Interval, override: Override) -> Interval:
    if not interval.low < interval.high:
        raise ConfigError(f"In {override}, the lower end must come first.")
    if interval.log and interval.low <= 0:
        raise ConfigError(f"In {override}, a log scale needs both ends above 0.")
    return interval


def _plain(value: object) -> object:
    """The value without Hydra's wrappers for quoted text."""
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value.text if isinstance(value, QuotedString) else None if value == "None" else value


def _listed(dimension: Dimension) -> Sequence[Combination]:
    if isinstance(dimension, Interval) and dimension.step is None:
        raise ConfigError(
            f"{dimension.key} is an interval, which can't be paired. List its values."
        )
    _check_values(dimension.size, f"The paired key {dimension.keys[0]}")
    return dimension.rows


def _paired_keys(keys: list[str], by_key: dict[str, Dimension]) -> Choices:
    for key in keys:
        if key not in by_key:
            advice = did_you_mean(key, by_key)
            raise ConfigError(f"sweep.paired names '{key}', but it isn't varied. {advice}")
        if keys.count(key) > 1:
            raise ConfigError(f"sweep.paired names '{key}', twice")
    columns = [_listed(by_key[key] if key == keys[0] else by_key.pop(key)) for key in keys]
    if len(set(map(len, columns))) > 1:
        counts = (f"{key} has {len(rows)}" for key, rows in zip(keys, columns, strict=True))
        raise ConfigError(f"Paired keys need as many values each, but {' and '.join(counts)}.")
    return Choices([sum(row, ()) for row in zip(*columns, strict=True)])


def _paired_rows(group: list[Tree], sources: Sources, pinned: set[str]) -> Choices:
    rows: dict[frozenset[str], Combination] = {}
    for row in group:
        columns = [
            _listed(_dimension(o, sources)) if o.sweep else [(override_of(o.sign, o.key, o.value),)]
            for o in overrides_in(row, lists_are_choices=False)
            if o.key not in pinned
        ]
        _check_values(len(rows) + math.prod(map(len, columns)), "sweep.paired")
        rows |= {identity(each): each for each in product(columns)}
    return Choices(list(rows.values()))


def _exclusions(rules: object, space: Space, pinned: set[str], is_extension: bool) -> list[Tree]:
    rules = [rules] if isinstance(rules, dict) else rules
    if not isinstance(rules, list) or not all(isinstance(rule, dict) and rule for rule in rules):
        raise ConfigError(
            "sweep.exclude is a list of combinations, as in [{optimizer:sgd,optimizer.lr:0.001}]."
        )
    flat = [{key.lstrip("+"): value for key, value in flatten(rule).items()} for rule in rules]
    for key, unwanted in (item for rule in flat for item in rule.items() if item[0] not in pinned):
        dimension = next((each for each in space.dimensions if key in each.keys), None)
        if dimension is None:
            advice = did_you_mean(key, space.keys)
            raise ConfigError(f"sweep.exclude names '{key}', but it isn't varied. {advice}")
        if isinstance(dimension, Choices) and not is_extension:
            values = [params[key] for params in map(params_of, dimension.rows) if key in params]
            if not any(_matches(value, unwanted) for value in values):
                raise ConfigError(
                    f"sweep.exclude has {key}={as_text(unwanted)}, which the sweep never tries. "
                    f"It tries: {', '.join(dict.fromkeys(map(as_text, values)))}."
                )
    return flat
