"""The state of a user's loader, samplers and data set, which decides the coming batches."""

import copy
import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset

from runner.common.tensors import rng
from runner.common.tensors.attributes import (
    generator_state,
    has_state_dict,
    is_plain,
    set_generator_state,
)
from runner.common.types import Data, StateDict

_LARGEST_ATTRIBUTE = 2**20


class Position:
    """An object's `state_dict`, or else its generators and the attributes that have changed.

    Args:
        owners: The objects, in an order that is the same in every run.
        attributes: Whether to look at the attributes of those that have no `state_dict`.
    """

    def __init__(self, owners: Iterable[object], attributes: bool = True) -> None:
        distinct = {id(owner): owner for owner in owners}.values()
        self.owners = [
            owner
            for owner in distinct
            if has_state_dict(owner) or (attributes and hasattr(owner, "__dict__"))
        ]
        self._initial = [_pickled_attributes(owner) for owner in self.owners]

    def get(self) -> list[StateDict]:
        return list(map(_state_of, self.owners, self._initial))

    def set(self, states: list[StateDict]) -> None:
        for owner, initial, state in zip(self.owners, self._initial, states, strict=False):
            if "own" in state:
                with rng.fork_rng(0):
                    owner.load_state_dict(copy.deepcopy(state["own"]))  # type: ignore[attr-defined]
                continue
            for name, now in _pickled_attributes(owner).items():
                if initial.get(name, now) != now:
                    setattr(owner, name, pickle.loads(initial[name]))  # Our own bytes.
            vars(owner).update(copy.deepcopy(state["attributes"]))
            for name, saved in state["generators"].items():
                set_generator_state(getattr(owner, name, None), saved)

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Reading inside doesn't move anything."""
        before = self.get()
        try:
            yield
        finally:
            self.set(before)


def position_of_dataset(dataset: Data) -> Position:
    return Position([unwrapped(dataset)], attributes=False)


def unwrapped(dataset: Data) -> Data:
    """The data set behind any `Subset`s that only pass indices on."""
    while getattr(type(dataset), "__getitem__", None) is Subset.__getitem__ and not has_state_dict(
        dataset
    ):
        dataset = dataset.dataset
    return dataset


def _state_of(owner: object, initial: dict[str, bytes]) -> StateDict:
    if has_state_dict(owner):
        with rng.fork_rng(0):  # A loader may start an iterator to have a state.
            return {"own": copy.deepcopy(owner.state_dict())}  # type: ignore[attr-defined]
    changed = [n for n, now in _pickled_attributes(owner).items() if initial.get(n) != now]
    generators = {name: generator_state(value) for name, value in vars(owner).items()}
    return {
        "attributes": {name: copy.deepcopy(vars(owner)[name]) for name in changed},
        "generators": {name: state for name, state in generators.items() if state is not None},
    }


def _pickled_attributes(owner: object) -> dict[str, bytes]:
    """A sampler may count its epochs, or shuffle a list in place. Data is too large to watch."""
    if has_state_dict(owner) or isinstance(owner, DataLoader | Dataset):
        return {}
    return {
        name: pickle.dumps(value)
        for name, value in vars(owner).items()
        if name not in ("dataset", "data_source") and _size(value) <= _LARGEST_ATTRIBUTE
        if is_plain(value)
    }


def _size(value: object) -> int:
    if isinstance(value, list | tuple | dict):
        parts = value.values() if isinstance(value, dict) else value
        return len(parts) * max(1, _size(next(iter(parts), None)))
    if isinstance(value, Tensor):
        return value.untyped_storage().nbytes() // 4 if is_plain(value) else 0
    return value.size if isinstance(value, np.ndarray) else 1
