"""What a task holds that its own `state_dict` leaves out, so that a resume is exact anyway."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.common.tensors.attributes import generator_state, is_plain, set_generator_state
from runner.common.tensors.devices import map_tensors
from runner.common.types import StateDict
from runner.graph.snapshot import Snapshot
from runner.tasks import Task
from runner.tasks.base import held_by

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
        parts = self._task.stateful_parts().items()
        held = vars(self._task).items()
        return {
            "parts": {name: part.state_dict() for name, part in parts if name not in saved_by_task},
            "attributes": changed,
            "generators": {n: state for n, v in held if (state := generator_state(v)) is not None},
            "on_device": [name for name, value in changed.items() if not _is_on_host(value)],
            "parameters": {name: each.detach() for name, each in self._parameters().items()},
        }

    def load_state_dict(self, state: HeldState) -> None:
        for name, part in self._task.stateful_parts().items():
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


def task_parameters(task: Task, model: nn.Module) -> dict[str, nn.Parameter]:
    """The task's own, named like `task.loss.scale`.

    Not those of a module in evaluation mode, such as a teacher, nor those that the task updates
    with an optimizer that it holds.
    """
    held = {name: value for name, value in held_by(task).items() if name != "val_model"}
    taken: set[Tensor] = set(model.parameters())
    for optimizer in (part for part in held.values() if isinstance(part, Optimizer)):
        taken.update(weight for group in optimizer.param_groups for weight in group["params"])
    found: dict[nn.Parameter, str] = {}
    for key, part in held.items():
        if isinstance(part, nn.Parameter):
            found.setdefault(part, key)
        for path, module in part.named_modules(prefix=key) if isinstance(part, nn.Module) else ():
            for name, weight in module.named_parameters(path, False) if module.training else ():
                found.setdefault(weight, name)
    return {f"task.{name}": weight for weight, name in found.items() if weight not in taken}


@contextmanager
def keeping_attributes(task: Task) -> Iterator[None]:
    """For a trial batch, which must not change the task's count of batches, say."""
    attributes = dict(vars(task))
    # Of its modules, which may be large, only the buffers.
    held = [value for value in attributes.values() if not isinstance(value, nn.Module)]
    parts = [part for part in task.stateful_parts().values() if part is not task.val_model]
    held += [getattr(part, "__dict__", None) for part in parts if not isinstance(part, nn.Module)]
    layers = (each for part in parts if isinstance(part, nn.Module) for each in part.modules())
    buffers = [(each, *named) for each in layers for named in each.named_buffers(recurse=False)]
    with Snapshot() as snapshot:
        snapshot.keep(*held, *(buffer for _, _, buffer in buffers))
        try:
            yield
        finally:
            vars(task).clear()
            vars(task).update(attributes)
            for layer, name, buffer in buffers:
                if getattr(layer, name) is not buffer:
                    setattr(layer, name, buffer)


def summarise_state(task: Task) -> dict[str, object]:
    """A comparable summary of each attribute that a batch could change."""
    own = vars(task).items()
    found = {name: value for name, value in own if is_plain(value)}
    found |= {name: state for name, value in own if (state := generator_state(value)) is not None}
    for name, part in task.stateful_parts().items():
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
