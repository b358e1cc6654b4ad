"""Muon for a model's hidden matrices, with AdamW for the rest."""

import math
from collections.abc import Callable, Iterable
from typing import cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.common import arguments
from runner.common.types import StateDict
from runner.optim.fused import AdamW, Scaling, fastest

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
        arguments.share("optimizer.momentum", momentum)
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


class MuonWithAdamW(Optimizer):
    """Muon gets the weights of linear layers other than the last, and AdamW all else.

    Muon's updates are scaled to the size of AdamW's, so that one learning rate suits both.

    Args:
        params: Parameters, or groups of them.
        model: The module that they belong to, which tells what each one is for.
        momentum: Muon's.
        betas, eps: AdamW's.
    """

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
        muon, adamw = split_groups(params, model)
        self.parts: list[Optimizer] = []
        if muon:
            scaling = "match_rms_adamw"
            self.parts.append(
                torch.optim.Muon(muon, lr, weight_decay, momentum, adjust_lr_fn=scaling)
            )
        if adamw:
            self.parts.append(torch.optim.AdamW(adamw, lr, betas, eps, weight_decay))
        super().__init__([*muon, *adamw], {"lr": lr})
        for part in self.parts:
            part.state = self.state

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for part in self.parts:
            is_muon = isinstance(part, torch.optim.Muon)
            # Loading a state dict replaces these.
            part.param_groups = [group for group in self.param_groups if group["muon"] == is_muon]
            part.state = self.state
            part.step()
        return loss


def split_groups(
    params: Iterable[Tensor] | Iterable[StateDict], model: nn.Module
) -> tuple[list[StateDict], list[StateDict]]:
    """Each group's hidden matrices, for Muon, and its other parameters, for AdamW."""
    listed, hidden = list(params), _hidden_matrices(model)
    given = cast(list[StateDict], listed if isinstance(listed[0], dict) else [{"params": listed}])
    muon, adamw = (
        [
            {**group, "params": own, "muon": is_muon}
            for group in given
            if (own := [param for param in group["params"] if (param in hidden) == is_muon])
        ]
        for is_muon in (True, False)
    )
    return muon, adamw


def _hidden_matrices(model: nn.Module) -> set[Tensor]:
    modules = list(model.modules())
    linear = [module.weight for module in modules if isinstance(module, nn.Linear)]
    attention = [
        weight
        for module in modules
        if isinstance(module, nn.MultiheadAttention)
        for weight in module.parameters(recurse=False)
        if weight.dim() == 2
    ]
    embeddings = {module.weight for module in modules if isinstance(module, nn.Embedding)}
    return {*linear, *attention} - embeddings - set(linear[-1:])
