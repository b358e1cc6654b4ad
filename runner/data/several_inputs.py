"""Samples such as `(a, b, y)`, regrouped as `((a, b), y)` for `loader.inputs`."""

from collections.abc import Iterator

from torch.utils.data import DataLoader, Dataset, IterableDataset

from runner.common.types import Data, Sample
from runner.errors import DataError


class _Regrouping:
    def __init__(self, dataset: Data, inputs: int) -> None:
        self.dataset, self.inputs = dataset, inputs

    def __getattr__(self, name: str) -> object:
        """Such as `classes`, `set_epoch` and `state_dict`."""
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


class _Iterated(_Regrouping, IterableDataset[Sample]):
    def __iter__(self) -> Iterator[Sample]:
        return map(self.regroup, self.dataset)


def regrouped(data: Data, inputs: int) -> Data:
    """`data` is what the `data` section returned: a data set, or a mapping of them."""
    if inputs == 1 or data is None:
        return data
    if isinstance(data, dict):
        return {name: regrouped(each, inputs) for name, each in data.items()}
    if isinstance(data, DataLoader) or not (
        hasattr(data, "__getitem__") or hasattr(data, "__iter__")
    ):
        raise DataError(
            f"loader.inputs regroups the samples of a Dataset, but `data` gave a "
            f"{type(data).__name__}. Return the Dataset, or make batches of ((a, b), target)."
        )
    is_indexed = hasattr(data, "__getitem__") and not isinstance(data, IterableDataset)
    return (_Indexed if is_indexed else _Iterated)(data, inputs)
