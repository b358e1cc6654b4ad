"""Samples such as `(a, b, y)`, regrouped as `((a, b), y)` for `loader.inputs`."""

import copy
from collections.abc import Callable, Iterator
from functools import partial

from torch.utils.data import DataLoader, Dataset, IterableDataset

from runner.common.types import Batch, Data, Sample
from runner.errors import DataError


def regrouped(data: Data, inputs: int) -> Data:
    """`data` is what the `data` section returned: a data set or loader, or a mapping of them."""
    if inputs == 1:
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
    if data is not None:
        raise DataError(
            f"loader.inputs regroups your own samples, but `data` gave a {type(data).__name__}."
        )
    return None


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

    def regroup(self, sample: Sample) -> Sample:
        if not isinstance(sample, list | tuple) or len(sample) <= self.inputs:
            raise DataError(
                f"loader.inputs is {self.inputs}, so a sample must be a tuple of that many inputs "
                "and then the target."
            )
        return tuple(sample[: self.inputs]), *sample[self.inputs :]


class _Indexed(_Regrouping, Dataset[Sample]):
    def __getitem__(self, index: int) -> Sample:
        return self.regroup(self.dataset[index])


class _Fetched(_Indexed):
    def __getitems__(self, indices: list[int]) -> list[Sample]:
        return list(map(self.regroup, self.dataset.__getitems__(indices)))


class _Iterated(_Regrouping):
    def __iter__(self) -> Iterator[Sample]:
        return map(self.regroup, self.dataset)


class _Stream(_Iterated, IterableDataset[Sample]):
    pass


def _collate(collate: Callable[[Sample], Batch], inputs: int, samples: Sample) -> Batch:
    return _Regrouping(None, inputs).regroup(collate(samples))
