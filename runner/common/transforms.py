"""The scales on which a regression may be trained, in place of the target's own."""

from typing import Literal, NamedTuple, TypeAlias

TransformName: TypeAlias = Literal["log", "log1p"]
"""Each is the name of the function in NumPy and in torch."""


class Transform(NamedTuple):
    inverse: str
    above: int
    """Targets must be greater than this."""


TRANSFORMS: dict[TransformName, Transform] = {
    "log": Transform("exp", 0),
    "log1p": Transform("expm1", -1),
}
