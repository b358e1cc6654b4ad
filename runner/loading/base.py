"""The `Loader` contract, and the steps that all loaders share: collating, sharing and moving."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from itertools import islice, repeat
from typing import Literal, Self, TypedDict

import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from runner.common.tensors.containers import map_parts, moves_itself, parts_of
from runner.common.tensors.devices import has_streams, pinned, to_device
from runner.common.tensors.memory_layout import is_strided
from runner.common.types import Batch, Data, Sample, StateDict
from runner.distributed.ranks import Ranks
from runner.errors import ConfigError, DataError
from runner.loading.dataset_state import Position

Collate = Callable[[list[Sample]], Batch]
MicroBatch = tuple[Batch, int]
"""This process's part of a batch, and its rows. A part with 0 rows is filler: it must not count."""
Steps = Iterator[tuple[list[MicroBatch], bool | None]]
"""Each step's batches, and whether it ends the epoch, or None if the length tells that."""


class Batching(TypedDict, total=False):
    """How a Dataset is made into batches, as `Trainer.fit` takes it."""

    batch_size: int
    shuffle: bool
    drop_last: bool
    workers: int
    collate: Collate | None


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
    model_device: torch.device | None = None
    """The model's device, if the task moves the batches there from `device`."""
    ranks: Ranks = field(default_factory=Ranks)
    may_change: bool = True
    """Whether other code, such as a hook, may change the data set between epochs."""
    replaces: DataLoader[Sample] | None = None
    """The user's DataLoader that the loader stands in for. Its worker settings are kept."""
    shard: Literal["auto", "own", "never"] = "never"
    per_process: bool = False
    """Whether a DataLoader's batch size is that of each process, and not their total."""
    seeding: Literal["batch", "sample"] = "batch"
    """What the global generators are seeded for, as a map-style data set is read."""
    adds_workers: bool = False
    """Whether workers may take over from this process, where that is faster and changes nothing."""
    trained: dict[str, object] = field(default_factory=dict, compare=False, repr=False)
    """What runs between batches, such as the model and the task. The trainer fills it in."""

    def __post_init__(self) -> None:
        if type(self.batch_size) is not int or self.batch_size < 1:
            raise ConfigError(f"batch_size must be at least 1, not {self.batch_size!r}.")

    @property
    def compute_device(self) -> torch.device:
        return self.model_device or self.device

    @property
    def collate_fn(self) -> Collate:
        return _stacked if self.collate is None else self.collate

    def for_split(self, split: str) -> Self:
        """The options for a split. Held-out data is read whole, and in its own order."""
        if split == "train":
            return self
        # Seeding each sample keeps a score the same at any batch size and number of processes.
        return replace(self, split=split, shuffle=False, drop_last=False, seeding="sample")


