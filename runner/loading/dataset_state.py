"""The state that decides a user's coming batches: of loaders, samplers and random generators."""

import copy
import pickle
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import ModuleType

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset

from runner.common.tensors import rng
from runner.common.tensors.attributes import ChangedAttributes, has_state_dict, is_plain
from runner.common.tensors.containers import held_objects
from runner.common.types import Batch, Data, Sample, StateDict

_LARGEST_ATTRIBUTE = 2**20
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_DRAWS: dict[str, Callable[[], float]] = {"numpy": np.random.random, "python": random.random}


class Position:
    """Each owner's `state_dict`, or else its generators and the attributes that have changed.

    `owners` must come in the same order in every run.
    """

    def __init__(self, owners: Iterable[Data]) -> None:
        distinct = {id(owner): owner for owner in owners}.values()
        self.owners = [one for one in distinct if has_state_dict(one) or hasattr(one, "__dict__")]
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
                    owner.load_state_dict(state["own"])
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

    def __init__(self, dataset: Data, collate: Callable[[list[Sample]], Batch]) -> None:
        self.dataset, self.collate = dataset, collate
        # A data set with a state can't load a batch again.
        self._unused: set[str] | None = set() if position_of_dataset(dataset).owners else None

    def batch(self, indices: list[int], base: int) -> Batch:
        if self._unused is None:
            return self._first_batch(indices, base)
        seeders = [seed for name, seed in rng.SEEDERS.items() if name not in self._unused]
        for name in self._unused:
            rng.SEEDERS[name](base)
        samples = []
        for index in indices:
            for seed in seeders:
                seed(base ^ index)
            samples.append(self.dataset[index])
        batch = self.collate(samples)
        if moved := _moved(self._unused, base):
            self._unused -= moved
            return self.batch(indices, base)
        return batch

    def _first_batch(self, indices: list[int], base: int) -> Batch:
        unused, samples, batch = set(_DRAWS), list[Sample](), None
        for index in indices:
            rng.seed_all(base ^ index)
            samples.append(self.dataset[index])
            if len(samples) == len(indices):
                batch = self.collate(samples)
            unused -= _moved(unused, base ^ index)
        self._unused = unused
        return batch


def position_of_dataset(*datasets: Data) -> Position:
    """The position of the data sets that have a `state_dict`. Others have none."""
    return Position(filter(has_state_dict, map(unwrapped, datasets)))


def unwrapped(dataset: Data) -> Data:
    """The data set behind any `Subset`s that only pass indices on."""
    while getattr(type(dataset), "__getitem__", None) is Subset.__getitem__:
        if has_state_dict(dataset):
            break
        dataset = dataset.dataset
    return dataset


def held_generators(dataset: Data) -> list[object]:
    """The generators that a data set and its transforms hold, unless it has a `state_dict`."""
    if has_state_dict(unwrapped(dataset)):
        return []
    held = held_objects([dataset], _parts, depth=8, width=50)
    return [each for each in held if type(each) in _GENERATORS]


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
def fork_with(
    generators: Sequence[object], seed: int, of_samplers: Sequence[torch.Generator] = ()
) -> Iterator[None]:
    """`rng.fork_rng`, for a data set's generators and its samplers' besides the global ones."""
    saved = [(each, rng.generator_state(each)) for each in (*generators, *of_samplers)]
    try:
        for each in of_samplers:  # Unless reseeded, a sampler repeats epoch 1 after a resume.
            each.manual_seed(rng.derive_seed(seed, each.initial_seed()))
        with rng.fork_rng(seed):
            reseed(generators, seed)
            yield
    finally:
        for generator, state in saved:
            rng.set_generator_state(generator, state)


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
    """Whether to save an attribute, such as a sampler's epoch count. Data is too large."""
    is_data = isinstance(owner, DataLoader | Dataset) or name in ("dataset", "data_source")
    return not is_data and _size(value) <= _LARGEST_ATTRIBUTE


def _size(value: object) -> int:
    if isinstance(value, list | tuple | dict):
        parts = value.values() if isinstance(value, dict) else value
        return len(parts) * max(1, _size(next(iter(parts), None)))
    if isinstance(value, Tensor):
        return value.untyped_storage().nbytes() // 4 if is_plain(value) else 0
    return value.size if isinstance(value, np.ndarray) else 1


def _parts(owner: Data) -> Iterable[object]:
    if type(owner) in (dict, list, tuple):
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
