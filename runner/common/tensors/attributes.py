"""State that users' objects keep in ordinary attributes, without a `state_dict`."""

import random

import numpy as np
import torch
from torch import Tensor


def has_state_dict(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def is_plain(value: object) -> bool:
    """Whether a checkpoint gives it back as it is. A parameter belongs to its module."""
    if type(value) in (list, tuple) and isinstance(value, list | tuple):
        return all(map(is_plain, value))
    if type(value) is dict:
        return all(map(is_plain, (*value.keys(), *value.values())))
    if isinstance(value, Tensor):
        is_odd = value.is_nested or value.is_quantized or value.is_meta or value.is_complex()
        is_dense = type(value) is Tensor and value.layout == torch.strided and not is_odd
        return is_dense and not (value.is_leaf and value.requires_grad)
    is_array = isinstance(value, np.ndarray | np.number) and not value.dtype.hasobject
    return is_array or type(value) in (type(None), bool, int, float, str)


def generator_state(value: object) -> object:
    """None for anything but a random generator."""
    if isinstance(value, torch.Generator | np.random.RandomState):
        return value.get_state()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    return value.getstate() if type(value) is random.Random else None


def set_generator_state(value: object, state: object) -> None:
    if isinstance(value, torch.Generator | np.random.RandomState):
        value.set_state(state)  # type: ignore[arg-type]
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = state  # type: ignore[assignment]
    elif type(value) is random.Random:
        value.setstate(state)  # type: ignore[arg-type]
