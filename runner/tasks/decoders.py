"""What a task's outputs mean: as columns of predictions, as errors, and in an exported model."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from runner.common.artefacts import Cell
from runner.common.types import Batch, Json, ModelOutput
from runner.data.targets import TRANSFORMS, Targets
from runner.errors import ConfigError
from runner.tasks.batches import call, main_output
from runner.tasks.losses import ignored_label

if TYPE_CHECKING:
    from runner.data.preprocessing import Inputs
    from runner.tasks.base import Task

Column = np.ndarray | list[object]
"""A one-dimensional array of floats, or a list of plain values."""
Columns = dict[str, Column]
Names = Sequence[str] | None
MOST_COLUMNS = 1000


class RowErrors(NamedTuple):
    sizes: np.ndarray
    """How wrong each row is. NaN leaves a row out."""
    heading: str
    cells: Callable[[int], list[Cell]]
    """A row's true value, its prediction, and the value under `heading`."""


class Decoder:
    """Passes on what `task.predict` returns. Subclasses know what the values stand for.

    Args:
        task: The task whose outputs are decoded.
        classes: The data's name for each class or label, if it has any.
        target_names: The names of the data's target columns, if it has any.
    """

    kind: ClassVar[Literal["classes", "labels", "numbers"] | None] = None
    """What `values` holds for a row: the probabilities of exclusive classes or of independent
    labels, or numbers. `runner explain` needs one of these, and `--threshold` probabilities."""
    output_is, prediction_is = "the model's output", "what the task predicts"
    """How an export describes its output, without and with `--predictions`."""
    main_column = "prediction"
    """The column that `columns` always gives."""
    gives_sequences = False
    """Whether outputs are long. Then no worst rows are sought, and predict keeps the batch size."""
    continues_prompts = False
    """Whether `runner predict` reads its input with `Preprocessing.prompts`."""
    can_average = False
    """Whether the mean of several models' `values` is a prediction too."""
    file_suffix: str | None = None
    """If set, `runner predict` fills a folder: `write` makes such a file for each `file` key."""
    draws = False
    """Whether `draw` changes the pictures of the worst rows."""
    export_problem: str | None = None
    """Why the model can't be exported as one graph, as a message for the user."""
    threshold: float | None = None
    """The probability from which a label, or the class `positive` of two, is predicted."""
    positive = 1

    def __init__(self, task: Task, classes: Names = None, target_names: Names = None) -> None:
        self.task, self.classes, self.target_names = task, classes, target_names
        self._labels: dict[int, np.ndarray] = {}

    def run_model(self, model: nn.Module, inputs: Batch) -> ModelOutput:
        """The output for a batch of new samples. A decoder of text generates it here."""
        return call(model, inputs)

    def class_axis(self, output: ModelOutput) -> int:
        """Where the classes are in `values`. A task may tell, with `predicted_class_axis`."""
        if (ask := getattr(self.task, "predicted_class_axis", None)) is not None:
            return int(ask(output))
        return -1 if main_output(output).dim() < 4 else 1

    def finish(self) -> None:
        """Called after `runner predict`'s last batch, so that a decoder can give warnings."""

    def values(self, output: ModelOutput) -> np.ndarray:
        """A batch's predictions, as `columns` and `errors` take them."""
        values = self.task.predict(output)
        is_half = values.dtype in (torch.float16, torch.bfloat16)
        return (values.float() if is_half else values).cpu().numpy()

    def columns(self, values: np.ndarray, output: ModelOutput) -> Columns:
        """What `runner predict` writes for a batch. One column must be `main_column`."""
        if values.size != len(values):
            return {"prediction": values.tolist()}
        flat = values.reshape(-1)
        return {"prediction": flat if flat.dtype.kind == "f" else flat.tolist()}

    def columns_for(self, batch: Inputs, values: np.ndarray, output: ModelOutput) -> Columns:
        """`columns`, for a decoder that needs what the reader knows of the samples."""
        return self.columns(values, output)

    def write(self, prediction: object, path: Path, mark: str) -> None:
        """Write one cell of `main_column`, with `mark` inside, so that it may be replaced."""
        raise NotImplementedError

    def summarise(self, values: np.ndarray, target: Tensor) -> tuple[np.ndarray, np.ndarray] | None:
        """A batch as the two arrays that `errors` takes, or None if its rows have no error."""
        if values.ndim > 2 or self.gives_sequences:
            return None
        true = target.to_dense().reshape(len(values), -1).cpu().double().numpy()
        return values.reshape(len(values), -1), true

    def draw(self, image: np.ndarray, values: np.ndarray, target: Tensor) -> np.ndarray:
        """One row's image as bytes (C, H, W), with its prediction and its target drawn in."""
        return image

    def errors(self, predicted: np.ndarray, true: np.ndarray) -> RowErrors | None:
        """Each row's error, to find the worst, from 2-D arrays. None if they can't be compared."""
        if predicted.shape != true.shape:
            return None
        errors, spread = predicted - true, true.std(0)
        relative = np.abs(errors) / np.where(spread > 0, spread, 1)

        def cells(row: int) -> list[Cell]:
            furthest_off = relative[row].argmax()
            return [each[row, furthest_off].item() for each in (true, predicted, errors)]

        return RowErrors(relative.max(1), "error", cells)

    def exported(self, output: ModelOutput, predictions: bool) -> dict[str, Tensor]:
        """The tensors that an exported model returns, by name."""
        return {"output": self.task.predict(output).float() if predictions else main_output(output)}

    def constants(self, predictions: bool) -> dict[str, Json]:
        """The values needed to decode the `exported` tensors, for the export's description."""
        return {}

    def usage(self, model: nn.Module) -> dict[str, object]:
        """How to get these predictions from bare weights, such as those of `--format hf`."""
        return {}

    def labels(self, count: int) -> np.ndarray:
        """The label of each of `count` outputs."""
        if count not in self._labels:
            names = [*(self.classes or ()), *map(str, range(len(self.classes or ()), count))]
            labels = self._typed(names[:count]) if self.classes else range(count)
            self._labels[count] = np.array(labels, dtype=object)
        return self._labels[count]

    def _typed(self, names: list[str]) -> Sequence[str | int]:
        """Labels that were all whole numbers are numbers again, unless they are parts of a text."""
        whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,14}", name) for name in names)
        return list(map(int, names)) if whole and not self.gives_sequences else names


