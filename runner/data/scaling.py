"""Standardised numeric arrays, for the bundled data sets."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from runner.data.array_data import ArrayData
from runner.data.arrays import ArrayPreprocessing
from runner.data.preprocessing import Inputs, Preprocessing


class ScaledArrays(Preprocessing):
    """Inputs become (x - mean) / std. New arrays are given in the data's own units."""

    kind: ClassVar[str] = "scaled_arrays"

    def __init__(self, arrays: ArrayPreprocessing, mean: Any, std: Any) -> None:
        self.arrays = arrays
        self.mean, self.std = mean, std

    @classmethod
    def fitted_on(cls, x: np.ndarray, classes: Sequence[str] | None) -> Self:
        """Columns are scaled one by one, and an image as a whole."""
        axis = 0 if x.ndim == 2 else None
        task, outputs = ("classification", len(classes)) if classes else ("regression", 1)
        arrays = ArrayPreprocessing(x.shape[1:], "float32", task, outputs)
        std = x.std(axis)
        return cls(arrays, x.mean(axis).tolist(), np.where(std > 0, std, 1.0).tolist())

    def apply(self, x: Tensor) -> Tensor:
        return (x.float() - torch.tensor(self.mean).to(x.device)) / torch.tensor(self.std).to(
            x.device
        )

    @property
    def flat_rows(self) -> bool:
        return self.arrays.flat_rows

    def describe(self) -> dict[str, Any]:
        return self.arrays.describe() | {"mean": self.mean, "std": self.std}

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> Self:
        arrays = ArrayPreprocessing.from_description(description)
        return cls(arrays, description["mean"], description["std"])

    def inputs(self, path: Path, batch_size: int) -> Iterator[Inputs]:
        for batch in self.arrays.inputs(path, batch_size):
            yield Inputs(self.apply(batch.values), batch.keys)

    def labelled(self, path: Path) -> ArrayData:
        data = self.arrays.labelled(path)
        data.transform = self.apply
        return data
