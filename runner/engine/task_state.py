"""What a task holds that its own `state_dict` leaves out, so that a resume is exact anyway."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor, nn

from runner.common.devices import map_tensors
from runner.common.types import StateDict
from runner.graph.snapshot import Snapshot
from runner.tasks import Task

_LARGEST_COPY = 2**20


class HeldState(TypedDict):
    parts: dict[str, StateDict]
    """Objects with a state dict, if the task's `state_dict` doesn't call that of `Task`."""
    attributes: StateDict
    """Plain values and tensors that have changed since training began."""
    generators: StateDict
    on_device: list[str]


class HeldByTask:
    """Notes the task's attributes as they are before training, to tell later which have changed."""

    def __init__(self, task: Task, device: torch.device) -> None:
        self._task, self._device = task, device
        self._initial = {name: _summary(value) for name, value in self._plain().items()}

    def _plain(self) -> StateDict:
        return {name: value for name, value in vars(self._task).items() if _is_plain(value)}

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
            "generators": {n: state for n, v in held if (state := _rng_state(v)) is not None},
            "on_device": [name for name, value in changed.items() if not _is_on_host(value)],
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
        for name, saved in state["generators"].items():
            _set_rng_state(getattr(self._task, name, None), saved)


@contextmanager
def keeping_attributes(task: Task) -> Iterator[None]:
    """For a trial batch, which must not change the task's count of batches, say."""
    attributes = dict(vars(task))
    # Not its modules, which may be large, and which don't change in evaluation mode.
    held = [value for value in attributes.values() if not isinstance(value, nn.Module)]
    parts = [part for part in task.stateful_parts().values() if part is not task.val_model]
    held += [getattr(part, "__dict__", None) for part in parts if not isinstance(part, nn.Module)]
    with Snapshot() as snapshot:
        snapshot.keep(*held)
        try:
            yield
        finally:
            vars(task).clear()
            vars(task).update(attributes)


def _is_plain(value: object) -> bool:
    """Whether a checkpoint gives it back as it is. A parameter belongs to its module."""
    if type(value) in (list, tuple) and isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if type(value) is dict:
        return all(map(_is_plain, (*value.keys(), *value.values())))
    if isinstance(value, Tensor):
        is_odd = value.is_nested or value.is_quantized or value.is_meta or value.is_complex()
        is_dense = type(value) is Tensor and value.layout == torch.strided and not is_odd
        return is_dense and not (value.is_leaf and value.requires_grad)
    is_array = isinstance(value, np.ndarray | np.number) and not value.dtype.hasobject
    return is_array or type(value) in (type(None), bool, int, float, str)


def _summary(value: object) -> object:
    """Equal for equal values. A large array is never equal, which only costs saving it."""
    if isinstance(value, Tensor):
        if value.numel() > _LARGEST_COPY:
            return object()
        flat = value.detach().cpu().contiguous().reshape(-1)
        return value.dtype, value.shape, flat.view(torch.uint8).numpy().tobytes()
    if isinstance(value, np.ndarray):
        return (value.shape, value.tobytes()) if value.size <= _LARGEST_COPY else object()
    if isinstance(value, dict):
        return {key: _summary(item) for key, item in value.items()}
    return list(map(_summary, value)) if isinstance(value, list | tuple) else repr(value)


def _is_on_host(value: object) -> bool:
    tensors: list[Tensor] = []
    map_tensors(value, tensors.append)
    return all(tensor.is_cpu for tensor in tensors)


def _alike(one: Tensor, other: Tensor) -> bool:
    return (one.shape, one.dtype, one.device) == (other.shape, other.dtype, other.device)


def _rng_state(value: object) -> object:
    if isinstance(value, torch.Generator | np.random.RandomState):
        return value.get_state()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    return value.getstate() if type(value) is random.Random else None


def _set_rng_state(value: object, state: object) -> None:
    if isinstance(value, torch.Generator | np.random.RandomState):
        value.set_state(state)  # type: ignore[arg-type]
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = state  # type: ignore[assignment]
    elif type(value) is random.Random:
        value.setstate(state)  # type: ignore[arg-type]
