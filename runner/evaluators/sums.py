"""Weighted sums of outputs or labels."""

import math
from typing import Literal

import torch
from torch import Tensor

from runner.common.types import Batch, ModelOutput
from runner.evaluators.base import Evaluator
from runner.evaluators.tensors import as_scores, as_tensor, ratio, total_weight, weighted_sum


class RowSum(Evaluator):
    """Σ w·s and its weighted mean, for one number s a row. `names` lists them in that order."""

    sums = ("total", "weight", "rows")
    total: Tensor | float
    weight: Tensor | float
    rows: float

    def _add_rows(self, values: Tensor, weight: object) -> None:
        weight = self._weights(weight, values)
        if values.ndim > 1:
            values = values.flatten(1).sum(1, dtype=torch.float64)
        rows = len(values)
        self.add(total=weighted_sum(values, weight), weight=total_weight(weight, rows), rows=rows)

    def compute(self) -> dict[str, float]:
        total, mean = (name.removeprefix(self.prefix) for name in self.names)
        value = float(self.total) if self.rows else math.nan
        return {total: value, mean: ratio(self.total, self.weight)}


class Sum(RowSum):
    """The weighted sum and mean `of` the model's output or the label."""

    type = "sum"

    def __init__(self, of: Literal["output", "label"] = "output", prefix: str = "") -> None:
        self.of = self._choice("of", of, ("output", "label"))
        self.names = {"sum": None, "sum_mean": None}
        super().__init__(prefix)

    def update(self, output: ModelOutput, target: Batch = None, weight: Batch = None) -> None:
        values = as_tensor(output if self.of == "output" else target, self.of)
        if values.ndim == 0:
            raise self._error(f"expected one {self.of} a row, but got a single number.")
        self._add_rows(values, weight)


class LastColumnSum(RowSum):
    """The sum of the output's last column."""

    type = "last_column_sum"
    names = {"last_column_sum": None, "last_column_mean": None}

    def update(self, output: ModelOutput, target: Batch = None, weight: Batch = None) -> None:
        values = as_scores(output)
        if values.ndim > 1 and values.shape[-1] == 0:
            raise self._error(f"expected at least one column, but got {tuple(values.shape)}.")
        self._add_rows(values if values.ndim == 1 else values[..., -1], weight)
