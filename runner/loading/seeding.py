"""Seeding for each sample, but only of the generators that a data set draws from."""

import pickle
import random
from collections.abc import Callable

import numpy as np

from runner.common import rng
from runner.common.types import Batch, Data, Sample

_IDLE = 0x5EED1D1E
_FIRST_DRAWS = {
    "numpy": np.random.RandomState(_IDLE).random(),
    "python": random.Random(_IDLE).random(),
}
_DRAW: dict[str, Callable[[], float]] = {"numpy": np.random.random, "python": random.random}
_SEED_IDLY: dict[str, Callable[[int], None]] = {"numpy": np.random.seed, "python": random.seed}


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
            _SEED_IDLY[name](_IDLE)
        samples = []
        for index in indices:
            for seed in seeders:
                seed(base ^ index)
            samples.append(dataset[index])
        batch = collate(samples)
        if moved := {name for name in self._idle if _DRAW[name]() != _FIRST_DRAWS[name]}:
            self._idle -= moved
            return self.batch(dataset, indices, base, collate)
        return batch

    def _watching(
        self, dataset: Data, indices: list[int], base: int, collate: Callable[[list[Sample]], Batch]
    ) -> Batch:
        idle, samples, batch = set(_FIRST_DRAWS), list[Sample](), None
        for index in indices:
            rng.seed_all(base ^ index)
            before = _states()
            samples.append(dataset[index])
            if len(samples) == len(indices):
                batch = collate(samples)
            idle -= {name for name, state in _states().items() if state != before[name]}
        self._idle = idle
        return batch


def _states() -> dict[str, object]:
    return {"numpy": pickle.dumps(np.random.get_state(legacy=False)), "python": random.getstate()}
