"""Muon in float32. torch's works in bfloat16, which most CPUs multiply very slowly."""

import math
from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor, nn

from runner.common import checks
from runner.common.types import StateDict
from runner.engine.fused import AdamW, Scaling, fastest
from runner.engine.muon import split_groups

_COEFFICIENTS, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5
"""Of the Newton-Schulz iteration, as in `torch.optim.Muon`."""


class Float32Muon(AdamW):
    """The arguments and the updates of `MuonWithAdamW`, but for their rounding."""

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[StateDict],
        model: nn.Module,
        lr: float = 1e-3,
        weight_decay: float = 0.01,
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        checks.share("optimizer.momentum", momentum)
        muon, adamw = split_groups(params, model)
        groups = [{"momentum": momentum, **group} for group in muon + adamw]
        can_fuse = bool(fastest(torch.optim.AdamW, model, {})[1].get("fused"))
        super().__init__(groups, lr, betas, eps, weight_decay, fused=can_fuse)
        self._step_supports_amp_scaling = False  # So a loss scaler unscales the gradients itself.

    def _step_group(self, group: StateDict, params: list[Tensor], scaling: Scaling) -> None:
        if not group["muon"]:
            super()._step_group(group, params, scaling)
            return
        lr, momentum = group["lr"], group["momentum"]
        for param in params:
            grad, state = cast(Tensor, param.grad), self.state[param]
            if "momentum_buffer" not in state:
                state["momentum_buffer"] = torch.zeros_like(param)
                state["step"] = torch.zeros(())  # AdamW's loading expects it in every state.
            average = state["momentum_buffer"].lerp_(grad, 1 - momentum)
            update = _orthogonalised(grad.lerp(average, momentum))
            param.mul_(1 - lr * group["weight_decay"])
            # The size of a typical update of AdamW's.
            param.add_(update.to(param.dtype), alpha=-lr * 0.2 * math.sqrt(max(param.shape)))


def _orthogonalised(matrix: Tensor) -> Tensor:
    """With the same singular vectors, and singular values near 1."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.float().T if is_tall else matrix.float()
    wide = wide / wide.norm().clamp(min=1e-7)
    a, b, c = _COEFFICIENTS
    for _ in range(_ITERATIONS):
        gram = wide @ wide.T
        wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=b, alpha=c), wide, beta=a)
    return wide.T if is_tall else wide
