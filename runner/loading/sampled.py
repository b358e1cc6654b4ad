"""A DataLoader with its own sampler, of which each process loads only its share of the indices."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice, zip_longest
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from runner.common.tensors import rng
from runner.common.types import Batch, Data, Sample, StateDict
from runner.distributed.ranks import Ranks
from runner.loading.base import LoadOptions, MicroBatch
from runner.loading.ready_made import BatchLoader, counting
from runner.loading.sharing import own_part

_SETTINGS = (
    *("dataset", "num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "generator", "prefetch_factor", "persistent_workers"),
)


def is_plain_loader(data: Data) -> bool:
    """Whether it is a DataLoader that batches, and that `loader_like` can stand in for."""
    batches = isinstance(data, DataLoader) and data.batch_sampler is not None
    return batches and type(data).__iter__ is DataLoader.__iter__


def is_sampled(data: Data) -> bool:
    return is_plain_loader(data) and not isinstance(data.dataset, IterableDataset)


def loader_like(loader: DataLoader[Sample], **changes: Data) -> DataLoader[Sample]:
    """`changes` must say how it batches."""
    return DataLoader(**{name: getattr(loader, name) for name in _SETTINGS} | changes)


class _Indices(Dataset[Sample]):
    """Stands in for a data set, and loads nothing."""

    def __getitems__(self, indices: Sequence[Sample]) -> Sequence[Sample]:
        return indices


def index_batches(loader: DataLoader[Sample], options: LoadOptions, most: int | None) -> list[Data]:
    """What the batch sampler gives in the first epoch. It is left as it was."""
    indices = DataLoader(_Indices(), batch_sampler=loader.batch_sampler, collate_fn=lambda x: x)
    whole = BatchLoader(loader, options)
    with whole.keeping_position(), closing(whole.batches_of(indices, 0)) as batches:
        return list(islice(batches, most))


def can_split_indices(loader: DataLoader[Sample], options: LoadOptions) -> bool:
    """Not if a batch's indices belong together, as when the collate function pairs them."""
    first = next(iter(index_batches(loader, options, 1)), None)
    if type(first) not in (list, tuple, range, Tensor, np.ndarray):
        return False
    with closing(BatchLoader(loader_like(loader, batch_sampler=[first]), options)) as one:
        return one.sample()[1] == len(cast(Sequence[Sample], first))


def without_repeats(
    loader: DataLoader[Sample], options: LoadOptions, ranks: Ranks
) -> DataLoader[Sample]:
    """Held-out data whose sampler is for one process, with each row in just one of them.

    A DistributedSampler repeats rows, or leaves some out, to give all processes as many.
    """
    own = [
        [index.item() if hasattr(index, "item") else index for index in batch]
        for batch in index_batches(loader, options, None)
    ]
    seen: set[str] = set()
    kept: list[list[Sample]] = []
    for batches in zip_longest(*ranks.gather(own), fillvalue=[]):
        for rank, batch in enumerate(batches):
            new = {key: index for index in batch if (key := repr(index)) not in seen}
            seen.update(new)
            if new and rank == ranks.rank:
                kept.append(list(new.values()))
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if getattr(sampler, "drop_last", False) and ranks.is_main:
        left_out = [row for row in range(len(loader.dataset)) if repr(row) not in seen]  # type: ignore[arg-type]
        kept += [left_out] if 0 < len(left_out) < ranks.size else []
    return loader_like(loader, batch_sampler=kept)


class _OwnIndices:
    """A batch sampler that gives this process's share of each of another's batches."""

    def __init__(self, whole: Iterable[Data], ranks: Ranks, loads_here: bool) -> None:
        self.whole, self.ranks, self.loads_here = whole, ranks, loads_here
        self.is_filler = deque[bool]()
        """For each batch that was handed out and has not arrived yet."""

    def __iter__(self) -> Iterator[Data]:
        self.is_filler.clear()
        return map(self._share, self.whole)

    def _share(self, indices: Data) -> Data:
        own, rows = own_part(indices, self.ranks.rank, self.ranks.size, len(indices))
        self.is_filler.append(not rows)
        if self.loads_here:
            _seed_apart(self.ranks.rank, None, 0)
        return own


def _seed_apart(rank: int, then: Callable[[int], None] | None, worker: int) -> None:
    """Samplers must draw alike in all processes, but their rows must not get the same noise."""
    rng.seed_all(rng.derive_seed(torch.initial_seed(), rank))
    if then is not None:
        then(worker)


class SampledLoader(BatchLoader):
    """Every process runs the same sampler, and loads its share of each batch."""

    def __init__(self, source: DataLoader[Sample], options: LoadOptions) -> None:
        super().__init__(source, options)
        ranks, batcher = options.ranks, cast(Iterable[Data], source.batch_sampler)
        self._own = _OwnIndices(batcher, ranks, not source.num_workers)
        start_worker = partial(_seed_apart, ranks.rank, source.worker_init_fn)
        own = loader_like(source, batch_sampler=self._own, worker_init_fn=start_worker)
        self._counting = counting(own)

    def _share(self, given: Batch, number: int) -> MicroBatch:
        batch, rows = self._with_rows(given)
        return batch, 0 if self._own.is_filler.popleft() else rows

    def _skip(self) -> None:
        self._own.is_filler.popleft()

    def sample(self) -> MicroBatch:
        with closing(BatchLoader(self.source, replace(self.options, ranks=Ranks()))) as whole:
            return whole.sample()

    def state_dict(self) -> StateDict:
        """A data set or a collate function with a state has seen other rows in each process."""
        own = super().state_dict()
        return own | {"processes": self.options.ranks.gather(own)}

    def load_state_dict(self, state: StateDict) -> None:
        ranks, processes = self.options.ranks, state.get("processes", ())
        super().load_state_dict(processes[ranks.rank] if len(processes) == ranks.size else state)
