"""Each encoder of a table, as ONNX operators."""

import math
from collections.abc import Iterator
from functools import reduce

import numpy as np

from runner.data.table.encoders import CategoricalEncoder, DateEncoder, Encoder, NumericEncoder
from runner.data.table.names import show
from runner.data.table.numbers import missing_codes
from runner.data.table.options import Dialect
from runner.inference.raw.dates import seconds_of
from runner.inference.raw.graph import FLOAT, Value, any_of
from runner.inference.raw.spellings import UNKNOWN_LETTERS, literal, padded, spellings_of

INPUT_TYPES: dict[type[Encoder], str] = {
    NumericEncoder: "float64",
    CategoricalEncoder: "string",
    DateEncoder: "string",
}
"""The encoders that can be expressed, with the type of their input."""
_LONGEST_PATTERN = 40_000
_NO_STRING = ("nan", "None", "<NA>")
"""What onnxruntime makes of a missing value in an array of strings."""


def features_of(encoder: Encoder, cells: Value, dialect: Dialect) -> list[Value]:
    """Floats, each (batch, some), which side by side are the encoder's features."""
    if isinstance(encoder, CategoricalEncoder):
        return [_one_hot(encoder, _blanked(cells, dialect.missing))]
    assert isinstance(encoder, NumericEncoder)
    if isinstance(encoder, DateEncoder):
        problem = f"A cell of {show(encoder.name)} is no date that this file can read"
        numbers = seconds_of(_blanked(cells, dialect.missing), dialect.date_order, problem)
    else:
        numbers = _numbers(cells, dialect, f"A cell of {show(encoder.name)} is no finite number")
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


def _numbers(cells: Value, dialect: Dialect, problem: str) -> Value:
    for code in missing_codes(dialect.missing):
        cells = cells.apply("Equal", code).choose(math.nan, cells)
    return cells.failing_where(cells.apply("Abs") > float(np.finfo(np.float32).max), problem)


def _blanked(cells: Value, spellings: list[str]) -> Value:
    if not spellings:
        return cells
    return cells.matches(padded(any_of(map(literal, spellings)))).choose("", cells)


def _one_hot(encoder: CategoricalEncoder, cells: Value) -> Value:
    patterns = {value: [spellings_of(value)] for value in encoder.values}
    for alias, value in encoder.aliases.items():
        patterns[value].append(spellings_of(alias))
    if (blank := encoder.aliases.get("", "")) in patterns:
        patterns[blank] += [literal(word) for word in _NO_STRING if word.lower() not in patterns]
    groups = _in_groups([any_of(each) for each in patterns.values()])
    found = [(first, cells.look_up(group, padded)) for first, group in groups]
    number = reduce(Value.__add__, ((each > 0).choose(each + first, 0) for first, each in found))
    problem = f"A cell of {show(encoder.name)} has mathematical letters. Normalise it to NFKC"
    number = number.failing_where(cells.matches(UNKNOWN_LETTERS), problem)
    numbers = [*range(1, len(patterns) + 1), *[0] * encoder.has_other]
    return _as_column(number).apply("Equal", np.array(numbers, float)).cast(FLOAT)


def _in_groups(patterns: list[str]) -> Iterator[tuple[int, dict[int, str]]]:
    """RE2 limits a pattern's size. Gives how many came before, and a group numbered from 1."""
    first, size = 0, 0
    for end, pattern in enumerate(patterns, 1):
        size += len(pattern)
        if size > _LONGEST_PATTERN or end == len(patterns):
            yield first, dict(enumerate(patterns[first:end], 1))
            first, size = end, 0
