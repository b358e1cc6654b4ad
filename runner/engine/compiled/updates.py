"""The updates of Adam, AdamW and SGD as tensor arithmetic, with their settings as inputs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import chain
from operator import is_not
from typing import ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from runner.common.tensors.torch_compat import fused_kernels
from runner.common.types import StateDict
from runner.optim import fused

_SWITCHES = ("amsgrad", "maximize", "nesterov", "momentum", "decoupled_weight_decay")


def structure_of(optimizer: Optimizer) -> list[list[int]] | None:
    """What a compiled update is specific to. None for an optimizer that must take its own step."""
    kernels, groups = fused_kernels(), optimizer.param_groups
    if type(optimizer) not in _UPDATES or not kernels or kernels.has_step_hooks(optimizer):
        return None
    structure = []
    for group in groups:
        if not group["fused"] or group.get("dampening"):
            return None
        structure.append([len(group["params"]), *map(bool, map(group.get, _SWITCHES))])
    return structure


class Update(ABC):
    """That of the `params` of one of an optimizer's groups, on the optimizer's own state."""

    settings: ClassVar[int]

    def __init__(self, optimizer: Optimizer, group: int, params: list[Tensor]) -> None:
        self.optimizer, self.params, self._number = optimizer, params, group
        self._values: tuple[float, ...] = ()
        self._settings = torch.zeros(self.settings, dtype=torch.float64, device=params[0].device)
        self._on_host = self._settings.numpy() if self._settings.is_cpu else None
        self._inputs: list[Tensor] = []
        self._held: list[object] = []

    @property
    def group(self) -> StateDict:
        return self.optimizer.param_groups[self._number]

    def inputs(self) -> list[Tensor]:
        """The settings and the state, as they are now."""
        if (values := self._setting_values()) != self._values:
            self._values = values = tuple(map(float, values))
            if self._on_host is None:
                self._settings.copy_(torch.tensor(values, dtype=torch.float64), non_blocking=True)
            else:
                self._on_host[:] = values
        held = self._all_state()  # Quicker than looking each weight's state up.
        if not self._inputs or len(held) != len(self._held) or any(map(is_not, held, self._held)):
            self._inputs = [self._settings, *self._state()]
            self._held = self._all_state()
        return self._inputs

    def _all_state(self) -> list[object]:
        state = self.optimizer.state
        return [*state, *chain.from_iterable(map(dict.values, state.values()))]

    @abstractmethod
    def _setting_values(self) -> tuple[float, ...]: ...

    @abstractmethod
    def _state(self) -> list[Tensor]:
        """Started, if it is not yet."""

    @abstractmethod
    def apply(self, params: list[Tensor], grads: list[Tensor], inputs: Sequence[Tensor]) -> Tensor:
        """Returns its factors. As an output of the graph, they are computed only once."""


class AdamUpdate(Update):
    optimizer: fused.Adam
    settings = 8

    def _setting_values(self) -> tuple[float, ...]:
        group = self.group
        lr, decay, (beta1, beta2) = group["lr"], group["weight_decay"], group["betas"]
        return lr, beta1, beta2, 1 - beta1, 1 - beta2, 1 - lr * decay, decay, group["eps"]

    def _state(self) -> list[Tensor]:
        names = self.optimizer.moments[: 2 + self.group["amsgrad"]]
        states = self.optimizer.started(self.params, names)
        counts, _ = self.optimizer.step_counts(self.params[0], states)
        return [counts, *(state[name] for state in states for name in names)]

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

    def _setting_values(self) -> tuple[float, ...]:
        group = self.group
        return group["lr"], group["weight_decay"], group["momentum"]

    def _state(self) -> list[Tensor]:
        if not self.group["momentum"]:
            return []
        states = [self.optimizer.state[param] for param in self.params]
        for param, state in zip(self.params, states, strict=True):
            if state.get("momentum_buffer") is None:  # Its first value is then the gradient.
                state["momentum_buffer"] = torch.zeros_like(param)
        return [state["momentum_buffer"] for state in states]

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
