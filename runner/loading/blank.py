"""The loader of a run without data."""

from collections.abc import Iterator
from itertools import repeat

from runner.loading.base import Loader, MicroBatch


class BlankLoader(Loader):
    """Gives None: without end for training, and once for an evaluation."""

    batches = None

    def micro_batches(self, epoch: int, start: int = 0) -> Iterator[MicroBatch]:
        return repeat(self.sample()) if self.options.split == "train" else iter([self.sample()])

    def sample(self) -> MicroBatch:
        return None, 1