class NumberDecoder(Decoder):
    kind = "numbers"
    output_is = "a value for each target. output * std + mean is in the target's own units"
    prediction_is = "a value for each target, in the target's own units"
    can_average = True

    def __init__(self, task: Task, classes: Names = None, target_names: Names = None) -> None:
        super().__init__(task, classes, target_names)
        if transform := getattr(task, "log_scale", None):
            formula = "output * std + mean"
            whole = f"{TRANSFORMS[transform].inverse}({formula})"
            self.output_is = self.output_is.replace(formula, whole)
        elif getattr(task, "mean", None) is None:
            self.output_is = self.prediction_is

    def columns(self, values: np.ndarray, output: ModelOutput) -> Columns:
        columns = super().columns(values, output)
        if values.ndim == 2 and 1 < values.shape[1] <= MOST_COLUMNS:
            columns |= _named("prediction", self.target_names or range(values.shape[1]), values)
        return columns

    def constants(self, predictions: bool) -> dict[str, Json]:
        mean, std = getattr(self.task, "mean", None), getattr(self.task, "std", None)
        if mean is None or std is None:
            mean, std = [0.0], [1.0]
        scale = {"mean": torch.as_tensor(mean).tolist(), "std": torch.as_tensor(std).tolist()}
        if transform := getattr(self.task, "log_scale", None):
            scale["transform"] = transform
        return {} if predictions else dict(scale)

    def usage(self, model: nn.Module) -> dict[str, object]:
        return {"output_is": self.output_is, "constants": self.constants(predictions=False)}


