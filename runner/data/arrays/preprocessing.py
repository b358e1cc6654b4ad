"""New arrays, checked against the shape and type that a model was trained on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import numpy as np
import torch

from runner.common import findings
from runner.data.array_data import ArrayData, ConvertedData
from runner.data.arrays.files import Array, ArrayFiles, blocks, read_rows
from runner.data.arrays.scaling import Scale, Scaling
from runner.data.arrays.targets import encode_weights, form_of
from runner.data.preprocessing import Description, Inputs, Preprocessing
from runner.data.targets import Targets
from runner.errors import DataError

IN_MEMORY_BYTES = 2**30
_TABLES = {".csv", ".tsv", ".parquet", ".jsonl", ".xlsx"}


@dataclass
class ArrayPreprocessing(Preprocessing):
    """Converts and scales arrays. A shape and a dtype are enough to predict with any model."""

    kind = "arrays"

    input_shape: Sequence[int | None]
    """The shape of one sample. None stands for an axis of any length."""
    dtype: str = "float32"
    task: Targets | str = Targets.UNCHANGED
    outputs: int | None = None
    classes: list[str] | None = None
    scaling: Scaling | None = None
    """The scaling of the inputs."""
    measured: Scaling | None = None
    """The statistics of inputs that needed no scaling, to compare new inputs with."""
    wide_targets: bool = False
    """Whether the targets stay float64, as float32 would round their differences away."""

    def __post_init__(self) -> None:
        self.input_shape = list(self.input_shape)
        self.dtype = str(self.dtype).removeprefix("torch.")  # A torch.dtype will do too.

    @property
    def flat_rows(self) -> bool:
        return len(self.input_shape) == 1

    def first_layer(self) -> Scale | None:
        return Scale(self.scaling, getattr(torch, self.dtype)) if self.scaling else None

    def export(self, model_file: Path) -> Description:
        if self.scaling is None:
            return self.describe()
        steps = ["give the values in their own units: the model applies `scaling` itself"]
        return self.describe() | {"steps": steps}

    def inputs(self, path: Path, batch_size: int) -> Iterator[Inputs]:
        """Read arrays, whose rows count from 0, or a table of numbers, whose rows count from 1."""
        if not _TABLES.intersection(suffix.lower() for suffix in path.suffixes[-2:]):
            is_other_file = path.is_file() and path.suffix.lower() not in (".npy", ".npz")
            if is_other_file or not (files := ArrayFiles(path)).names:
                raise DataError(
                    f"This model was trained on arrays, and can't read {path}. "
                    "Give a .npy or .npz file, or a .csv file of numbers."
                )
            yield from self.batches(files.inputs(), batch_size)
            return
        first = 1
        for block in read_rows(path, self.input_shape):
            yield from self.batches(Array(block, str(path)), batch_size, first)
            first += len(block)

    def batches(self, x: Array, batch_size: int, first_row: int = 0) -> Iterator[Inputs]:
        x = self._encode_inputs(x)
        self._check_unit(x)
        for start in range(0, len(x.values), batch_size):
            batch = x.values[start : start + batch_size]
            batch = np.array(self.scaling(batch) if self.scaling else batch, x.dtype, order="C")
            values = torch.from_numpy(batch).to(getattr(torch, self.dtype))
            rows = range(first_row + start, first_row + start + len(batch))
            yield Inputs(values, {"row": list(rows)})

    def labelled(self, path: Path) -> ArrayData:
        arrays = self.encode(ArrayFiles(path).only_split())
        self._check_unit(arrays[0])
        return self.from_encoded(arrays)

    def encode(self, part: dict[str, Array]) -> list[Array]:
        """The inputs, the targets and any weights, checked, and not yet scaled."""
        # Sequences are padded with a value that is no id, so they can't be checked as ids.
        form = form_of(Targets.UNCHANGED if self.task == Targets.SEQUENCE else self.task)
        x, y = self._encode_inputs(part["x"]), form.encode(part["y"], self.outputs, self.classes)
        return [x, y, *([encode_weights(part["weights"])] if "weights" in part else [])]

    def from_encoded(self, arrays: list[Array]) -> ArrayData:
        x, fields = arrays[0], [np.asarray(array.values) for array in arrays]
        dtypes = [array.dtype for array in arrays]
        if self.wide_targets:
            dtypes[1] = np.float64
        is_copied = self.scaling or x.values.dtype != x.dtype
        if (is_copied and x.values.size * 4 > IN_MEMORY_BYTES) or isinstance(x.values, np.memmap):
            data: ArrayData = ConvertedData(tuple(fields), dtypes, self.scaling)
        else:
            if self.scaling:
                fields[0] = np.empty(x.values.shape, x.dtype)
                for start, block in blocks(x.values, itemsize=8):
                    fields[0][start : start + len(block)] = self.scaling(block)
            pairs = zip(fields, dtypes, strict=True)
            converted = (np.require(field, dtype, ["C", "W", "E"]) for field, dtype in pairs)
            data = ArrayData(tuple(map(torch.from_numpy, converted)))
        data.is_scaled = self.scaling is not None
        return data

    def _check_unit(self, x: Array) -> None:
        if (known := self.scaling or self.measured) and (found := known.other_unit(x.values)):
            findings.fail("other_unit", f"{x.where} has {found}. Convert it to that unit.")

    def _encode_inputs(self, x: Array) -> Array:
        x = x.checked("float32" if self.dtype == "bfloat16" else self.dtype)
        shape, wanted = x.values.shape[1:], self.input_shape
        sizes = zip(wanted, shape, strict=True)
        if len(shape) == len(wanted) and all(size in (None, found) for size, found in sizes):
            return x
        if wanted[:1] == [1] and list(shape) == wanted[1:]:  # One feature, or one channel.
            return Array(x.values[:, None], x.where, x.dtype)
        needed = ", ".join(["N", *("any" if size is None else str(size) for size in wanted)])
        single = " For one sample, save x[None]." if list(x.values.shape) == wanted else ""
        raise DataError(
            f"{x.where} has shape {x.values.shape}, but the model takes ({needed}).{single}"
        )


@dataclass
class SeveralArrays(Preprocessing):
    """For a model that takes several tensors: an array under each input's name."""

    kind = "several_arrays"

    parts: dict[str, ArrayPreprocessing]
    by_keyword: bool
    """Whether the model takes the arrays by name, and not by position."""

    def inputs(self, path: Path, batch_size: int) -> Iterator[Inputs]:
        arrays = self._arrays(path)
        streams = (part.batches(arrays[name], batch_size) for name, part in self.parts.items())
        for batch in zip(*streams, strict=True):
            values = [part.values for part in batch]
            named = dict(zip(self.parts, values, strict=True))
            yield Inputs(named if self.by_keyword else tuple(values), batch[0].keys)

    def write_rows(self, rows: object, folder: Path) -> Path:
        """Write a .npz file from a dict of arrays, or a tuple of them in the inputs' order."""
        from runner.data.in_memory import as_array, named_columns

        if isinstance(rows, tuple):
            named = dict(zip(self.parts, rows, strict=False))
        else:
            named = named_columns(rows) or {}
        arrays = {name: as_array(cells) for name, cells in named.items()}
        np.savez(folder / "rows.npz", **arrays)  # type: ignore[arg-type]
        return folder / "rows.npz"

    def labelled(self, path: Path) -> NoReturn:
        raise DataError(
            f"This model takes several inputs, so {path} can't be scored as arrays. "
            "Score it through the run's own Dataset, by giving that other arguments."
        )

    def _arrays(self, path: Path) -> dict[str, Array]:
        files = ArrayFiles(path)
        if not self.parts.keys() <= set(files.names):
            call = ", ".join(f"{name}=..." for name in self.parts)
            raise DataError(
                f"The model takes {', '.join(self.parts)}, but {path} has "
                f"{', '.join(files.names[:10]) or 'no arrays'}. "
                f"Save them with np.savez(file, {call})."
            )
        arrays = {name: files.read(name) for name in self.parts}
        if len(set((rows := {name: len(a.values) for name, a in arrays.items()}).values())) > 1:
            raise DataError(f"The arrays in {path} must have the same number of rows: {rows}.")
        return arrays
