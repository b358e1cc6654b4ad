"""Data held in arrays, which the loader batches by index instead of row by row."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol, Self

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor
from torch.utils.data import Dataset, Subset, TensorDataset

from runner.common.tensors.devices import to_device
from runner.common.types import Batch, Data, Sample
from runner.data.mapped import MappedFile, files_behind
from runner.errors import DataError

Field = Tensor | np.ndarray


class Augmentation(Protocol):
    """A random change to a batch of inputs, applied in training only.

    It draws nothing itself: `noise` holds `draws` uniform numbers in [0, 1) for each row, which the
    loader derives from (seed, epoch, index). That keeps it exact on resume and across processes.
    """

    draws: int

    def __call__(self, inputs: Tensor, noise: Tensor) -> Tensor: ...


class Cells(Protocol):
    """The rows as the user wrote them, before they were encoded."""

    def __getitem__(self, rows: np.ndarray) -> Self: ...
    def values(self) -> list[dict[str, str]]: ...


class ArrayData(Dataset[Sample]):
    """Arrays with a row for each sample.

    Args:
        fields: `(inputs, targets[, weights])`, or a mapping by name. Tensors may be moved to the
            device whole. From a NumPy array, such as a memory map, only a batch's rows are read.
        transform: Applied to each batch of the first field, as to make bytes normalised floats.
        augment: Applied to that batch before `transform`, in training only.
    """

    cells: Cells | None = None
    """The rows' original cells, which a reader may set for the table of the worst rows."""
    is_scaled = False
    """Whether a reader has standardised the inputs, so that no ids are left among them."""
    stays_on_host = False
    """Whether the fields can't go to a device, so that a batch goes there after `begin`."""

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
        self._files: list[MappedFile] | None = files_behind(self.fields)
        lengths = [len(field) for field in self.fields]
        if len(set(lengths)) != 1:
            raise DataError(f"The arrays must have the same number of rows, but have {lengths}.")

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_files": None}  # A copy looks up its own mapped files.

    def __len__(self) -> int:
        return len(self.fields[0] if self.rows is None else self.rows)

    def __getitem__(self, index: int) -> Sample:
        batch = self.take(torch.tensor([range(len(self))[index]]))
        if isinstance(batch, dict):
            return {name: value[0] for name, value in batch.items()}
        return tuple(value[0] for value in batch)

    def take(self, indices: Tensor, noise: Tensor | None = None) -> Batch:
        """The batch of these rows, augmented if `noise` is given."""
        self.check_files()  # Reading past the end of a shortened file would kill the process.
        values = [self.column(number, indices) for number in range(len(self.fields))]
        self.check_files()
        if noise is not None and self.augment is not None:
            values[0] = self.augment(values[0], noise.to(values[0].device))
        if self.transform is not None:
            values[0] = self.transform(values[0])
        return self.pack(values)

    def begin(self, indices: Tensor, noise: Tensor | None) -> Batch:
        """The part of `take` that needs the host, which a worker may do."""
        return self.take(indices, noise)

    def finish(self, begun: Batch, noise: Tensor | None) -> Batch:
        """The rest of `take`, on the device."""
        return begun

    def check_files(self) -> None:
        if self._files is None:
            self._files = files_behind(self.fields)
        for file in self._files:
            file.check()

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
        view.cells = self.cells and self.cells[indices.cpu().numpy()]
        return view

    def subsets(self, rows: Mapping[str, np.ndarray]) -> dict[str, Data]:
        return {name: self.subset(torch.from_numpy(part)) for name, part in rows.items()}

    def to(self, device: torch.device) -> ArrayData:
        """A copy on the device, with only a subset's own rows. The fields must be tensors."""
        moved = copy.copy(self)
        fields = {id(field): torch.as_tensor(field) for field in self.fields}
        for key, field in fields.items():
            if self.rows is not None:
                field = field.index_select(0, self.rows.to(field.device))
            fields[key] = to_device(field, device)
        self.check_files()
        moved.fields, moved.rows = [fields[id(field)] for field in self.fields], None
        return moved

    @property
    def row_bytes(self) -> float:
        """The size of one row, counted as dense."""
        sizes = (math.prod(field.shape) * field.dtype.itemsize for field in self.fields)
        return sum(sizes) / max(1, len(self.fields[0]))

    @property
    def nbytes(self) -> int:
        return round(self.row_bytes * len(self.fields[0]))


class ConvertedData(ArrayData):
    """Converts a batch at a time to `dtypes`, so as not to copy a memory map or a view whole.

    `scale` is applied to the first field before that.
    """

    def __init__(
        self,
        fields: tuple[np.ndarray, ...],
        dtypes: Sequence[DTypeLike],
        scale: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        super().__init__(fields)
        self.dtypes, self.scale = list(dtypes), scale

    def column(self, number: int, indices: Tensor) -> Tensor:
        rows = (indices if self.rows is None else self.rows[indices]).cpu().numpy()
        values = np.asarray(self.fields[number][rows])
        if self.scale and not number:
            values = self.scale(values)
        return torch.from_numpy(np.ascontiguousarray(values, dtype=self.dtypes[number]))


def as_arrays(dataset: Data) -> ArrayData | None:
    """The arrays behind a data set, if it is known to do nothing but index them."""

    def is_plain(kind: type) -> bool:
        methods = ("__getitem__", "__getitems__", "__len__")
        return all(getattr(type(dataset), m, None) is getattr(kind, m, None) for m in methods)

    if is_plain(ArrayData):
        return dataset
    if is_plain(TensorDataset) and not hasattr(dataset, "set_epoch"):
        tensors = tuple(dataset.tensors)
        layouts = (torch.strided, torch.sparse_coo)
        can_gather = all(
            t.layout in layouts and not (t.requires_grad or t.is_nested) for t in tensors
        )
        return ArrayData(tensors) if can_gather else None
    if is_plain(Subset) and (whole := as_arrays(dataset.dataset)) is not None:
        indices = torch.as_tensor(dataset.indices, dtype=torch.int64, device="cpu")
        if len(indices) and not -len(whole) <= indices.min() <= indices.max() < len(whole):
            raise DataError(f"A Subset has indices beyond the {len(whole)} rows of its data set.")
        return whole.subset(indices % len(whole))
    return None