class ClassDecoder(Decoder):
    kind = "classes"
    output_is = (
        "logits. Softmax over the classes gives probabilities, and the place of the largest is "
        "the label's place in `classes`. A single logit is that of the second class"
    )
    prediction_is = "the probability of each of `classes`"
    can_average = True

    def columns(self, values: np.ndarray, output: ModelOutput) -> Columns:
        if values.ndim < 2:
            return super().columns(values, output)
        axis = self.class_axis(output) if values.ndim > 2 else 1
        labels = self.labels(values.shape[axis])
        columns: Columns = {"prediction": labels[self.chosen(values, axis)].tolist()}
        if values.ndim > 2:
            return columns
        if len(labels) > MOST_COLUMNS:
            return columns | {"confidence": values.max(1)}
        return columns | _named("probability", labels, values)

    def chosen(self, values: np.ndarray, axis: int) -> np.ndarray:
        """The predicted class ids."""
        if self.threshold is None:
            return values.argmax(axis)
        if (count := values.shape[axis]) != 2:
            raise ConfigError(f"--threshold is for two classes, but there are {count}.")
        reached = values.take(self.positive, axis) >= self.threshold
        return np.where(reached, self.positive, 1 - self.positive)

    def errors(self, predicted: np.ndarray, true: np.ndarray) -> RowErrors | None:
        labels = self.labels(predicted.shape[1])
        ids = true.argmax(1) if true.shape[1] > 1 else true[:, 0].astype(int)
        counted = (ids >= 0) & (ids < len(labels)) & (ids != ignored_label(self.task))
        likelihood = np.where(counted, predicted[np.arange(len(ids)), ids * counted], np.nan)

        def cells(row: int) -> list[Cell]:
            chosen = predicted[row].argmax()
            return [str(labels[ids[row]]), str(labels[chosen]), predicted[row, chosen].item()]

        return RowErrors(-likelihood, "confidence", cells)

    def constants(self, predictions: bool) -> dict[str, Json]:
        axis = getattr(self.task, "class_axis", None) or self.task.conventions.get("class_axis")
        return {} if axis is None else {"class_axis": axis or (-1 if predictions else None)}


class LabelDecoder(Decoder):
    kind = "labels"
    output_is = "logits. Sigmoid gives the probability of each label in `classes`"
    prediction_is = "the probability of each label in `classes`"
    can_average = True

    def columns(self, values: np.ndarray, output: ModelOutput) -> Columns:
        if values.ndim != 2:
            return super().columns(values, output)
        labels = self.labels(values.shape[1])
        chosen = values > 0.5 if self.threshold is None else values >= self.threshold
        columns: Columns = {"prediction": [labels[row].tolist() for row in chosen]}
        return columns | _named("probability", labels, values)

    def errors(self, predicted: np.ndarray, true: np.ndarray) -> RowErrors | None:
        labels, sizes = self.labels(predicted.shape[1]), np.abs(predicted - true).sum(1)

        def cells(row: int) -> list[Cell]:
            present = (", ".join(map(str, labels[each[row] > 0.5])) for each in (true, predicted))
            return [*present, sizes[row].item()]

        return RowErrors(sizes, "error", cells)


def _named(prefix: str, names: Iterable[object], values: np.ndarray) -> Columns:
    return {f"{prefix}_{name}": column for name, column in zip(names, values.T, strict=True)}


DECODERS: dict[str, type[Decoder]] = {
    Targets.NUMBERS: NumberDecoder,
    Targets.CLASS: ClassDecoder,
    Targets.LABELS: LabelDecoder,
}
"""The defaults for the core's kinds of target. A task declares any other by `make_decoder`."""
