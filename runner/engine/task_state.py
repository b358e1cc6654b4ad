"""What a task holds that its own `state_dict` leaves out, so that a resume is exact anyway."""

from collections.abc import Callable
from typing import NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor, nn

from runner.common.tensors.attributes import generator_state, is_plain, set_generator_state
from runner.common.tensors.devices import map_tensors
from runner.common.types import StateDict
from runner.tasks import Task
from runner.tasks.base import held_by, stateful_parts

_LARGEST_COPY = 2**20


class HeldState(TypedDict):
    parts: dict[str, StateDict]
    """Objects with a state dict, if the task's `state_dict` doesn't call that of `Task`."""
    attributes: StateDict
    """Plain values and tensors that have changed since training began."""
    generators: StateDict
    on_device: list[str]
    parameters: NotRequired[dict[str, Tensor]]
    """Those that are in no module."""


class HeldByTask:
    """Notes the task's attributes as they are before training, to tell later which have changed."""

    def __init__(self, task: Task, device: torch.device) -> None:
        self._task, self._device = task, device
        self._initial = {name: _summary(value) for name, value in self._plain().items()}

    def _plain(self) -> StateDict:
        return {name: value for name, value in vars(self._task).items() if is_plain(value)}

    def _parameters(self) -> dict[str, nn.Parameter]:
        held = held_by(self._task).items()
        return {name: value for name, value in held if isinstance(value, nn.Parameter)}

    def state_dict(self, saved_by_task: StateDict) -> HeldState:
        changed = {
            name: map_tensors(value, Tensor.detach)
            for name, value in self._plain().items()
            if name not in saved_by_task and self._initial.get(name, ...) != _summary(value)
        }
        parts = stateful_parts(self._task).items()
        held = vars(self._task).items()
        return {
            "parts": {name: part.state_dict() for name, part in parts if name not in saved_by_task},
            "attributes": changed,
            "generators": {n: state for n, v in held if (state := generator_state(v)) is not None},
            "on_device": [name for name, value in changed.items() if not _is_on_host(value)],
            "parameters": {name: each.detach() for name, each in self._parameters().items()},
        }

    def load_state_dict(self, state: HeldState) -> None:
        for name, part in stateful_parts(self._task).items():
            if name in state["parts"]:
                part.load_state_dict(state["parts"][name])
        for name, value in state["attributes"].items():
            if name in state["on_device"]:
                value = map_tensors(value, lambda tensor: tensor.to(self._device))
            present = getattr(self._task, name, None)
            if isinstance(present, Tensor) and isinstance(value, Tensor) and _alike(present, value):
                present.detach().copy_(value)  # Something else may refer to this very tensor.
            else:
                setattr(self._task, name, value)
        for name, values in state.get("parameters", {}).items():
            self._parameters()[name].detach().copy_(values)
        for name, saved in state["generators"].items():
            set_generator_state(getattr(self._task, name, None), saved)


def summarise_state(task: Task) -> dict[str, object]:
    """A comparable summary of each attribute that a batch could change."""
    own = vars(task).items()
    found = {name: value for name, value in own if is_plain(value)}
    found |= {name: state for name, value in own if (state := generator_state(value)) is not None}
    for name, part in stateful_parts(task).items():
        state = part.named_buffers() if isinstance(part, nn.Module) else part.state_dict().items()
        found[name] = dict(state)
    ours = {"carried", "held_out_rows", "conventions", "val_model"}
    return {name: _summary(value, tuple) for name, value in found.items() if name not in ours}


def _summary(value: object, too_large: Callable[[], object] = object) -> object:
    """Equal for equal values. By default a large array never is, which only costs saving it."""
    if isinstance(value, Tensor):
        if value.numel() > _LARGEST_COPY or not is_plain(value.detach()):
            return too_large()
        flat = value.detach().cpu().contiguous().reshape(-1)
        return value.dtype, value.shape, flat.view(torch.uint8).numpy().tobytes()
    if isinstance(value, np.ndarray):
        return (value.shape, value.tobytes()) if value.size <= _LARGEST_COPY else too_large()
    if isinstance(value, dict):
        return {key: _summary(item, too_large) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_summary(item, too_large) for item in value]
    return repr(value)


def _is_on_host(value: object) -> bool:
    tensors: list[Tensor] = []
    map_tensors(value, tensors.append)
    return all(tensor.is_cpu for tensor in tensors)


def _alike(one: Tensor, other: Tensor) -> bool:
    return (one.shape, one.dtype, one.device) == (other.shape, other.dtype, other.device)
