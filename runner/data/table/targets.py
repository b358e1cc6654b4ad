"""The target and weight columns: checked against the task, and turned into arrays."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from runner.data.table.encoders import fold_value, moments
from runner.data.table.frame import Frame
from runner.data.table.names import count, natural, show, show_all
from runner.data.table.numbers import MISSING, looks_numeric
from runner.data.table.sources.base import Source
from runner.errors import DataError

MAX_CLASSES = 10_000
_FLAGS = dict.fromkeys(("0", "false", "no", "n", "f"), 0.0)
_FLAGS |= dict.fromkeys(("1", "true", "yes", "y", "t"), 1.0)


@dataclass
class Target:
    names: list[str]
    task: str
    classes: list[str] | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    dtype: str = "float32"
    weight: str | None = None
    missing_target: str = "error"
    unseen_label: str = "error"

    @property
    def outputs(self) -> int:
        return len(self.classes or self.names)

    def labelled_rows(self, frame: Frame, names: list[str]) -> np.ndarray:
        """Which rows have every target. `names` are the targets as this file spells them."""
        keep = np.ones(len(frame), bool)
        for name in names:
            if self.task == "classification":
                absent = frame.strings(name).blank()
            else:
                absent = np.isnan(self._values(frame, name))
            if absent.any() and self.missing_target == "error":
                row = int(np.argmax(absent))
                raise frame.error(
                    row,
                    f"the target {show(name)} has no value ({count(int(absent.sum()), 'row')} in "
                    "all). Fill it in, or leave such rows out with data.missing_target=drop. "
                    + frame.removal(row),
                )
            keep &= ~absent
        return keep

    def learn_classes(self, frame: Frame, declared: bool) -> None:
        """`declared` says that the user vouches for the target as categorical."""
        name = self.names[0]
        column = frame.strings(name).compact()
        counts = column.counts()
        labels = column.values[: MAX_CLASSES + 1].to_pylist()
        where = f"{frame.source.path}: the target {show(name)}"
        found = f"{len(counts):,} different values in {len(frame):,} rows"
        if not declared and _is_continuous(labels, counts):
            raise DataError(
                f"{where} is continuous, with {found} ({show_all(labels[:3])}), but the task is "
                f"classification.\nAdd task=regression. If they really are classes, set "
                f"{frame.source.adding('categorical', name)}."
            )
        if len(counts) > MAX_CLASSES or (not declared and 20 < len(counts) > 0.9 * len(frame)):
            raise DataError(
                f"{where} has {found}, too many to be classes (the limit is {MAX_CLASSES:,}, and "
                "classes must recur). Check data.target, or merge the rare labels."
            )
        if len(labels) < 2:
            raise DataError(
                f"{where} is {show(labels[0])} in every row, so there is nothing to learn."
            )
        self.classes = sorted(labels, key=natural)
        frame.source.notes += _label_notes(frame.source, self.classes)

    def learn_scale(self, values: np.ndarray) -> None:
        mean, std = zip(*map(moments, values.T), strict=True)
        self.mean, self.std = list(mean), list(std)
        rounding = np.abs(values.astype(np.float32) - values).max(axis=0)
        self.dtype = "float64" if (rounding > 1e-4 * np.array(std)).any() else "float32"

    def encode(self, frame: Frame, names: list[str]) -> np.ndarray:
        """Class ids, with -1 for a label to leave out, or else a float64 column for each target."""
        if self.task != "classification":
            return np.stack([self._values(frame, name) for name in names], axis=1)
        column = frame.strings(names[0]).compact()
        classes = self.classes or []
        ids = {label: number for number, label in enumerate(classes)}
        folded = [fold_value(label) for label in classes]
        labels = column.values.to_pylist()
        for label in labels[:MAX_CLASSES]:
            if label not in ids and folded.count(fold_value(label)) == 1:
                ids[label] = folded.index(fold_value(label))
                note = f"The label {show(label)} is taken as the class {show(classes[ids[label]])}."
                frame.source.notes.append(note)
        encoded = np.array([ids.get(label, -1) for label in labels], np.int64)[column.codes]
        if self.unseen_label == "error" and (encoded < 0).any():
            row = int(np.argmax(encoded < 0))
            raise frame.error(
                row,
                f"the label {show(column.at(row))} is not in the training file, whose classes are "
                f"{show_all(classes, 10)}. Correct it, or leave such rows out with "
                "data.unseen_label=drop.",
            )
        return encoded

    def _values(self, frame: Frame, name: str) -> np.ndarray:
        if self.task == "regression":
            return frame.numbers(name, "If the target holds classes, use task=classification.")
        column = frame.strings(name).compact()
        texts = [fold_value(text) for text in column.values.to_pylist()]
        flags = [_FLAGS.get(text, np.nan if text in MISSING else -1.0) for text in texts]
        values = np.array(flags)[column.codes]
        if (values < 0).any():
            fix = (
                "task=multilabel takes a column of 0 and 1 for each label. Use task=regression "
                "for quantities, or task=classification for one column of classes."
            )
            raise frame.bad_cell(name, values < 0, "0 or 1", fix)
        return values


def read_weights(frame: Frame, name: str) -> np.ndarray:
    weights = frame.numbers(name)
    if (bad := ~(weights >= 0)).any():
        row = int(np.argmax(bad))
        found = "missing" if np.isnan(weights[row]) else f"{weights[row]:g}"
        raise frame.error(row, f"the weight {show(name)} is {found}, but must be 0 or more.")
    return weights.astype(np.float32)


def task_of_values(frame: Frame, names: list[str]) -> str:
    """How to encode the targets of a task that doesn't say: as classes, unless they can't be."""
    column = frame.strings(names[0])
    labels = [label for label in column.values[:MAX_CLASSES].to_pylist() if label]
    continuous = len(names) > 1 or _is_continuous(labels, column.counts())
    return "regression" if continuous else "classification"


def _is_continuous(labels: list[str], counts: np.ndarray) -> bool:
    numeric = [label for label in labels if looks_numeric(label)]
    distinct, rows = len(counts), int(counts.sum())
    if distinct < 3 or len(numeric) < 0.9 * sum(label.lower() not in MISSING for label in labels):
        return False
    if any(not fold_value(label).lstrip("+-").isdecimal() for label in numeric):
        return distinct > 20 or distinct > rows / 2
    rare = float(np.mean(counts <= 2))
    return (distinct > 20 and rare > 0.25) or (distinct > 5 and distinct > 0.8 * rows)


def _label_notes(source: Source, classes: list[str]) -> list[str]:
    notes = []
    if absent := [label for label in classes if label.lower() in MISSING - {"none", "-"}]:
        notes.append(
            f"The label {show_all(absent)} is kept as a class. If it means no value, set "
            f"{source.adding('missing', *absent)} data.missing_target=drop."
        )
    spellings: dict[str, list[str]] = {}
    for label in classes:
        spellings.setdefault(fold_value(label), []).append(label)
    if alike := [labels for labels in spellings.values() if len(labels) > 1]:
        notes.append(
            f"The labels {show_all(alike[0])} are kept as separate classes. If they are one, "
            "spell them alike in the file."
        )
    return notes
