"""The layers before the members' linear ones. They learn their ranges from training rows.

Tensors have the rows last, as (members, features, rows), so that no layer transposes them.
"""

import math

import torch
from torch import Tensor, nn

from runner.data.splits import Splits
from runner.errors import DataError
from runner.loading.row_sample import sample_rows

_MOST_ROWS = 50_000
_LINEAR = 2.0
"""Beyond so many interquartile ranges from the median, a scaled value grows as a logarithm."""
_FREQUENCIES = (0.1, 1.5)
"""The lowest and highest initial ones, in cycles per interquartile range."""
_PIECEWISE_RATE = 0.5
"""Their slopes learn more slowly than other weights, as each sees few rows."""


def training_features(splits: Splits) -> Tensor | None:
    """A sample of the training rows, shaped (N, features). None if the inputs aren't one tensor."""
    sample = sample_rows(splits.train, _MOST_ROWS)
    if sample is None:
        return None
    if not torch.stack(sample.inputs.aminmax()).isfinite().all():
        raise DataError("The training features have NaN or infinity. Replace or drop those values.")
    return sample.inputs


def distinct_values(rows: Tensor) -> Tensor:
    """How many each feature has. Flags, one-hot categories and bags of words count as having 0."""
    low, high = rows.aminmax(dim=0)
    places = ((rows > low) & (rows < high)).any(0).nonzero()[:, 0]  # Sorting flags would be slow.
    ordered = rows[:, places].sort(0).values
    counts = (ordered.diff(dim=0) > 0).sum(0) + 1
    is_sparse = (ordered[0] == 0) & (ordered[len(rows) // 2] == 0) & (ordered[-1] <= 1)
    return counts.new_zeros(rows.shape[1]).index_put((places,), counts * ~is_sparse)


class RobustScaling(nn.Module):
    """Centres on the median, divides by the interquartile range, and squashes the tails.

    A value outside the training range counts as that range's end.
    """

    low: Tensor
    high: Tensor
    centre: Tensor
    factor: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("low", torch.full((features, 1), -1e6))
        self.register_buffer("high", torch.full((features, 1), 1e6))
        self.register_buffer("centre", torch.zeros(features, 1))
        self.register_buffer("factor", torch.ones(features, 1))

    def fit(self, rows: Tensor, is_number: Tensor) -> None:
        places = torch.linspace(0, len(rows) - 1, 5).round().long()
        low, high = rows.aminmax(dim=0)
        centre, spread = rows.mean(0), high - low
        _, first, median, third, _ = rows[:, is_number].sort(0).values[places]
        spread[is_number] = torch.where(third > first, third - first, spread[is_number] / 2)
        centre[is_number] = median
        self.centre[:, 0] = centre
        self.low[:, 0], self.high[:, 0] = low, high
        self.factor[:, 0] = torch.where(spread > 1e-30, 1 / spread, 0)

    def forward(self, x: Tensor) -> Tensor:
        z = (x.clamp(self.low, self.high) - self.centre) * (self.factor / _LINEAR)
        size = z.abs().clamp(max=1e6)  # Or its square may overflow.
        return (size + (size.square() + 1).sqrt()).log() * z.sign() * _LINEAR  # asinh, but faster.


class PiecewiseLinear(nn.Module):
    """Learnt functions of each number that bend at its quantiles, and are flat beyond its range."""

    starts: Tensor
    slopes: Tensor
    means: Tensor

    def __init__(self, members: int, numbers: int, width: int, bins: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(members, numbers, width, bins))
        for name in ("starts", "slopes", "means"):
            self.register_buffer(name, torch.zeros(numbers, bins, 1))

    def fit(self, rows: Tensor) -> None:
        self.slopes.zero_()
        for number, values in enumerate(rows.T):
            edges = _edges(values, self.starts.shape[1])
            starts, slopes = edges[:-1, None], 1 / edges.diff()[:, None].clamp(min=1e-30)
            self.starts[number, : len(starts)] = starts
            self.slopes[number, : len(starts)] = slopes
            means = ((values - starts) * slopes).clamp(0, 1).mean(1, keepdim=True)
            self.means[number] = 0
            self.means[number, : len(starts)] = means

    def forward(self, x: Tensor) -> Tensor:
        filled = (x.unsqueeze(2) - self.starts).mul_(self.slopes).clamp_(0, 1)
        weight = self.weight * _PIECEWISE_RATE
        return weight @ filled - weight @ self.means


def _edges(values: Tensor, bins: int) -> Tensor:
    """Quantiles, where a value that fills many bins, such as 0, leaves them to the others."""
    distinct, counts = values.unique(return_counts=True)
    if len(distinct) <= bins + 1:
        return distinct
    shares = counts.double()
    for _ in range(16):
        shares = shares.clamp(max=float(shares.sum()) / bins)
    below = shares.cumsum(0)
    places = torch.searchsorted(below, torch.linspace(0, float(below[-1]), bins + 1))
    return distinct[places.clamp(max=len(distinct) - 1)].unique()


class Periodic(nn.Module):
    """Learnt sums of cosines of each number, whose frequencies are learnt too."""

    def __init__(self, members: int, numbers: int, width: int, frequencies: int) -> None:
        super().__init__()
        shape = (members, numbers, frequencies, 1)
        spread = torch.empty(shape).uniform_(*map(math.log, _FREQUENCIES))
        self.frequency = nn.Parameter(spread.exp())
        self.phase = nn.Parameter(torch.rand(shape) - 0.5)
        bound = 0.5 / math.sqrt(frequencies)
        weight = torch.empty(members, numbers, width, frequencies).uniform_(-bound, bound)
        self.weight = nn.Parameter(weight)

    def forward(self, z: Tensor) -> Tensor:
        angles = torch.addcmul(self.phase * math.tau, self.frequency * math.tau, z.unsqueeze(2))
        return self.weight @ angles.cos()
