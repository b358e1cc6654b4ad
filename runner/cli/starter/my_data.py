"""Any Dataset of (input, target) will do. Its arguments come from conf/data/spirals.yaml.

runner cuts a validation split from it. To bring your own splits, name a function that returns
{"train": ..., "val": ..., "test": ...} instead.
"""

import math

import torch
from torch import Tensor
from torch.utils.data import Dataset


class Spirals(Dataset[tuple[Tensor, Tensor]]):
    """Points on three spiral arms, labelled by their arm."""

    classes = ("red", "green", "blue")  # Optional: predictions then have these labels.

    def __init__(self, points: int = 1200, noise: float = 0.05, seed: int = 0) -> None:
        random = torch.Generator().manual_seed(seed)
        self.targets = torch.arange(points) % len(self.classes)
        radius = 0.2 + torch.rand(points, generator=random)
        angle = 4 * radius + 2 * math.pi * self.targets / len(self.classes)
        self.points = torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1)
        self.points += noise * torch.randn(points, 2, generator=random)

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.points[index], self.targets[index]
