"""Data held in arrays, which the loader batches by index instead of row by row."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor
from torch.utils.data import Dataset

from runner.common.types import Batch, Data, Sample
from runner.errors import DataError

Field = Tensor | np.ndarray


class Augmentation(Protocol):
    """A random change to a batch of inputs, applied in training only.

    It draws nothing itself: `noise` holds `draws` uniform numbers in [0, 1) for each row, which the
    loader derives from (seed, epoch, index). That keeps it exact on resume and across processes.
    """

    draws: int

    def __call__(self, inputs: Tensor, noise: Tensor) -> Tensor: ...


class ArrayData(Dataset[Sample]):
    """Arrays with a row for each sample.

    Args:
        fields: `(inputs, targets[, weights])`, or a mapping by name. Tensors may be moved to the
            device whole. Of a NumPy array, such as a memory map, only a batch's rows are read.
        transform: Applied to each batch of the first field, as to make bytes normalised floats.
        augment: Applied to that batch before `transform`, in training only.
    """

    def __init__(
        self,
        fields: tuple[Field, ...] | Mapping[str, Field],
        *,
        transform: Callable[[Tensor], Tensor] | None = None,
        augment: Augmentation | None = None,
    ) -> None:
        self.names = list(fields) if isinstance(fields, Mapping) else None
        self.fields = list(fields.values() if isinstance(fields, Mapping) else fields)
        self.transform = transform
        self.augment = augment
        self.rows: Tensor | None = None
        lengths = [len(field) for field in self.fields]
        if len(set(lengths)) != 1:
            raise DataError(f"The arrays must have the same number of rows, but have {lengths}.")

    def __len__(self) -> int:
        return len(self.fields[0] if self.rows is None else self.rows)

    def __getitem__(self, index: int) -> Sample:
        batch = self.take(torch.tensor([range(len(self))[index]]))
        if isinstance(batch, dict):
            return {name: value[0] for name, value in batch.items()}
        return tuple(value[0] for value in batch)

    def take(self, indices: Tensor, noise: Tensor | None = None) -> Batch:
        """The batch of these rows, augmented if `noise` is given."""
        values = [self.column(number, indices) for number in range(len(self.fields))]
        if noise is not None and self.augment is not None:
            values[0] = self.augment(values[0], noise.to(values[0].device))
        if self.transform is not None:
            values[0] = self.transform(values[0])
        return self.pack(values)

    def pack(self, values: Iterable[object]) -> Batch:
        return tuple(values) if self.names is None else dict(zip(self.names, values, strict=True))

    def column(self, number: int, indices: Tensor) -> Tensor:
        """These rows of one field, as they are stored."""
        field = self.fields[number]
        rows = indices if self.rows is None else self.rows[indices]
        if isinstance(field, Tensor):
            return field.index_select(0, rows.to(field.device))
        return torch.from_numpy(np.ascontiguousarray(field[rows.numpy()]))

    def subset(self, indices: Tensor) -> ArrayData:
        """A view of some rows. Nothing is copied."""
        view = copy.copy(self)
        view.rows = indices if self.rows is None else self.rows[indices]
        return view

    def subsets(self, rows: Mapping[str, np.ndarray]) -> dict[str, Data]:
        return {name: self.subset(torch.from_numpy(part)) for name, part in rows.items()}

    def to(self, device: torch.device) -> ArrayData:
        moved = copy.copy(self)
        moved.fields = [f.to(device) if isinstance(f, Tensor) else f for f in self.fields]
        moved.rows = None if self.rows is None else self.rows.to(device)
        return moved

    @property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in self.fields)


class ConvertedData(ArrayData):
    """Converts a batch at a time to `dtypes`, so as not to copy a memory map or a view whole."""

    def __init__(self, fields: tuple[np.ndarray, ...], dtypes: Sequence[DTypeLike]) -> None:
        super().__init__(fields)
        self.dtypes = list(dtypes)

    def column(self, number: int, indices: Tensor) -> Tensor:
        rows = (indices if self.rows is None else self.rows[indices]).cpu().numpy()
        values = np.ascontiguousarray(self.fields[number][rows], dtype=self.dtypes[number])
        return torch.from_numpy(values)
