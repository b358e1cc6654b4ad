"""Seeding the generators that a data set draws from: the global ones, and its own."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from types import ModuleType

import numpy as np
import torch

from runner.common.tensors import rng
from runner.common.tensors.attributes import generator_state, has_state_dict, set_generator_state
from runner.common.types import Batch, Data, Sample
from runner.loading.position import unwrapped

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_DEEPEST, _WIDEST = 8, 50
_DRAWS: dict[str, Callable[[], float]] = {"numpy": np.random.random, "python": random.random}


class SampleSeeding:
    """Gives what `rng.seed_all` before each sample would, at a fraction of the cost.

    NumPy's and Python's generators take longer to seed than a simple sample takes to load. So one
    that the first batch didn't use is left idle. If a later batch turns out to have moved it, that
    batch is loaded again, and the generator is seeded from then on.
    """

    def __init__(self, may_repeat: bool) -> None:
        self._idle: set[str] | None = None if may_repeat else set()

    def batch(
        self, dataset: Data, indices: list[int], base: int, collate: Callable[[list[Sample]], Batch]
    ) -> Batch:
        if self._idle is None:
            return self._watching(dataset, indices, base, collate)
        seeders = [seed for name, seed in rng.SEEDERS.items() if name not in self._idle]
        for name in self._idle:
            rng.SEEDERS[name](base)
        samples = []
        for index in indices:
            for seed in seeders:
                seed(base ^ index)
            samples.append(dataset[index])
        batch = collate(samples)
        if moved := _moved(self._idle, base):
            self._idle -= moved
            return self.batch(dataset, indices, base, collate)
        return batch

    def _watching(
        self, dataset: Data, indices: list[int], base: int, collate: Callable[[list[Sample]], Batch]
    ) -> Batch:
        idle, samples, batch = set(_DRAWS), list[Sample](), None
        for index in indices:
            rng.seed_all(base ^ index)
            samples.append(dataset[index])
            if len(samples) == len(indices):
                batch = collate(samples)
            idle -= _moved(idle, base ^ index)
        self._idle = idle
        return batch


def held_generators(dataset: Data) -> list[object]:
    """Those of a data set and its transforms. One with a `state_dict` looks after its own."""
    found: list[object] = []
    level: list[object] = [] if has_state_dict(unwrapped(dataset)) else [dataset]
    seen = set[int]()
    for _ in range(_DEEPEST):
        level = list({id(each): each for each in level if id(each) not in seen}.values())
        seen.update(map(id, level))
        found += [each for each in level if type(each) in _GENERATORS]
        level = [part for each in level for part in islice(_parts(each), _WIDEST)][: _WIDEST**2]
    return found


def _parts(owner: object) -> Iterable[object]:
    if type(owner) in (dict, list, tuple) and isinstance(owner, dict | list | tuple):
        return owner.values() if isinstance(owner, dict) else owner
    if isinstance(owner, type | ModuleType):
        return ()
    return getattr(owner, "__dict__", {}).values()


def reseed(generators: Sequence[object], seed: int) -> None:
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


def _moved(names: Iterable[str], seed: int) -> set[str]:
    """Which of these global generators have drawn since they got `seed`. It disturbs them.

    Comparing a draw with the seed's first one is ten times quicker than comparing states.
    """
    moved = set()
    for name in names:
        draw = _DRAWS[name]()
        rng.SEEDERS[name](seed)
        if draw != _DRAWS[name]():
            moved.add(name)
    return moved
