"""A small U-Net, for images of any size."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from runner.common import arguments
from runner.domains.vision.models.cnn import channels_first, image_layout
from runner.errors import ConfigError


class UNet(nn.Module):
    """Images in, scores shaped (N, outputs, H, W) out. `channels` has each level's width."""

    def __init__(
        self, input_shape: Sequence[int], outputs: int, channels: Sequence[int] = (16, 32, 64, 128)
    ) -> None:
        super().__init__()
        (depth, *_), self.channel_axis = image_layout(input_shape, "unet")
        if not arguments.sizes("model.channels", channels):
            raise ConfigError("model.channels is empty. Give each level a width, as in [16,32,64].")
        self.down = nn.ModuleList(_block(*widths) for widths in pairwise([depth, *channels]))
        self.up = nn.ModuleList(_block(a + b, b) for a, b in pairwise(reversed(channels)))
        self.head = nn.Conv2d(channels[0], arguments.whole_number("model.outputs", outputs), 1)

    def forward(self, images: Tensor) -> Tensor:
        x, skips = channels_first(images, self.channel_axis), list[Tensor]()
        for block in self.down:
            # Never down to one pixel: batch norm could not train on a last batch of one.
            if skips and max(x.shape[2:]) > 2:
                x = nn.functional.max_pool2d(x, 2, ceil_mode=True)
            skips.append(x := block(x))
        for block, skip in zip(self.up, reversed(skips[:-1]), strict=True):
            # Nearest, as the gradient of bilinear interpolation isn't repeatable on a GPU.
            x = block(torch.cat([nn.functional.interpolate(x, skip.shape[2:]), skip], 1))
        return self.head(x)


def _block(inputs: int, outputs: int) -> nn.Sequential:
    block = nn.Sequential()
    for width in (inputs, outputs):
        convolution = nn.Conv2d(width, outputs, 3, padding=1, bias=False)
        block.extend([convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)])
    return block
