"""From Hydra's sweep grammar, and its YAML counterpart, to a space."""

import math
from collections.abc import Mapping, Sequence

from hydra.core.override_parser.types import Glob, IntervalSweep, QuotedString, RangeSweep

from runner.common.trees import Tree, flatten
from runner.config.overrides import Override, parse_overrides
from runner.config.sources import Sources
from runner.errors import ConfigError, did_you_mean
from runner.sweep.space import (
    MAX_KEYS,
    MAX_WHOLE,
    Choices,
    Combination,
    Dimension,
    Interval,
    Space,
    as_text,
    check_values,
    identity,
    matches,
    override_of,
    params_of,
    product,
)

_TAGS, _NOTE = "run.tags", "run.note"
_PAIRED = (
    "sweep.paired is a list of keys whose values go together, as in [optimizer,optimizer.lr], or "
    "a list of rows, as in [{optimizer:sgd,optimizer.lr:0.1},{optimizer:adam,optimizer.lr:0.001}]."
)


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
    swept: Sequence[Override],
    paired: object,
    exclude: object,
    sources: Sources,
    pinned: set[str],
    is_extension: bool = False,
) -> Space:
    """`pinned` are keys that the command line gives one value, which no file can vary.

    In an extension, an exclusion may name a value that only the sweep's earlier settings had.
    """
    if len(swept) > MAX_KEYS:
        raise ConfigError(f"A sweep can vary at most {MAX_KEYS} keys, not {len(swept):,}.")
    by_key: dict[str, Dimension] = {}
    for override in swept:
        by_key[override.key] = _dimension(override, sources)
        listed = sum(each.size for each in by_key.values() if isinstance(each, Choices))
        check_values(listed, f"With {override.key}, the search space")
    if not isinstance(paired := paired or [], list):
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
    space.exclusions = _exclusions(exclude or [], space, pinned, is_extension)
    if next(space.iter_examples(), None) is None:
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
            return _checked(
                Interval(sign, key, numbers[0], numbers[-1], log, numbers.step), override
            )
        check_values(count, str(override))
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
    check_values(dimension.size, f"The paired key {dimension.keys[0]}")
    return dimension.rows


def _paired_keys(keys: list[str], by_key: dict[str, Dimension]) -> Choices:
    for key in keys:
        if key not in by_key or keys.count(key) > 1:
            problem = (
                "twice" if key in by_key else f"but it isn't varied. {did_you_mean(key, by_key)}"
            )
            raise ConfigError(f"sweep.paired names '{key}', {problem}")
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
        check_values(len(rows) + math.prod(map(len, columns)), "sweep.paired")
        rows |= {identity(each): each for each in product(columns)}
    return Choices(list(rows.values()))


def _exclusions(
    rules: object, space: Space, pinned: set[str], is_extension: bool
) -> list[Mapping[str, object]]:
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
            if not any(matches(value, unwanted) for value in values):
                raise ConfigError(
                    f"sweep.exclude has {key}={as_text(unwanted)}, which the sweep never tries. "
                    f"It tries: {', '.join(dict.fromkeys(map(as_text, values)))}."
                )
    return list(flat)
