"""Adam, AdamW and SGD on torch's fused kernels, without the layers that serve `torch.compile`.

Those layers cost a small model a third of its step, and two seconds of imports at the start.
The arithmetic and the state dicts are torch's own. The one way in is `fastest`, which swaps one of
torch's classes for its lean twin where that is safe.

A fused kernel walks a parameter, its gradient and its moments as flat memory, and gives a wrong
result if their layouts differ. So each step checks that they don't.
"""

import inspect
import operator
from collections.abc import Callable, Mapping
from typing import ClassVar, TypedDict

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from runner.common.tensors import torch_compat
from runner.common.tensors.memory_layout import is_dense, laid_out_like, overlap
from runner.common.types import StateDict

Factory = Callable[..., Optimizer]
Tensors = list[Tensor]
_SGD_SETTINGS = ("lr", "weight_decay", "momentum", "dampening", "nesterov", "maximize")
_ADAM_SETTINGS = ("lr", "weight_decay", "eps", "amsgrad", "maximize")
_FUSED_DTYPES = (torch.float32, torch.float64)


class Scaling(TypedDict, total=False):
    """What a `GradScaler` leaves on a fused optimizer, which unscales, or skips, by itself."""

    grad_scale: Tensor | None
    found_inf: Tensor


class Unwrapped(Optimizer):
    """An optimizer without the wrappers that import torch._dynamo, which takes over a second."""

    add_param_group = inspect.unwrap(Optimizer.add_param_group)
    state_dict = inspect.unwrap(Optimizer.state_dict)
    load_state_dict = inspect.unwrap(Optimizer.load_state_dict)


class Lean(Unwrapped):
    """Steps each group with a fused kernel, or with torch's functional form where none fits."""

    moments: ClassVar[tuple[str, ...]]
    """The names of the state tensors that are shaped like their parameter."""
    skips_closure = True
    """Tells the trainer that a closure would only repeat the passes that it has made."""

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        kernels = torch_compat.fused_kernels()
        if (not kernels or kernels.has_step_hooks(self)) and type(self).step is Lean.step:
            return Optimizer.profile_hook_step(Lean._step)(self, closure)  # With its hooks.
        return self._step(closure)

    torch_compat.skip_step_wrapper(step)

    def _step(self, closure: Callable[[], float] | None) -> float | None:
        loss = None if closure is None else torch.enable_grad()(closure)()
        scaling: Scaling = {}
        if (found_inf := vars(self).get("found_inf")) is not None:
            scaling = {"grad_scale": vars(self).get("grad_scale"), "found_inf": found_inf}
        was_enabled = torch.is_grad_enabled()
        torch.set_grad_enabled(False)
        try:
            for group in self.param_groups:
                if params := [param for param in group["params"] if param.grad is not None]:
                    self._step_group(group, params, scaling)
        finally:
            torch.set_grad_enabled(was_enabled)
        return loss

    def _step_group(self, group: StateDict, params: Tensors, scaling: Scaling) -> None:
        grads: Tensors = [param.grad for param in params]  # type: ignore[misc]
        if scaling and params[0].is_mps:  # Its kernels may ignore the loss scale, or refuse it.
            if not _unscale(grads, scaling):
                return
            scaling = {}
        strides = list(map(Tensor.stride, params + grads))
        fitted = vars(self).setdefault("_fitted", {})  # The strides at each group's last check.
        if not (group["fused"] and fitted.get(id(params[0])) == strides):
            if not (group["fused"] and _can_fuse(params, grads)):
                fitted.clear()
                if _unscale(grads, scaling):
                    self._update(group, params, grads, {}, fused=False)
                return
            for param in params:
                state = self.state.get(param, {})
                for name in (name for name in self.moments if state.get(name) is not None):
                    state[name] = laid_out_like(state[name], param)
            grads = list(map(laid_out_like, grads, params))
            fitted[id(params[0])] = strides[: len(params)] * 2
        self._update(group, params, grads, scaling, fused=True)
        torch.autograd.graph.increment_version(params)  # The kernels don't tell autograd.

    def __setstate__(self, state: StateDict) -> None:
        super().__setstate__(state)
        vars(self).pop("_fitted", None)  # Loaded moments may have any layout.

    def _update(
        self, group: StateDict, params: Tensors, grads: Tensors, scaling: Scaling, fused: bool
    ) -> None:
        raise NotImplementedError


def _unscale(grads: Tensors, scaling: Scaling) -> bool:
    """Undo the loss scale, if any. Returns False if the gradients overflowed."""
    if scaling and scaling["found_inf"].item():
        return False
    if (scale := scaling.get("grad_scale")) is not None:
        for grad in grads:
            grad.div_(scale)
    return True


def _can_fuse(params: Tensors, grads: Tensors) -> bool:
    kinds = {(tensor.device, tensor.dtype, tensor.layout) for tensor in params + grads}
    return len(kinds) == 1 and params[0].dtype in _FUSED_DTYPES and all(map(is_dense, params))


