"""Choosing the loader with which each of several processes reads only its own share.

A few rows tell whether the processes have the same data, or each a part of it already.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from enum import Enum
from functools import partial
from itertools import islice, zip_longest
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from runner.common import findings
from runner.common.tensors import rng
from runner.common.tensors.digests import short_digest
from runner.common.types import Data, Sample
from runner.data.adapters import adapter_for, length_of
from runner.data.none import NoData
from runner.distributed.ranks import Ranks
from runner.errors import DataError, EmptyDataError
from runner.loading.base import Loader, LoadOptions
from runner.loading.choose import is_ordinary, make_loader
from runner.loading.dataset_state import reading_repeatably
from runner.loading.indexed import IndexedLoader, fetches_batches
from runner.loading.ready_made import BatchLoader, SampledLoader, loader_like
from runner.loading.sharded import ShardedLoader
from runner.loading.streamed import StreamLoader

_PROBED_ROWS, _PROBED_BATCHES = 32, 4
_Probe = tuple[int | None, list[str]]
"""A data set's length, and the digests of a few of its rows."""


class _Agreement(Enum):
    """How the processes' data compares. The values are for a message."""

    SAME = "is the same in every process"
    DISJOINT = "differs between the processes"
    OVERLAPPING = "differs between the processes, but has many rows in common"
    UNREPEATABLE = "gives other values each time, so the processes can't compare it"


def loader_for_rank(
    data: Data, options: LoadOptions, *, of_samples: bool = False, shards: int | None = None
) -> Loader:
    """`make_loader`, after comparing the data with the other processes'. All must call this.

    `shards` is how many a stream was cut into when its run began.
    """
    ranks = options.ranks
    is_declared = _is_declared_shard(data, options)
    is_alone = ranks.size == (shards or 1) == 1
    if isinstance(data, Loader | NoData) or is_alone or options.shard == "never":
        return make_loader(_of_all_processes(data, options), options, of_samples=of_samples)

    def make(part: Data, how: LoadOptions) -> Loader | None:
        try:
            return make_loader(part, how, of_samples=of_samples)
        except EmptyDataError:
            return None

    alone = replace(options, ranks=Ranks(), device=torch.device("cpu"))
    probed = make(data, alone)
    agreement = _compare(partial(_probe_rows, data, probed), ranks)
    same_rows = agreement is _Agreement.SAME
    is_sampled = _is_plain_loader(data) and not isinstance(data.dataset, IterableDataset)
    by_index = is_sampled and not is_ordinary(data)
    differs = agreement in (_Agreement.DISJOINT, _Agreement.OVERLAPPING)
    if by_index and is_declared and differs and options.shard != "own":
        raise DataError(
            f"The {options.split} data differs between the processes, and its sampler shards it "
            "again, so rows would be left out. Give each the same data set, or drop the sampler."
        )
    if by_index and same_rows:
        agreement = _compare(partial(_probe_indices, data, alone), ranks)
    if is_declared or _shards_itself(agreement, options):
        if options.split != "train":
            data = _counted_once(data, alone, ranks, by_index and (same_rows or is_declared))
        own_seed = isinstance(probed, IndexedLoader)  # A stream may shuffle first, and shard after.
        own = _shard_options(options, ranks.rank, ranks.size, own_seed)
        return ShardedLoader({ranks.rank: make(data, own)}, ranks.size, options, whole=None)
    data = _of_all_processes(data, options)
    if by_index and not ranks.all_reduce_max(not _can_split_indices(data, alone))[0]:
        return SampledLoader(data, options)
    whole = make_loader(data, options, of_samples=of_samples)
    count = shards or (_shard_count(data, options) if same_rows else 1)
    if count == 1:
        return whole
    made = {number: make(part, own) for number, part, own in _own_shards(data, count, options)}
    return ShardedLoader(made, count, options, whole)


def _of_all_processes(data: Data, options: LoadOptions) -> Data:
    """A loader of the batches that the processes share, in place of one of each's batches."""
    size = options.ranks.size
    if options.per_process and (parts := getattr(data, "combined_loaders", None)):
        return data.with_loaders([_of_all_processes(each, options) for each in parts])
    is_loader = hasattr(data, "batch_size") and not isinstance(data, Dataset)
    if not (options.per_process and size > 1 and is_loader):
        return data
    if type(data) is not DataLoader or data.batch_size is None:
        raise DataError(
            f"The {options.split} loader makes its own batches, so each process gets a share of "
            "one. To accept that, set trainer.batch_per_process=false."
        )
    order = {} if isinstance(data.dataset, IterableDataset) else {"sampler": data.sampler}
    return loader_like(data, batch_size=data.batch_size * size, drop_last=data.drop_last, **order)


def has_own_rows(loader: Loader | None) -> bool:
    """Whether the data came in shards, so that it depends on the number of processes."""
    return isinstance(loader, ShardedLoader) and loader.whole is None


