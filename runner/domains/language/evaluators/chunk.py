"""Precision, recall and F1 of the spans that tags mark, such as named entities."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from runner.common import findings
from runner.common.types import Batch, ModelOutput
from runner.errors import ArgumentError, ConfigError
from runner.evaluators.labels import LabelEvaluator
from runner.evaluators.tensors import as_scores, as_tensor

_OPENING, _CLOSING, _INSIDE = ("B", "S", "U"), ("E", "S", "L", "U"), ("I", "M")


class Chunk(LabelEvaluator):
    """A predicted span is right if its first position, its last and its type all are.

    Args:
        labels: The tag of each id, as in [O, B-PER, I-PER]. None takes the data's classes.
        prefix, ignore_index: As in `LabelEvaluator`.
    """

    type = "chunk"
    sums = ("hits", "predicted", "wanted", "weight", "nan_rows")
    hits: float
    predicted: float
    wanted: float
    weight: float

    def __init__(
        self, labels: Sequence[str] | None = None, prefix: str = "", ignore_index: int | None = -100
    ) -> None:
        self.names = dict.fromkeys(("chunk_precision", "chunk_recall", "chunk_f1"), "max")
        super().__init__(prefix, ignore_index)
        if labels is not None and (isinstance(labels, str) or len(labels) < 2):
            raise ArgumentError("must list each id's tag, as in [O,B-PER,I-PER].", "labels")
        self.labels: list[str] | None = None
        self.name_classes(labels)

    def name_classes(self, classes: Sequence[str] | None) -> None:
        if self.labels is None and classes is not None:
            self.labels = [str(name) for name in classes]
            self._types, self._opens, self._closes = _parse(self.labels)

    def update(self, output: ModelOutput, target: Batch, weight: Batch = None) -> None:
        if self.labels is None:
            raise ConfigError(
                "chunk needs the tag of each id, and the data names no classes. "
                "Set them, as in evaluators.chunk.labels=[O,B-PER,I-PER]."
            )
        target = as_tensor(target, "target").cpu()
        if target.numel() == 0:
            return
        if target.ndim != 2:
            raise self._error(
                f"expected tag ids shaped (rows, positions), but got {tuple(target.shape)}."
            )
        wanted, kept = self._class_ids(target, len(self.labels))
        row, position = np.nonzero(np.ones(target.shape) if kept is None else kept.numpy())
        weights = self._weights(weight, target)
        weights_of = np.ones(len(row)) if weights is None else weights.numpy()[row]
        output = as_tensor(output, "output")
        predicted, is_nan = self._decisions(output, target, row, position)
        ours, theirs = self._spans(predicted, row), self._spans(wanted.numpy()[row, position], row)
        self.add(
            hits=float(weights_of[(ours >= 0) & (ours == theirs)].sum()),
            predicted=float(weights_of[ours >= 0].sum()),
            wanted=float(weights_of[theirs >= 0].sum()),
            weight=float(weights_of.sum()),
            nan_rows=float(weights_of[is_nan].sum()),
        )

    def _decisions(
        self, output: Tensor, target: Tensor, row: np.ndarray, position: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The predicted id of each position that counts, and whether its scores held NaN."""
        tags = len(self._types)
        if output.shape == (*target.shape, tags):
            best = as_scores(output).max(-1)  # NaN is the maximum of any scores that hold it.
            ids, is_nan = best.indices.cpu().numpy(), best.values.isnan().cpu().numpy()
            return ids[row, position], is_nan[row, position]
        if output.shape != target.shape:
            raise self._error(
                f"for {tags} labels, expected scores shaped {(*target.shape, tags)} or ids "
                f"shaped {tuple(target.shape)}, but got {tuple(output.shape)}."
            )
        given = output.cpu()[row, position].double()
        fine = (given >= 0) & (given < tags) & (given % 1 == 0)
        self._require(fine, given, f"predicted ids from 0 to {tags - 1}")
        return given.long().numpy(), np.zeros(len(row), bool)

    def _spans(self, ids: np.ndarray, row: np.ndarray) -> np.ndarray:
        """At a span's first position, a number made of its end and its type; elsewhere -1."""
        types = self._types[ids]
        is_cut = np.ones(len(ids) + 1, bool)  # Before each position, and after the last.
        is_cut[1:-1] = (row[1:] != row[:-1]) | (types[1:] != types[:-1])
        is_cut[:-1] |= self._opens[ids]
        is_cut[1:] |= self._closes[ids]
        firsts, lasts = (np.flatnonzero(side & (types >= 0)) for side in (is_cut[:-1], is_cut[1:]))
        spans = np.full(len(ids), -1)
        spans[firsts] = lasts * len(self._types) + types[firsts]
        return spans

    def compute(self) -> dict[str, float]:
        if self.nan_rows or not self.weight:
            return self._undefined()
        totals = (self.predicted, self.wanted, (self.predicted + self.wanted) / 2)
        values = (self.hits / total if total else 0.0 for total in totals)
        return dict(zip(("chunk_precision", "chunk_recall", "chunk_f1"), values, strict=True))


def _parse(labels: list[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each tag's type as a number, -1 for O; whether it opens a span; whether it closes one."""
    marks, types, unmarked = [], [], []
    for label in labels:
        mark, _, name = label.partition("-")
        if label != "O" and mark not in (*_OPENING, *_CLOSING, *_INSIDE):
            mark, name = "I", label
            unmarked.append(label)
        marks.append(mark)
        types.append(name)
    if unmarked:
        findings.decide(
            f"Tags such as '{unmarked[0]}' have no B- or I-, so chunk counts each run as a span."
        )
    numbers = [-1 if m == "O" else types.index(t) for m, t in zip(marks, types, strict=True)]
    return np.array(numbers), np.isin(marks, _OPENING), np.isin(marks, _CLOSING)
