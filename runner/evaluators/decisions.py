"""Evaluators of argmax, top-k and threshold decisions: error, precision, recall, confusion."""

import math
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from runner.common import findings
from runner.common.artefacts import Artefact
from runner.common.types import Batch, ModelOutput, StateDict
from runner.errors import ArgumentError
from runner.evaluators.base import Needs
from runner.evaluators.labels import LabelEvaluator, Rows, TallyEvaluator
from runner.evaluators.tensors import on_host, ratio, total_weight, weighted_sum

# With more classes than this, a slot for every pair costs more than a tally of those that occur.
DENSE_CLASSES = 256
_SCORES = ("precision", "recall", "f1")
# A batch of 32 rows costs almost as much to count as one of 1,000, since each tensor operation has
# a fixed price. So plain, small batches are checked at once, and counted many at a time.
QUEUE_SCORES = 1 << 15
QUEUE_BATCH_ROWS = 256


class DecisionEvaluator(LabelEvaluator):
    """Checks batches, and queues small ones. A subclass counts the checked rows in `_count`."""

    needs: Needs = "decisions"
    threshold = 0.5
    """The score from which a label, or the positive one of two classes, is chosen."""
    positive = 1
    """With two classes, the one whose probability is compared with the threshold."""

    def __init__(self, prefix: str, ignore_index: int | None) -> None:
        super().__init__(prefix, ignore_index)
        self._queued_scores: list[Tensor] = []
        self._queued_labels: list[int] = []
        self._last_format: tuple[int, torch.dtype] | None = None  # Columns and dtype of scores.

    def set_positive_class(self, label: int) -> None:
        self.positive = label

    def _threshold(self, value: float) -> float:
        if isinstance(value, bool | str) or not hasattr(value, "__float__") or math.isnan(value):
            raise ArgumentError(f"{self.type}: threshold must be a number, but is {value!r}.")
        if value != 0.5:  # The larger of two logits no longer decides.
            self.needs = "probabilities"
        return float(value)

    def _check_threshold(self, rows: Rows) -> None:
        if self.threshold == 0.5 or rows.multilabel:
            return
        if (columns := rows.scores.shape[1]) == 2:
            outside = (rows.scores < 0) | (rows.scores > 1)
            self._require(~outside, rows.scores, "probabilities, for a threshold on two columns")
        elif columns > 2 and self._last_format is None:
            findings.fail(
                "unused_threshold",
                f"{self.type}: threshold={self.threshold:g} has no effect on {columns} classes, "
                "where the highest score decides. Leave it out.",
            )

    def _count(self, rows: Rows, weighted: bool) -> None:
        raise NotImplementedError

    def update(self, output: ModelOutput, target: Batch, weight: Batch = None) -> None:
        if weight is None and self._enqueue(output, target):
            return
        self._flush()
        if (rows := self._read(output, target, weight)) is not None:
            self._check_threshold(rows)
            self._count(rows, weighted=weight is not None)
            self._count_nan(rows)
            scores = rows.scores
            self._last_format = None if rows.multilabel else (scores.shape[1], scores.dtype)

    def _enqueue(self, output: object, target: object) -> bool:
        """Queue a batch that is like the last one counted, and that can't be refused later."""
        if type(output) is not Tensor or type(target) is not Tensor or output.ndim != 2:
            return False
        rows, columns = output.shape
        if not (
            (columns, output.dtype) == self._last_format
            and (columns != 2 or self.threshold == 0.5)
            and 0 < rows <= QUEUE_BATCH_ROWS
            and rows * columns < QUEUE_SCORES // 2
            and target.shape == (rows,)
            and target.dtype is torch.int64
            and output.layout is target.layout is torch.strided
            and on_host(output)
            and on_host(target)
        ):
            return False
        labels = target.tolist()
        if min(labels) < 0 or max(labels) >= max(columns, 2):
            return False
        if self.ignore_index is not None and self.ignore_index >= 0 and self.ignore_index in labels:
            return False
        self._queued_scores.append((output.detach() if output.requires_grad else output).clone())
        self._queued_labels += labels
        if len(self._queued_labels) * columns >= QUEUE_SCORES:
            self._flush()
        return True

    def _flush(self) -> None:
        if self._queued_scores:
            labels = torch.from_numpy(np.array(self._queued_labels, dtype=np.int64))
            rows = Rows(torch.cat(self._queued_scores), labels, None, None)
            self._queued_scores, self._queued_labels = [], []
            self._count(rows, weighted=False)
            self._count_nan(rows)

    def _clear_queue(self) -> None:
        self._queued_scores, self._queued_labels, self._last_format = [], [], None

    def reset(self) -> None:
        super().reset()
        self._clear_queue()

    def _set_state(self, state: StateDict) -> None:
        super()._set_state(state)
        self._clear_queue()


class ClassificationError(DecisionEvaluator):
    """The weighted share of rows whose label isn't among the `top_k` highest scores."""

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
        total = total_weight(rows.weight, wrong.shape[0])
        self.add(wrong=weighted_sum(wrong, rows.weight), weight=total)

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
        error, accuracy = ratio(wrong, weight), ratio(weight - wrong, weight)
        return {f"{self._top}error": error, f"{self._top}accuracy": accuracy}


