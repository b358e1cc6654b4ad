"""Weighted misses, hits and predictions of each class."""

import torch
from torch import Tensor

from runner.evaluators.decisions import DecisionEvaluator
from runner.evaluators.labels import Rows
from runner.evaluators.tensors import total_weight


class ClassCountEvaluator(DecisionEvaluator):
    """A subclass sets its `names` before it calls this constructor."""

    sums = ("counts", "listed", "weight", "nan_rows")
    counts: Tensor | float  # 3·C: misses, hits and predictions of each class
    listed: Tensor | float  # (C,): above 0 for classes in the macro average whatever their counts
    weight: Tensor | float

    def __init__(
        self, positive_label: int | None, threshold: float, prefix: str, ignore_index: int | None
    ) -> None:
        self.positive_label = None
        if positive_label not in (None, -1):
            self.positive_label = self._whole_number("positive_label", positive_label, 0)
        self.threshold = self._threshold(threshold)
        super().__init__(prefix, ignore_index)

    def _count(self, rows: Rows, weighted: bool) -> None:
        if self.positive_label is not None and self.positive_label >= rows.classes:
            raise self._error(
                f"expected a positive_label from 0 to {rows.classes - 1}, for {rows.layout}, "
                f"but it is {self.positive_label}."
            )
        self._require_layout(rows.layout)
        if rows.multilabel:
            _, false, missed, hits = rows.outcomes(self.threshold)
            counts = torch.cat((missed, hits, hits + false))
            self.add(listed=torch.ones_like(hits))
        else:
            counts = self._count_classes(rows, weighted)
        self.add(counts=counts, weight=total_weight(rows.weight, rows.scores.shape[0]))

    def _count_classes(self, rows: Rows, weighted: bool) -> Tensor:
        labels, classes = rows.labels, rows.classes
        positive = self.positive if self.positive_label is None else self.positive_label
        predicted = rows.predicted(self.threshold, positive)
        weight = rows.weights()
        if weighted:  # scikit-learn also averages over classes that only rows of weight 0 name
            kept = torch.ones_like(weight) if rows.kept is None else rows.kept.double()
            listed = weight.new_zeros(classes).index_add_(0, labels, kept)
            self.add(listed=listed.index_add_(0, predicted, kept))
        # bincount would wait for an accelerator, to learn its output's size.
        counts = weight.new_zeros(3 * classes)
        counts.scatter_add_(0, labels.add(predicted == labels, alpha=classes), weight)
        return counts.scatter_add_(0, predicted + 2 * classes, weight)

    def _table(self) -> Tensor | None:
        """The counts as (3, C), or None if the values are undefined."""
        if self.nan_rows or not self.weight or not isinstance(self.counts, Tensor):
            return None
        return self.counts.cpu().view(3, -1)

    def _occurring(self, counts: Tensor) -> Tensor:
        """Which classes are in scikit-learn's macro average."""
        return counts.sum(0) + torch.as_tensor(self.listed).cpu() > 0