class Loader(ABC):
    """Gives this process's batches of one set, from any position of any epoch."""

    batches: int | None
    """Batches in an epoch. For a stream this is an estimate, or None."""
    rows: int | None = None
    is_blank = False
    """Whether the run has no data, so that every batch is None and there are no epochs."""
    is_scaled = False
    """Whether a reader has standardised the inputs."""
    source: Data = None
    """The user's own iterable, if the batches come ready-made from one."""
    limit: int | None = None
    """The most batches that an epoch has."""

    def __init__(self, options: LoadOptions, position: Position | None = None) -> None:
        self.options, self._position = options, position or Position([])

    @abstractmethod
    def micro_batches(self, epoch: int, start: int = 0) -> Iterator[MicroBatch]:
        """The epoch's batches on the device, from batch number `start`."""

    @abstractmethod
    def sample(self) -> MicroBatch:
        """A real batch on the device. Loading it moves no position and no random stream."""

    def steps(self, epoch: int, start: int, accumulate: int) -> Steps:
        """The `accumulate` batches of each step, from step number `start` of the epoch."""
        remaining = self.micro_batches(epoch, start * accumulate)
        while batches := list(islice(remaining, accumulate)):
            yield batches, None

    def steps_per_epoch(self, accumulate: int) -> int | None:
        return None if self.batches is None else -(-self.batches // accumulate)

    def limit_to(self, batches: int) -> None:
        self.limit, self.batches = batches, min(batches, self.batches or batches)

    @property
    def position_owners(self) -> list[Data]:
        """The samplers and data sets whose state this loader saves."""
        return self._position.owners

    def keeping_position(self) -> AbstractContextManager[None]:
        """Restores the position of stateful data on leaving the block."""
        return self._position.kept()

    def state_dict(self) -> StateDict:
        return {}

    def load_state_dict(self, state: StateDict) -> None: ...

    def close(self) -> None:
        """End the worker processes."""


class BlankLoader(Loader):
    """The loader of a run without data. Yields None: endlessly in training, and else once."""

    batches, is_blank = None, True

    def micro_batches(self, epoch: int, start: int = 0) -> Iterator[MicroBatch]:
        return repeat(self.sample()) if self.options.split == "train" else iter([self.sample()])

    def sample(self) -> MicroBatch:
        return None, 1


def _stacked(samples: list[Sample]) -> Batch:
    try:
        return default_collate(samples)
    except (RuntimeError, TypeError) as error:
        fix = "Return tensors of one shape, or set loader.collate to a function that pads them."
        if isinstance(error, TypeError):
            fix = "Convert that to a tensor, in your Dataset or in a loader.collate function."
        raise DataError(
            f"The samples of a batch can't be stacked: {str(error).splitlines()[0]}\n{fix}"
        ) from None


def own_part(batch: Batch, rank: int, size: int, full: int) -> tuple[Batch, int]:
    """A process's share of a batch's indices or samples. An empty share gets filler, as 0 rows.

    Batch norm fails on a single row, so a short batch goes to fewer processes than a `full` one.
    """
    least = 2 if full >= 2 * size else 1
    sharers = max(1, min(size, len(batch) // least))
    if rank >= sharers:
        return batch[:least], 0
    part = batch[rank::sharers]
    return part, len(part)


def own_micro_batch(batch: Batch, rows: int, number: int, ranks: Ranks) -> MicroBatch:
    """A share of a ready-made batch. One that can't be cut by rows goes whole to one process."""
    taken, own = own_part(range(rows), ranks.rank, ranks.size, rows)

    def cut(field: Batch) -> Batch:
        if isinstance(field, Tensor) and field.layout == torch.strided:
            if field.shape[:1] == (rows,):
                return field[taken.start : taken.stop : taken.step].contiguous()
        elif not moves_itself(field) and parts_of(field):
            return map_parts(field, cut)
        raise TypeError

    try:
        return cut(batch), own
    except TypeError:
        return batch, rows if number % ranks.size == ranks.rank else 0


def on_device(batches: Iterator[MicroBatch], options: LoadOptions) -> Iterator[MicroBatch]:
    """The batches, each moved to the device as it is asked for."""
    if (device := options.device).type == "cpu":
        return batches
    if has_streams(device):
        return _copied_in_background(batches, device)
    return ((to_device(batch, device), rows) for batch, rows in batches)


def _copied_in_background(
    batches: Iterator[MicroBatch], device: torch.device
) -> Iterator[MicroBatch]:
    """Copy from pinned memory on a side stream, while the device still works on the last step."""
    cuda = torch.get_device_module(device)
    copying = cuda.Stream(device)

    def send(tensor: Tensor) -> Tensor:
        if not (tensor.is_cpu and is_strided(tensor)):
            return tensor.to(device)
        with cuda.stream(copying):
            sent = tensor.to(device, non_blocking=True)
        sent.record_stream(cuda.current_stream(device))
        return sent

    for batch, rows in batches:
        sent = to_device(pinned(batch), device, send)
        cuda.current_stream(device).wait_stream(copying)
        yield sent, rows
