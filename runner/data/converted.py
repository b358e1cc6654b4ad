"""Arrays that stay in their stored type, of which only a batch at a time is converted."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from runner.data.array_data import ArrayData


class ConvertedData(ArrayData):
    """For memory maps and overlapping views, which a conversion of the whole would copy."""

    def __init__(self, fields: tuple[np.ndarray, ...], dtypes: Sequence[DTypeLike]) -> None:
        super().__init__(fields)
        self.dtypes = list(dtypes)

    def column(self, number: int, indices: Tensor) -> Tensor:
        rows = (indices if self.rows is None else self.rows[indices]).cpu().numpy()
        values = np.ascontiguousarray(self.fields[number][rows], dtype=self.dtypes[number])
        return torch.from_numpy(values)
