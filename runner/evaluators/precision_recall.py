"""Precision, recall and F1, from weighted counts by class."""

from typing import Literal

import torch
from torch import Tensor

from runner.evaluators.decisions import DecisionEvaluator
from runner.evaluators.labels import Rows
from runner.evaluators.tensors import total_weight

VALUES = ("precision", "recall", "f1")


class PrecisionRecall(DecisionEvaluator):
    """Macro and micro averages of precision, recall and F1.

    Args:
        positive_label: Gives this class's values in place of the averages.
        threshold: The score from which a single column or a multi-label one counts as positive.
        convention: Whose rules to follow for 0/0 and the macro F1; see docs/evaluators.md.
        prefix, ignore_index: As in `LabelEvaluator`.
    """

    type = "precision_recall"
    sums = ("counts", "listed", "weight", "nan_rows")
    counts: Tensor | float  # 3·C: misses, hits and predictions of each class
    listed: Tensor | float  # (C,): above 0 for classes in the macro average whatever their counts
    weight: Tensor | float

    def __init__(
        self,
        positive_label: int | None = None,
        threshold: float = 0.5,
        convention: Literal["sklearn", "paddle"] = "sklearn",
        prefix: str = "",
        ignore_index: int | None = -100,
    ) -> None:
        self.positive_label = None
        self.names = {f"{kind}_{name}": "max" for kind in ("macro", "micro") for name in VALUES}
        if positive_label not in (None, -1):
            self.positive_label = self._whole_number("positive_label", positive_label, 0)
            self.names = dict.fromkeys(VALUES, "max")
        self.threshold = self._threshold(threshold)
        self.convention = self._choice("convention", convention, ("sklearn", "paddle"))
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
        labels, predicted, classes = rows.labels, rows.predicted(self.threshold), rows.classes
        weight = rows.weights()
        if weighted:  # scikit-learn also averages over classes that only rows of weight 0 name
            kept = torch.ones_like(weight) if rows.kept is None else rows.kept.double()
            listed = weight.new_zeros(classes).index_add_(0, labels, kept)
            self.add(listed=listed.index_add_(0, predicted, kept))
        # bincount would wait for an accelerator, to learn its output's size.
        counts = weight.new_zeros(3 * classes)
        counts.scatter_add_(0, labels.add(predicted == labels, alpha=classes), weight)
        return counts.scatter_add_(0, predicted + 2 * classes, weight)

    def compute(self) -> dict[str, float]:
        if self.nan_rows or not self.weight or not isinstance(self.counts, Tensor):
            return self._undefined()
        counts = self.counts.cpu().view(3, -1)
        if self.positive_label is not None:
            return dict(zip(VALUES, self._scores(counts[:, self.positive_label]), strict=True))
        if self.convention == "sklearn":
            macro = self._scores(counts[:, counts.sum(0) + torch.as_tensor(self.listed).cpu() > 0])
        else:
            precision, recall, _ = self._scores(counts)
            harmonic = 2 * precision * recall / (precision + recall) if precision + recall else 0.0
            macro = [precision, recall, harmonic]
        both = {"macro": macro, "micro": self._scores(counts.sum(1))}
        return {f"{kind}_{name}": both[kind][i] for kind in both for i, name in enumerate(VALUES)}

    def _scores(self, counts: Tensor) -> list[float]:
        """Precision, recall and F1, each as a mean over the columns of `counts`."""
        missed, hits, predicted = counts
        actual = hits + missed
        empty = 0.0 if self.convention == "sklearn" else 1.0
        shares = (hits / predicted, hits / actual, 2 * hits / (predicted + actual))
        return [share.nan_to_num(empty).mean().item() for share in shares]
