"""A user's samples: reading them and their labels outside training, and regrouping their parts."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from runner.common.tensors import rng
from runner.common.types import Batch, Data, Sample
from runner.data.adapters import adapter_for, is_map_style, length_of
from runner.data.array_data import as_arrays
from runner.data.splits import Splits
from runner.errors import DataError
from runner.loading.base import LoadOptions
from runner.loading.choose import first_batches
from runner.loading.dataset_state import position_of_dataset
from runner.loading.indexed import fetches_batches
from runner.tasks import batches

_MOST_LABELS_READ = 10_000
_MOST_VALUES = 2**25
_BATCH = 256


class Rows(NamedTuple):
    inputs: Tensor
    """float32, shaped (N, features)."""
    targets: Tensor
    weights: Tensor | None


def sample_rows(data: Data, most: int) -> Rows | None:
    """Evenly spaced rows of arrays, or the first of other data. Wide data gives fewer than `most`.

    None if a sample isn't one tensor of features with a target.
    """
    with rng.fork_rng(0):
        arrays, options = as_arrays(data), LoadOptions(_BATCH)
        if arrays is not None and len(arrays):
            count = min(len(arrays), most, math.ceil(4 * _MOST_VALUES / arrays.row_bytes))
            found = [arrays.take(torch.arange(count) * len(arrays) // count)]
        else:
            found = [] if data is None else first_batches(data, options, -(-most // _BATCH))[0]
    try:
        parts = [batches.unpack(batch) for batch in found]
    except DataError:
        return None
    if not parts or not all(isinstance(each, Tensor) for part in parts for each in part[:2]):
        return None
    inputs, targets, weights = zip(*parts, strict=True)
    if len({each.shape[1:] for each in inputs}) > 1:
        return None
    return Rows(
        torch.cat([each.to_dense().reshape(len(each), -1).float() for each in inputs]).cpu(),
        torch.cat(targets).to_dense().cpu(),
        None if weights[0] is None else torch.cat(weights).cpu(),
    )


def read_labels(dataset: Data, splits: Splits) -> np.ndarray | None:
    """The labels of one of the splits' sets, or None if they aren't whole numbers.

    Of a large data set that doesn't declare its labels, only some rows are read.
    """
    return splits.once("labels", dataset, _read_labels)


def remember_labels(part: Subset[Sample], splits: Splits) -> None:
    """Take the labels of a part from those of the whole, which have been read already."""
    whole = read_labels(part.dataset, splits)
    if whole is not None and whole.shape == (length_of(part.dataset),):
        splits.once("labels", part, lambda _: whole[part.indices])


def labels_of_batches(loaded: list[Batch]) -> np.ndarray | None:
    """The labels of collated batches, for samples whose labels only take shape there."""
    try:
        return _if_whole(_joined_targets(loaded))
    except DataError:
        return None


def samples_at(dataset: Data, rows: np.ndarray) -> Iterator[Sample]:
    if not fetches_batches(dataset):
        return (dataset[row] for row in rows.tolist())
    samples = dataset.__getitems__(rows.tolist())
    if type(samples) is not list or len(samples) != len(rows):
        raise DataError("The data set collates its own batches.")
    return iter(samples)


def as_array(value: object) -> np.ndarray:
    if isinstance(value, Tensor):
        value = value.detach().cpu().to_dense()
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy()
    try:
        return np.asarray(value)
    except ValueError:
        raise DataError("The targets are of uneven lengths.") from None


def regrouped(data: Data, inputs: int) -> Data:
    """For `loader.inputs`: samples such as `(a, b, y)` become `((a, b), y)`.

    `data` is a data set or a loader, or a mapping of them.
    """
    if inputs == 1 or data is None:
        return data
    if isinstance(data, dict):
        return {name: regrouped(each, inputs) for name, each in data.items()}
    if isinstance(data, DataLoader):
        loader = copy.copy(data)
        loader.collate_fn = partial(_collate, data.collate_fn, inputs)
        return loader
    if isinstance(data, IterableDataset):
        return _Stream(data, inputs)
    if hasattr(data, "__getitem__"):
        return (_Fetched if hasattr(data, "__getitems__") else _Indexed)(data, inputs)
    if hasattr(data, "__iter__"):
        return _Iterated(data, inputs)
    raise DataError(
        f"loader.inputs regroups your own samples, but `data` gave a {type(data).__name__}."
    )


def _read_labels(dataset: Data) -> np.ndarray | None:
    labels: np.ndarray | None
    try:
        if (arrays := as_arrays(dataset)) is not None:
            field = batches.target_of(arrays.pack(range(len(arrays.fields))))
            labels = as_array(arrays.column(field, torch.arange(len(arrays))))
        elif (labels := _declared_labels(dataset)) is None:
            with position_of_dataset(dataset).kept():
                labels = _joined_targets(_some_samples(dataset))
    except DataError:
        return None  # Only the user's own task can read these samples.
    return _if_whole(labels)


def _joined_targets(samples: Iterable[Sample]) -> np.ndarray:
    return np.concatenate([as_array(batches.target_of(each)).reshape(-1) for each in samples])


def _if_whole(labels: np.ndarray) -> np.ndarray | None:
    if labels.dtype.kind not in "biuf" or not labels.size or (labels % 1 != 0).any():
        return None
    return labels.reshape(-1) if labels.size == len(labels) else labels


def _some_samples(dataset: Data) -> Iterator[Sample]:
    if not is_map_style(dataset):
        return islice(dataset, _MOST_LABELS_READ)
    rows = np.linspace(0, len(dataset) - 1, min(len(dataset), _MOST_LABELS_READ))
    return samples_at(dataset, rows.round().astype(int))


def _declared_labels(dataset: Data) -> np.ndarray | None:
    if isinstance(dataset, Subset):
        whole = _declared_labels(dataset.dataset)
        return None if whole is None else whole[np.asarray(dataset.indices)]
    return adapter_for(dataset).labels(dataset)


class _Regrouping:
    def __init__(self, dataset: Data, inputs: int) -> None:
        self.dataset, self.inputs = dataset, inputs

    def __getattr__(self, name: str) -> object:
        """Pass on the data set's attributes, such as `classes`, `set_epoch` and `state_dict`."""
        if name.startswith("_") or name == "dataset":
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __len__(self) -> int:
        return len(self.dataset)


class _Indexed(_Regrouping, Dataset[Sample]):
    def __getitem__(self, index: int) -> Sample:
        return _regroup(self.dataset[index], self.inputs)


class _Fetched(_Indexed):
    def __getitems__(self, indices: list[int]) -> list[Sample]:
        return [_regroup(sample, self.inputs) for sample in self.dataset.__getitems__(indices)]


class _Iterated(_Regrouping):
    def __iter__(self) -> Iterator[Sample]:
        return map(partial(_regroup, inputs=self.inputs), self.dataset)


class _Stream(_Iterated, IterableDataset[Sample]):
    pass


def _collate(collate: Callable[[Sample], Batch], inputs: int, samples: Sample) -> Batch:
    return _regroup(collate(samples), inputs)


def _regroup(sample: Sample, inputs: int) -> Sample:
    if not isinstance(sample, list | tuple) or len(sample) <= inputs:
        raise DataError(
            f"loader.inputs is {inputs}, so a sample must be a tuple of that many inputs "
            "and then the target."
        )
    return tuple(sample[:inputs]), *sample[inputs:]
