"""The weights of negative and positive rows at each score, from which curves follow."""

import torch
from torch import Tensor

from runner.evaluators.labels import Rows
from runner.evaluators.tally import TallyEvaluator


class RankingEvaluator(TallyEvaluator):
    """Ranks the rows by one column of scores, or by each of several.

    Args:
        bins: Bounds the memory: scores from 0 to 1 that share a bin count as tied. None is exact.
        prefix, ignore_index: As in `LabelEvaluator`.
    """

    value: str  # its name
    sums = ("histogram", "nan_rows")
    histogram: Tensor | float  # (columns·bins, 2): the weights of negative and of positive rows

    def __init__(
        self, bins: int | None = None, prefix: str = "", ignore_index: int | None = -100
    ) -> None:
        self.bins = None if bins is None else self._whole_number("bins", bins, 1)
        self.needs = "ranks" if bins is None else "probabilities"
        self.names = {self.value: "max"}
        super().__init__(prefix, ignore_index)

    def _rank(self, rows: Rows, positive: Tensor) -> None:
        """Count the last columns of the scores, as many as the (M, K) mask `positive` has."""
        columns = positive.shape[1]
        scores, weight = rows.scores[:, -columns:], rows.weights()[:, None].expand(-1, columns)
        if rows.multilabel and rows.kept is not None:
            weight = weight * rows.kept[:, -columns:]
        scores, weight, positive = scores.flatten(), weight.flatten(), positive.flatten()
        weights = torch.stack((weight * ~positive, weight * positive), 1)
        keys = scores.double().masked_fill(scores.isnan() | (weight == 0), 0)
        column = torch.arange(len(keys), device=keys.device) % columns if columns > 1 else None
        if self.bins is None:
            self._tally(keys if column is None else torch.stack((column, keys), 1), weights)
        else:
            self._require((keys >= 0) & (keys <= 1), keys, "scores from 0 to 1, since bins is set")
            slots = (keys * self.bins).long().clamp(0, self.bins - 1)
            slots = slots if column is None else slots + column * self.bins
            empty = weights.new_zeros(columns * self.bins, 2)
            self.add(histogram=empty.index_add_(0, slots, weights))
        self._count_nan(Rows(scores[:, None], positive, weight, None))

    def _rankings(self) -> tuple[Tensor, ...]:
        """For each column, (S, 2) weights by rising score. Empty if the values are undefined."""
        if self.nan_rows:
            return ()
        if self.bins and isinstance(self.histogram, Tensor):
            return self.histogram.cpu().split(self.bins)
        for keys, weights in self._compact():
            if keys.ndim == 1:
                return (weights,)
            return weights.split(keys[:, 0].long().bincount().tolist())
        return ()
