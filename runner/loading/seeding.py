"""Seeding for each sample, but only of the generators that a data set draws from."""

from collections.abc import Callable

from runner.common import rng
from runner.common.types import Batch, Data, Sample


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
        before = _states(self._idle)
        samples = []
        for index in indices:
            for seed in seeders:
                seed(base ^ index)
            samples.append(dataset[index])
        batch = collate(samples)
        if moved := _moved(before):
            self._idle -= moved
            return self.batch(dataset, indices, base, collate)
        return batch

    def _watching(
        self, dataset: Data, indices: list[int], base: int, collate: Callable[[list[Sample]], Batch]
    ) -> Batch:
        idle, samples, batch = set(rng.STATE_GETTERS), list[Sample](), None
        for index in indices:
            rng.seed_all(base ^ index)
            before = _states(idle)
            samples.append(dataset[index])
            if len(samples) == len(indices):
                batch = collate(samples)
            idle -= _moved(before)
        self._idle = idle
        return batch


def _states(names: set[str]) -> dict[str, object]:
    return {name: rng.STATE_GETTERS[name]() for name in names}


def _moved(before: dict[str, object]) -> set[str]:
    return {name for name, state in before.items() if rng.STATE_GETTERS[name]() is not state}
