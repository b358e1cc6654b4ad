"""State that users' objects keep in ordinary attributes, without a `state_dict`."""

from collections.abc import Callable, Container

import numpy as np
import torch
from torch import Tensor

from runner.common.tensors.memory_layout import is_strided
from runner.common.tensors.rng import generator_state, set_generator_state
from runner.common.types import StateDict

_SCALARS = frozenset((type(None), bool, int, float, str))
_LARGEST_SUMMARY = 2**20


class ChangedAttributes:
    """Saves an object's random generators, and the plain attributes that change from now on.

    Args:
        owner: A task, a module, a sampler, or any other object with a `__dict__`.
        is_watched: Whether to look at the attribute with this name and value.
        replaced: Attributes that count as changed already.
    """

    def __init__(
        self,
        owner: object,
        is_watched: Callable[[str, object], bool] = lambda name, value: True,
        replaced: Container[str] = (),
    ) -> None:
        self.owner, self._is_watched = owner, is_watched
        watched = self.watched().items()
        self._initial = {name: summary(value) for name, value in watched if name not in replaced}

    def watched(self) -> StateDict:
        own, is_watched = vars(self.owner).items(), self._is_watched
        return {name: value for name, value in own if is_watched(name, value) and is_plain(value)}

    def changed(self) -> StateDict:
        watched = self.watched().items()
        return {name: value for name, value in watched if self._initial.get(name) != summary(value)}

    def state_dict(self) -> StateDict:
        """The changed attributes and the generators' states. The values are not copied."""
        return {"attributes": self.changed(), "generators": generator_states(self.owner)}

    def load_state_dict(self, state: StateDict) -> None:
        vars(self.owner).update(state["attributes"])
        for name, saved in state["generators"].items():
            set_generator_state(getattr(self.owner, name, None), saved)


def summary(value: object, too_large: Callable[[], object] = object) -> object:
    """A key that is equal for equal values. By default, a large array's equals no other."""
    if isinstance(value, Tensor):
        if value.numel() > _LARGEST_SUMMARY or not is_plain(value.detach()):
            return too_large()
        flat = value.detach().cpu().contiguous().reshape(-1)
        return value.dtype, value.shape, flat.view(torch.uint8).numpy().tobytes()
    if isinstance(value, np.ndarray):
        return (value.shape, value.tobytes()) if value.size <= _LARGEST_SUMMARY else too_large()
    if isinstance(value, dict):
        return [(key, summary(item, too_large)) for key, item in value.items()]
    if isinstance(value, list | tuple) and not _SCALARS.issuperset(map(type, value)):
        return [summary(item, too_large) for item in value]
    return repr(value)


def has_state_dict(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def is_plain(value: object) -> bool:
    """Whether a checkpoint can store the value as it is. A parameter belongs to its module."""
    if type(value) in (list, tuple) and isinstance(value, list | tuple):
        return all(map(is_plain, value))
    if type(value) is dict:
        return all(map(is_plain, (*value.keys(), *value.values())))
    if isinstance(value, Tensor):
        is_real = type(value) is Tensor and not (value.is_quantized or value.is_complex())
        return is_real and is_strided(value) and not (value.is_leaf and value.requires_grad)
    is_array = isinstance(value, np.ndarray | np.number) and not value.dtype.hasobject
    return is_array or type(value) in _SCALARS


def generator_states(owner: object) -> StateDict:
    states = {name: generator_state(value) for name, value in vars(owner).items()}
    return {name: state for name, state in states.items() if state is not None}
