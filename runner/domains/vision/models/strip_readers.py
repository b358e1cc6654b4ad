"""Models for images that are much wider than high, such as a line of handwriting."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from runner.errors import ConfigError


class Columns(nn.Sequential):
    """(N, C, H, W) images to (N, features, W // 2): a feature vector for each pair of columns."""

    def __init__(self, input_shape: Sequence[int], channels: int) -> None:
        if len(input_shape) != 3 or input_shape[1] < 4:
            raise ConfigError(
                f"This model reads images shaped (channels, height, width), at least 4 high, but "
                f"the data has shape {tuple(input_shape)}. For flat rows, use model=mlp."
            )
        super().__init__(
            nn.Conv2d(input_shape[0], channels, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(channels, channels, 3, padding=1),
            nn.ReLU(),
            nn.Flatten(1, 2),
        )
        self.features = channels * (input_shape[1] // 2)


class Spotter(nn.Module):
    """A multi-label model in which a label's logit is its highest score at any position.

    Args:
        input_shape, outputs: An image's (channels, height, width), and the number of labels.
        channels, hidden: The widths of the convolutions, and of the layer that scores positions.
    """

    def __init__(
        self, input_shape: Sequence[int], outputs: int, channels: int = 32, hidden: int = 128
    ) -> None:
        super().__init__()
        self.columns = Columns(input_shape, channels)
        self.scores = nn.Sequential(
            nn.Conv1d(self.columns.features, hidden, 4, padding=1),
            nn.BatchNorm1d(hidden),
            nn.ReLU(),
            nn.Conv1d(hidden, outputs, 1),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.scores(self.columns(images)).amax(-1)


class CRNN(nn.Module):
    """Gives logits (N, T, outputs) and each row's number of frames, as the CTC task takes them.

    Args:
        input_shape, outputs: An image's (channels, height, width), and the number of tokens.
        channels, hidden: The widths of the convolutions, and of each direction of the LSTM.
        dropout: The rate before the LSTM.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        outputs: int,
        channels: int = 32,
        hidden: int = 64,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        self.columns = Columns(input_shape, channels)
        self.norm = nn.LayerNorm(self.columns.features)
        self.dropout = nn.Dropout(dropout)
        self.rnn = nn.LSTM(self.columns.features, hidden, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * hidden, outputs)

    def forward(self, images: Tensor, widths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        frames = self.dropout(self.norm(self.columns(images).transpose(1, 2)))
        logits = self.head(self.rnn(frames)[0])
        if widths is None:
            widths = torch.full_like(images[:, 0, 0, 0], images.shape[3], dtype=torch.int64)
        return logits, widths // 2
