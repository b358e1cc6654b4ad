"""`model=tabular`: an ensemble of perceptrons for tables, computed as one batched network.

The first layers learn their ranges from training rows. Inside the network, tensors are shaped
(members, features, rows), so that no layer transposes them.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from runner.common import findings
from runner.common.types import StateDict
from runner.data.splits import Splits
from runner.errors import ArgumentError, DataError
from runner.loading.samples import sample_rows

_MOST_ROWS = 50_000
_LINEAR = 2.0
"""Beyond so many interquartile ranges from the median, a scaled value grows as a logarithm."""
_FREQUENCIES = (0.1, 1.5)
"""The lowest and highest initial frequencies, in cycles per interquartile range."""
_PIECEWISE_RATE = 0.5
"""The linear pieces learn more slowly than other weights, as each sees few rows."""
_GAIN_RATE = 5.0
"""Gains learn faster than weights, so that a useless input is soon turned down."""


class Tabular(nn.Module):
    """Several perceptrons on scaled inputs and embeddings of the numbers among them.

    In training each row goes to one member, drawn at random, so any task and loss trains the
    members independently. In evaluation the members' outputs are averaged.

    Args:
        features, outputs: How many values a row has, and how many the model gives.
        varying: How many features it reads: those that most often differ from their median.
        numbers: How many of them get an embedding: those with the most distinct values.
        members: How many perceptrons there are.
        hidden: The widths of each member's hidden layers.
        embedding: The width of a number's embedding.
        bins, frequencies: The linear pieces and the cosines that an embedding is a sum of.
        dropout: The rate after each hidden layer.
        number_dropout, flag_dropout: The rates for the embedded numbers, and the other features.
        plain: The share of members without embeddings, which reduce overfitting on few rows.
        softmax: Whether the outputs are classes' logits, so that probabilities are averaged.
    """

    _is_fitted = False

    def __init__(
        self,
        features: int,
        outputs: int,
        varying: int | None = None,
        numbers: int = 0,
        members: int = 4,
        hidden: Sequence[int] = (96, 96, 96),
        embedding: int = 6,
        bins: int = 32,
        frequencies: int = 8,
        dropout: float = 0.1,
        number_dropout: float = 0.0,
        flag_dropout: float = 0.0,
        plain: float = 0.0,
        softmax: bool = False,
    ) -> None:
        super().__init__()
        sizes = {"members": members, "embedding": embedding, "bins": bins}
        for name, size in (sizes | {"frequencies": frequencies}).items():
            if type(size) is not int or size < 1:
                raise ArgumentError(f"must be a whole number of at least 1, not {size!r}.", name)
        varying = features if varying is None else varying
        if type(varying) is not int or not 1 <= varying <= features:
            raise ArgumentError(f"must be from 1 to {features}, not {varying!r}.", "varying")
        if type(numbers) is not int or not 0 <= numbers <= varying:
            raise ArgumentError(f"must be from 0 to {varying}, not {numbers!r}.", "numbers")
        if any(width < 1 for width in hidden):
            raise ArgumentError(f"must list widths of at least 1, but is {list(hidden)}.", "hidden")
        rates = {"dropout": dropout, "number_dropout": number_dropout, "flag_dropout": flag_dropout}
        for name, rate in (rates | {"plain": plain}).items():
            if not 0 <= rate < 1:
                raise ArgumentError(f"must be at least 0 and below 1, but is {rate}.", name)
        self.features, self.members, self.numbers = features, members, numbers
        self.softmax = softmax and outputs > 1
        self.dropout, self.number_dropout, self.flag_dropout = rates.values()
        self.used = nn.Buffer(torch.arange(varying))
        self.embedded = nn.Buffer(torch.arange(numbers))
        self.scaling = RobustScaling(varying)
        self.gain = nn.Parameter(torch.zeros(members, varying, 1))
        if numbers:
            self.piecewise = PiecewiseLinear(members, numbers, embedding, bins)
            self.periodic = Periodic(members, numbers, embedding, frequencies)
            embeds = torch.arange(members) >= int(plain * members)
            self.embeds = nn.Buffer(embeds.float().view(-1, 1, 1, 1))
            self.embedding_gain = nn.Parameter(torch.zeros(members, numbers, 1, 1))
        widths = [varying + numbers * embedding, *hidden]
        self.layers = nn.ModuleList(MemberLinear(members, *pair) for pair in pairwise(widths))
        self.head = MemberLinear(members, widths[-1], outputs, scale=0.1)

    def fit_to_data(self, splits: Splits) -> None:
        """Fit the scaling and the bins. A new run calls this before it trains."""
        if (rows := self._own_rows(splits)) is not None:
            self.fit_inputs(rows)
        elif not self._is_fitted:
            findings.fail(
                "unfitted_model",
                f"Tabular takes {self.features} features, which the data's samples don't have, so "
                "its scaling and bins can't be fitted. In your model's constructor, call its "
                "fit_inputs with rows of what it will get.",
            )

    def adapt_to_data(self, splits: Splits) -> None:
        """Called after `init_from`: let values through that lie beyond the old data's range."""
        if (rows := self._own_rows(splits)) is not None:
            low, high = rows[:, self.used.cpu()].to(self.scaling.low).aminmax(dim=0)
            self.scaling.low.clamp_(max=low[:, None])
            self.scaling.high.clamp_(min=high[:, None])

    def _own_rows(self, splits: Splits) -> Tensor | None:
        """Training features, or None if they can't be this module's inputs, as after an encoder."""
        rows = training_features(splits)
        return rows if rows is not None and rows.shape[1] == self.features else None

    def fit_inputs(self, rows: Tensor) -> None:
        """Take the scaling and the bins from training rows, shaped (N, features)."""
        self._is_fitted = True
        if len(self.used) < rows.shape[1]:
            rows = rows[:, _choose(self.used, _differing_from_median(rows))]
        counts = distinct_values(rows)
        chosen = _choose(self.embedded, counts)
        self.scaling.fit(rows, counts > 0)
        if self.numbers:
            self.piecewise.fit(rows[:, chosen])

    def with_more_features(self, weights: StateDict, places: Tensor, features: int) -> StateDict:
        """`init_from`'s weights, widened to `features`. The old features are now at `places`."""
        if features != self.features:  # An encoder before this module gets the new features.
            return weights
        added = torch.arange(features)[~torch.isin(torch.arange(features), places)]
        count, fresh = len(weights["used"]), RobustScaling(len(added)).state_dict(prefix="scaling.")
        grown = {key: torch.cat([weights[key], values]) for key, values in fresh.items()}
        grown["used"] = torch.cat([places[weights["used"]], added])
        grown["gain"] = nn.functional.pad(weights["gain"], (0, 0, 0, len(added)))
        first = "layers.0.weight" if self.layers else "head.weight"
        direct, embedded = weights[first].tensor_split([count], 2)
        grown[first] = torch.cat([nn.functional.pad(direct, (0, len(added))), embedded], 2)
        return weights | grown

    def forward(self, x: Tensor) -> Tensor:
        x = (x.flatten(1) if x.dim() > 1 else x.unsqueeze(1)).to(self.gain.dtype)
        x = x.index_select(1, self.used)
        if not self.training:
            each = self._each_member(x.T.unsqueeze(0))
            if self.softmax:
                return each.log_softmax(1).logsumexp(0).T - math.log(self.members)
            return each.mean(0).T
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
            embedded = embedded * ((1 + _GAIN_RATE * self.embedding_gain) * self.embeds)
            h = torch.cat([h, embedded.flatten(1, 2)], 1)
        if self.training and (self.number_dropout or self.flag_dropout):
            rates = torch.full((h.shape[1], 1), float(self.number_dropout), device=h.device)
            rates[: len(self.used)] = self.flag_dropout
            h = _dropped(h, rates.index_fill(0, self.embedded, self.number_dropout))
        for layer in self.layers:
            h = layer(h).relu()
            if self.training and self.dropout:
                h = _dropped(h, self.dropout)
        return self.head(h)


