"""Read scores and labels in any of the layouts that classifiers use."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from runner.errors import ArgumentError
from runner.evaluators.base import Evaluator
from runner.evaluators.tensors import argmax, as_scores, as_tensor, on_host, repeat_for_tokens


class Rows(NamedTuple):
    """A batch as a flat table, with one row a sample or token."""

    scores: Tensor  # (M, C); a single column is the positive class's score
    labels: Tensor  # (M,) class ids that are safe to index with, or (M, C) bool
    weight: Tensor | None  # (M,) float64, 0 for an ignored row; None when all are 1
    kept: Tensor | None  # shaped like labels, False at ignore_index; None when all are kept

    @property
    def multilabel(self) -> bool:
        return self.labels.ndim == 2

    @property
    def classes(self) -> int:
        return max(self.scores.shape[1], 2)

    @property
    def layout(self) -> str:
        return f"{self.classes} {'multi-label columns' if self.multilabel else 'classes'}"

    def weights(self) -> Tensor:
        if self.weight is not None:
            return self.weight
        return self.scores.new_ones(self.scores.shape[0], dtype=torch.float64)

    def predicted(self, threshold: float, positive: int = 1) -> Tensor:
        """The decisions, shaped like `labels`. Of two columns, `positive` has the threshold."""
        if self.multilabel:
            return self.scores >= threshold
        if self.scores.shape[1] == 1:
            return (self.scores[:, 0] >= threshold).long()
        if self.scores.shape[1] == 2 and threshold != 0.5:
            return ((self.scores[:, positive] >= threshold) == bool(positive)).long()
        return argmax(self.scores)

    def outcomes(self, threshold: float) -> Tensor:
        """Multi-label weights as (4, C): true negative, false positive, false negative, hit."""
        outcome = self.labels * 2 + self.predicted(threshold)
        weight = self.weights()[:, None].expand(outcome.shape)
        if self.kept is not None:
            weight = weight * self.kept
        return weight.new_zeros(4, self.classes).scatter_add_(0, outcome, weight)


class LabelEvaluator(Evaluator):
    """An evaluator of scores against class ids or multi-label targets.

    Subclasses list `nan_rows` in their sums. A NaN score has no rank, so it leaves every value
    undefined: argmax would take it for the highest, and a diverged model could score well.

    Args:
        prefix: Put before each value's name.
        ignore_index: Rows, tokens and multi-label cells with this target don't count.
    """

    nan_rows: Tensor | float

    def __init__(self, prefix: str, ignore_index: int | None) -> None:
        super().__init__(prefix)
        if ignore_index is not None and type(ignore_index) is not int:
            raise ArgumentError(
                f"{self.type}: ignore_index must be a whole number or null, "
                f"but is {ignore_index!r}."
            )
        self.ignore_index = ignore_index

    def ignore_label(self, label: int) -> None:
        if self.ignore_index == -100:
            self.ignore_index = label

    def _require_settings(self, theirs: Mapping[str, object], action: str) -> None:
        if theirs.get("ignore_index") == -100 and action == "load a state":
            theirs = {
                **theirs,
                "ignore_index": self.ignore_index,
            }  # Format 1 didn't follow the task.
        super()._require_settings(theirs, action)

    def _undefined(self) -> dict[str, float]:
        return {name.removeprefix(self.prefix): math.nan for name in self.names}

    def _read(self, output: object, target: object, weight: object) -> Rows | None:
        """The checked batch, or None if it has no rows."""
        scores = as_scores(output)
        target = as_tensor(target, "target", scores)
        shape, given = scores.shape, target.shape
        if shape[0] == 0 and target.numel() == 0:
            return None
        if len(shape) == 1:
            shape = torch.Size((shape[0], 1))
        leading, columns = shape[:-1], shape[-1]
        ids = given == leading or given == (*leading, 1)
        if columns == 0 or not (ids or given == shape):
            wanted = f"class ids shaped {tuple(leading)}"
            if columns > 1:
                wanted += f" or multi-label targets shaped {tuple(shape)}"
            raise self._error(
                f"for scores shaped {tuple(scores.shape)}, with the classes last, "
                f"expected {wanted}, but got {tuple(given)}."
            )
        weight = repeat_for_tokens(self._weights(weight, scores), leading)
        if leading.numel() == 0:
            return None
        if scores.ndim != 2:
            scores = scores.reshape(-1, columns)
        if ids:
            labels, kept = self._class_ids(target if len(given) == 1 else target.flatten(), columns)
        else:
            labels, kept = self._indicators(target.reshape(-1, columns))
        if kept is not None:
            counted = kept if ids else kept.any(1)
            weight = counted.double() if weight is None else weight * counted
        return Rows(scores, labels, weight, kept)

    def _class_ids(self, target: Tensor, columns: int) -> tuple[Tensor, Tensor | None]:
        classes, ignored = max(columns, 2), self.ignore_index
        labels = target if target.dtype is torch.int64 else target.long()
        fractional = target.is_floating_point()
        if on_host(labels) and not fractional:  # the usual batch needs no mask
            bounds = labels.aminmax()
            low, high = bounds.min.item(), bounds.max.item()
            if low >= 0 and high < classes and (ignored is None or not low <= ignored <= high):
                return labels, None
        fine = (labels >= 0) & (labels < classes)
        kept = None if ignored is None else labels != ignored
        if kept is not None:
            fine |= ~kept
        if fractional:
            fine &= labels == target
        expected = f"class ids from 0 to {classes - 1}, for {columns} columns of scores"
        self._require(
            fine, target, expected if columns > 1 else "labels 0 or 1, for one score a row"
        )
        return labels.clamp(0, classes - 1), kept

    def _indicators(self, target: Tensor) -> tuple[Tensor, Tensor | None]:
        if target.dtype is torch.bool:
            return target, None
        labels = target == 1
        fine = labels | (target == 0)
        if on_host(fine) and fine.all():
            return labels, None
        kept = None
        if self.ignore_index is not None:
            # In uint8, -100 would wrap around to 156.
            kept = fine | (target.float() != self.ignore_index)
            fine = fine | ~kept
        self._require(fine, target, "multi-label targets of 0 and 1")
        return labels, kept

    def _count_nan(self, rows: Rows) -> None:
        if on_host(rows.scores) and not math.isnan(rows.scores.max().item()):
            return
        nan = rows.scores.isnan()
        if rows.multilabel and rows.kept is not None:
            nan &= rows.kept
        self.add(nan_rows=(nan.any(1) & (rows.weights() > 0)).sum())
