"""Telling from a few rows whether the processes have the same data, or each a part of it."""

import hashlib
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from enum import Enum, auto
from itertools import islice
from typing import NamedTuple, cast

from torch.utils.data import DataLoader, IterableDataset

from runner.common.tensors.digests import add_to
from runner.common.types import Data, Sample
from runner.data.adapters import length_of
from runner.distributed.ranks import Ranks
from runner.errors import EmptyDataError
from runner.loading.base import Loader, LoadOptions
from runner.loading.indexed import IndexedLoader, fetches_batches
from runner.loading.position import position_of_dataset
from runner.loading.ready_made import BatchLoader
from runner.loading.sampled import index_batches, is_plain_loader, loader_like
from runner.loading.seeding import fork_with, held_generators
from runner.loading.streamed import StreamLoader

_ROWS, _BATCHES = 32, 4


class Likeness(Enum):
    SAME = auto()
    DISJOINT = auto()
    OVERLAPPING = auto()
    """Mostly the same rows, but not all, or in another order."""
    UNREPEATABLE = auto()
    """It differs even from one reading to the next, which hides any other difference."""


class _Glimpse(NamedTuple):
    length: int | None
    digests: list[str]


def compare_rows(data: Data, loader: Loader | None, ranks: Ranks) -> Likeness:
    """`loader` is that of `data` in this process alone, or None if there is nothing in it."""
    return _compare(lambda: _glimpse(data, loader), ranks)


def compare_indices(data: DataLoader[Sample], options: LoadOptions, ranks: Ranks) -> Likeness:
    def glimpse() -> _Glimpse:
        batches = index_batches(data, options, _BATCHES)
        return _Glimpse(length_of(data), _digests([index for each in batches for index in each]))

    return _compare(glimpse, ranks)


def _compare(glimpse: Callable[[], _Glimpse], ranks: Ranks) -> Likeness:
    first, *others = everyone = ranks.gather(glimpse())
    if all(each == first for each in others):
        return Likeness.SAME
    if ranks.all_reduce_max(glimpse() != everyone[ranks.rank])[0]:
        return Likeness.UNREPEATABLE
    rows = set(first.digests)
    overlap = any(2 * len(rows.intersection(each.digests)) > len(rows) for each in others)
    return Likeness.OVERLAPPING if overlap else Likeness.DISJOINT


def _glimpse(data: Data, loader: Loader | None) -> _Glimpse:
    if loader is None:
        return _Glimpse(0, [])
    if isinstance(loader, IndexedLoader):
        return _of_indexed(loader.dataset)
    # With its workers, as a stream may ask for its rank only there.
    if isinstance(loader, StreamLoader):
        options = replace(loader.options, batch_size=_ROWS, drop_last=False, collate=_digests)
        digests = _first(StreamLoader(loader.dataset, options), 1)
        return _Glimpse(loader.rows, [digest for batch in digests for digest in batch])
    if not is_plain_loader(data):
        return _Glimpse(loader.batches, _digests(_first(loader, _BATCHES)))
    source = cast(DataLoader[Sample], cast(BatchLoader, loader).source)
    length, digests = length_of(source.dataset), []
    if isinstance(source.dataset, IterableDataset):
        digesting = loader_like(source, batch_size=_ROWS, collate_fn=_digests)
    else:
        digesting = loader_like(source, batch_sampler=[_spaced(length)], collate_fn=_digests)
    with suppress(Exception):  # Its indices may not be numbers. Training meets any other error.
        digests = _first(BatchLoader(digesting, loader.options), 1)
    return _Glimpse(length, [digest for batch in digests for digest in batch])


def _of_indexed(dataset: Data) -> _Glimpse:
    rows = _spaced(len(dataset))
    with position_of_dataset(dataset).kept(), fork_with(held_generators(dataset), 0):
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(0)
        if fetches_batches(dataset):
            return _Glimpse(len(dataset), _digests(dataset.__getitems__(rows)))
        return _Glimpse(len(dataset), _digests([dataset[row] for row in rows]))


def _spaced(length: int | None) -> list[int]:
    return sorted({row * (length or 0) // _ROWS for row in range(_ROWS)})


def _first(loader: Loader, count: int) -> list[Sample]:
    with suppress(EmptyDataError), loader.keeping_position(), closing(loader):
        return [batch for batch, _ in islice(loader.micro_batches(0), count)]
    return []


def _digests(samples: list[Sample]) -> list[str]:
    found = []
    for sample in samples if type(samples) is list else [samples]:  # It may come collated.
        add_to(digest := hashlib.sha256(), sample, objects=True)
        found.append(digest.hexdigest()[:16])
    return found