class RobustScaling(nn.Module):
    """Centres on the median, divides by the interquartile range, and squashes the tails.

    A value outside the training range counts as that range's end.
    """

    def __init__(self, features: int) -> None:
        super().__init__()
        self.low = nn.Buffer(torch.full((features, 1), -1e6))
        self.high = nn.Buffer(torch.full((features, 1), 1e6))
        self.centre = nn.Buffer(torch.zeros(features, 1))
        self.factor = nn.Buffer(torch.ones(features, 1))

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
        size = z.abs().clamp(max=1e6)  # Keeps the square from overflowing.
        return (size + (size.square() + 1).sqrt()).log() * z.sign() * _LINEAR  # asinh, but faster.


class PiecewiseLinear(nn.Module):
    """Learnt functions of each number that bend at its quantiles, and are flat beyond its range."""

    def __init__(self, members: int, numbers: int, width: int, bins: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(members, numbers, width, bins))
        self.starts = nn.Buffer(torch.zeros(numbers, bins, 1))
        self.slopes = nn.Buffer(torch.zeros(numbers, bins, 1))
        self.means = nn.Buffer(torch.zeros(numbers, bins, 1))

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


class MemberLinear(nn.Module):
    """A linear layer for each member. `scale` shrinks its initial weights."""

    def __init__(self, members: int, inputs: int, outputs: int, scale: float = 1.0) -> None:
        super().__init__()
        bound = scale / math.sqrt(inputs)
        self.weight = nn.Parameter(torch.empty(members, outputs, inputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(members, outputs, 1).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, self.weight, x)


def training_features(splits: Splits) -> Tensor | None:
    """A sample of the training rows, shaped (N, features). None if the inputs aren't one tensor."""
    if (sample := sample_rows(splits.train, _MOST_ROWS)) is None:
        return None
    if not torch.stack(sample.inputs.aminmax()).isfinite().all():
        raise DataError("The training features have NaN or infinity. Replace or drop those values.")
    return sample.inputs


def distinct_values(rows: Tensor) -> Tensor:
    """The number of distinct values of each feature: 0 for flags, one-hots and bags of words."""
    low, high = rows.aminmax(dim=0)
    places = ((rows > low) & (rows < high)).any(0).nonzero()[:, 0]  # Sorting flags would be slow.
    ordered = rows[:, places].sort(0).values
    counts = (ordered.diff(dim=0) > 0).sum(0) + 1
    is_sparse = (ordered[0] == 0) & (ordered[len(rows) // 2] == 0) & (ordered[-1] <= 1)
    return counts.new_zeros(rows.shape[1]).index_put((places,), counts * ~is_sparse)


def _edges(values: Tensor, bins: int) -> Tensor:
    """Bin edges at quantiles. A very common value, such as 0, takes up only one bin."""
    distinct, counts = values.unique(return_counts=True)
    if len(distinct) <= bins + 1:
        return distinct
    shares = counts.double()
    for _ in range(16):
        shares = shares.clamp(max=float(shares.sum()) / bins)
    below = shares.cumsum(0)
    places = torch.searchsorted(below, torch.linspace(0, float(below[-1]), bins + 1))
    return distinct[places.clamp(max=len(distinct) - 1)].unique()


def _dropped(h: Tensor, rate: float | Tensor) -> Tensor:
    """Dropout with one mask for all members: they have different rows, and drawing is slow."""
    return h * torch.rand(h.shape[1:], device=h.device).ge_(rate).div_(1 - rate).to(h.dtype)


def _differing_from_median(rows: Tensor) -> Tensor:
    """How many rows differ from each feature's median. A mostly zero feature needs no sorting."""
    counts = torch.from_numpy(np.count_nonzero(rows.numpy(), axis=0))
    dense = rows[:, (is_dense := 2 * counts >= len(rows))]
    counts[is_dense] = (dense != dense.median(0).values).sum(0)
    return counts


def _choose(places: Tensor, scores: Tensor) -> Tensor:
    """Fill `places` with the indices of the highest scores, and return them."""
    chosen = scores.argsort(descending=True, stable=True)[: len(places)].sort().values
    places.copy_(chosen)
    return chosen
