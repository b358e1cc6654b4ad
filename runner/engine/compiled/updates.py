"""The updates of Adam, AdamW and SGD as tensor arithmetic, with their settings as inputs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from runner.common.torch_compat import fused_kernels
from runner.common.types import StateDict
from runner.engine import fused

_SWITCHES = ("amsgrad", "maximize", "nesterov", "momentum", "dampening", "decoupled_weight_decay")


def structure_of(optimizer: Optimizer) -> list[list[int]] | None:
    """What a compiled update is specific to. None for an optimizer that must take its own step."""
    kernels, groups = fused_kernels(), optimizer.param_groups
    if type(optimizer) not in _UPDATES or not kernels or kernels.has_step_hooks(optimizer):
        return None
    if not all(group["fused"] and not group.get("dampening") for group in groups):
        return None
    return [[len(group["params"]), *map(bool, map(group.get, _SWITCHES))] for group in groups]


class Update(ABC):
    """That of the `params` of one of an optimizer's groups, on the optimizer's own state."""

    settings: ClassVar[int]

    def __init__(self, optimizer: Optimizer, group: int, params: list[Tensor]) -> None:
        self.optimizer, self.params, self._number = optimizer, params, group
        self._values: tuple[float, ...] = ()
        self._settings = torch.zeros(self.settings, dtype=torch.float64, device=params[0].device)
        self._on_host = self._settings.numpy() if self._settings.is_cpu else None

    @property
    def group(self) -> StateDict:
        return self.optimizer.param_groups[self._number]

    def _holding(self, *values: float) -> Tensor:
        if values != self._values:
            self._values = values = tuple(map(float, values))
            if self._on_host is None:
                self._settings.copy_(torch.tensor(values, dtype=torch.float64), non_blocking=True)
            else:
                self._on_host[:] = values
        return self._settings

    @abstractmethod
    def inputs(self) -> list[Tensor]:
        """The settings and the state, as they are now."""

    @abstractmethod
    def apply(self, params: list[Tensor], grads: list[Tensor], inputs: Sequence[Tensor]) -> Tensor:
        """Returns its factors. As an output of the graph, they are computed only once."""


class AdamUpdate(Update):
    optimizer: fused.Adam
    settings = 8

    def inputs(self) -> list[Tensor]:
        group, params = self.group, self.params
        names = self.optimizer.moments[: 2 + group["amsgrad"]]
        states = self.optimizer.started(params, names)
        lr, decay, (beta1, beta2) = group["lr"], group["weight_decay"], group["betas"]
        return [
            self._holding(
                lr, beta1, beta2, 1 - beta1, 1 - beta2, 1 - lr * decay, decay, group["eps"]
            ),
            self.optimizer.step_counts(params[0], states)[0],
            *[state[name] for state in states for name in names],
        ]

    def apply(self, params: list[Tensor], grads: list[Tensor], inputs: Sequence[Tensor]) -> Tensor:
        settings, counts, *moments = inputs
        lr, beta1, beta2 = settings[:3].unbind()
        steps, each = counts.add_(1).double(), len(moments) // len(params)
        factors = torch.stack([lr / (1 - beta1**steps), (1 - beta2**steps).rsqrt()])
        sizes, corrections = factors.to(params[0].dtype)
        beta2, new1, new2, kept, decay, eps = settings[2:].to(params[0].dtype).unbind()
        for number, (param, grad) in enumerate(zip(params, grads, strict=True)):
            mean, square, *most = moments[number * each : (number + 1) * each]
            grad = -grad if self.group["maximize"] else grad
            is_decoupled = self.group["decoupled_weight_decay"]
            grad = grad if is_decoupled else grad + decay * param
            mean.add_(new1 * (grad - mean))
            square.mul_(beta2).add_(new2 * grad * grad)
            size = most[0].copy_(torch.maximum(most[0], square)) if most else square
            change = sizes[number] * mean / (size.sqrt() * corrections[number] + eps)
            param.copy_((param * kept if is_decoupled else param) - change)
        return factors


class SGDUpdate(Update):
    settings = 3

    def inputs(self) -> list[Tensor]:
        group, state = self.group, self.optimizer.state
        settings = self._holding(group["lr"], group["weight_decay"], group["momentum"])
        if not group["momentum"]:
            return [settings]
        for param in self.params:
            if state[param].get("momentum_buffer") is None:  # Its first value is then the gradient.
                state[param]["momentum_buffer"] = torch.zeros_like(param)
        return [settings, *[state[param]["momentum_buffer"] for param in self.params]]

    def apply(self, params: list[Tensor], grads: list[Tensor], inputs: Sequence[Tensor]) -> Tensor:
        factors, buffers = inputs[0].to(params[0].dtype, copy=True), inputs[1:]
        lr, decay, momentum = factors.unbind()
        for number, (param, grad) in enumerate(zip(params, grads, strict=True)):
            grad = (-grad if self.group["maximize"] else grad) + decay * param
            if buffers:
                velocity = buffers[number].mul_(momentum).add_(grad)
                grad = grad + momentum * velocity if self.group["nesterov"] else velocity
            param.sub_(lr * grad)
        return factors


_UPDATES: dict[type, type[Update]] = {
    fused.Adam: AdamUpdate,
    fused.AdamW: AdamUpdate,
    fused.SGD: SGDUpdate,
}


def updates_of(optimizer: Optimizer, used: set[Tensor]) -> list[Update]:
    """One for each group that has a parameter in `used`."""
    return [
        _UPDATES[type(optimizer)](optimizer, number, params)
        for number, group in enumerate(optimizer.param_groups)
        if (params := [param for param in group["params"] if param in used])
    ]
