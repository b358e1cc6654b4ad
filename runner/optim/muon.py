"""Muon for a model's hidden matrices, with AdamW for the rest."""

import math
from collections.abc import Iterable
from typing import ClassVar, cast

import torch
from torch import Tensor, nn

from runner.common import arguments
from runner.common.types import StateDict
from runner.optim.fused import AdamW, Scaling, Tensors, fastest

Params = Iterable[Tensor] | Iterable[StateDict]
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_COEFFICIENTS, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5
"""The Newton-Schulz iteration's constants, as in `torch.optim.Muon`."""


class Muon(AdamW):
    """Muon gets the weights of linear layers other than the last, and AdamW all else.

    Muon's updates are scaled to the size of AdamW's, so that one learning rate suits both.

    Args:
        params: Parameters, or groups of them.
        model: The module that they belong to, which tells what each one is for.
        momentum: The momentum of Muon's updates.
        betas, eps: The settings of AdamW's updates.
        convolutions: Whether Muon also gets the convolutions after the first, a filter to a row.
    """

    dtype: ClassVar[torch.dtype]
    """The precision in which updates are orthogonalised."""
    may_fuse: ClassVar[bool]

    def __init__(
        self,
        params: Params,
        model: nn.Module,
        lr: float = 1e-3,
        weight_decay: float = 0.01,
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        convolutions: bool = False,
    ) -> None:
        arguments.share("optimizer.momentum", momentum)
        hidden = _hidden_matrices(model, convolutions)
        groups = [{"momentum": momentum, **group} for group in _split_groups(params, hidden)]
        fused = self.may_fuse and bool(fastest(torch.optim.AdamW, model, {})[1].get("fused"))
        super().__init__(groups, lr, betas, eps, weight_decay, fused=fused)
        self._step_supports_amp_scaling = False  # So a loss scaler unscales the gradients itself.

    def __setstate__(self, state: StateDict) -> None:
        for each in filter(None, state["state"].values()):
            each.setdefault("step", torch.zeros(()))  # AdamW's loading expects one in every state.
        super().__setstate__(state)

    def _step_group(self, group: StateDict, params: Tensors, scaling: Scaling) -> None:
        if not group.get("muon"):
            super()._step_group(group, params, scaling)
            return
        lr, momentum = group["lr"], group["momentum"]
        for param in params:
            grad, state = cast(Tensor, param.grad), self.state[param]
            if not state:
                state.update(momentum_buffer=torch.zeros_like(param), step=torch.zeros(()))
            average = state["momentum_buffer"].lerp_(grad, 1 - momentum)
            update = _orthogonalised(grad.lerp(average, momentum).flatten(1).to(self.dtype))
            param.mul_(1 - lr * group["weight_decay"])
            # This factor gives the size of a typical update of AdamW's.
            size = lr * 0.2 * math.sqrt(max(update.shape))
            param.add_(update.to(param.dtype).reshape(param.shape), alpha=-size)


class Float32Muon(Muon):
    """Muon in float32, for a CPU, where bfloat16 is slow."""

    dtype, may_fuse = torch.float32, True


class MuonWithAdamW(Muon):
    """The arithmetic of `torch.optim.Muon` and of `torch.optim.AdamW` with its defaults."""

    dtype, may_fuse = torch.bfloat16, False
    cycles_momentum = False
    """Tells `OneCycle` to schedule only the learning rate."""


def _orthogonalised(matrix: Tensor) -> Tensor:
    """A matrix with the same singular vectors, and singular values near 1."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if is_tall else matrix
    wide = wide / wide.norm().clamp(min=1e-7)
    a, b, c = _COEFFICIENTS
    for _ in range(_ITERATIONS):
        gram = wide @ wide.T
        wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=b, alpha=c), wide, beta=a)
    return wide.T if is_tall else wide


def _split_groups(params: Params, hidden: set[Tensor]) -> list[StateDict]:
    """Each group's hidden matrices, for Muon, and then each one's other parameters, for AdamW."""
    listed = list(params)
    given = cast(list[StateDict], listed if isinstance(listed[0], dict) else [{"params": listed}])
    return [
        {**group, "params": own, "muon": is_muon}
        for is_muon in (True, False)
        for group in given
        if (own := [param for param in group["params"] if (param in hidden) == is_muon])
    ]


def _hidden_matrices(model: nn.Module, convolutions: bool) -> set[Tensor]:
    modules = list(model.modules())
    linear = [module.weight for module in modules if isinstance(module, nn.Linear)]
    attention = [module for module in modules if isinstance(module, nn.MultiheadAttention)]
    projections = [w for each in attention for w in each.parameters(recurse=False) if w.dim() == 2]
    embeddings = {module.weight for module in modules if isinstance(module, nn.Embedding)}
    filters = [m.weight for m in modules if convolutions and isinstance(m, _CONVOLUTIONS)]
    return {*linear, *projections, *filters[1:]} - embeddings - set(linear[-1:])
