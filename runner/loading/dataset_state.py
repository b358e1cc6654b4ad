"""The state that decides a user's coming batches: of loaders, samplers and random generators."""

import copy
import pickle
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from types import ModuleType

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset

from runner.common.tensors import rng
from runner.common.tensors.attributes import (
    ChangedAttributes,
    generator_state,
    has_state_dict,
    is_plain,
    set_generator_state,
)
from runner.common.types import Batch, Data, Sample, StateDict

_LARGEST_ATTRIBUTE = 2**20
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_SEARCH_DEPTH, _SEARCH_WIDTH = 8, 50
_DRAWS: dict[str, Callable[[], float]] = {"numpy": np.random.random, "python": random.random}


class Position:
    """An object's `state_dict`, or else its generators and the attributes that have changed.

    Args:
        owners: The objects, in an order that is the same in every run.
        attributes: Whether to watch the attributes of owners that have no `state_dict`.
    """

    def __init__(self, owners: Iterable[object], attributes: bool = True) -> None:
        distinct = {id(owner): owner for owner in owners}.values()
        self.owners = [
            owner
            for owner in distinct
            if has_state_dict(owner) or (attributes and hasattr(owner, "__dict__"))
        ]
        self._keepers = [
            None if has_state_dict(owner) else ChangedAttributes(owner, partial(_is_watched, owner))
            for owner in self.owners
        ]
        self._initial = [pickle.dumps(each.watched() if each else {}) for each in self._keepers]

    def get(self) -> list[StateDict]:
        return list(map(_state_of, self.owners, self._keepers))

    def set(self, states: list[StateDict]) -> None:
        parts = zip(self.owners, self._keepers, self._initial, copy.deepcopy(states), strict=False)
        for owner, keeper, pickled, state in parts:
            if "own" in state:
                with rng.fork_rng(0):
                    owner.load_state_dict(state["own"])  # type: ignore[attr-defined]
            elif keeper is not None:
                if changed := keeper.changed():
                    initial = pickle.loads(pickled)  # Our own bytes.
                    vars(owner).update({name: initial[name] for name in changed if name in initial})
                keeper.load_state_dict(state)

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Restores the position on leaving the block."""
        before = self.get()
        try:
            yield
        finally:
            self.set(before)


class SampleSeeding:
    """Gives what `rng.seed_all` before each sample would, at a fraction of the cost.

    NumPy's and Python's generators take longer to seed than a simple sample takes to load. So a
    generator that the first batch didn't use is seeded only once a batch. If a later batch draws
    from it, that batch is loaded again, and from then on each sample seeds it.
    """

    def __init__(self, may_repeat: bool) -> None:
        self._unused: set[str] | None = None if may_repeat else set()

    def batch(
        self, dataset: Data, indices: list[int], base: int, collate: Callable[[list[Sample]], Batch]
    ) -> Batch:
        if self._unused is None:
            return self._first_batch(dataset, indices, base, collate)
        seeders = [seed for name, seed in rng.SEEDERS.items() if name not in self._unused]
        for name in self._unused:
            rng.SEEDERS[name](base)
        samples = []
        for index in indices:
            for seed in seeders:
                seed(base ^ index)
            samples.append(dataset[index])
        batch = collate(samples)
        if moved := _moved(self._unused, base):
            self._unused -= moved
            return self.batch(dataset, indices, base, collate)
        return batch

    def _first_batch(
        self, dataset: Data, indices: list[int], base: int, collate: Callable[[list[Sample]], Batch]
    ) -> Batch:
        unused, samples, batch = set(_DRAWS), list[Sample](), None
        for index in indices:
            rng.seed_all(base ^ index)
            samples.append(dataset[index])
            if len(samples) == len(indices):
                batch = collate(samples)
            unused -= _moved(unused, base ^ index)
        self._unused = unused
        return batch


def position_of_dataset(dataset: Data) -> Position:
    return Position([unwrapped(dataset)], attributes=False)


def unwrapped(dataset: Data) -> Data:
    """The data set behind any `Subset`s that only pass indices on."""
    while getattr(type(dataset), "__getitem__", None) is Subset.__getitem__:
        if has_state_dict(dataset):
            break
        dataset = dataset.dataset
    return dataset


def held_generators(dataset: Data) -> list[object]:
    """The generators that a data set and its transforms hold, unless it has a `state_dict`."""
    found: list[object] = []
    level: list[object] = [] if has_state_dict(unwrapped(dataset)) else [dataset]
    seen = set[int]()
    for _ in range(_SEARCH_DEPTH):
        level = list({id(each): each for each in level if id(each) not in seen}.values())
        seen.update(map(id, level))
        found += [each for each in level if type(each) in _GENERATORS]
        level = [part for each in level for part in islice(_parts(each), _SEARCH_WIDTH)][
            : _SEARCH_WIDTH**2
        ]
    return found


def reseed(generators: Sequence[object], seed: int) -> None:
    """Give each generator a seed of its own, derived from `seed`."""
    for number, generator in enumerate(generators):
        own = rng.derive_seed(seed, number)
        if isinstance(generator, torch.Generator):
            generator.manual_seed(own)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own).state
        elif isinstance(generator, np.random.RandomState | random.Random):
            generator.seed(own % 2**32)


@contextmanager
def fork_with(generators: Sequence[object], seed: int) -> Iterator[None]:
    """`rng.fork_rng`, for these generators besides the global ones."""
    states = list(map(generator_state, generators))
    try:
        with rng.fork_rng(seed):
            reseed(generators, seed)
            yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            set_generator_state(generator, state)


@contextmanager
def reading_repeatably(dataset: Data, seed: int) -> Iterator[None]:
    """Samples read in the block depend only on `seed`, and move no generator or position."""
    with fork_with(held_generators(dataset), seed), position_of_dataset(dataset).kept():
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(0)
        yield


def _state_of(owner: Data, keeper: ChangedAttributes | None) -> StateDict:
    if keeper is not None:
        return copy.deepcopy(keeper.state_dict())
    with rng.fork_rng(0):  # A loader may start an iterator to have a state.
        return {"own": copy.deepcopy(owner.state_dict())}


def _is_watched(owner: object, name: str, value: object) -> bool:
    """A sampler may count its epochs, or shuffle a list in place. Data is too large to watch."""
    is_data = isinstance(owner, DataLoader | Dataset) or name in ("dataset", "data_source")
    return not is_data and _size(value) <= _LARGEST_ATTRIBUTE


def _size(value: object) -> int:
    if isinstance(value, list | tuple | dict):
        parts = value.values() if isinstance(value, dict) else value
        return len(parts) * max(1, _size(next(iter(parts), None)))
    if isinstance(value, Tensor):
        return value.untyped_storage().nbytes() // 4 if is_plain(value) else 0
    return value.size if isinstance(value, np.ndarray) else 1


def _parts(owner: object) -> Iterable[object]:
    if type(owner) in (dict, list, tuple) and isinstance(owner, dict | list | tuple):
        return owner.values() if isinstance(owner, dict) else owner
    if isinstance(owner, type | ModuleType):
        return ()
    return getattr(owner, "__dict__", {}).values()


def _moved(names: Iterable[str], seed: int) -> set[str]:
    """Which of these global generators have drawn since they got `seed`. Draws from them.

    Comparing a draw with the seed's first one is ten times quicker than comparing states.
    """
    moved = set()
    for name in names:
        draw = _DRAWS[name]()
        rng.SEEDERS[name](seed)
        if draw != _DRAWS[name]():
            moved.add(name)
    return moved
