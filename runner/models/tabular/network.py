"""An ensemble of perceptrons for tables, computed as one batched network."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from runner.errors import ArgumentError
from runner.models.tabular.inputs import Periodic, PiecewiseLinear, RobustScaling, distinct_values

_GAIN_RATE = 5.0
"""Gains learn faster than weights, so that a useless input is soon turned down."""


class Tabular(nn.Module):
    """Several perceptrons on scaled inputs and embeddings of the numbers among them.

    In training each row goes to one member, drawn at random, so any task and loss trains the
    members independently. In evaluation the members' outputs are averaged.

    Args:
        features, outputs: How many values a row has, and how many the model gives.
        numbers: How many features get an embedding: those with the most distinct values.
        members: How many perceptrons there are.
        hidden: The width of each one's hidden layers.
        embedding: The width of a number's embedding.
        bins, frequencies: The linear pieces and the cosines that an embedding is a sum of.
        dropout, input_dropout: The rates after each hidden layer, and before the first.
    """

    embedded: Tensor

    def __init__(
        self,
        features: int,
        outputs: int,
        numbers: int = 0,
        members: int = 4,
        hidden: Sequence[int] = (128, 128, 128),
        embedding: int = 6,
        bins: int = 32,
        frequencies: int = 8,
        dropout: float = 0.1,
        input_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        sizes = {"members": members, "embedding": embedding, "bins": bins}
        for name, size in (sizes | {"frequencies": frequencies}).items():
            if type(size) is not int or size < 1:
                raise ArgumentError(f"must be a whole number of at least 1, not {size!r}.", name)
        if type(numbers) is not int or not 0 <= numbers <= features:
            raise ArgumentError(f"must be from 0 to {features}, not {numbers!r}.", "numbers")
        if any(width < 1 for width in hidden):
            raise ArgumentError(f"must list widths of at least 1, but is {list(hidden)}.", "hidden")
        for name, rate in {"dropout": dropout, "input_dropout": input_dropout}.items():
            if not 0 <= rate < 1:
                raise ArgumentError(f"must be at least 0 and below 1, but is {rate}.", name)
        self.members, self.numbers = members, numbers
        self.dropout, self.input_dropout = dropout, input_dropout
        self.register_buffer("embedded", torch.arange(numbers))
        self.scaling = RobustScaling(features)
        self.gain = nn.Parameter(torch.zeros(members, features, 1))
        if numbers:
            self.piecewise = PiecewiseLinear(members, numbers, embedding, bins)
            self.periodic = Periodic(members, numbers, embedding, frequencies)
            self.embedding_gain = nn.Parameter(torch.zeros(members, numbers, 1, 1))
        widths = [features + numbers * embedding, *hidden]
        self.layers = nn.ModuleList(
            MemberLinear(members, inputs, width)
            for inputs, width in zip(widths, hidden, strict=False)
        )
        self.head = MemberLinear(members, widths[-1], outputs, scale=0.1)

    def fit_inputs(self, rows: Tensor) -> None:
        """Take the scaling and the bins from training rows. A run does this before it trains."""
        counts = distinct_values(rows)
        chosen = counts.argsort(descending=True, stable=True)[: self.numbers].sort().values
        self.embedded.copy_(chosen)
        self.scaling.fit(rows, counts > 0)
        if self.numbers:
            self.piecewise.fit(rows[:, chosen])

    def forward(self, x: Tensor) -> Tensor:
        x = (x.flatten(1) if x.dim() > 1 else x.unsqueeze(1)).to(self.gain.dtype)
        if not self.training:
            return self._each_member(x.T.unsqueeze(0)).mean(0).T
        rows = len(x)
        share = -(-rows // self.members)
        order = torch.randperm(share * self.members, device=x.device)
        dealt = x[order % rows].view(self.members, share, -1)  # A few rows repeat, as padding.
        outputs = self._each_member(dealt.mT.contiguous()).mT.flatten(0, 1)
        return outputs[order.argsort()[:rows]]

    def _each_member(self, x: Tensor) -> Tensor:
        """From (members or 1, features, rows) to (members, outputs, rows)."""
        z = self.scaling(x)
        h = z * (1 + _GAIN_RATE * self.gain)
        if self.numbers:
            embedded = self.piecewise(x[:, self.embedded]) + self.periodic(z[:, self.embedded])
            embedded = embedded * (1 + _GAIN_RATE * self.embedding_gain)
            h = torch.cat([h, embedded.flatten(1, 2)], 1)
        h = self._dropped(h, self.input_dropout)
        for layer in self.layers:
            h = self._dropped(nn.functional.silu(layer(h)), self.dropout)
        return self.head(h)

    def _dropped(self, h: Tensor, rate: float) -> Tensor:
        """Drawing is slow on a CPU. The members have different rows, so they share one mask."""
        if not (self.training and rate):
            return h
        return h * ((torch.rand(h.shape[1:], device=h.device) >= rate) / (1 - rate))


class MemberLinear(nn.Module):
    """A linear layer for each member. `scale` shrinks its initial weights."""

    def __init__(self, members: int, inputs: int, outputs: int, scale: float = 1.0) -> None:
        super().__init__()
        bound = scale / math.sqrt(inputs)
        self.weight = nn.Parameter(torch.empty(members, outputs, inputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(members, outputs, 1).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, self.weight, x)
