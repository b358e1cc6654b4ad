"""What every loader offers."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from runner.common.processes import signals_held, start_loader_worker
from runner.distributed.ranks import Ranks
from runner.errors import ConfigError, DataError

MicroBatch = tuple[Any, int]
"""This process's part of a batch, and its rows. With 0 rows, it is filler that must not count."""


@dataclass(frozen=True)
class LoadOptions:
    batch_size: int = 32
    shuffle: bool = True
    drop_last: bool = False
    workers: int = 0
    collate: Callable[[list[Any]], Any] | None = None
    seed: int = 0
    split: str = "train"
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    ranks: Ranks = field(default_factory=Ranks)

    def __post_init__(self) -> None:
        if type(self.batch_size) is not int or self.batch_size < 1:
            raise ConfigError(f"batch_size must be at least 1, not {self.batch_size!r}.")


class Loader(ABC):
    batches: int | None
    """Batches in an epoch. For a stream this is an estimate, or None."""
    rows: int | None = None

    def __init__(self, options: LoadOptions) -> None:
        self.options = options

    @abstractmethod
    def pieces(self, epoch: int, start: int = 0) -> Iterator[MicroBatch]:
        """The epoch's batches on the device, from batch number `start`."""

    @abstractmethod
    def sample(self) -> MicroBatch:
        """A real batch on the device. It moves no position and no random stream."""

    def groups(
        self, epoch: int, start: int, size: int
    ) -> Iterator[tuple[list[MicroBatch], bool | None]]:
        """The batches of each step from step `start`; a stream also tells if it is the last."""
        pieces = self.pieces(epoch, start * size)
        while group := list(islice(pieces, size)):
            yield group, None

    def steps_per_epoch(self, accumulate: int) -> int | None:
        return None if self.batches is None else -(-self.batches // accumulate)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def close(self) -> None:
        """End the worker processes."""


def own_part(batch: Any, rank: int, size: int, full: int) -> tuple[Any, int]:
    """A process's share of a batch's indices or samples. Filler stands in for an empty share.

    Batch norm fails on a single row, so a short batch goes to fewer processes than a `full` one.
    """
    least = 2 if full >= 2 * size else 1
    sharers = max(1, min(size, len(batch) // least))
    if rank >= sharers:
        return batch[:least], 0
    part = batch[rank::sharers]
    return part, len(part)


def own_piece(batch: Any, rows: int, number: int, ranks: Ranks) -> MicroBatch:
    """A share of a ready-made batch. One that can't be cut by rows goes whole to one process."""
    taken, own = own_part(range(rows), ranks.rank, ranks.size, rows)

    def cut(field: Any) -> Any:
        if isinstance(field, Tensor) and field.layout == torch.strided:
            if field.shape[:1] == (rows,):
                return field[taken.start : taken.stop : taken.step].contiguous()
        elif isinstance(field, dict):
            return {key: cut(value) for key, value in field.items()}
        elif isinstance(field, list | tuple) and field:
            values = [cut(value) for value in field]
            return type(field)(*values) if hasattr(field, "_fields") else type(field)(values)
        raise TypeError

    try:
        return cut(batch), own
    except TypeError:
        return batch, rows if number % ranks.size == ranks.rank else 0


def collated(samples: list[Any], collate: Callable[[list[Any]], Any] | None) -> Any:
    if collate is not None:
        return collate(samples)
    try:
        return default_collate(samples)
    except (RuntimeError, TypeError) as error:
        raise DataError(
            f"The samples of a batch can't be stacked: {str(error).splitlines()[0]}\n"
            "Return tensors of one shape, or set loader.collate to a function that pads them."
        ) from None


def worker_pool(dataset: Any, options: LoadOptions, **settings: Any) -> DataLoader[Any]:
    """Workers for a data set whose items are whole batches."""
    return DataLoader(
        dataset,
        batch_size=None,
        collate_fn=_as_is,
        num_workers=options.workers,
        pin_memory=options.device.type == "cuda",
        worker_init_fn=partial(start_loader_worker, os.getpid()),
        generator=torch.Generator(),  # Without its own, it draws from the training stream.
        **settings,
    )


def begin(pool: DataLoader[Any]) -> Iterator[Any]:
    with signals_held():
        return iter(pool)


def shut_down(iterator: Any) -> None:
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()


def _as_is(item: Any) -> Any:
    return item
