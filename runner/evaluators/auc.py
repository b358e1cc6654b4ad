"""Weighted ROC AUC, exact or in bins."""

import torch
from torch import Tensor

from runner.common.types import Batch, ModelOutput
from runner.evaluators.labels import Rows
from runner.evaluators.tally import TallyEvaluator
from runner.evaluators.tensors import ratio


class LastColumnAUC(TallyEvaluator):
    """The chance that a positive row outscores a negative one (label 0). A tie earns half.

    Args:
        bins: Bounds the memory: scores from 0 to 1 that share a bin count as tied. None is exact.
        prefix, ignore_index: As in `LabelEvaluator`.
    """

    type = "last_column_auc"
    sums = ("histogram", "nan_rows")
    histogram: Tensor | float  # (bins, 2): the weights of negative and of positive rows

    def __init__(
        self, bins: int | None = None, prefix: str = "", ignore_index: int | None = -100
    ) -> None:
        self.bins = None if bins is None else self._whole_number("bins", bins, 1)
        self.needs = "ranks" if bins is None else "probabilities"
        self.names = {"auc": "max"}
        super().__init__(prefix, ignore_index)

    def update(self, output: ModelOutput, target: Batch, weight: Batch = None) -> None:
        if (rows := self._read(output, target, weight)) is None:
            return
        scores, weight = rows.scores[:, -1], rows.weights()
        positive = rows.labels[:, -1] if rows.multilabel else rows.labels != 0
        if rows.multilabel and rows.kept is not None:
            weight = weight * rows.kept[:, -1]
        weights = torch.stack((weight * ~positive, weight * positive), 1)
        keys = scores.double().masked_fill(scores.isnan() | (weight == 0), 0)
        if self.bins is None:
            self._tally(keys, weights)
        else:
            self._require((keys >= 0) & (keys <= 1), keys, "scores from 0 to 1, since bins is set")
            slots = (keys * self.bins).long().clamp(0, self.bins - 1)
            self.add(histogram=weights.new_zeros(self.bins, 2).index_add_(0, slots, weights))
        self._count_nan(Rows(scores[:, None], positive, weight, None))

    def compute(self) -> dict[str, float]:
        chunks = self._compact()
        weights = chunks[0][1] if chunks else self.histogram
        if self.nan_rows or not isinstance(weights, Tensor):
            return self._undefined()
        negative, positive = weights.cpu().unbind(1)
        beaten = negative.cumsum(0) - negative / 2
        return {"auc": ratio((positive * beaten).sum(), positive.sum() * negative.sum())}
