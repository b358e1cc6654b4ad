"""MAE, RMSE and R², averaged uniformly over the targets."""

import math
from typing import Self

import torch
from torch import Tensor

from runner.common.types import Batch, ModelOutput, StateDict
from runner.evaluators import tensors
from runner.evaluators.base import Evaluator
from runner.evaluators.tensors import as_scores, as_tensor, weighted_sum


class Regression(Evaluator):
    """MAE, RMSE and R². The last axis holds the targets, and all other axes count as rows."""

    type = "regression"
    names = {"mae": "min", "rmse": "min", "r2": "max"}
    sums = ("absolute", "squared")
    absolute: Tensor | float
    squared: Tensor | float

    # (4, targets): total weight, origin, mean less origin, and Σ w·(y - mean)². The origin is one
    # of the targets, so a huge mean costs no digits and a constant has a spread of exactly 0.
    _moments: Tensor | None = None

    def update(self, output: ModelOutput, target: Batch, weight: Batch = None) -> None:
        output = as_scores(output)
        target = as_tensor(target, "target", output)
        if len(output) == 0 and target.numel() == 0:
            return
        shape = max(output.shape, target.shape, key=len)
        if output.shape != target.shape and (*min(output.shape, target.shape, key=len), 1) != shape:
            raise self._error(
                f"expected a target shaped like the output, {tuple(output.shape)}, "
                f"but got {tuple(target.shape)}."
            )
        leading, columns = (shape, 1) if len(shape) == 1 else (shape[:-1], shape[-1])
        weight = tensors.repeat_for_tokens(self._weights(weight, output), leading)
        if output.numel() == 0:
            return
        self._require_layout(f"{columns} targets a row" if columns > 1 else "1 target a row")
        target = target.reshape(-1, columns).double()
        error = output.reshape(-1, columns) - target
        absolute, squared = weighted_sum(error.abs(), weight), weighted_sum(error.square(), weight)
        self.add(absolute=absolute, squared=squared)
        self._add_moments(_moments(target, weight))

    def _add_moments(self, new: Tensor) -> None:
        old = self._moments
        self._moments = new if old is None else _pool(tensors.to_device_of(old, new), new)

    def compute(self) -> dict[str, float]:
        if self._moments is None:
            return dict.fromkeys(("mae", "rmse", "r2"), math.nan)
        weight, _, _, spread = self._moments.cpu()
        absolute, squared = (torch.as_tensor(x).cpu() for x in (self.absolute, self.squared))
        # Beside targets that vary, a constant one scores as in scikit-learn: 1 if met, else 0.
        constant_error = squared / squared.where(squared != 0, 1)
        r2 = 1 - torch.where(spread == 0, constant_error, squared / spread)
        return {
            "mae": (absolute / weight).mean().item(),
            "rmse": (squared / weight).sqrt().mean().item(),
            "r2": r2.mean().item() if spread.any() else math.nan,
        }

    def reset(self) -> None:
        super().reset()
        self._moments = None

    def _get_state(self) -> StateDict:
        return {**super()._get_state(), "_moments": self._moments}

    def _merge_state(self, other: Self) -> None:
        super()._merge_state(other)
        if other._moments is not None:
            self._add_moments(other._moments)


def _moments(target: Tensor, weight: Tensor | None) -> Tensor:
    if weight is None:
        origin = target[0]
        total = torch.full_like(origin, len(target))
    else:
        total = weight.sum().expand(target.shape[1])
        origin = target.index_select(0, weight.argmax(0, keepdim=True))[0].where(total > 0, 0)
    shifted = target - origin
    mean = weighted_sum(shifted, weight) / total.where(total > 0, 1)
    return torch.stack((total, origin, mean, weighted_sum((shifted - mean).square(), weight)))


def _pool(first: Tensor, second: Tensor) -> Tensor:
    """The moments of two sets together, by the pairwise update of Chan, Golub and LeVeque."""
    weight, origin, mean, spread = first
    their_weight, their_origin, their_mean, their_spread = second
    total = weight + their_weight
    gap = (their_origin - origin) + (their_mean - mean)
    step = gap * (their_weight / total)
    pooled = torch.stack((total, origin, mean + step, spread + their_spread + gap * step * weight))
    return pooled.where(weight > 0, second)
