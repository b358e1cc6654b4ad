"""The weight of each pair of true and predicted class."""

import math

import torch
from torch import Tensor

from runner.common.artefacts import Artefact
from runner.evaluators.decisions import DecisionEvaluator
from runner.evaluators.labels import Rows
from runner.evaluators.tally import TallyEvaluator

# Beyond this, a slot for every pair costs more than keeping the pairs that occur.
DENSE_CLASSES = 256


class ConfusionMatrix(DecisionEvaluator, TallyEvaluator):
    """A matrix with a row for each true class, and the balanced accuracy that follows from it.

    For multi-label targets, the artefact has a row of four counts for each label.

    Args:
        threshold: The score from which a label, or the positive one of two classes, is chosen.
        max_classes: With more classes, the artefact lists this many of the heaviest confusions.
        prefix, ignore_index: As in `LabelEvaluator`.
    """

    type = "confusion_matrix"
    sums = ("pairs", "outcomes", "nan_rows")
    pairs: Tensor | float  # C·C, at true·C + predicted
    outcomes: Tensor | float  # (4, C), for multi-label targets

    def __init__(
        self,
        threshold: float = 0.5,
        max_classes: int = 100,
        prefix: str = "",
        ignore_index: int | None = -100,
    ) -> None:
        self.threshold = self._threshold(threshold)
        self.max_classes = self._whole_number("max_classes", max_classes, 1)
        self.names = {"balanced_accuracy": "max"}
        super().__init__(prefix, ignore_index)

    def _count(self, rows: Rows, weighted: bool) -> None:
        self._require_layout(rows.layout)
        if rows.multilabel:
            self.add(outcomes=rows.outcomes(self.threshold))
            return
        predicted = rows.predicted(self.threshold, self.positive)
        pairs, weight = rows.labels * rows.classes + predicted, rows.weights()
        if rows.classes <= DENSE_CLASSES:
            self.add(pairs=weight.new_zeros(rows.classes**2).scatter_add_(0, pairs, weight))
        else:
            self._tally(pairs, weight.clone())

    def _cells(self) -> tuple[int, Tensor, Tensor, Tensor]:
        """The number of classes; then the true class, predicted class and weight of each cell."""
        assert self._layout is not None
        classes = int(self._layout.split()[0])
        if isinstance(self.pairs, Tensor):
            pairs, weight = torch.arange(classes**2), self.pairs.cpu()
        else:
            pairs, weight = self._compact()[0]
        return classes, pairs // classes, pairs % classes, weight

    def compute(self) -> dict[str, float]:
        if self.nan_rows or self._layout is None:
            return {"balanced_accuracy": math.nan}
        if isinstance(self.outcomes, Tensor):
            rejected, false, missed, hits = self.outcomes.cpu()
            recalls = torch.stack((rejected / (rejected + false), hits / (hits + missed)))
            return {"balanced_accuracy": recalls.nanmean(0).nanmean().item()}
        classes, true, predicted, weight = self._cells()
        actual = weight.new_zeros(classes).index_add_(0, true, weight)
        hits = weight.new_zeros(classes).index_add_(0, true, weight * (true == predicted))
        return {"balanced_accuracy": (hits / actual).nanmean().item()}

    def artefacts(self) -> dict[str, Artefact]:
        self._flush()
        self._raise_deferred_errors()
        if self.nan_rows or self._layout is None:
            return {}
        multilabel = isinstance(self.outcomes, Tensor)
        return {
            f"{self.prefix}confusion_matrix": self._by_label() if multilabel else self._matrix()
        }

    def _matrix(self) -> Artefact:
        classes, true, predicted, weight = self._cells()
        if classes <= self.max_classes:
            matrix = weight.new_zeros(classes, classes).index_put_((true, predicted), weight)
            return {"kind": "matrix", "rows": _numbers(matrix)}
        confused = torch.stack((true, predicted, weight), 1)[(true != predicted) & (weight > 0)]
        rows = confused[self._heaviest(confused[:, 2])]
        return {"kind": "table", "columns": ["true", "predicted", "count"], "rows": _numbers(rows)}

    def _by_label(self) -> Artefact:
        rejected, false, missed, hits = torch.as_tensor(self.outcomes).cpu()
        rows = torch.stack((torch.arange(len(hits)), hits, false, missed, rejected), 1)
        if len(rows) > self.max_classes:
            rows = rows[self._heaviest(false + missed)]
        columns = ["label", "true positive", "false positive", "false negative", "true negative"]
        return {"kind": "table", "columns": columns, "rows": _numbers(rows)}

    def _heaviest(self, weight: Tensor) -> Tensor:
        return weight.argsort(descending=True, stable=True)[: self.max_classes]


def _numbers(table: Tensor) -> list[list[float]]:
    """Whole numbers become ints, so that counts and class ids print as such."""
    return [[int(cell) if cell.is_integer() else cell for cell in row] for row in table.tolist()]
