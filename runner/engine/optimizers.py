"""Building an optimizer that takes the fast path."""

import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


class _Lean(Optimizer):
    """torch's optimizer with its fused kernel, less the layers that serve `torch.compile`.

    Those layers cost a small model a third of its step, and two seconds of imports at the start.
    The arithmetic and the state dict are torch's own.
    """

    add_param_group = inspect.unwrap(Optimizer.add_param_group)
    state_dict = inspect.unwrap(Optimizer.state_dict)
    load_state_dict = inspect.unwrap(Optimizer.load_state_dict)

    def step(self, closure: Any = None) -> Any:
        watched = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        if closure is not None or watched or hasattr(self, "grad_scale"):
            return super().step(closure)
        was_enabled = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)
        try:
            for group in self.param_groups:
                params = [param for param in group["params"] if param.grad is not None]
                if params:
                    self._update(group, params, [param.grad for param in params])
        finally:
            torch._C._set_grad_enabled(was_enabled)
        return None

    step.hooked = True  # type: ignore[attr-defined]  # Or Optimizer wraps it in a profiler scope.

    def _update(self, group: dict[str, Any], params: list[Tensor], grads: list[Tensor]) -> None:
        raise NotImplementedError


class Adam(_Lean, torch.optim.Adam):
    def _update(self, group: dict[str, Any], params: list[Tensor], grads: list[Tensor]) -> None:
        states = [self.state[param] for param in params]
        if not all(states):
            self._init_group(group, [], [], [], [], [], [])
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
        (torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_)(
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


class AdamW(Adam, torch.optim.AdamW):
    pass


class SGD(_Lean, torch.optim.SGD):
    def _update(self, group: dict[str, Any], params: list[Tensor], grads: list[Tensor]) -> None:
        settings = {
            name: group[name]
            for name in ("lr", "weight_decay", "momentum", "dampening", "nesterov", "maximize")
        }
        if not group["momentum"]:
            torch._fused_sgd_(params, grads, [], is_first_step=False, **settings)
            return
        # The kernel starts all its momentum buffers or none, and a parameter may join in late.
        is_new = ["momentum_buffer" not in self.state[param] for param in params]
        for first in set(is_new):
            chosen = [i for i, new in enumerate(is_new) if new == first]
            for i in chosen if first else ():
                self.state[params[i]]["momentum_buffer"] = torch.empty_like(params[i])
            torch._fused_sgd_(
                [params[i] for i in chosen],
                [grads[i] for i in chosen],
                [self.state[params[i]]["momentum_buffer"] for i in chosen],
                is_first_step=first,
                **settings,
            )


def fastest(
    factory: Callable[..., Optimizer], model: torch.nn.Module, settings: dict[str, Any]
) -> tuple[Callable[..., Optimizer], dict[str, Any]]:
    """The fused equivalent of an optimizer and its settings, where there is one."""
    lean = {torch.optim.Adam: Adam, torch.optim.AdamW: AdamW, torch.optim.SGD: SGD}
    params = [param for param in model.parameters() if param.requires_grad]
    kinds = {(type(param), param.device.type, param.dtype) for param in params}
    plain = {
        (torch.nn.Parameter, d, t) for d in ("cpu", "cuda") for t in (torch.float, torch.double)
    }
    if (
        factory in lean
        and len(kinds) == 1
        and kinds <= plain
        and settings.get("fused") is not False
        and not any(settings.get(name) for name in ("foreach", "differentiable", "capturable"))
        and not any(getattr(module, "sparse", False) is True for module in model.modules())
    ):
        return lean[factory], settings | {"fused": True}
    return factory, settings


def load_optimizer_state(optimizer: Optimizer, state: dict[str, Any]) -> None:
    for group, saved in zip(optimizer.param_groups, state["param_groups"], strict=False):
        if "fused" in group:  # It goes with this run's device and strategy, not the checkpoint's.
            saved["fused"] = group["fused"]
    optimizer.load_state_dict(state)
    # Fused kernels walk a parameter and its moments as flat memory, so their layouts must agree.
    for param, moments in optimizer.state.items():
        for name, value in moments.items():
            if hasattr(param, "to_local") and type(value) is Tensor and value.shape == param.shape:
                from torch.distributed.tensor import distribute_tensor

                place = param.device_mesh, param.placements  # type: ignore[attr-defined]
                moments[name] = distribute_tensor(value.contiguous(), *place, src_data_rank=None)
            elif (
                type(value) is Tensor
                and value.shape == param.shape
                and value.layout == torch.strided
                and value.stride() != param.stride()
            ):
                moments[name] = torch.empty_like(param, dtype=value.dtype).copy_(value)