def of_batches(batches: list[Data], rows: int, options: LoadOptions, own: bool) -> Loader:
    """A loader of a list of batches. With `own`, each process has its own list."""
    if not own:
        return BatchLoader(batches, options, rows)
    loader = BatchLoader(batches, replace(options, ranks=Ranks()), rows)
    return ShardedLoader({options.ranks.rank: loader}, options.ranks.size, options, whole=None)


def _is_declared_shard(data: Data, options: LoadOptions) -> bool:
    """Whether the data has a DistributedSampler or the like, or its adapter calls it a shard."""
    ranks, batcher = options.ranks, getattr(data, "batch_sampler", None)
    samplers = (getattr(data, "sampler", None), batcher, getattr(batcher, "sampler", None))
    sampler = next((each for each in samplers if getattr(each, "num_replicas", 1) > 1), None)
    if sampler is None:
        dataset = _dataset_of(data)
        return adapter_for(dataset).is_shard(dataset)
    has = f"The {options.split} data has a {type(sampler).__name__}"
    if ranks.size == 1:
        findings.fail(
            "sampler_drops_rows",
            f"{has} for {sampler.num_replicas} processes, so this one would use only a part of it. "
            f"Leave num_replicas and rank out, or set trainer.devices={sampler.num_replicas}.",
        )
        return False
    if options.shard == "never":
        raise DataError(f"{has}, but with loader.shard=never each process must have all the rows.")
    places = ranks.gather((sampler.num_replicas, getattr(sampler, "rank", ranks.rank)))
    if sorted(places) != [(ranks.size, rank) for rank in range(ranks.size)]:
        raise DataError(
            f"{has} whose num_replicas and rank don't fit the {ranks.size} processes: they are "
            f"{', '.join(map(str, places[:4]))}. Leave both arguments out."
        )
    return True


def _shards_itself(agreement: _Agreement, options: LoadOptions) -> bool:
    """Whether each process has other rows. Only the user knows why they differ."""
    if agreement is _Agreement.SAME or options.shard == "own":
        return agreement is not _Agreement.SAME
    findings.fail(
        "data_differs_by_process",
        f"The {options.split} data {agreement.value}. If it shards itself by rank, set "
        "loader.shard=own. If not, give each machine the same files, and seed any generator that "
        "makes or shuffles the data.",
    )
    return agreement is _Agreement.DISJOINT


def _counted_once(data: Data, options: LoadOptions, ranks: Ranks, same_indices: bool) -> Data:
    """Held-out data in which each row is scored by exactly one process."""
    if same_indices:
        return _without_repeats(data, options, ranks)
    sampler = getattr(data, "sampler", None)
    if hasattr(sampler, "num_replicas") and (length_of(_dataset_of(data)) or 0) % ranks.size:
        findings.fail(
            "sampler_drops_rows",
            f"The {options.split} data's {type(sampler).__name__} repeats or drops up to "
            f"{ranks.size - 1} rows, which would change its scores. Leave the sampler out, or use "
            "a plain DataLoader that batches.",
        )
    return data


def _shard_options(options: LoadOptions, number: int, count: int, own_seed: bool) -> LoadOptions:
    seed = rng.derive_seed(options.seed, "shard", number) if own_seed else options.seed
    rows = _shard_batch_size(options.batch_size, number, count)
    return replace(options, batch_size=rows, seed=seed, ranks=Ranks())


def _shard_batch_size(batch_size: int, number: int, count: int) -> int:
    return max(1, len(range(number, batch_size, count)))


def _dataset_of(data: Data) -> Data:
    return data.dataset if isinstance(data, DataLoader) else data


def _shard_count(data: Data, options: LoadOptions) -> int:
    """The most shards that the stream allows, such that the processes divide evenly among them."""
    stream, size = _dataset_of(data), options.ranks.size
    if stream is not data and not _is_plain_loader(data):
        return 1
    most = adapter_for(stream).max_shards(stream, size, same_rows=options.split != "train")
    batch_size = options.batch_size if stream is data else data.batch_size
    return max(count for count in range(1, min(most, batch_size) + 1) if not size % count)


def _own_shards(
    data: Data, count: int, options: LoadOptions
) -> Iterator[tuple[int, Data, LoadOptions]]:
    """This process's shards. It reads several, or shares one, if the counts differ."""
    rank, size, stream = options.ranks.rank, options.ranks.size, _dataset_of(data)
    adapter = adapter_for(stream)
    for number in range(rank, count, size) if size <= count else [rank % count]:
        part = adapter.shard(stream, count, number)
        if stream is not data:
            rows = _shard_batch_size(data.batch_size, number, count)
            part = loader_like(data, dataset=part, batch_size=rows, drop_last=data.drop_last)
        own = _shard_options(options, number, count, adapter.shards_before_shuffling)
        if size > count:
            own.ranks.rank, own.ranks.size = rank // count, len(range(number, size, count))
        yield number, part, own


