"""An exponential moving average of the weights."""

import copy

import torch
from torch import Tensor, nn

from runner.common.tensors.torch_compat import lerp_all, versioned
from runner.common.types import StateDict
from runner.errors import ArgumentError

_TOO_NARROW = (torch.float16, torch.bfloat16)
"""In these dtypes, a small fraction of a weight is lost in rounding, and the average stalls."""


class EMA:
    """Averages the weights, from those after the first step. Buffers and extra state are copied.

    Args:
        decay: The share of the average that each step keeps: at least 0, and below 1.
    """

    def __init__(self, decay: float = 0.999) -> None:
        if not 0 <= decay < 1:
            raise ArgumentError(
                f"is a decay, at least 0 and below 1 (say 0.999), not {decay}.", "ema"
            )
        self.decay = decay
        self._module = nn.Module()  # Empty until `start` copies the model.
        self._wide: dict[str, Tensor] = {}
        """The averages of 16-bit weights, in float32."""
        self._started = False
        self._source: nn.Module | None = None
        """The trained model, if it has taken a step since its buffers were copied."""

    @property
    def module(self) -> nn.Module:
        """The averaged model."""
        if (model := self._source) is not None:
            self._source = None
            with torch.no_grad():
                _copy_other_state(model, self._module)
                for name, wide in self._wide.items():
                    self._module.get_parameter(name).copy_(wide)
        return self._module

    @module.setter
    def module(self, module: nn.Module) -> None:
        self._module = module

    def start(self, model: nn.Module) -> None:
        # deepcopy refuses computed tensors, such as the weight that `weight_norm` leaves behind.
        held = (value for module in model.modules() for value in vars(module).values())
        computed = {id(t): t.detach() for t in held if isinstance(t, Tensor) and t.grad_fn}
        # deepcopy also refuses a lazy module's buffers. `start` runs again once they have a shape.
        lazy = filter(nn.parameter.is_lazy, model.buffers())
        computed |= {id(buffer): nn.parameter.UninitializedBuffer() for buffer in lazy}
        sparse = (t for t in (*model.buffers(), *model.parameters()) if t.layout != torch.strided)
        computed |= {id(t): _clone(t) for t in sparse}  # deepcopy refuses most of these.
        self._module, self._wide, self._source = copy.deepcopy(model, computed), {}, None
        for weight in self._module.parameters():
            weight.requires_grad = False

    @torch.no_grad()
    def update(self, model: nn.Module) -> None:
        averages, weights = dict(self._module.named_parameters()), list(model.parameters())
        if [each.shape for each in averages.values()] != [each.shape for each in weights]:
            averages = self._follow_new_shapes(model)
        starts, ends = [], []
        average: Tensor
        weight: Tensor
        for (name, average), weight in zip(averages.items(), weights, strict=True):
            if weight.dtype in _TOO_NARROW and (weight.requires_grad or name in self._wide):
                if name not in self._wide:
                    self._wide[name] = average.float()
                average, weight = self._wide[name], weight.float()
            if not (self._started and (weight.is_floating_point() or weight.is_complex())):
                average.copy_(weight)
            elif weight.layout == torch.strided:
                starts.append(average)
                ends.append(weight)
            else:
                blend = average * self.decay + weight * (1 - self.decay)
                average.copy_(blend.coalesce() if blend.is_sparse else blend)
        if starts:
            lerp_all(starts, ends, 1 - self.decay)
        self._started, self._source = True, model

    def _follow_new_shapes(self, model: nn.Module) -> dict[str, nn.Parameter]:
        """Copy the model again. A weight that is new or resized starts its average afresh."""
        old, wide = dict(self._module.named_parameters()), self._wide
        self.start(model)
        new = dict(self._module.named_parameters())
        for name in (name for name in new if name in old and old[name].shape == new[name].shape):
            new[name].copy_(old[name])
            if name in wide:
                self._wide[name] = wide[name]
        return new

    def state_dict(self) -> StateDict:
        return {"started": self._started, "module": self.module.state_dict(), "wide": self._wide}

    @torch.no_grad()
    def load_state_dict(self, state: StateDict) -> None:
        self._started, self._source = state["started"], None
        self._module.load_state_dict(state["module"])
        self._wide = {
            name: self._module.get_parameter(name).float().copy_(saved)
            for name, saved in state.get("wide", {}).items()
        }


def _clone(tensor: Tensor) -> Tensor:
    clone = tensor.detach().clone()
    return nn.Parameter(clone, requires_grad=False) if isinstance(tensor, nn.Parameter) else clone


def _copy_other_state(source: nn.Module, target: nn.Module) -> None:
    """Copy the buffers and extra state: all but the parameters."""
    buffers = dict(source.named_buffers(remove_duplicate=False))
    copies = dict(target.named_buffers(remove_duplicate=False))
    state = source.state_dict()
    for name, buffer in buffers.items():
        old = copies.get(name)
        is_alike = old is not None and (old.shape, old.dtype) == (buffer.shape, buffer.dtype)
        if old is not None and is_alike and buffer.layout == torch.strided and old.is_contiguous():
            old.copy_(buffer)
        else:
            owner, _, own_name = name.rpartition(".")
            target.get_submodule(owner).register_buffer(own_name, _clone(buffer), name in state)
    weights = dict(source.named_parameters(remove_duplicate=False))
    rest = {key: value for key, value in state.items() if key not in weights and key not in buffers}
    if not weights.keys() <= state.keys():  # The other tensors may be renamed weights.
        rest = {k: v for k, v in rest.items() if "_extra_state" in k or not isinstance(v, Tensor)}
    if rest:
        target.load_state_dict(versioned(target.state_dict() | copy.deepcopy(rest), state))
