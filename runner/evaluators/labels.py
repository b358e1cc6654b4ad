"""Base classes for evaluators of scores against labels, in any layout that classifiers use."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from runner.common.types import StateDict
from runner.errors import ArgumentError
from runner.evaluators.base import Evaluator
from runner.evaluators.tensors import argmax, as_scores, as_tensor, on_host, repeat_for_tokens

COMPACT_ROWS = 1 << 16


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
        """The decisions, shaped like `labels`. With two columns, `positive` is thresholded."""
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

    def __init__(self, prefix: str = "", ignore_index: int | None = -100) -> None:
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

    def load_state_dict(self, state: StateDict) -> None:
        settings = state["settings"]
        if settings.get("ignore_index") == -100:  # As in `ignore_label`, -100 follows the task.
            state = {**state, "settings": {**settings, "ignore_index": self.ignore_index}}
        super().load_state_dict(state)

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
        if on_host(labels) and not fractional:  # The usual batch needs no mask.
            bounds = labels.aminmax()
            low, high = bounds.min.item(), bounds.max.item()
            if low >= 0 and high < classes and (ignored is None or not low <= ignored <= high):
                return labels, None
        valid = (labels >= 0) & (labels < classes)
        kept = None if ignored is None else labels != ignored
        if kept is not None:
            valid |= ~kept
        if fractional:
            valid &= labels == target
        expected = f"class ids from 0 to {classes - 1}, for {columns} columns of scores"
        if columns == 1:
            expected = "labels 0 or 1, for one score a row"
        self._require(valid, target, expected)
        return labels.clamp(0, classes - 1), kept

    def _indicators(self, target: Tensor) -> tuple[Tensor, Tensor | None]:
        if target.dtype is torch.bool:
            return target, None
        labels = target == 1
        valid = labels | (target == 0)
        if on_host(valid) and valid.all():
            return labels, None
        kept = None
        if self.ignore_index is not None:
            # In uint8, -100 would wrap around to 156.
            kept = valid | (target.float() != self.ignore_index)
            valid = valid | ~kept
        self._require(valid, target, "multi-label targets of 0 and 1")
        return labels, kept

    def _count_nan(self, rows: Rows) -> None:
        if on_host(rows.scores) and not math.isnan(rows.scores.max().item()):
            return
        nan = rows.scores.isnan()
        if rows.multilabel and rows.kept is not None:
            nan &= rows.kept
        self.add(nan_rows=(nan.any(1) & (rows.weights() > 0)).sum())


class TallyEvaluator(LabelEvaluator):
    """Also sums weights by key, for keys that are too many to give each a slot in a tensor.

    On the CPU, equal keys are combined whenever the number of stored keys doubles.
    """

    def __init__(self, prefix: str, ignore_index: int | None) -> None:
        super().__init__(prefix, ignore_index)
        self._chunks: list[tuple[Tensor, Tensor]] = []
        self._rows_until_compaction = COMPACT_ROWS

    def _tally(self, keys: Tensor, weights: Tensor) -> None:
        """Keep (M,) or (M, 2) keys with their (M, ...) weights, which must not change later."""
        self._chunks.append((keys, weights))
        self._rows_until_compaction -= keys.shape[0]
        if self._rows_until_compaction < 0 and on_host(keys):  # unique() would wait for a GPU.
            self._compact()

    def _compact(self) -> list[tuple[Tensor, Tensor]]:
        """At most one chunk, on the CPU: the distinct keys in rising order, and their weights."""
        if self._chunks:
            keys, slots = _distinct(torch.cat([k.cpu() for k, _ in self._chunks]))
            weights = torch.cat([w.cpu() for _, w in self._chunks])
            # Each key's weights add up in order of arrival, so compacting early changes no bit.
            totals = weights.new_zeros(len(keys), *weights.shape[1:]).index_add_(0, slots, weights)
            self._chunks = [(keys, totals)]
            self._rows_until_compaction = max(COMPACT_ROWS, len(keys))
        return self._chunks

    def reset(self) -> None:
        super().reset()
        self._chunks, self._rows_until_compaction = [], COMPACT_ROWS

    def _get_state(self) -> StateDict:
        return {**super()._get_state(), "tally": self._compact()}

    def _set_state(self, state: StateDict) -> None:
        self._chunks, self._rows_until_compaction = state.pop("tally"), COMPACT_ROWS
        super()._set_state(state)

    def _merge_state(self, other: Self) -> None:
        super()._merge_state(other)
        for keys, weights in list(other._chunks):
            self._tally(keys, weights)


def _distinct(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct keys in rising order, and each key's place among them."""
    if keys.ndim == 1:
        return keys.unique(return_inverse=True)
    # A pair is a column's number and a value. unique(dim=0) would be many times slower.
    values, ranks = _distinct(keys[:, 1])
    pairs, slots = _distinct(keys[:, 0].long() * len(values) + ranks)
    columns = (pairs // len(values)).to(keys.dtype)
    return torch.stack((columns, values[pairs % len(values)]), 1), slots
