"""What the convolutional models share: where an image has its channels, and their stages."""

from collections.abc import Sequence

from torch import Tensor

from runner.common import arguments
from runner.errors import ConfigError


def image_layout(shape: Sequence[int] | None, model: str) -> tuple[Sequence[int], int | None]:
    """A sample's (channels, height, width), and the axis of a batch that has the channels."""
    if not isinstance(shape, Sequence) or len(shape) not in (2, 3):
        shown = tuple(shape) if isinstance(shape, Sequence) else shape
        raise ConfigError(
            f"model={model} takes images of shape (channels, height, width) or (height, "
            f"width), but a sample has shape {shown}. Use model=mlp, or reshape the data."
        )
    if len(shape) == 2:
        return (1, *shape), None
    # (32, 32, 3), as most arrays of photos are saved, is not 32 channels of 32x3.
    if shape[2] in (1, 3) and min(shape[:2]) > 4:
        return (shape[2], *shape[:2]), 3
    return shape, 1


def channels_first(images: Tensor, channel_axis: int | None) -> Tensor:
    if channel_axis is None:
        return images.unsqueeze(1)
    return images if channel_axis == 1 else images.permute(0, 3, 1, 2)


def per_stage(key: str, counts: int | Sequence[int], stages: int) -> list[int]:
    """A count for each stage, from one for all or a list of them."""
    if not isinstance(counts, Sequence):
        return [arguments.whole_number(key, counts)] * stages
    if len(counts) != stages:
        raise ConfigError(
            f"{key} is {counts}, but model.channels has {stages} stages. "
            f"Give a list of {stages}, one for each stage, or one number for all."
        )
    return arguments.sizes(key, counts)
