"""Random crops and flips, applied to a whole batch at once."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from runner.common import arguments
from runner.errors import ConfigError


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
