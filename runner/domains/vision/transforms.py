"""Transforms of whole batches of images: normalisation, and random crops and flips."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from runner.common import arguments
from runner.errors import ConfigError

PerChannel = float | Sequence[float] | None


@dataclass
class Normalise:
    """(pixel / 255 - mean) / std, on a batch of (C, H, W) images."""

    mean: list[float]
    std: list[float]

    def __post_init__(self) -> None:
        self._shift = 255 * torch.tensor(self.mean, dtype=torch.float32).view(-1, 1, 1)
        self._scale = 255 * torch.tensor(self.std, dtype=torch.float32).view(-1, 1, 1)

    def __call__(self, images: Tensor) -> Tensor:
        if self._shift.device != images.device:
            self._shift, self._scale = self._shift.to(images.device), self._scale.to(images.device)
        return images.to(torch.float32, copy=True).sub_(self._shift).div_(self._scale)

    @classmethod
    def fit(cls, sums: np.ndarray, pixels: int) -> Self:
        """Fit to the `pixel_sums` of images that have `pixels` pixels each."""
        first, second = sums.sum(0) / (len(sums) * pixels)
        deviation = np.sqrt(np.maximum(second - first**2, 0))
        least = 0.01 if sums.dtype.kind == "i" else 1e-6 * np.abs(first)
        deviation[deviation <= least] = 255  # A constant channel is shifted and not scaled.
        return cls((first / 255).tolist(), (deviation / 255).tolist())


@dataclass
class CropAndFlip:
    """Shift each (C, H, W) image by up to `crop` pixels over black, and mirror half of them."""

    crop: int = 0
    flip: bool = False
    draws: int = 3

    def __call__(self, inputs: Tensor, noise: Tensor) -> Tensor:
        count, _, height, width = inputs.shape
        rows = torch.arange(count, device=inputs.device)
        if self.crop:
            # A float32 just below 1 can round up to the number of positions when multiplied.
            top, left = (noise[:, :2] * (2 * self.crop + 1)).long().clamp(max=2 * self.crop).T
            padded = functional.pad(inputs, (self.crop,) * 4)
            windows = padded.unfold(2, height, 1).unfold(3, width, 1)
            if inputs.is_cpu:  # NumPy copies whole lines of pixels, where torch goes one by one.
                crops = windows.numpy()[rows.numpy(), :, top.numpy(), left.numpy()]
                inputs = torch.from_numpy(crops).contiguous()
            else:
                inputs = windows[rows, :, top, left]
        if self.flip:
            both = torch.cat([inputs, inputs.flip(3)])
            inputs = both.index_select(0, rows + count * (noise[:, 2] < 0.5))
        return inputs


def crop_and_flip(crop: int, flip: bool, size: tuple[int, int]) -> CropAndFlip | None:
    """The augmentation that `data.crop` and `data.flip` ask for, if any."""
    if type(crop) is not int or not 0 <= crop < min(size):
        raise ConfigError(
            f"data.crop is how many pixels an image may shift: a whole number from 0 to "
            f"{min(size) - 1} for these {size[0]}x{size[1]} images, not {crop!r}."
        )
    arguments.flag("data.flip", flip)
    return CropAndFlip(crop, flip) if crop or flip else None


def pixel_sums(images: np.ndarray) -> np.ndarray:
    """(N, 2, C): each image's sum and sum of squares, which give any split's statistics."""
    product, total = (np.uint16, np.int64) if images.dtype == np.uint8 else (np.float64, np.float64)
    sums = np.empty((len(images), 2, images.shape[1]), total)
    step = max(1, 2**20 // math.prod(images.shape[1:]))
    for start in range(0, len(images), step):
        block: np.ndarray = images[start : start + step].astype(product)
        sums[start : start + step, 0] = block.sum((2, 3), dtype=total)
        sums[start : start + step, 1] = (block * block).sum((2, 3), dtype=total)
    return sums


def per_channel(key: str, given: PerChannel, channels: int) -> list[float] | None:
    """`data.mean` or `data.std`, checked, with a value for each channel."""
    if given is None:
        return None
    values = list(given) if isinstance(given, Sequence) else [given]
    valid = all(isinstance(v, int | float) and 0 <= v <= 1 and (v or key == "mean") for v in values)
    if not valid or len(values) not in (1, channels):
        positive = ", and above 0" if key == "std" else ""
        raise ConfigError(
            f"data.{key} must be one number, or one for each channel ({channels} here), on the "
            f"scale where pixels run from 0 to 1{positive}. It is {given}."
        )
    return [float(value) for value in values] * (channels // len(values))
