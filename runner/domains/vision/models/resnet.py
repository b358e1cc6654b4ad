"""A small residual network for images of any size."""

from collections.abc import Sequence

from torch import Tensor, nn

from runner.common import arguments
from runner.domains.vision.models.cnn import channels_first, image_layout, per_stage
from runner.errors import ConfigError

_LARGEST_MAP = 32


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.norm1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.norm2 = nn.BatchNorm2d(outputs)
        self.shortcut: nn.Module | None = None
        if stride != 1 or inputs != outputs:
            self.shortcut = nn.Sequential(
                nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
            )

    def forward(self, x: Tensor) -> Tensor:
        change = self.norm2(self.conv2(self.norm1(self.conv1(x)).relu_()))
        return (change + (x if self.shortcut is None else self.shortcut(x))).relu_()


class ResNet(nn.Module):
    """Images in, with the channels first, last or absent; (N, outputs) scores out.

    Args:
        channels: The width of each stage. Each stage after the first halves the image.
        blocks: How many a stage has: one number, or one for each stage.
        dropout: The rate before the head.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        outputs: int,
        channels: Sequence[int] = (16, 32, 64),
        blocks: int | Sequence[int] = 1,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        (depth, *sides), self.channel_axis = image_layout(input_shape, "resnet")
        arguments.whole_number("model.outputs", outputs)
        if not arguments.sizes("model.channels", channels):
            raise ConfigError("model.channels is empty. Give each stage a width, as in [16,32,64].")
        counts = per_stage("model.blocks", blocks, len(channels))
        arguments.share("model.dropout", dropout)

        # Large images shrink by up to four in the stem, where detail costs the most.
        side, width = max(sides), channels[0]
        stride = 2 if side > _LARGEST_MAP else 1
        self.stem = nn.Sequential(
            nn.Conv2d(depth, width, 3, stride, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(inplace=True),
        )
        if side > 2 * _LARGEST_MAP:
            self.stem.append(nn.MaxPool2d(3, 2, padding=1))
            stride *= 2
        side = -(-side // stride)
        self.blocks = nn.Sequential()
        for stage, (wanted, count) in enumerate(zip(channels, counts, strict=True)):
            for position in range(count):
                # Never down to one pixel: batch norm could not train on a last batch of one.
                stride = 2 if stage and not position and side > 2 else 1
                self.blocks.append(ResidualBlock(width, wanted, stride))
                side, width = -(-side // stride), wanted
        self.dropout = nn.Dropout(dropout) if dropout else None
        self.head = nn.Linear(width, outputs)

    def forward(self, images: Tensor) -> Tensor:
        images = channels_first(images, self.channel_axis)
        features = self.blocks(self.stem(images)).mean((2, 3))
        return self.head(features if self.dropout is None else self.dropout(features))
