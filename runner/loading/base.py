"""What every loader offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import islice
from multiprocessing.context import BaseContext
from typing import Literal, Self, TypedDict

import torch
from torch.utils.data import default_collate

from runner.common.types import Batch, Sample, StateDict
from runner.distributed.ranks import Ranks
from runner.errors import ConfigError, DataError

Collate = Callable[[list[Sample]], Batch]
MicroBatch = tuple[Batch, int]
"""This process's part of a batch, and its rows. With 0 rows, it is filler that must not count."""


class Batching(TypedDict, total=False):
    """How a Dataset is made into batches, as `Trainer.fit` takes it."""

    batch_size: int
    shuffle: bool
    drop_last: bool
    workers: int
    collate: Collate | None


class PoolOptions(TypedDict, total=False):
    """What a user's DataLoader says of its workers."""

    persistent_workers: bool
    timeout: float
    prefetch_factor: int | None
    multiprocessing_context: BaseContext | None


@dataclass(frozen=True)
class LoadOptions:
    """The config's `loader` section, and what a loader must know of the run."""

    batch_size: int = 32
    shuffle: bool = True
    drop_last: bool = False
    workers: int = 0
    collate: Collate | None = None
    seed: int = 0
    split: str = "train"
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    ranks: Ranks = field(default_factory=Ranks)
    may_change: bool = True
    """Whether other code, such as a hook, may change the data set between epochs."""
    pool: PoolOptions = field(default_factory=PoolOptions)
    shard: Literal["auto", "own", "never"] = "never"

    def __post_init__(self) -> None:
        if type(self.batch_size) is not int or self.batch_size < 1:
            raise ConfigError(f"batch_size must be at least 1, not {self.batch_size!r}.")

    def for_split(self, split: str) -> Self:
        """Held-out data is read whole, and in its own order."""
        if split == "train":
            return self
        return replace(self, split=split, shuffle=False, drop_last=False)


class Loader(ABC):
    batches: int | None
    """Batches in an epoch. For a stream this is an estimate, or None."""
    rows: int | None = None

    def __init__(self, options: LoadOptions) -> None:
        self.options = options

    @abstractmethod
    def micro_batches(self, epoch: int, start: int = 0) -> Iterator[MicroBatch]:
        """The epoch's batches on the device, from batch number `start`."""

    @abstractmethod
    def sample(self) -> MicroBatch:
        """A real batch on the device. It moves no position and no random stream."""

    def steps(
        self, epoch: int, start: int, accumulate: int
    ) -> Iterator[tuple[list[MicroBatch], bool | None]]:
        """The `accumulate` batches of each step, from step number `start` of the epoch.

        With them comes whether the step ends the epoch, or None if the length is known anyway.
        """
        remaining = self.micro_batches(epoch, start * accumulate)
        while batches := list(islice(remaining, accumulate)):
            yield batches, None

    def steps_per_epoch(self, accumulate: int) -> int | None:
        return None if self.batches is None else -(-self.batches // accumulate)

    def keeping_position(self) -> AbstractContextManager[None]:
        """Reading inside doesn't move data that keeps its own position."""
        return nullcontext()

    def state_dict(self) -> StateDict:
        return {}

    def load_state_dict(self, state: StateDict) -> None: ...

    def close(self) -> None:
        """End the worker processes."""


def collated(samples: list[Sample], collate: Collate | None) -> Batch:
    if collate is not None:
        return collate(samples)
    try:
        return default_collate(samples)
    except (RuntimeError, TypeError) as error:
        raise DataError(
            f"The samples of a batch can't be stacked: {str(error).splitlines()[0]}\n"
            "Return tensors of one shape, or set loader.collate to a function that pads them."
        ) from None
