"""The class labels of a user's data set, to count the classes and to stratify a split."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from runner.common.types import Batch, Data, Sample
from runner.data.adapters import adapter_for, is_map_style
from runner.data.array_data import as_arrays
from runner.errors import DataError
from runner.loading.dataset_state import position_of_dataset
from runner.loading.indexed import fetches_batches
from runner.tasks import batches

_MOST_LABELS_READ = 10_000


def read_labels(dataset: Data) -> np.ndarray | None:
    """The labels, or None if they aren't whole numbers. A large data set is only sampled."""
    labels: np.ndarray | None
    try:
        if (arrays := as_arrays(dataset)) is not None:
            field = batches.target_of(arrays.pack(range(len(arrays.fields))))
            labels = _as_array(arrays.column(field, torch.arange(len(arrays))))
        elif (labels := _declared_labels(dataset)) is None:
            with position_of_dataset(dataset).kept():
                each = [_as_array(batches.target_of(s)).reshape(-1) for s in _some_samples(dataset)]
            labels = np.concatenate(each)
    except DataError:
        return None  # Batches that only the user's own task can read.
    return _if_whole(labels)


def labels_of_batches(loaded: list[Batch]) -> np.ndarray | None:
    """For samples whose labels only take shape as they are collated."""
    try:
        each = [_as_array(batches.target_of(batch)).reshape(-1) for batch in loaded]
    except DataError:
        return None
    return _if_whole(np.concatenate(each))


def _as_array(target: object) -> np.ndarray:
    if isinstance(target, Tensor):
        target = target.detach().cpu().to_dense()
        return (target.float() if target.dtype is torch.bfloat16 else target).numpy()
    try:
        return np.asarray(target)
    except ValueError:
        raise DataError("The targets are of uneven lengths.") from None


def _if_whole(labels: np.ndarray) -> np.ndarray | None:
    if labels.dtype.kind not in "biuf" or not labels.size or (labels % 1 != 0).any():
        return None
    return labels.reshape(-1) if labels.size == len(labels) else labels


def _some_samples(dataset: Data) -> Iterator[Sample]:
    if not is_map_style(dataset):
        return islice(dataset, _MOST_LABELS_READ)
    rows = np.linspace(0, len(dataset) - 1, min(len(dataset), _MOST_LABELS_READ))
    return samples_at(dataset, rows.round().astype(int))


def samples_at(dataset: Data, rows: np.ndarray) -> Iterator[Sample]:
    if not fetches_batches(dataset):
        return (dataset[row] for row in rows.tolist())
    samples = dataset.__getitems__(rows.tolist())
    if type(samples) is not list or len(samples) != len(rows):
        raise DataError("The data set collates its own batches.")
    return iter(samples)


def _declared_labels(dataset: Data) -> np.ndarray | None:
    if isinstance(dataset, Subset):
        whole = _declared_labels(dataset.dataset)
        return None if whole is None else whole[np.asarray(dataset.indices)]
    return adapter_for(dataset).labels(dataset)
