"""`task=audio`: classification with an augmentation that suits sound."""

import torch
from torch import Tensor, nn

from runner import BatchResult
from runner.tasks import Classification


class AudioClassification(Classification):
    """In training, each batch of spectrograms is rolled in time by up to `shift` frames."""

    def __init__(self, shift: int = 4) -> None:
        super().__init__()
        self.shift = shift

    def fit_batch(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> BatchResult:
        spectrograms, labels = batch
        frames = int(torch.randint(-self.shift, self.shift + 1, ()))
        return self.process(model, (spectrograms.roll(frames, -1), labels), self.loss)

    def evaluate_batch(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> BatchResult:
        return self.process(model, batch, self.loss)
