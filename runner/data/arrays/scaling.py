"""The mean and deviation of each feature of an array, measured a block of rows at a time."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from runner.data.arrays.files import blocks

_PADDING = 0.01
"""If at least this share of values are zeros, they may be padding or background."""


@dataclass
class Scaling:
    """(x - mean) / std, with a value for each entry of one axis, or one for the whole sample."""

    mean: list[float]
    std: list[float]
    axis: int = -1
    """The axis that `mean` and `std` run along, counted from the last."""

    @classmethod
    def fit(cls, values: np.ndarray, rows: np.ndarray, channels: bool = True) -> Self:
        """Measure these sorted rows. Without `channels`, only flat rows are scaled by column."""
        values = values[:, None] if values.ndim == 1 else values
        mean, variance, zeros = _moments(values, rows)
        axis = _channel_axis(mean, variance) if channels or mean.ndim == 1 else None
        has_padding = (_pooled(zeros, zeros, axis)[0] >= _PADDING) & (mean.ndim > 1)
        mean, variance = _pooled(mean, variance, axis)
        # Zeros stay zeros, as a model may find its padding by x == 0.
        mean, variance = mean * ~has_padding, variance + mean**2 * has_padding
        std = np.where(variance > (1e-12 * mean) ** 2, np.sqrt(variance), 1.0)
        return cls(mean.tolist(), std.tolist(), axis or -1)

    @property
    def is_slight(self) -> bool:
        """Whether the values were scaled already, as pixels from 0 to 1 are."""
        pairs = zip(self.mean, self.std, strict=True)
        return all(0.1 <= std <= 3 and abs(mean) <= 5 * std for mean, std in pairs)

    def other_unit(self, values: np.ndarray) -> str | None:
        """How new rows differ, if a column or channel is many times larger or smaller."""
        rows = np.asarray(values[:: 1 + len(values) // 64], np.float64)
        if len(rows) < 10:
            return None
        squares = np.moveaxis(rows, self.axis, 1) ** 2
        sizes = np.sqrt(squares.reshape(len(rows), len(self.std), -1).mean(2))
        usual, now = np.hypot(self.mean, self.std), np.median(sizes, 0)
        # Small values are the rule in a column with a long tail, and flags have no unit.
        is_smaller = (20 * sizes.max(0) < usual) & (usual < 2 * np.abs(self.mean))
        is_varied = np.count_nonzero(np.diff(np.sort(sizes, 0), axis=0), 0) >= 5
        if not len(odd := np.flatnonzero(((now > 8 * usual) | is_smaller) & is_varied)):
            return None
        first = odd[0]
        which = f" in column or channel {first} (counting from 0)" if len(odd) < len(usual) else ""
        return f"a typical size of {now[first]:.4g}{which}, against {usual[first]:.4g} in training"

    def shaped(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the deviation, to broadcast over a batch."""
        shape = (-1, *[1] * (-1 - self.axis))
        return np.reshape(self.mean, shape), np.reshape(self.std, shape)

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        """Scale a batch in float64, so that a large offset, such as a time's, costs no digits."""
        mean, std = self.shaped()
        return (batch - mean) / std


class Scale(nn.Module):
    """A `Scaling` as the first layer of an exported model."""

    mean: Tensor
    std: Tensor

    def __init__(self, scaling: Scaling, dtype: torch.dtype) -> None:
        super().__init__()
        for name, values in zip(("mean", "std"), scaling.shaped(), strict=True):
            self.register_buffer(name, torch.tensor(values, dtype=dtype))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std

    def inverse(self, x: Tensor) -> Tensor:
        return x * self.std + self.mean


def _moments(values: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, ...]:
    """The mean, the variance and the share of zeros at each place of a sample."""
    origin = np.array(values[rows[0]], np.float64)  # Sums around it keep a small spread exact.
    total, squares, zeros = np.zeros((3, *origin.shape))
    for start, block in blocks(values, itemsize=8):
        low, high = np.searchsorted(rows, (start, start + len(block)))
        part = np.ascontiguousarray(block[rows[low:high] - start], np.float64)
        zeros += (part == 0).sum(0)
        part -= origin
        total += part.sum(0)
        squares += np.square(part, out=part).sum(0)
    shift = total / len(rows)
    variance = np.maximum(squares / len(rows) - shift**2, 0)
    return origin + shift, variance, zeros / len(rows)


def _pooled(mean: np.ndarray, variance: np.ndarray, axis: int | None) -> tuple[np.ndarray, ...]:
    """The mean and the variance over all places that share an entry of `axis`."""
    others = tuple(each for each in range(-mean.ndim, 0) if each != axis)
    return mean.mean(others).reshape(-1), (variance.mean(others) + mean.var(others)).reshape(-1)


def _channel_axis(mean: np.ndarray, variance: np.ndarray) -> int | None:
    """The first or last axis of a sample, if its entries are in different units.

    Neighbours in space or time have a like size, and features side by side often don't.
    """

    def largest_jump(axis: int) -> float:
        centre, spread = _pooled(mean, variance, axis)
        centre, std = centre[spread > 0], np.sqrt(spread[spread > 0])
        moved = np.abs(np.diff(centre)) / np.minimum(std[1:], std[:-1])
        return float(np.maximum(np.abs(np.diff(np.log(std))), np.log1p(moved)).max(initial=0))

    if mean.ndim == 1:
        return -1
    axes = [-1, -mean.ndim]
    if mean.ndim > 2 or mean.shape[0] == mean.shape[1]:  # Height and width are no channels.
        axes = [axis for axis in axes if mean.shape[axis] != mean.shape[-2] or mean.shape[-2] < 16]
    axis = max(axes, key=largest_jump, default=None)
    return axis if axis and largest_jump(axis) > math.log(3) else None
