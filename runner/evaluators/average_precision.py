"""Weighted average precision, exact or in bins."""

import torch
from torch import Tensor

from runner.common.types import Batch, ModelOutput
from runner.evaluators.ranking import RankingEvaluator


class AveragePrecision(RankingEvaluator):
    """The mean over the positive rows of the precision among the rows that score at least as high.

    Of two classes, 1 is the positive one. More classes, or labels, give the mean of each one's.

    Args:
        bins: Bounds the memory: scores from 0 to 1 that share a bin count as tied. None is exact.
        prefix, ignore_index: As in `LabelEvaluator`.
    """

    type = "average_precision"
    value = "average_precision"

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
        if "multi-label" in str(self._layout):  # scikit-learn's rule for a label that never occurs
            values = values.nan_to_num(0)
        return {"average_precision": values.nanmean().item()}


def _average_precision(ranking: Tensor) -> float:
    negative, positive = ranking.flip(0).unbind(1)
    precision = positive.cumsum(0) / (negative + positive).cumsum(0)
    return ((positive * precision.nan_to_num(0)).sum() / positive.sum()).item()
