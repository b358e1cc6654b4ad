"""From a model's output to columns in the user's own labels and units."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.inference.load import Trained
from runner.tasks import CTC

Columns = dict[str, Any]
"""Each is a one-dimensional array of floats, or a list of plain values."""
MOST_COLUMNS = 1000


def target_names(trained: Trained) -> list[str] | None:
    is_table = trained.inputs["kind"] in ("table", "tokens")
    return trained.inputs["settings"]["target"] if is_table else None


class Decoder:
    def __init__(self, trained: Trained) -> None:
        self.task = trained.task
        self.classes: list[str] | None = trained.inputs["classes"]
        self.targets = target_names(trained)
        self.undefined = 0
        """How many rows had NaN in their output."""
        self._labels: dict[int, np.ndarray] = {}

    def columns(self, output: Any) -> tuple[Columns, int]:
        """A batch's columns, and about how many values they hold."""
        values = _array(self.task.predict(output))
        kind = self.task.kind
        if isinstance(self.task, CTC):
            columns = self._sequences(values, self.task.frames(output)[1].tolist(), self.task.blank)
        elif kind == "language" and values.ndim == 3:
            values = values[:, -1]
            columns = self._classes(values, with_probabilities=False)
        elif kind == "classification" and values.ndim == 2:
            columns = self._classes(values, values.shape[1] <= MOST_COLUMNS)
        elif kind == "classification" and values.ndim > 2:
            axis = 1 if values.ndim > 3 else -1
            columns = {"prediction": self.labels(values.shape[axis])[values.argmax(axis)].tolist()}
        elif kind == "multilabel" and values.ndim == 2:
            labels = self.labels(values.shape[1])
            columns = {"prediction": [labels[row].tolist() for row in values > 0.5]}
            columns |= _each("probability", labels, values)
        else:
            columns = self._numbers(values)
        undefined = np.flatnonzero(np.isnan(values.reshape(len(values), -1)).any(1))
        self.undefined += len(undefined)
        for row in undefined if isinstance(columns["prediction"], list) else ():
            columns["prediction"][row] = None
        return columns, values.size

    def labels(self, count: int) -> np.ndarray:
        """The label of each output. Labels that were all whole numbers are numbers again."""
        if count not in self._labels:
            labels: Sequence[Any] = range(count)
            if self.classes:
                labels = [*self.classes, *map(str, range(len(self.classes), count))][:count]
                whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,14}", label) for label in labels)
                if whole and self.task.kind in ("classification", "multilabel"):
                    labels = [int(label) for label in labels]
            self._labels[count] = np.array(labels, dtype=object)
        return self._labels[count]

    def _classes(self, probabilities: np.ndarray, with_probabilities: bool) -> Columns:
        labels = self.labels(probabilities.shape[1])
        columns: Columns = {"prediction": labels[probabilities.argmax(1)].tolist()}
        if with_probabilities:
            return columns | _each("probability", labels, probabilities)
        return columns | {"confidence": probabilities.max(1)}

    def _sequences(self, probabilities: np.ndarray, lengths: list[int], blank: int) -> Columns:
        """Greedy decoding: each frame's likeliest token, less repeats and blanks."""
        labels, paths = self.labels(probabilities.shape[2]), probabilities.argmax(2).tolist()
        tokens = [
            [labels[token] for token, _ in groupby(path[:length]) if token != blank]
            for path, length in zip(paths, lengths, strict=True)
        ]
        if not self.classes:
            return {"prediction": tokens}
        are_words = any(len(label) > 1 for token, label in enumerate(labels) if token != blank)
        return {"prediction": [(" " * are_words).join(row) for row in tokens]}

    def _numbers(self, values: np.ndarray) -> Columns:
        if values.size == len(values):
            flat = values.reshape(-1)
            return {"prediction": flat if flat.dtype.kind == "f" else flat.tolist()}
        columns: Columns = {"prediction": values.tolist()}
        if self.task.kind == "regression" and values.ndim == 2 and values.shape[1] <= MOST_COLUMNS:
            columns |= _each("prediction", self.targets or range(values.shape[1]), values)
        return columns


def _each(prefix: str, names: Any, values: np.ndarray) -> Columns:
    return {f"{prefix}_{name}": column for name, column in zip(names, values.T, strict=True)}


def _array(values: Tensor) -> np.ndarray:
    is_half = values.dtype in (torch.float16, torch.bfloat16)
    return (values.float() if is_half else values).cpu().numpy()
