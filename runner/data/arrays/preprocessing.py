"""New arrays, checked against the shape and type that a model was trained on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch

from runner.common.targets import Targets
from runner.data.array_data import ArrayData, ConvertedData
from runner.data.arrays.files import Array, ArrayFiles
from runner.data.arrays.targets import FORMS, TargetForm, encode_weights
from runner.data.preprocessing import Description, Inputs, Preprocessing, from_fields
from runner.errors import DataError

IN_MEMORY_BYTES = 2**30
_TABLES = {".csv", ".tsv", ".parquet", ".jsonl", ".xlsx"}


@dataclass
class ArrayPreprocessing(Preprocessing):
    """Only the type changes. A shape and a dtype are enough to predict with any model."""

    kind = "arrays"

    input_shape: Sequence[int | None]
    """Of one sample. None stands for an axis of any length."""
    dtype: str = "float32"
    task: Targets | str = Targets.UNCHANGED
    outputs: int | None = None
    classes: list[str] | None = None

    def __post_init__(self) -> None:
        self.input_shape = list(self.input_shape)
        self.dtype = str(self.dtype).removeprefix("torch.")  # A torch.dtype will do too.

    @property
    def flat_rows(self) -> bool:
        return len(self.input_shape) == 1

    def describe(self) -> Description:
        return asdict(self)

    @classmethod
    def from_description(cls, description: Description) -> Self:
        return from_fields(cls, description)

    def inputs(self, path: Path, batch_size: int) -> Iterator[Inputs]:
        """Arrays, whose rows count from 0, or a table of numbers, whose rows count from 1."""
        if not _TABLES.intersection(suffix.lower() for suffix in path.suffixes[-2:]):
            if path.is_file() and path.suffix.lower() not in (".npy", ".npz"):
                raise DataError(
                    f"This model was trained on arrays, and can't read {path}. "
                    "Give a .npy or .npz file, or a .csv file of numbers."
                )
            yield from self.batches(ArrayFiles(path).inputs(), batch_size)
            return
        from runner.data.arrays.rows import read_rows

        first = 1
        for block in read_rows(path, self.input_shape):
            yield from self.batches(Array(block, str(path)), batch_size, first)
            first += len(block)

    def batches(self, x: Array, batch_size: int, first_row: int = 0) -> Iterator[Inputs]:
        x = self._encode_inputs(x)
        for start in range(0, len(x.values), batch_size):
            batch = np.array(x.values[start : start + batch_size], dtype=x.dtype, order="C")
            values = torch.from_numpy(batch).to(getattr(torch, self.dtype))
            rows = range(first_row + start, first_row + start + len(batch))
            yield Inputs(values, {"row": list(rows)})

    def labelled(self, path: Path) -> ArrayData:
        return self.dataset(ArrayFiles(path).only_split())

    def dataset(self, part: dict[str, Array]) -> ArrayData:
        form = FORMS.get(self.task, TargetForm())  # A user's task may have a kind of its own.
        arrays = [
            self._encode_inputs(part["x"]),
            form.encode(part["y"], self.outputs, self.classes),
        ]
        if "weights" in part:
            arrays.append(encode_weights(part["weights"]))
        x = arrays[0]
        grows = x.values.dtype != x.dtype and x.values.size * 4 > IN_MEMORY_BYTES
        if grows or isinstance(x.values, np.memmap):
            fields = tuple(np.asarray(array.values) for array in arrays)
            return ConvertedData(fields, [array.dtype for array in arrays])
        converted = (np.require(array.values, array.dtype, ["C", "W", "E"]) for array in arrays)
        return ArrayData(tuple(torch.from_numpy(values) for values in converted))

    def _encode_inputs(self, x: Array) -> Array:
        x = x.checked("float32" if self.dtype == "bfloat16" else self.dtype)
        shape, wanted = x.values.shape[1:], self.input_shape
        if len(shape) == len(wanted) and all(
            size in (None, found) for size, found in zip(wanted, shape, strict=True)
        ):
            return x
        if wanted[:1] == [1] and list(shape) == wanted[1:]:  # One feature, or one channel.
            return Array(x.values[:, None], x.where, x.dtype)
        needed = ", ".join(["N", *("any" if size is None else str(size) for size in wanted)])
        single = " For one sample, save x[None]." if list(x.values.shape) == wanted else ""
        raise DataError(
            f"{x.where} has shape {x.values.shape}, but the model takes ({needed}).{single}"
        )
