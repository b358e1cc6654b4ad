"""Precision, recall and F1, from weighted counts by class."""

from typing import Literal

from torch import Tensor

from runner.evaluators.class_counts import ClassCountEvaluator

VALUES = ("precision", "recall", "f1")


class PrecisionRecall(ClassCountEvaluator):
    """Macro and micro averages of precision, recall and F1.

    Args:
        positive_label: Gives this class's values in place of the averages.
        threshold: The score from which a label, or the positive one of two classes, is chosen.
        convention: Whose rules to follow for 0/0 and the macro F1; see docs/evaluators.md.
        prefix, ignore_index: As in `LabelEvaluator`.
    """

    type = "precision_recall"

    def __init__(
        self,
        positive_label: int | None = None,
        threshold: float = 0.5,
        convention: Literal["sklearn", "paddle"] = "sklearn",
        prefix: str = "",
        ignore_index: int | None = -100,
    ) -> None:
        self.names = {f"{kind}_{name}": "max" for kind in ("macro", "micro") for name in VALUES}
        if positive_label not in (None, -1):
            self.names = dict.fromkeys(VALUES, "max")
        self.convention = self._choice("convention", convention, ("sklearn", "paddle"))
        super().__init__(positive_label, threshold, prefix, ignore_index)

    def compute(self) -> dict[str, float]:
        if (counts := self._table()) is None:
            return self._undefined()
        if self.positive_label is not None:
            return dict(zip(VALUES, self._scores(counts[:, self.positive_label]), strict=True))
        if self.convention == "sklearn":
            macro = self._scores(counts[:, self._occurring(counts)])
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
