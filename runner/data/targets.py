"""The kinds of target that a task can ask a reader for."""

import re
from enum import StrEnum
from typing import Literal, NamedTuple, TypeAlias

TransformName: TypeAlias = Literal["log", "log1p"]
"""A transform of regression targets, named as its function is in NumPy and in torch."""


class Transform(NamedTuple):
    inverse: str
    above: int
    """Targets must be greater than this."""


TRANSFORMS: dict[TransformName, Transform] = {
    "log": Transform("exp", 0),
    "log1p": Transform("expm1", -1),
}


class Targets(StrEnum):
    """The stock kinds of target. A task's `targets` may also be any other string.

    The value is what `${facts.task}` says, and what a reader's `task` argument takes.
    """

    CLASS = "classification"
    """An int64 class id for each row."""
    LABELS = "multilabel"
    """A 0 or 1 for each label."""
    NUMBERS = "regression"
    """One or more floats for each row."""
    SEQUENCE = "ctc"
    """Token ids, padded to one length, that are not aligned with the input."""
    UNCHANGED = "other"
    """Whatever the data holds."""


_YES = re.compile(r"\W?(\+?1(\.0)?|true|yes|y|t|pos(itive)?)\W?", re.I)
_NO = re.compile(
    r"\W?(0(\.0)?|-1(\.0)?|false|no|n|f|neg(ative)?|none|no[nt]?[\W_].+|non.{4,})\W?", re.I
)


def is_wrong_positive(classes: list[str], share: float) -> bool:
    """Whether the second class, with `share` of the rows, is positive only by sorting last."""
    return share > 0.6 and not (_YES.fullmatch(classes[1]) or _NO.fullmatch(classes[0]))
