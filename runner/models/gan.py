"""A small generative adversarial network."""

import math
from collections.abc import Sequence

from torch import Tensor, nn


class GAN(nn.Module):
    """A `generator` of samples from noise, and a `discriminator` that scores them as real.

    Args:
        shape: The shape of one sample.
        latent: How many random numbers a sample is made from.
        width: The width of the two hidden layers in each part.
    """

    def __init__(self, shape: Sequence[int], latent: int = 16, width: int = 128) -> None:
        super().__init__()
        self.latent, features = latent, math.prod(shape)
        self.generator = nn.Sequential(*_layers(latent, width, features), nn.Unflatten(1, [*shape]))
        self.discriminator = nn.Sequential(nn.Flatten(), *_layers(features, width, 1))

    def forward(self, noise: Tensor) -> Tensor:
        return self.generator(noise)


def _layers(inputs: int, width: int, outputs: int) -> list[nn.Module]:
    hidden = nn.Linear(inputs, width), nn.LeakyReLU(0.2), nn.Linear(width, width), nn.LeakyReLU(0.2)
    return [*hidden, nn.Linear(width, outputs)]
