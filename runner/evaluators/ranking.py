"""Evaluators of how scores rank the rows: ROC AUC and average precision, exact or in bins."""

import torch
from torch import Tensor

from runner.common.types import Batch, ModelOutput
from runner.evaluators.labels import Rows, TallyEvaluator
from runner.evaluators.tensors import ratio


class RankingEvaluator(TallyEvaluator):
    """Sums the weights of negative and of positive rows at each score, for one or more columns.

    Args:
        bins: Bounds the memory: scores from 0 to 1 that share a bin count as tied. None is exact.
    """

    sums = ("histogram", "nan_rows")
    histogram: Tensor | float  # (columns·bins, 2): the weights of negative and of positive rows

    def __init__(
        self, bins: int | None = None, prefix: str = "", ignore_index: int | None = -100
    ) -> None:
        self.bins = None if bins is None else self._whole_number("bins", bins, 1)
        self.needs = "ranks" if bins is None else "probabilities"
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


class LastColumnAUC(RankingEvaluator):
    """The chance that a positive row outscores a negative one (label 0). A tie earns half."""

    type = "last_column_auc"
    names = {"auc": "max"}

    def update(self, output: ModelOutput, target: Batch, weight: Batch = None) -> None:
        if (rows := self._read(output, target, weight)) is not None:
            self._rank(rows, rows.labels[:, -1:] if rows.multilabel else rows.labels[:, None] != 0)

    def compute(self) -> dict[str, float]:
        if not (rankings := self._rankings()):
            return self._undefined()
        negative, positive = rankings[0].unbind(1)
        beaten = negative.cumsum(0) - negative / 2
        return {"auc": ratio((positive * beaten).sum(), positive.sum() * negative.sum())}


class AveragePrecision(RankingEvaluator):
    """The mean over the positive rows of the precision among the rows that score at least as high.

    With two classes, 1 is positive. With more classes, or labels, the value is their mean.
    """

    type = "average_precision"
    names = {"average_precision": "max"}

    def update(self, output: ModelOutput, target: Batch, weight: Batch = None) -> None:
        if (rows := self._read(output, target, weight)) is None:
            return
        self._require_layout(rows.layout)
        positive = rows.labels
        if not rows.multilabel:
            classes = torch.arange(int(rows.classes == 2), rows.classes, device=positive.device)
            positive = positive[:, None] == classes
        self._rank(rows, positive)

    def compute(self) -> dict[str, float]:
        values = torch.tensor(list(map(_average_precision, self._rankings())), dtype=torch.float64)
        if values.isnan().all():
            return self._undefined()
        if "multi-label" in str(self._layout):  # In scikit-learn, an absent label scores 0.
            values = values.nan_to_num(0)
        return {"average_precision": values.nanmean().item()}


def _average_precision(ranking: Tensor) -> float:
    negative, positive = ranking.flip(0).unbind(1)
    precision = positive.cumsum(0) / (negative + positive).cumsum(0)
    return ((positive * precision.nan_to_num(0)).sum() / positive.sum()).item()
