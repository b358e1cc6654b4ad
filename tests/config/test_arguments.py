import enum
from inspect import Parameter
from pathlib import Path
from typing import Literal

import pytest

from runner.config.arguments import ConversionError, convert


class Colour(enum.Enum):
    RED = "red"


def converted(value, annotation):
    return convert(value, Parameter("x", Parameter.KEYWORD_ONLY, annotation=annotation))


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (int, "1e2", 100),
        (float, "3", 3),
        (bool, "off", False),
        (Path, 3, Path("3")),
        (int | str, "3", "3"),
        (int | str, 1.5, "1.5"),
        (list[int], "3", [3]),
        (tuple[int, int], [1, "2"], (1, 2)),
        (Literal["auto"] | int, "3", 3),
        (list[Colour], ["RED", "red"], [Colour.RED, Colour.RED]),
        (set[int], [1, "2"], [1, "2"]),
        (int, {"a": 1}, {"a": 1}),
    ],
)
def test_a_value_takes_the_declared_type(annotation, value, expected):
    assert repr(converted(value, annotation)) == repr(expected)


@pytest.mark.parametrize(
    ("annotation", "value", "wanted"),
    [
        (int, True, "a whole number"),
        (float | None, "abc", "a number or null"),
        (list[int], [1.5], "a list, each item a whole number"),
        (tuple[int, int], [1], "a list of 2 items"),
        (Literal["a", "b"], "A", "a or b"),
    ],
)
def test_a_refusal_says_what_is_wanted(annotation, value, wanted):
    with pytest.raises(ConversionError) as caught:
        converted(value, annotation)
    assert caught.value.wanted == wanted
