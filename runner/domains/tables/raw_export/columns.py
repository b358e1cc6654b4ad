"""Each encoder of a table, as ONNX operators."""

import math
from collections.abc import Iterator
from functools import reduce

import numpy as np

from runner.data.frames.dialect import Dialect
from runner.data.frames.names import show
from runner.data.frames.numbers import missing_codes
from runner.domains.tables.raw_export.dates import seconds_of
from runner.domains.tables.raw_export.graph import FLOAT, ML_OPSET, Value, any_of
from runner.domains.tables.raw_export.spellings import (
    UNKNOWN_LETTERS,
    literal,
    padded,
    spellings_of,
)
from runner.domains.tables.reader.encoders import (
    CategoricalEncoder,
    DateEncoder,
    Encoder,
    NumericEncoder,
    fold_value,
)

INPUT_TYPES: dict[type[Encoder], str] = {
    NumericEncoder: "float64",
    CategoricalEncoder: "string",
    DateEncoder: "string",
}
"""The encoders that can be expressed, with the type of their input."""
_LONGEST_PATTERN = 2_000
"""RE2 runs out of memory for a longer one, and then logs a line for each cell."""
_NO_STRING = ("nan", "None", "<NA>")
"""What onnxruntime makes of a missing value in an array of strings."""


def features_of(encoder: Encoder, cells: Value, dialect: Dialect) -> list[Value]:
    """Floats, each (batch, some), which side by side are the encoder's features."""
    if isinstance(encoder, CategoricalEncoder):
        cells = _blanked(cells, dialect.missing)
        return [_one_hot(encoder, cells), *([_means(encoder, cells)] if encoder.means else [])]
    assert isinstance(encoder, NumericEncoder)
    if isinstance(encoder, DateEncoder):
        problem = f"A cell of {show(encoder.name)} is no date that this file can read"
        numbers = seconds_of(_blanked(cells, dialect.missing), dialect.date_order, problem)
    else:
        codes = [*missing_codes(dialect.missing), *encoder.codes]
        numbers = _numbers(cells, codes, f"A cell of {show(encoder.name)} is no finite number")
    absent, scaled = numbers.apply("IsNaN"), numbers
    if encoder.limits is not None:
        scaled = scaled.apply("Clip", encoder.limits[0], encoder.limits[1])
    features = [absent.choose(0, (scaled - encoder.mean) / encoder.std).cast(FLOAT)]
    if encoder.flag_missing:
        features.append(absent.cast(FLOAT))
    for period in encoder.periods if isinstance(encoder, DateEncoder) else ():
        angle = (numbers / period % 1 * math.tau).cast(FLOAT)
        waves = (angle.apply(wave) for wave in ("Sin", "Cos"))
        features += [absent.choose(np.zeros((), np.float32), wave) for wave in waves]
    return list(map(_as_column, features))


def _as_column(value: Value) -> Value:
    return value.apply("Unsqueeze", np.array([1]))


def _numbers(cells: Value, codes: list[float], problem: str) -> Value:
    for code in codes:
        cells = cells.apply("Equal", code).choose(math.nan, cells)
    return cells.failing_where(cells.apply("Abs") > float(np.finfo(np.float32).max), problem)


def _blanked(cells: Value, spellings: list[str]) -> Value:
    if not spellings:
        return cells
    return cells.matches(padded(any_of(map(literal, spellings)))).choose("", cells)


def _one_hot(encoder: CategoricalEncoder, cells: Value) -> Value:
    patterns = {value: [spellings_of(value)] for value in encoder.values}
    for alias, value in encoder.aliases.items():
        patterns.get(value, []).append(spellings_of(alias))
    if (blank := encoder.aliases.get("", "")) in patterns:
        patterns[blank] += [literal(word) for word in _NO_STRING if word.lower() not in patterns]
    groups = _in_groups([any_of(each) for each in patterns.values()])
    found = [(first, cells.look_up(group, padded)) for first, group in groups]
    number = reduce(Value.__add__, ((each > 0).choose(each + first, 0) for first, each in found))
    problem = f"A cell of {show(encoder.name)} has mathematical letters. Normalise it to NFKC"
    number = number.failing_where(cells.matches(UNKNOWN_LETTERS), problem)
    numbers = [*range(1, len(patterns) + 1), *[0] * encoder.has_other]
    return _as_column(number).apply("Equal", np.array(numbers, float)).cast(FLOAT)


def _means(encoder: CategoricalEncoder, cells: Value) -> Value:
    """Patterns for thousands of values would be slow, so their likely spellings are listed."""
    own = {value: number for number, value in enumerate(encoder.rare, 1)}
    own |= {alias: own[value] for alias, value in encoder.aliases.items() if value in own}
    forms = [form for v in own for form in (v, f"{v}.", f"{v}.0", v.upper(), v.title())]
    found = {text: fold_value(text) for text in (*forms, *encoder.written)}
    spellings = {text.encode().lower().decode(): own[v] for text, v in found.items() if v in own}
    if "" in own:
        words = set(map(str.lower, _NO_STRING)).difference(encoder.values)
        spellings = dict.fromkeys(sorted(words), own[""]) | spellings
    # A last cell that is never blank keeps the shapes whole, whatever the batch holds.
    cells = cells.graph.add("Concat", cells, np.array(["x"], object), axis=0)
    lower = cells.apply(
        "StringNormalizer", case_change_action="LOWER", is_case_sensitive=1, locale="C"
    )
    trimmed = lower.apply("StringSplit", maxsplit=0)
    cells.graph.nodes[-1].output.append(f"{trimmed.name}/parts")
    keys = trimmed.apply("Reshape", np.array([-1])).apply("Slice", np.array([0]), np.array([-1]))
    places = keys.apply(
        "LabelEncoder",
        keys_strings=list(spellings),
        values_int64s=list(spellings.values()),
        default_int64=0,
    )
    cells.graph.nodes[-1].domain = ML_OPSET.domain
    table = np.pad(np.array(encoder.means, np.float32).T, ((1, 0), (0, 0)))
    return cells.graph.add("Gather", table, places)


def _in_groups(patterns: list[str]) -> Iterator[tuple[int, dict[int, str]]]:
    """RE2 limits a pattern's size. Gives how many came before, and a group numbered from 1."""
    first, size = 0, 0
    for end, pattern in enumerate(patterns, 1):
        size += len(pattern)
        if size > _LONGEST_PATTERN or end == len(patterns):
            yield first, dict(enumerate(patterns[first:end], 1))
            first, size = end, 0
