"""Standardised numeric arrays, for the bundled data sets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from runner.common.targets import Targets
from runner.data.array_data import ArrayData
from runner.data.arrays import ArrayPreprocessing
from runner.data.preprocessing import Description, Inputs, Preprocessing, from_fields


@dataclass
class ScaledArrays(Preprocessing):
    """Inputs become (x - mean) / std. New arrays are given in the data's own units."""

    kind = "scaled_arrays"

    arrays: ArrayPreprocessing
    mean: float | list[float]
    std: float | list[float]

    @classmethod
    def fitted_on(cls, x: np.ndarray, classes: Sequence[str] | None) -> Self:
        """Columns are scaled one by one, and an image as a whole."""
        axis = 0 if x.ndim == 2 else None
        task, outputs = (Targets.CLASS, len(classes)) if classes else (Targets.NUMBERS, 1)
        arrays = ArrayPreprocessing(x.shape[1:], "float32", task, outputs)
        std = x.std(axis)
        return cls(arrays, x.mean(axis).tolist(), np.where(std > 0, std, 1.0).tolist())

    def apply(self, x: Tensor) -> Tensor:
        mean, std = (torch.tensor(values).to(x.device) for values in (self.mean, self.std))
        return (x.float() - mean) / std

    @property
    def flat_rows(self) -> bool:
        return self.arrays.flat_rows

    def describe(self) -> Description:
        return self.arrays.describe() | {"mean": self.mean, "std": self.std}

    @classmethod
    def from_description(cls, description: Description) -> Self:
        arrays = ArrayPreprocessing.from_description(description)
        return from_fields(cls, description | {"arrays": arrays})

    def inputs(self, path: Path, batch_size: int) -> Iterator[Inputs]:
        for batch in self.arrays.inputs(path, batch_size):
            yield Inputs(self.apply(batch.values), batch.keys)

    def labelled(self, path: Path) -> ArrayData:
        data = self.arrays.labelled(path)
        data.transform = self.apply
        return data
