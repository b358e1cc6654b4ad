"""Error and accuracy: top-k for class ids, by threshold for multi-label targets."""

import torch
from torch import Tensor

from runner.evaluators.decisions import DecisionEvaluator
from runner.evaluators.labels import Rows
from runner.evaluators.tensors import ratio, total_weight, weighted_sum


class ClassificationError(DecisionEvaluator):
    """The weighted share of rows whose label isn't among the highest scores.

    Args:
        top_k: How many of the highest scores count.
        threshold: The score from which a label, or the positive one of two classes, is chosen.
        prefix, ignore_index: As in `LabelEvaluator`.
    """

    type = "classification_error"
    sums = ("wrong", "weight", "nan_rows")
    wrong: Tensor | float
    weight: Tensor | float

    def __init__(
        self,
        top_k: int = 1,
        threshold: float = 0.5,
        prefix: str = "",
        ignore_index: int | None = -100,
    ) -> None:
        self.top_k = self._whole_number("top_k", top_k, 1)
        self.threshold = self._threshold(threshold)
        self._top = f"top{top_k}_" if top_k > 1 else ""
        self.names = {f"{self._top}error": "min", f"{self._top}accuracy": "max"}
        super().__init__(prefix, ignore_index)

    def _count(self, rows: Rows, weighted: bool) -> None:
        wrong = self._wrong_share(rows) if rows.multilabel else self._missed(rows)
        self.add(
            wrong=weighted_sum(wrong, rows.weight), weight=total_weight(rows.weight, wrong.shape[0])
        )

    def _missed(self, rows: Rows) -> Tensor:
        if self.top_k == 1:
            return rows.predicted(self.threshold, self.positive) != rows.labels
        if self.top_k >= rows.classes:
            return torch.zeros_like(rows.labels)
        # Counting the classes ahead of the label needs no sort, and topk leaves ties undefined.
        scores, labels = rows.scores, rows.labels.unsqueeze(1)
        own = scores.gather(1, labels)
        columns = torch.arange(rows.classes, dtype=scores.dtype, device=scores.device)
        # On the CPU, comparisons are vectorised only when they write floats.
        ahead, spare = torch.empty_like(scores), torch.empty_like(scores)
        torch.lt(columns, labels.to(scores.dtype), out=ahead)
        ahead *= torch.eq(scores, own, out=spare)
        ahead += torch.gt(scores, own, out=spare)
        return ahead.sum(1) >= self.top_k

    def _wrong_share(self, rows: Rows) -> Tensor:
        if self.top_k > 1:
            raise self._error(
                f"top_k={self.top_k} needs class ids, but the targets are multi-label. Set top_k=1."
            )
        wrong = rows.predicted(self.threshold) != rows.labels
        if rows.kept is None:
            return wrong.sum(1, dtype=torch.float64) / rows.classes
        return (wrong & rows.kept).sum(1, dtype=torch.float64) / rows.kept.sum(1).clamp(min=1)

    def compute(self) -> dict[str, float]:
        if self.nan_rows:
            return self._undefined()
        wrong, weight = float(self.wrong), float(self.weight)
        return {
            f"{self._top}error": ratio(wrong, weight),
            f"{self._top}accuracy": ratio(weight - wrong, weight),
        }
