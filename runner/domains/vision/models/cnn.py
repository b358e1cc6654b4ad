"""A plain convolutional network, and the image layouts that the residual one accepts too."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from runner.common import arguments
from runner.errors import ConfigError


class CNN(nn.Module):
    """Stages of 3x3 convolutions with ReLU, each ending in 2x2 max pooling, then a dense head.

    An image has its channels first, last or absent. conf/model/cnn.yaml describes the options.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        outputs: int,
        channels: Sequence[int] = (16, 32),
        convolutions: int | Sequence[int] = 1,
        batch_norm: bool = False,
        hidden: Sequence[int] = (),
        dropout: float = 0.0,
        grid: int = 8,
        mirror: bool = False,
    ) -> None:
        super().__init__()
        (depth, height, width), self.channel_axis = image_layout(input_shape, "cnn")
        self.mirror = mirror
        channels = arguments.sizes("model.channels", channels)
        convolutions = per_stage("model.convolutions", convolutions, len(channels))
        arguments.share("model.dropout", dropout)
        if grid < 1:
            raise ConfigError(f"model.grid must be 1 or more, not {grid}.")

        features: list[nn.Module] = []
        for size, count in zip(channels, convolutions, strict=True):
            window = (min(2, height), min(2, width))
            if batch_norm and max(height, width) < 4:
                # Never down to one pixel: batch norm could not train on a last batch of one.
                window = (1, 1)
            for number in range(1, count + 1):
                features.append(nn.Conv2d(depth, size, 3, padding=1, bias=not batch_norm))
                if number == count and window != (1, 1):
                    # Pooling commutes with ReLU. Done first, it leaves a quarter of the work.
                    features.append(nn.MaxPool2d(window))
                if batch_norm:
                    features.append(nn.BatchNorm2d(size))
                features.append(nn.ReLU(inplace=True))
                depth = size
            height, width = height // window[0], width // window[1]
        window = (math.ceil(height / grid), math.ceil(width / grid))
        if window != (1, 1):
            # Not adaptive pooling, which has no deterministic gradient on CUDA.
            features.append(nn.AvgPool2d(window, ceil_mode=True))
            height, width = math.ceil(height / window[0]), math.ceil(width / window[1])
        self.features = nn.Sequential(*features)

        head: list[nn.Module] = [nn.Flatten()]
        inputs = depth * height * width
        for number, size in enumerate([*arguments.sizes("model.hidden", hidden), outputs]):
            if number:
                head.append(nn.ReLU())
            if dropout:
                head.append(nn.Dropout(dropout))
            head.append(nn.Linear(inputs, size))
            inputs = size
        self.head = nn.Sequential(*head)

    def forward(self, images: Tensor) -> Tensor:
        images = channels_first(images, self.channel_axis)
        scores = self.head(self.features(images))
        if self.training or not self.mirror:
            return scores
        return (scores + self.head(self.features(images.flip(3)))) / 2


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
    """A count for each stage, from one number or a list."""
    if not isinstance(counts, Sequence):
        return [arguments.whole_number(key, counts)] * stages
    if len(counts) != stages:
        raise ConfigError(
            f"{key} is {counts}, but model.channels has {stages} stages. "
            f"Give a list of {stages}, one for each stage, or one number for all."
        )
    return arguments.sizes(key, counts)
