"""What the evaluators of argmax, top-k and threshold decisions share."""

import math

import numpy as np
import torch
from torch import Tensor

from runner.common import findings
from runner.common.types import Batch, ModelOutput, StateDict
from runner.errors import ArgumentError
from runner.evaluators.base import Needs
from runner.evaluators.labels import LabelEvaluator, Rows
from runner.evaluators.tensors import on_host

# A batch of 32 rows costs almost as much to count as one of 1,000, since each tensor operation has
# a fixed price. So plain, small batches are checked at once, and counted many at a time.
QUEUE_SCORES = 1 << 15
QUEUE_BATCH_ROWS = 256


class DecisionEvaluator(LabelEvaluator):
    """A subclass counts checked rows in `_count`."""

    needs: Needs = "decisions"
    threshold = 0.5
    positive = 1
    """Of two classes, the one whose probability is held against the threshold."""

    def __init__(self, prefix: str, ignore_index: int | None) -> None:
        super().__init__(prefix, ignore_index)
        self._queued_scores: list[Tensor] = []
        self._queued_labels: list[int] = []
        self._accepted: tuple[int, torch.dtype] | None = None  # the last batch's columns and dtype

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
        elif columns > 2 and self._accepted is None:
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
            self._accepted = None if rows.multilabel else (rows.scores.shape[1], rows.scores.dtype)

    def _enqueue(self, output: object, target: object) -> bool:
        """Queue a batch that is like the last one counted, and that can't be refused later."""
        if type(output) is not Tensor or type(target) is not Tensor or output.ndim != 2:
            return False
        rows, columns = output.shape
        if not (
            (columns, output.dtype) == self._accepted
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
        self._queued_scores, self._queued_labels, self._accepted = [], [], None

    def reset(self) -> None:
        super().reset()
        self._clear_queue()

    def _set_state(self, state: StateDict) -> None:
        super()._set_state(state)
        self._clear_queue()
