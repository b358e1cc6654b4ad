"""Adam, AdamW and SGD on torch's fused kernels, without the layers that serve `torch.compile`.

Those layers cost a small model a third of its step, and two seconds of imports at the start.
The arithmetic and the state dicts are torch's own.
"""

import inspect
import operator
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.common import torch_compat
from runner.common.torch_compat import FusedKernels
from runner.common.types import StateDict

Factory = Callable[..., Optimizer]
_SGD_SETTINGS = ("lr", "weight_decay", "momentum", "dampening", "nesterov", "maximize")


class Lean(Optimizer):
    add_param_group = inspect.unwrap(Optimizer.add_param_group)
    state_dict = inspect.unwrap(Optimizer.state_dict)
    load_state_dict = inspect.unwrap(Optimizer.load_state_dict)

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        kernels = torch_compat.fused_kernels()
        if closure or not kernels or hasattr(self, "grad_scale") or kernels.has_step_hooks(self):
            return self._torch_step(closure)
        was_enabled = torch.is_grad_enabled()
        torch.set_grad_enabled(False)
        try:
            for group in self.param_groups:
                params = [param for param in group["params"] if param.grad is not None]
                if params:
                    self._update(kernels, group, params, [param.grad for param in params])
        finally:
            torch.set_grad_enabled(was_enabled)
        return None

    torch_compat.skip_step_wrapper(step)

    def _torch_step(self, closure: Callable[[], float] | None) -> float | None:
        """torch's own step, with the hooks that are registered around it."""
        step = super().step.__func__  # type: ignore[attr-defined]
        return torch_compat.with_step_wrapper(step)(self, closure)

    def _update(
        self, kernels: FusedKernels, group: StateDict, params: list[Tensor], grads: list[Tensor]
    ) -> None:
        raise NotImplementedError


class Adam(Lean, torch.optim.Adam):
    def _update(
        self, kernels: FusedKernels, group: StateDict, params: list[Tensor], grads: list[Tensor]
    ) -> None:
        states = [self.state[param] for param in params]
        if not all(states):
            _start_moments(params, states, group["amsgrad"])
        steps = [state["step"] for state in states]
        # As views of one tensor, all the step counts go up in a single operation.
        counts, views = vars(self).setdefault("_counts", {}).get(id(params[0]), (None, ()))
        if len(views) != len(steps) or not all(map(operator.is_, steps, views)):
            counts = torch.stack(steps)
            steps = list(counts.unbind())
            for state, step in zip(states, steps, strict=True):
                state["step"] = step
            vars(self)["_counts"][id(params[0])] = counts, steps
        counts.add_(1)
        (kernels.adamw if group["decoupled_weight_decay"] else kernels.adam)(
            params,
            grads,
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [state["max_exp_avg_sq"] for state in states] if group["amsgrad"] else [],
            steps,
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=group["amsgrad"],
            maximize=group["maximize"],
        )


def _start_moments(params: list[Tensor], states: list[StateDict], amsgrad: bool) -> None:
    for param, state in zip(params, states, strict=True):
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32, device=param.device)
            for name in ("exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * amsgrad):
                state[name] = torch.zeros_like(param)


class AdamW(Adam, torch.optim.AdamW):
    pass


class SGD(Lean, torch.optim.SGD):
    def _update(
        self, kernels: FusedKernels, group: StateDict, params: list[Tensor], grads: list[Tensor]
    ) -> None:
        settings = {name: group[name] for name in _SGD_SETTINGS}
        if not group["momentum"]:
            kernels.sgd(params, grads, [], is_first_step=False, **settings)
            return
        # The kernel starts all its momentum buffers or none, and a parameter may join in late.
        is_new = ["momentum_buffer" not in self.state[param] for param in params]
        for first in set(is_new):
            chosen = [i for i, new in enumerate(is_new) if new == first]
            for i in chosen if first else ():
                self.state[params[i]]["momentum_buffer"] = torch.empty_like(params[i])
            kernels.sgd(
                [params[i] for i in chosen],
                [grads[i] for i in chosen],
                [self.state[params[i]]["momentum_buffer"] for i in chosen],
                is_first_step=first,
                **settings,
            )


_LEAN: dict[object, Factory] = {torch.optim.Adam: Adam, torch.optim.AdamW: AdamW}
_LEAN[torch.optim.SGD] = SGD


def fastest(
    factory: Factory, model: nn.Module, settings: Mapping[str, object]
) -> tuple[Factory, dict[str, object]]:
    """The fused equivalent of an optimizer and its settings, where there is one."""
    params = [param for param in model.parameters() if param.requires_grad]
    kinds = {(type(param), param.device.type, param.dtype) for param in params}
    plain = {(nn.Parameter, d, t) for d in ("cpu", "cuda") for t in (torch.float, torch.double)}
    if (
        factory in _LEAN
        and len(kinds) == 1
        and kinds <= plain
        and settings.get("fused") is not False
        and not any(settings.get(name) for name in ("foreach", "differentiable", "capturable"))
        and not any(getattr(module, "sparse", False) is True for module in model.modules())
    ):
        return _LEAN[factory] if torch_compat.fused_kernels() else factory, {
            **settings,
            "fused": True,
        }
    return factory, dict(settings)
