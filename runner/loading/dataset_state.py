"""The state that decides a user's coming batches: of loaders, samplers and random generators."""

import copy
import random
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import MethodType, ModuleType
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Subset

from runner.common.tensors import rng
from runner.common.tensors.containers import held_objects
from runner.common.tensors.held import Keeper
from runner.common.tensors.memory_layout import is_strided
from runner.common.tensors.rebuild import Held
from runner.common.tensors.walk import Kind, Node, Walk, has_state_dict
from runner.common.types import Batch, Data, Sample, StateDict
from runner.tasks.base import restore_old_attributes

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
        self._keepers = [None if has_state_dict(e) else Keeper(_OrderWalk()) for e in self.owners]
        for owner, keeper in zip(self.owners, self._keepers, strict=True):
            if keeper:
                keeper.add({"sampler": owner})
        self._initial = [copy.deepcopy(e.save(whole=True)) if e else None for e in self._keepers]

    def get(self) -> list[StateDict]:
        return list(map(_state_of, self.owners, self._keepers))

    def set(self, states: list[StateDict]) -> None:
        parts = zip(self.owners, self._keepers, self._initial, copy.deepcopy(states), strict=False)
        for owner, keeper, initial, state in parts:
            if "own" in state:
                with rng.fork_rng(0):
                    owner.load_state_dict(state["own"])
            elif keeper and initial:
                keeper.load(initial)
                if "objects" in state:
                    keeper.load(cast(Held, state))
                else:
                    restore_old_attributes(owner, state, torch.device("cpu"))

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


def _state_of(owner: Data, keeper: Keeper | None) -> StateDict:
    if keeper is not None:
        return copy.deepcopy(dict(keeper.save()))
    with rng.fork_rng(0):  # A loader may start an iterator to have a state.
        return {"own": copy.deepcopy(owner.state_dict())}


class _OrderWalk(Walk):
    """Keeps to a sampler's own state, such as its epoch count. Data is too large."""

    compares_tables = False

    def kind_of(self, value: object) -> Kind:
        """A position never rewinds a model, or whatever a function can reach."""
        kind = super().kind_of(value)
        is_outside = kind is Kind.CODE or isinstance(value, nn.Module | MethodType)
        return Kind.SERVICE if is_outside else kind

    def left_out(self, node: Node) -> Container[str]:
        held = node.attributes.items()
        if isinstance(node.value, DataLoader | Dataset):
            return {name for name, value in held if self.kind_of(value) is not Kind.RANDOM}
        return {"dataset", "data_source", *(k for k, v in held if _size(v) > _LARGEST_ATTRIBUTE)}


def _size(value: object) -> int:
    if isinstance(value, list | tuple | dict):
        parts = value.values() if isinstance(value, dict) else value
        return len(parts) * max(1, _size(next(iter(parts), None)))
    if isinstance(value, Tensor):
        return value.untyped_storage().nbytes() // 4 if is_strided(value) else 0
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
