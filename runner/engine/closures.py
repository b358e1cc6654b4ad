"""Optimizers that evaluate the loss themselves, such as LBFGS and SAM."""

import inspect
from collections.abc import Callable
from types import MethodType

import torch
from torch import Tensor
from torch.optim import Optimizer

from runner.common.signatures import signature
from runner.engine.lr_schedule import required_arguments
from runner.errors import ConfigError
from runner.optim.fused import Lean

_MOST_TRIES = 32
"""fp16 may skip the first few updates. After these, an optimizer is taken to ignore closures."""
Closure = Callable[[], Tensor]
"""Clears the gradients, computes them again at the present weights, and returns the loss."""


def _step_of(optimizer: Optimizer) -> Callable[..., object]:
    """A scheduler replaces the instance's `step` with a wrapper that hides its signature."""
    return MethodType(type(optimizer).step, optimizer)


def needs_closure(optimizer: Optimizer) -> bool:
    """Raises if its `step` can't be called at all."""
    name, wanted = type(optimizer).__name__, required_arguments(_step_of(optimizer))
    if inspect.unwrap(type(optimizer).step) is inspect.unwrap(Optimizer.step):
        raise ConfigError(f"{name} has no step method. Give it one that takes a closure.")
    if wanted not in ([], ["closure"]):
        raise ConfigError(
            f"{name}.step needs {', '.join(wanted)}, but runner can only give it a closure."
        )
    return bool(wanted)


def may_use_closure(optimizer: Optimizer) -> bool:
    """Of torch's own, all but LBFGS only call it once, before they do anything."""
    steppers = [kind for kind in type(optimizer).__mro__ if "step" in vars(kind)]
    is_torch = all(kind.__module__.startswith("torch.") for kind in steppers)
    takes_one = "closure" in signature(_step_of(optimizer)).parameters
    return needs_closure(optimizer) or (takes_one and not (is_torch or isinstance(optimizer, Lean)))


class ClosureFeeder:
    """Makes the closure for each update, whose gradients have been computed already.

    Some optimizers expect that (SAM), and others begin by calling the closure (LBFGS). The latter
    get the known loss, so that the model runs as often as in a plain loop. Which kind it is shows
    at its first call, by whether the weights have moved since.
    """

    def __init__(self) -> None:
        self._calls_first: bool | None = None
        self._tries = 0

    def closure(self, params: list[Tensor], loss: Tensor, recompute: Closure) -> Closure:
        self._tries += 1
        is_unknown = self._calls_first is None and self._tries <= _MOST_TRIES
        reusable = is_unknown or bool(self._calls_first)
        before = [param.detach().clone() for param in params] if is_unknown else []
        grads = [None if p.grad is None else p.grad.clone() for p in params] if is_unknown else []

        def closure() -> Tensor:
            nonlocal reusable
            if reusable and is_unknown:
                reusable = self._calls_first = all(map(torch.equal, params, before)) and all(
                    map(_same, (param.grad for param in params), grads)
                )
            if reusable:
                reusable = False
                return loss
            with torch.enable_grad():
                return recompute()

        return closure


def _same(grad: Tensor | None, earlier: Tensor | None) -> bool:
    if grad is None or earlier is None:
        return grad is earlier
    return torch.equal(grad.to_dense().nan_to_num(), earlier.to_dense().nan_to_num())
