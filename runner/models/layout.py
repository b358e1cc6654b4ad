"""Images as arrays hold them: with the channels first, last or absent."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from runner.errors import ConfigError


@dataclass(frozen=True)
class ImageLayout:
    shape: tuple[int, int, int]
    """Channels, height and width."""
    channel_axis: int | None
    """Where a batch has its channels."""

    @classmethod
    def of(cls, shape: Sequence[int] | None, model: str) -> "ImageLayout":
        if not isinstance(shape, Sequence) or len(shape) not in (2, 3):
            shown = tuple(shape) if isinstance(shape, Sequence) else shape
            raise ConfigError(
                f"model={model} takes images of shape (channels, height, width) or (height, "
                f"width), but a sample has shape {shown}. Use model=mlp, or reshape the data."
            )
        if len(shape) == 2:
            return cls((1, shape[0], shape[1]), None)
        first, second, third = shape
        # (32, 32, 3), as most arrays of photos are saved, is not 32 channels of 32x3.
        if third in (1, 3) and min(first, second) > 4:
            return cls((third, first, second), 3)
        return cls((first, second, third), 1)


def channels_first(images: Tensor, channel_axis: int | None) -> Tensor:
    if channel_axis is None:
        return images.unsqueeze(1)
    return images if channel_axis == 1 else images.permute(0, 3, 1, 2)
