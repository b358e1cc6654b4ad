"""Strips of real handwritten digits. The images are split first, so no two splits share one."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from runner.common.types import Data
from runner.data.array_data import ArrayData
from runner.data.bundled import ScaledArrays, digit_images
from runner.data.splits import SPLITS, SplitOptions, SplitPlan, Splits
from runner.data.targets import Targets
from runner.errors import ArgumentError

_SIDE = 8
_DIGITS = [str(digit) for digit in range(10)]


def digit_sets(split: SplitOptions | None = None, strips: int = 4000, length: int = 4) -> Splits:
    """Which digits appear in a strip of `length` digits. `strips` is the number for training."""
    scaling = _scaling(_SIDE * length, Targets.LABELS)
    sets: dict[str, Data] = {}
    for name, sources in draw_sources(split, strips, length, length):
        images, digits = _join(sources)
        present = torch.zeros(len(digits), len(_DIGITS)).scatter_(1, digits, 1.0)
        sets[name] = ArrayData((scaling.apply(images), present))
    return Splits(**sets, outputs=len(_DIGITS), classes=_DIGITS, preprocessing=scaling)


def digit_sequences(
    split: SplitOptions | None = None, strips: int = 3000, shortest: int = 2, longest: int = 6
) -> Splits:
    """The digits in order, from `shortest` to `longest` a strip, in `strips` training strips.

    Token 0 is the blank, so digit d is token d + 1.
    """
    scaling = _scaling(None, Targets.UNCHANGED)
    sets: dict[str, Data] = {}
    for name, sources in draw_sources(split, strips, shortest, longest):
        images, digits = _join(sources)
        lengths = (digits >= 0).sum(1)
        inputs = {"images": scaling.apply(images), "widths": lengths * _SIDE}
        sets[name] = ArrayData(inputs | {"target": digits + 1, "target_lengths": lengths})
    return Splits(**sets, outputs=len(_DIGITS) + 1, classes=["", *_DIGITS], preprocessing=scaling)


def draw_sources(
    split: SplitOptions | None, strips: int, shortest: int, longest: int
) -> Iterator[tuple[str, np.ndarray]]:
    """For each split, the source image at each place of each strip; -1 where a strip has ended."""
    if not 1 <= shortest <= longest or strips < 1:
        raise ArgumentError("A strip needs at least one digit, and `strips` must be at least 1.")
    plan = SplitPlan.of(split)
    labels = digit_images()[1]
    parts = plan.split(len(labels), labels)
    for name, rows in parts.items():
        rng = np.random.default_rng([plan.seed, SPLITS.index(name)])
        count = max(1, strips * len(rows) // len(parts["train"]))
        lengths = rng.integers(shortest, longest + 1, (count, 1))
        yield name, np.where(np.arange(longest) < lengths, rng.choice(rows, (count, longest)), -1)


def _join(sources: np.ndarray) -> tuple[Tensor, Tensor]:
    """The strips (N, 1, 8, 8 * places) with values from 0 to 16, and their digits, -1 for none."""
    images, labels = digit_images()
    tiles = images[sources, 0] * (sources >= 0)[:, :, None, None]
    joined = tiles.transpose(0, 2, 1, 3).reshape(len(sources), 1, _SIDE, -1)
    return torch.from_numpy(joined), torch.from_numpy(np.where(sources >= 0, labels[sources], -1))


def _scaling(width: int | None, task: Targets) -> ScaledArrays:
    return ScaledArrays([1, _SIDE, width], "float32", task, len(_DIGITS), std=8.0)