class ClassCountEvaluator(DecisionEvaluator):
    """Sums the weight of each class's misses, hits and predictions.

    A subclass sets its `names` before it calls this constructor.
    """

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

    def reported_class(self) -> int | None:
        return self.positive_label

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
        if weighted:  # scikit-learn's average includes classes seen only in rows of weight 0.
            kept = torch.ones_like(weight) if rows.kept is None else rows.kept.double()
            listed = weight.new_zeros(classes).index_add_(0, labels, kept)
            self.add(listed=listed.index_add_(0, predicted, kept))
        # bincount would wait for an accelerator, to learn its output's size.
        counts = weight.new_zeros(3 * classes)
        counts.scatter_add_(0, labels.add(predicted == labels, alpha=classes), weight)
        return counts.scatter_add_(0, predicted + 2 * classes, weight)

    def _count_table(self) -> Tensor | None:
        """The counts as (3, C), or None if the values are undefined."""
        if self.nan_rows or not self.weight or not isinstance(self.counts, Tensor):
            return None
        return self.counts.cpu().view(3, -1)

    def _occurring(self, counts: Tensor) -> Tensor:
        """Which classes are in scikit-learn's macro average."""
        return counts.sum(0) + torch.as_tensor(self.listed).cpu() > 0


class PrecisionRecall(ClassCountEvaluator):
    """Macro and micro averages of precision, recall and F1.

    Args:
        positive_label: Gives this class's values in place of the averages.
        convention: Whose rules to follow for 0/0 and the macro F1; see docs/evaluators.md.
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
        self.names = {f"{kind}_{name}": "max" for kind in ("macro", "micro") for name in _SCORES}
        if positive_label not in (None, -1):
            self.names = dict.fromkeys(_SCORES, "max")
        self.convention = self._choice("convention", convention, ("sklearn", "paddle"))
        super().__init__(positive_label, threshold, prefix, ignore_index)

    def compute(self) -> dict[str, float]:
        if (counts := self._count_table()) is None:
            return self._undefined()
        if self.positive_label is not None:
            return self._scores(counts[:, self.positive_label])
        if self.convention == "sklearn":
            macro = self._scores(counts[:, self._occurring(counts)])
        else:
            macro = self._scores(counts)
            total = macro["precision"] + macro["recall"]
            macro["f1"] = 2 * macro["precision"] * macro["recall"] / total if total else 0.0
        both = {"macro": macro, "micro": self._scores(counts.sum(1))}
        if "multi-label" in str(self._layout):  # F1 leads the tables, as accuracy does for classes.
            return {f"{kind}_{name}": both[kind][name] for name in _SCORES[::-1] for kind in both}
        return {f"{kind}_{name}": both[kind][name] for kind in both for name in _SCORES}

    def _scores(self, counts: Tensor) -> dict[str, float]:
        """Precision, recall and F1, each as a mean over the columns of `counts`."""
        missed, hits, predicted = counts
        actual = hits + missed
        empty = 0.0 if self.convention == "sklearn" else 1.0
        shares = (hits / predicted, hits / actual, 2 * hits / (predicted + actual))
        means = [share.nan_to_num(empty).mean().item() for share in shares]
        return dict(zip(_SCORES, means, strict=True))


class ConfusionMatrix(DecisionEvaluator, TallyEvaluator):
    """A matrix with a row for each true class, and the balanced accuracy that follows from it.

    For multi-label targets, the artefact has a row of four counts for each label. With more than
    `max_classes` classes, it lists that many of the heaviest confusions.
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
        self._finish_batches()
        if self.nan_rows or self._layout is None:
            return {}
        artefact = self._by_label() if isinstance(self.outcomes, Tensor) else self._matrix()
        return {f"{self.prefix}confusion_matrix": artefact}

    def _matrix(self) -> Artefact:
        classes, true, predicted, weight = self._cells()
        if classes <= self.max_classes:
            matrix = weight.new_zeros(classes, classes).index_put_((true, predicted), weight)
            return {"kind": "matrix", "rows": _whole_as_ints(matrix)}
        confused = torch.stack((true, predicted, weight), 1)[(true != predicted) & (weight > 0)]
        rows = _whole_as_ints(confused[self._heaviest(confused[:, 2])])
        return {"kind": "table", "columns": ["true", "predicted", "count"], "rows": rows}

    def _by_label(self) -> Artefact:
        rejected, false, missed, hits = torch.as_tensor(self.outcomes).cpu()
        rows = torch.stack((torch.arange(len(hits)), hits, false, missed, rejected), 1)
        if len(rows) > self.max_classes:
            rows = rows[self._heaviest(false + missed)]
        columns = ["label", "true positive", "false positive", "false negative", "true negative"]
        return {"kind": "table", "columns": columns, "rows": _whole_as_ints(rows)}

    def _heaviest(self, weight: Tensor) -> Tensor:
        return weight.argsort(descending=True, stable=True)[: self.max_classes]


def _whole_as_ints(table: Tensor) -> list[list[float]]:
    """Whole numbers become ints, so that counts and class ids print as such."""
    return [[int(cell) if cell.is_integer() else cell for cell in row] for row in table.tolist()]
