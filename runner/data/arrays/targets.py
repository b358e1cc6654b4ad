"""Whether `y` and the weights suit the task, and the type that its loss needs."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np

from runner.common import findings, plugins
from runner.data import inherited
from runner.data.arrays.files import Array, blocks, first
from runner.data.misreads import SAMPLE, check_label_case, distinct_values, find_codes
from runner.data.targets import Targets
from runner.errors import DataError, did_you_mean, warn

MAX_CLASSES = 100_000
_MANY_VALUES = 20


class TargetForm:
    """How `y` is read for one kind of target. The default is ids: whole numbers from 0.

    A plug-in lists a subclass under `[array_targets]`, by the `targets` of its task.
    """

    shares_ids_with_inputs = False
    """Whether `x` holds ids of the same vocabulary."""

    def fit(self, ys: Sequence[Array]) -> tuple[int | None, list[str] | None]:
        """The number of outputs and the class names, from each split's `y`, training first."""
        return int(max(_distinct_ids(y)[-1] for y in ys)) + 1, None

    def encode(self, y: Array, outputs: int | None, classes: list[str] | None) -> Array:
        """`y`, checked, with the type that its batches take."""
        _refuse_unknown_ids(y, outputs)
        return Array(y.values, y.where, np.int64)


class Classes(TargetForm):
    def fit(self, ys: Sequence[Array]) -> tuple[int, list[str]]:
        y = ys[0]
        if y.values.dtype.kind in "US":
            classes = inherited.labels(np.unique(_text(y)).tolist())
            _refuse_too_many_classes(y, len(classes))
            check_label_case(classes, y.where, "Save np.char.lower(np.char.strip(y)).")
        else:
            _refuse_indicators(y)
            used = np.unique(np.concatenate([_distinct_ids(array) for array in ys]))
            _refuse_too_many_classes(y, int(used[-1]) + 1)
            _check_gaps(y, used)
            classes = [str(label) for label in range(int(used[-1]) + 1)]
            classes = ["False", "True"] if y.values.dtype.kind == "b" else classes
            if (known := inherited.labels(classes))[: len(classes)] == classes:
                classes = known  # The old run had more ids.
        if len(classes) < 2:
            raise DataError(f"{y.where} has only the class '{classes[0]}'. Two or more are needed.")
        return len(classes), classes

    def encode(self, y: Array, outputs: int | None, classes: list[str] | None) -> Array:
        if classes and y.values.size == len(y.values):
            return Array(class_ids(y, classes), y.where, np.int64)
        return super().encode(y, outputs, classes)


class Numbers(TargetForm):
    def fit(self, ys: Sequence[Array]) -> tuple[int, list[str] | None]:
        _check_codes(ys[0].checked(np.float32))
        return math.prod(ys[0].values.shape[1:]), None

    def encode(self, y: Array, outputs: int | None, classes: list[str] | None) -> Array:
        y = y.checked(np.float32)
        if outputs is not None and math.prod(y.values.shape[1:]) != outputs:
            raise DataError(
                f"{y.where} has shape {y.values.shape}, but the model has {outputs} outputs a row."
            )
        # One target is a column, as the model's output is.
        return Array(y.values[:, None] if y.values.ndim == 1 else y.values, y.where, y.dtype)


class Labels(Numbers):
    def fit(self, ys: Sequence[Array]) -> tuple[int, list[str]]:
        outputs = math.prod(ys[0].values.shape[1:])
        return outputs, [str(column) for column in range(outputs)]

    def encode(self, y: Array, outputs: int | None, classes: list[str] | None) -> Array:
        encoded = super().encode(y, outputs, classes)
        for start, block in blocks(y.values):
            if (wrong := (block != 0) & (block != 1)).any():
                row, value = first(wrong, block, start)
                raise DataError(
                    f"task=multilabel needs a column of 0 or 1 for each label, but {y.where} has "
                    f"{value} in row {row}. For class ids, use task=classification."
                )
        return encoded


class Unchanged(TargetForm):
    def fit(self, ys: Sequence[Array]) -> tuple[int | None, None]:
        y = ys[0].values
        return (y.shape[1] if y.ndim == 2 and y.dtype.kind == "f" else None), None

    def encode(self, y: Array, outputs: int | None, classes: list[str] | None) -> Array:
        return y.checked(np.float32 if y.values.dtype.kind == "f" else np.int64)


_FORMS: dict[str, TargetForm] = {
    Targets.CLASS: Classes(),
    Targets.NUMBERS: Numbers(),
    Targets.LABELS: Labels(),
    Targets.UNCHANGED: Unchanged(),
}


def known_kinds() -> list[str]:
    """The kinds of target that `data=arrays` can prepare."""
    stock = [kind for kind in _FORMS if kind != Targets.UNCHANGED]
    return [*stock, *plugins.extensions("array_targets"), Targets.UNCHANGED]


def form_of(kind: str) -> TargetForm:
    """The form for a kind of target. A kind that nothing has registered is read as ids."""
    if kind in _FORMS:
        return _FORMS[kind]
    added = plugins.extensions("array_targets").get(kind)
    return cast(type[TargetForm], added.load())() if added else TargetForm()


