"""Adam in the eigenbasis of each weight matrix's gradients."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from runner.common.types import StateDict
from runner.errors import ArgumentError, ConfigError
from runner.optim.fused import Unwrapped

_WIDEST = 320
"""The longest axis to rotate. A longer one costs more time than it saves in steps."""
_EARLY_REFRESHES = (1, 3, 7, 13)
_FIRST_DAMPING, _DAMPING_DECAY = 10.0, 1 / 256


class SOAP(Unwrapped):
    """One-sided SOAP, with an average of the weights to evaluate and save.

    A matrix, or a stack of matrices, is rotated along its inputs (the last axis), or along its
    outputs if the inputs are too many. Other parameters get plain AdamW.

    Args:
        lr, betas, eps, weight_decay: As for AdamW.
        l2: This multiple of each weight is added to its gradient.
        gentle_steps: Over this many steps, matrices go from momentum SGD to SOAP, and the rate of
            other parameters rises from 0. Strong patterns are then learnt well before noise is.
        refresh: The steps between eigendecompositions.
        average: The decay of the weights' moving average. 0 evaluates the weights themselves.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[StateDict],
        lr: float = 3e-3,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        l2: float = 0.0,
        gentle_steps: int = 0,
        refresh: int = 40,
        average: float = 0.0,
    ) -> None:
        amounts = {"lr": lr, "eps": eps, "weight_decay": weight_decay, "l2": l2}
        amounts["gentle_steps"] = gentle_steps
        for name, value in amounts.items():
            if not value >= 0:
                raise ArgumentError(f"can't be negative, but is {value}.", name)
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ArgumentError(f"must be two numbers from 0 to below 1, not {betas}.", "betas")
        if not 0 <= average < 1:
            raise ArgumentError(f"must be at least 0 and below 1, but is {average}.", "average")
        if refresh < 1:
            raise ArgumentError(f"must be at least 1, but is {refresh}.", "refresh")
        defaults = {**amounts, "betas": tuple(betas), "refresh": refresh, "average": average}
        super().__init__(params, defaults)
        if any(hasattr(p, "to_local") for group in self.param_groups for p in group["params"]):
            raise ConfigError("SOAP needs whole matrices. Use trainer.strategy=ddp.")

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self.train()
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    self._update(param, param.grad.add(param, alpha=group["l2"]), group)
        return loss

    def _update(self, param: Tensor, grad: Tensor, group: StateDict) -> None:
        state, (beta1, beta2) = self.state[param], group["betas"]
        if not state:
            moments = {name: torch.zeros_like(param) for name in ("exp_avg", "exp_avg_sq")}
            state.update(moments, step=0, other=param.clone(), is_averaged=False)
        step = state["step"] = state["step"] + 1
        # From here on, the axis to rotate is the last.
        weight, grad, mean, square = (
            each.mT if _is_matrix(param) and param.shape[-1] > _WIDEST else each
            for each in (param, grad, state["exp_avg"], state["exp_avg_sq"])
        )
        if rotates := _is_matrix(param) and weight.shape[-1] <= _WIDEST:
            if step % 2:
                products = grad.mT @ grad
                state["covariance"] = state.get("covariance", products).lerp_(products, 0.05)
            if step in _EARLY_REFRESHES or step % group["refresh"] == 0:
                _refresh_basis(state, mean, square)
            grad = grad @ state["basis"]
        mean.lerp_(grad, 1 - beta1)
        square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        lr, correction = group["lr"], (1 - beta2**step) ** 0.5
        progress = step / group["gentle_steps"] if group["gentle_steps"] else math.inf
        if not _is_matrix(param):
            lr *= min(1, progress)
        elif progress < 3:  # With one divisor for a whole matrix, Adam is momentum SGD.
            damping = _FIRST_DAMPING * _DAMPING_DECAY**progress
            square = square.lerp(square.mean((-2, -1), keepdim=True), damping / (1 + damping))
        update = mean / square.sqrt().add_(group["eps"] * correction)
        if rotates:
            update = update @ state["basis"].mT
        weight.mul_(1 - lr * group["weight_decay"])
        weight.sub_(update, alpha=lr * correction / (1 - beta1**step))
        # At first the average is short, so that it soon forgets the initial weights.
        state["other"].lerp_(param, min(1, max(1 - group["average"], 5 / step)))

    def train(self) -> None:
        """Put the weights that are trained into the model."""
        self._swap(averaged=False)

    def eval(self) -> None:
        """Put the weights' average into the model."""
        self._swap(averaged=True)

    def _swap(self, averaged: bool) -> None:
        for param, state in self.state.items():
            if state and state["is_averaged"] != averaged:
                former = param.detach().clone()
                param.detach().copy_(state["other"])
                state.update(other=former, is_averaged=averaged)


def _is_matrix(param: Tensor) -> bool:
    return param.dim() in (2, 3) and param.shape[-1] > 1


def _refresh_basis(state: StateDict, mean: Tensor, square: Tensor) -> None:
    """Compute a new eigenbasis, and carry over the moments, which are kept in that basis."""
    covariance = state["covariance"].cpu().float().nan_to_num(0, 0, 0)  # The loop reports a NaN.
    size = covariance.diagonal(dim1=-2, dim2=-1).mean(-1)[..., None, None]
    conditioned = covariance / (size + 1e-30) + 1e-4 * torch.eye(covariance.shape[-1])
    try:
        basis = torch.linalg.eigh(conditioned).eigenvectors
    except torch.linalg.LinAlgError:  # Many equal eigenvalues can defeat float32.
        basis = torch.linalg.eigh(conditioned.double()).eigenvectors
    basis = basis.to(mean).contiguous()
    if "basis" in state:
        change = state["basis"].mT @ basis
        mean.copy_(mean @ change)
        square.copy_(square @ change.square())
    state["basis"] = basis