def _is_plain_loader(data: Data) -> bool:
    """Whether `data` is a DataLoader that batches, and that `loader_like` can stand in for."""
    batches = isinstance(data, DataLoader) and data.batch_sampler is not None
    return batches and type(data).__iter__ is DataLoader.__iter__


class _Indices(Dataset[Sample]):
    """Stands in for a data set, and loads nothing."""

    def __getitems__(self, indices: Sequence[Sample]) -> Sequence[Sample]:
        return indices


def _index_batches(loader: DataLoader[Sample], how: LoadOptions, most: int | None) -> list[Data]:
    """What the batch sampler gives in the first epoch. The sampler's state is restored."""
    indices = DataLoader(_Indices(), batch_sampler=loader.batch_sampler, collate_fn=lambda x: x)
    whole = BatchLoader(loader, how)
    with whole.keeping_position(), closing(whole.batches_of(indices, 0)) as batches:
        return list(islice(batches, most))


def _can_split_indices(loader: DataLoader[Sample], options: LoadOptions) -> bool:
    """Whether processes can share a batch's indices. A collate function may pair them up."""
    first = next(iter(_index_batches(loader, options, 1)), None)
    if type(first) not in (list, tuple, range, Tensor, np.ndarray):
        return False
    with closing(BatchLoader(loader_like(loader, batch_sampler=[first]), options)) as one:
        return one.sample()[1] == len(cast(Sequence[Sample], first))


def _without_repeats(loader: DataLoader[Sample], options: LoadOptions, ranks: Ranks) -> Data:
    """Held-out data whose sampler is for one process, with each row in just one of them.

    A DistributedSampler repeats rows, or leaves some out, to give all processes as many.
    """
    own = [
        [index.item() if hasattr(index, "item") else index for index in batch]
        for batch in _index_batches(loader, options, None)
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
        if 0 < len(left_out) < ranks.size:
            kept.append(left_out)
    return loader_like(loader, batch_sampler=kept)


def _probe_indices(data: DataLoader[Sample], options: LoadOptions) -> _Probe:
    batches = _index_batches(data, options, _PROBED_BATCHES)
    return length_of(data), _digests([index for each in batches for index in each])


def _compare(probe: Callable[[], _Probe], ranks: Ranks) -> _Agreement:
    everyone = ranks.gather(probe())
    if all(each == everyone[0] for each in everyone):
        return _Agreement.SAME
    if ranks.all_reduce_max(probe() != everyone[ranks.rank])[0]:
        return _Agreement.UNREPEATABLE
    rows, *other_ranks = (set(digests) for _, digests in everyone)
    overlap = any(2 * len(rows & each) > len(rows) for each in other_ranks)
    return _Agreement.OVERLAPPING if overlap else _Agreement.DISJOINT


def _probe_rows(data: Data, loader: Loader | None) -> _Probe:
    """Probe `data` through `loader`, a single-process one, which is None for empty data."""
    if loader is None:
        return 0, []
    if isinstance(loader, IndexedLoader):
        dataset, rows = loader.dataset, _spaced_rows(len(loader.dataset))
        with reading_repeatably(dataset, seed=0):
            if fetches_batches(dataset):
                return len(dataset), _digests(dataset.__getitems__(rows))
            return len(dataset), _digests([dataset[row] for row in rows])
    # Read in the workers, as a stream may ask for its rank only there.
    if isinstance(loader, StreamLoader):
        how = replace(loader.options, batch_size=_PROBED_ROWS, drop_last=False, collate=_digests)
        batches = _first_batches(StreamLoader(loader.dataset, how), 1)
        return loader.rows, [digest for batch in batches for digest in batch]
    if not _is_plain_loader(data):
        return loader.batches, _digests(_first_batches(loader, _PROBED_BATCHES))
    source, length = loader.source, length_of(loader.source.dataset)
    if isinstance(source.dataset, IterableDataset):
        digesting = loader_like(source, batch_size=_PROBED_ROWS, collate_fn=_digests)
    else:
        digesting = loader_like(source, batch_sampler=[_spaced_rows(length)], collate_fn=_digests)
    with suppress(Exception):  # The indices may not be numbers. Training reports other errors.
        batches = _first_batches(BatchLoader(digesting, loader.options), 1)
        return length, [digest for batch in batches for digest in batch]
    return length, []


def _spaced_rows(length: int | None) -> list[int]:
    return sorted({row * (length or 0) // _PROBED_ROWS for row in range(_PROBED_ROWS)})


def _first_batches(loader: Loader, count: int) -> list[Sample]:
    with suppress(EmptyDataError), loader.keeping_position(), closing(loader):
        return [batch for batch, _ in islice(loader.micro_batches(0), count)]
    return []


def _digests(samples: list[Sample]) -> list[str]:
    parts = samples if type(samples) is list else [samples]  # A batch may be collated.
    return [short_digest(each, objects=True) for each in parts]