def class_ids(y: Array, classes: list[str]) -> np.ndarray:
    """One id for each row. Numbers are ids already; text is looked up among the classes."""
    values = _one_a_row(y, "class")
    if y.values.dtype.kind not in "US":
        _refuse_unknown_ids(y, len(classes))
        return values.astype(np.int64)
    ids = {name: number for number, name in enumerate(classes)}
    names, rows, inverse = np.unique(_text(y), return_index=True, return_inverse=True)
    for name, row in zip(names.tolist(), rows, strict=True):
        if name not in ids:
            raise DataError(
                f"{y.where} has the label '{name}' in row {row}, which is not one of the "
                f"training classes. {did_you_mean(name, classes)}"
            )
    return np.array([ids[name] for name in names], dtype=np.int64)[inverse]


def encode_weights(weights: Array) -> Array:
    values = _one_a_row(weights.checked(np.float32), "weight")
    if (values < 0).any():
        row, value = first(values < 0, values)
        raise DataError(f"{weights.where} has {value} in row {row}. A weight can't be negative.")
    if not values.any():
        raise DataError(f"{weights.where} is all zeros, so no row would count.")
    return Array(values, weights.where, np.float32)


def _one_a_row(array: Array, noun: str) -> np.ndarray:
    values = np.asarray(array.values)
    if values.size != len(values):
        raise DataError(f"{array.where} has shape {values.shape}, but needs one {noun} a row.")
    return values.reshape(-1)


def _text(y: Array) -> np.ndarray:
    values = _one_a_row(y, "label")
    return np.char.decode(values, "utf-8", "replace") if values.dtype.kind == "S" else values


def _distinct_ids(y: Array) -> np.ndarray:
    found = []
    for start, block in blocks(y.checked(np.float64).values):
        if block.dtype.kind == "f" and (fraction := block != np.floor(block)).any():
            row, value = first(fraction, block, start)
            raise DataError(
                f"{y.where} is continuous (row {row} is {value:g}), but the task needs class ids. "
                "To predict a quantity, add task=regression."
            )
        if (block < 0).any():
            row, value = first(block < 0, block, start)
            raise DataError(
                f"{y.where} has {value:g} in row {row}, but class ids start at 0. To keep labels "
                "such as -1 and 1, save y.astype(str). To predict a quantity, add task=regression."
            )
        found.append(np.unique(block).astype(np.float64))
    return np.unique(np.concatenate(found))


def _check_codes(y: Array) -> None:
    """Fail if a target looks like a code for a missing value, such as -999."""
    rows = np.asarray(y.values[:: 1 + y.values.size // SAMPLE], np.float64)
    if rows.ndim > 2:  # Depth maps and sequences often have a code that the loss masks.
        return
    for column in rows.reshape(len(rows), -1).T[:64]:
        if codes := find_codes(*distinct_values(column)):
            findings.fail(
                "missing_code",
                f"{y.where} is {codes[0]:.15g} in {np.mean(column == codes[0]):.1%} of its rows, "
                "apart from its other values. If that means no value, leave those rows out.",
            )
            return


def _refuse_unknown_ids(y: Array, outputs: int | None) -> None:
    largest = int(_distinct_ids(y)[-1])
    if outputs is not None and largest >= outputs:
        raise DataError(f"{y.where} has the id {largest}, but the model's are 0 to {outputs - 1}.")


def _refuse_indicators(y: Array) -> None:
    values = y.values
    if values.ndim != 2 or values.shape[1] == 1:
        return
    if _distinct_ids(y)[-1] > 1:
        raise DataError(
            f"{y.where} has shape {values.shape}, but classification needs one class id a row. "
            "Add task=regression for several quantities, or task=language for token sequences."
        )
    raise DataError(
        f"{y.where} has {values.shape[1]} columns of 0 and 1. If each row has one class, save "
        "y.argmax(axis=1). If it can have several, add task=multilabel."
    )


def _refuse_too_many_classes(y: Array, classes: int) -> None:
    if classes > MAX_CLASSES:
        raise DataError(
            f"{y.where} implies {classes:,} classes; the limit is {MAX_CLASSES:,}. To predict a "
            "quantity, add task=regression. For a few classes with large codes, save y.astype(str)."
        )


def _check_gaps(y: Array, used: np.ndarray) -> None:
    count = int(used[-1]) + 1
    if len(used) == count:
        return
    found = f"{y.where} has {len(used):,} different values from {int(used[0])} to {count - 1:,}"
    scattered = len(used) > _MANY_VALUES and len(used) < 0.9 * count
    if scattered and y.values.dtype.kind == "f":
        raise DataError(
            f"{found}, which looks like a quantity and not like classes. Add task=regression; "
            "or, if they are class ids, save them with y.astype(int)."
        )
    if scattered and 4 * len(used) > len(y.values):
        findings.fail(
            "quantity_as_classes",
            f"{found} in {len(y.values):,} rows, which looks like a quantity and not like classes. "
            "Add task=regression.",
        )
        return
    warn(
        f"{found}. They are used as they are, so the model has {count:,} outputs, of which "
        f"{count - len(used):,} never occur."
    )