class Adam(Lean, torch.optim.Adam):
    moments = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")

    def _update(
        self, group: StateDict, params: Tensors, grads: Tensors, scaling: Scaling, fused: bool
    ) -> None:
        if not fused and any(grad.is_sparse for grad in grads):
            raise RuntimeError("Adam doesn't take sparse gradients. Use SparseAdam, or SGD.")
        states = self.ensure_states(params, self.moments[: 2 + group["amsgrad"]])
        moments = (
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [state["max_exp_avg_sq"] for state in states] if group["amsgrad"] else [],
        )
        counts, steps = self.step_counts(params[0], states, on_host=not fused)
        settings: StateDict = {name: group[name] for name in _ADAM_SETTINGS} | dict(scaling)
        settings["beta1"], settings["beta2"] = map(float, group["betas"])
        decoupled = group["decoupled_weight_decay"]
        if fused and (kernels := torch_compat.fused_kernels()):
            counts.add_(1)
            kernel = kernels.adamw if decoupled else kernels.adam
            kernel(params, grads, *moments, steps, **settings)
            if scaling:
                counts.sub_(scaling["found_inf"])
        else:
            # With `fused=None`, torch chooses its foreach kernels on a GPU.
            settings |= {"fused": fused or None, "decoupled_weight_decay": decoupled}
            settings["has_complex"] = any(map(torch.is_complex, params))
            adam(params, grads, *moments, steps, **settings)

    def ensure_states(self, params: Tensors, moments: tuple[str, ...]) -> list[StateDict]:
        """The parameters' states, with zeros for those that have had no step yet."""
        states = [self.state[param] for param in params]
        if all(states):
            return states
        for param, state in zip(params, states, strict=True):
            if not state:
                state["step"] = torch.zeros((), dtype=torch.float32, device=param.device)
                state.update({name: torch.zeros_like(param) for name in moments})
        return states

    def step_counts(
        self, first: Tensor, states: list[StateDict], on_host: bool = False
    ) -> tuple[Tensor, Tensors]:
        """One tensor of all the step counts, to raise them at once, and each one's view of it.

        An unfused update needs them `on_host`, or reading each would wait for the device.
        """
        steps, key = [state["step"] for state in states], (id(first), on_host)
        counts, views = vars(self).setdefault("_counts", {}).get(key, (None, ()))
        if len(views) != len(steps) or not all(map(operator.is_, steps, views)):
            counts = torch.stack([step.to("cpu" if on_host else first.device) for step in steps])
            steps = list(counts.unbind())
            for state, step in zip(states, steps, strict=True):
                state["step"] = step
            vars(self)["_counts"][key] = counts, steps
        return counts, steps


class AdamW(Adam, torch.optim.AdamW):
    pass


class SGD(Lean, torch.optim.SGD):
    moments = ("momentum_buffer",)

    def _update(
        self, group: StateDict, params: Tensors, grads: Tensors, scaling: Scaling, fused: bool
    ) -> None:
        settings: StateDict = {name: group[name] for name in _SGD_SETTINGS} | dict(scaling)
        kernels = torch_compat.fused_kernels() if fused else None
        if kernels and not group["momentum"]:
            kernels.sgd(params, grads, [], is_first_step=False, **settings)
            return
        buffers = [self.state.get(param, {}).get("momentum_buffer") for param in params]
        is_new = [buffer is None for buffer in buffers]
        if scaling and group["momentum"] and any(is_new) and scaling["found_inf"].item():
            return  # The kernel would skip the update, and leave new buffers uninitialised.
        # The kernel starts all its momentum buffers or none, and a parameter may join in late.
        for first in set(is_new):
            chosen = [i for i, new in enumerate(is_new) if new == first]
            some, their_grads = [params[i] for i in chosen], [grads[i] for i in chosen]
            momenta = [buffers[i] for i in chosen]
            if kernels:
                momenta = list(map(torch.empty_like, some)) if first else momenta
                kernels.sgd(some, their_grads, momenta, is_first_step=first, **settings)
            else:
                sgd(some, their_grads, momenta, fused=fused, foreach=False, **settings)
            for param, momentum in zip(some, momenta, strict=True):
                if first and momentum is not None:
                    self.state[param]["momentum_buffer"] = momentum


_LEAN: dict[object, Factory] = {
    torch.optim.Adam: Adam,
    torch.optim.AdamW: AdamW,
    torch.optim.SGD: SGD,
}


def fastest(
    factory: Factory, model: nn.Module, settings: Mapping[str, object]
) -> tuple[Factory, dict[str, object]]:
    """The fused equivalent of an optimizer and its settings, where there is one."""
    params = [param for param in model.parameters() if param.requires_grad]
    kinds = {(type(param), param.device.type, param.dtype, param.layout) for param in params}
    devices = {param.device.type for param in params} - {"meta"}  # Every real one has the kernels.
    plain = {(nn.Parameter, d, t, torch.strided) for d in devices for t in _FUSED_DTYPES}
    if not (
        factory in _LEAN
        and len(kinds) == 1
        and kinds <= plain
        and settings.get("fused") is not False
        and not any(settings.get(name) for name in ("foreach", "differentiable", "capturable"))
        and not any(getattr(module, "sparse", False) is True for module in model.modules())
    ):
        return factory, dict(settings)
    if overlap(params) or not all(map(is_dense, params)):
        return factory, {name: value for name, value in settings.items() if name != "fused"}
    return _LEAN[factory], {**settings, "fused": True}
