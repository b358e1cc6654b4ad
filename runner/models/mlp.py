"""A multi-layer perceptron."""

from collections.abc import Sequence

from torch import Tensor, nn

from runner.errors import ArgumentError


class MLP(nn.Sequential):
    """Linear layers with ReLU between them. Inputs of any shape are flattened.

    Args:
        features, outputs: How many values a sample has, and how many the model gives.
        hidden: The width of each hidden layer.
        dropout: The rate after each hidden layer.
    """

    def __init__(
        self, features: int, outputs: int, hidden: Sequence[int] = (64,), dropout: float = 0.0
    ) -> None:
        if any(width < 1 for width in hidden):
            raise ArgumentError(f"must list widths of at least 1, but is {list(hidden)}.", "hidden")
        if not 0 <= dropout < 1:
            raise ArgumentError(f"must be at least 0 and below 1, but is {dropout}.", "dropout")
        layers: list[nn.Module] = []
        for width in hidden:
            layers += [nn.Linear(features, width), nn.ReLU()]
            if dropout:
                layers.append(nn.Dropout(dropout))
            features = width
        super().__init__(*layers, nn.Linear(features, outputs))

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() != 2:
            x = x.flatten(1) if x.dim() > 2 else x.unsqueeze(1)
        return super().forward(x if x.is_floating_point() else x.float())
