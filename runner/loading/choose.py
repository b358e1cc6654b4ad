"""The fastest exact loader for whatever the user gave as data."""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, default_collate
from torch.utils.data.sampler import RandomSampler, SequentialSampler

from runner.common import findings
from runner.common.types import Batch, Data, Sample
from runner.data.adapters import adapter_for
from runner.data.array_data import as_arrays
from runner.data.none import NoData
from runner.distributed.ranks import Ranks
from runner.errors import DataError, EmptyDataError
from runner.loading.base import BlankLoader, Loader, LoadOptions
from runner.loading.indexed import ArrayLoader, DatasetLoader
from runner.loading.ready_made import BatchLoader
from runner.loading.streamed import StreamLoader

_NAMED_LIKE_LOADER = re.compile("loader|batch", re.IGNORECASE)


def make_loader(data: Data, options: LoadOptions, *, of_samples: bool = False) -> Loader:
    """The loader for `data`. A plain list holds batches, or with `of_samples`, samples."""
    if isinstance(data, Loader):
        return data
    if isinstance(data, NoData):
        return BlankLoader(options)
    _refuse_mistakes(data, options.split)
    data = _adapted(data, options)
    if isinstance(data, DataLoader):
        if not is_ordinary(data):
            return _unless_empty(BatchLoader(data, options))
        options = replace(
            options,
            batch_size=data.batch_size or 1,
            shuffle=isinstance(data.sampler, RandomSampler),
            drop_last=data.drop_last,
            workers=data.num_workers,
            collate=None if data.collate_fn is default_collate else data.collate_fn,
            replaces=data,
        )
        data, of_samples = data.dataset, True
    if isinstance(data, IterableDataset):
        return _unless_empty(StreamLoader(data, options))
    if of_samples and not hasattr(data, "__getitem__"):
        return _unless_empty(_for_other_iterable(data, options))
    if not hasattr(data, "__getitem__") or (isinstance(data, list | tuple) and not of_samples):
        return _unless_empty(BatchLoader(data, options))
    if not hasattr(data, "__len__"):
        raise DataError(f"The {options.split} data set, {type(data).__name__}, needs a __len__.")
    if not len(data):
        raise EmptyDataError(f"The {options.split} data is empty.")
    is_arrays = options.collate is None and as_arrays(data) is not None
    return ArrayLoader(data, options) if is_arrays else DatasetLoader(data, options)


def first_batches(data: Data, options: LoadOptions, count: int) -> tuple[list[Batch], int]:
    """The first batches in the data's own order, and their rows."""
    alone = replace(options, shuffle=False, device=torch.device("cpu"), ranks=Ranks())
    with closing(make_loader(data, alone, of_samples=True)) as whole, whole.keeping_position():
        kept = list(islice(whole.micro_batches(0), count))
    return [batch for batch, _ in kept], sum(rows for _, rows in kept)


def is_ordinary(loader: DataLoader[Sample]) -> bool:
    """Whether a DataLoader only batches and shuffles, so that runner's loaders can replace it."""
    sampler = loader.sampler
    shuffles_plainly = (
        type(sampler) is RandomSampler
        and sampler.generator is None
        and not sampler.replacement
        and sampler.num_samples == len(sampler.data_source)
    )
    return (
        type(loader) is DataLoader
        and type(loader.batch_sampler) is BatchSampler
        and loader.batch_size is not None
        and loader.worker_init_fn is None
        and (shuffles_plainly or type(sampler) is SequentialSampler)
        and len(sampler) == len(loader.dataset)  # type: ignore[arg-type]
    )


def _adapted(data: Data, options: LoadOptions) -> Data:
    """`data` in the form that its adapter wants it loaded in."""
    if type(data) is DataLoader:
        dataset = adapter_for(data.dataset).resumable(data.dataset, in_loader=True)
        if dataset is not data.dataset:
            data = copy.copy(data)
            object.__setattr__(data, "dataset", dataset)  # A DataLoader refuses an assignment.
        return data
    adapter = adapter_for(data)
    data = adapter.as_tensors(data) if options.collate is None else data
    return adapter.resumable(data, in_loader=False)


def _for_other_iterable(data: Data, options: LoadOptions) -> Loader:
    """The loader for an iterable that is no Dataset or DataLoader: of samples or batches."""
    batches = BatchLoader(data, options)
    if not batches.gives_rows():
        return StreamLoader(data, options)
    if _declares_batches(data):
        return batches
    findings.fail(
        "samples_or_batches",
        f"The {options.split} data, {type(data).__name__}, may give single samples or batches. For "
        "samples, subclass IterableDataset; for batches, give it a `batch_size` attribute.",
    )
    return StreamLoader(data, options)


def _declares_batches(data: Data) -> bool:
    """Whether `data` says that it gives batches: it has a `batch_size`, or a DataLoader."""
    held = list(getattr(data, "__dict__", {}).values())
    if hasattr(data, "batch_size") or any(isinstance(each, DataLoader) for each in held):
        return True
    # The manual also promises this to a class that is named like a loader, or holds one that is.
    return any(_NAMED_LIKE_LOADER.search(type(each).__name__) for each in (data, *held))


def _unless_empty(loader: Loader) -> Loader:
    if loader.batches is None:
        loader.sample()  # Raises if the data is empty.
    return loader


def _refuse_mistakes(data: Data, split: str) -> None:
    array = Tensor | np.ndarray
    wrap = "Wrap inputs and targets in a data set: torch.utils.data.TensorDataset(x, y)."
    if isinstance(data, array):
        raise DataError(f"The {split} data is a bare {type(data).__name__}. {wrap}")
    if isinstance(data, list | tuple) and any(isinstance(item, array) for item in data[:1]):
        raise DataError(f"The {split} data is a {type(data).__name__} of tensors. {wrap}")
    if isinstance(data, Iterator) and not isinstance(data, Dataset):
        raise DataError(
            f"The {split} data is an iterator, which can be read only once. "
            "Give a Dataset or a DataLoader."
        )
    usable = isinstance(data, Iterable) or hasattr(data, "__getitem__")
    if not usable or isinstance(data, str | bytes | Mapping):
        raise DataError(
            f"The {split} data must be a Dataset or a DataLoader, not {type(data).__name__}."
        )
