"""Weighted ROC AUC, exact or in bins."""

from runner.common.types import Batch, ModelOutput
from runner.evaluators.ranking import RankingEvaluator
from runner.evaluators.tensors import ratio


class LastColumnAUC(RankingEvaluator):
    """The chance that a positive row outscores a negative one (label 0). A tie earns half.

    Args:
        bins: Bounds the memory: scores from 0 to 1 that share a bin count as tied. None is exact.
        prefix, ignore_index: As in `LabelEvaluator`.
    """

    type = "last_column_auc"
    value = "auc"

    def update(self, output: ModelOutput, target: Batch, weight: Batch = None) -> None:
        if (rows := self._read(output, target, weight)) is not None:
            self._rank(rows, rows.labels[:, -1:] if rows.multilabel else rows.labels[:, None] != 0)

    def compute(self) -> dict[str, float]:
        if not (rankings := self._rankings()):
            return self._undefined()
        negative, positive = rankings[0].unbind(1)
        beaten = negative.cumsum(0) - negative / 2
        return {"auc": ratio((positive * beaten).sum(), positive.sum() * negative.sum())}
