"""Data adapters: how runner handles the data objects of other libraries.

A plug-in lists a subclass of `DataAdapter` under `[data_adapters]` in its plugin.toml.
"""

import copy
from typing import Protocol, cast

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from runner.common import plugins
from runner.common.signatures import signature
from runner.common.tensors.digests import short_digest
from runner.common.types import Data
from runner.data.splits import Splits


class TrainerOptions(Protocol):
    """The settings of the `trainer` section that a data module may read while it sets up."""

    @property
    def epochs(self) -> int | None: ...
    @property
    def steps(self) -> int | None: ...
    @property
    def accumulate(self) -> int: ...
    @property
    def clip_norm(self) -> float | None: ...
    @property
    def precision(self) -> str: ...
    @property
    def batch_per_process(self) -> bool: ...


class DataAdapter:
    """Handles one kind of data object. The defaults are what an ordinary Dataset gets.

    A subclass takes no arguments and keeps no state. It overrides `matches`, and whichever other
    methods its objects need.
    """

    shards_before_shuffling = False
    """Whether a shard has the same rows under any seed, so that each can get a seed of its own."""

    def matches(self, data: object) -> bool:
        """Whether this adapter handles `data`: what the config built, or one of its sets."""
        raise NotImplementedError(f"{type(self).__name__} needs a matches method.")

    def prepare(self, data: Data, trainer: TrainerOptions) -> None:
        """Do slow set-up, such as a download, once `data` is built. Trials share the result."""

    def split(self, data: Data, trainer: TrainerOptions, seed: int) -> Splits | None:
        """The sets of an object that makes its own splits. With None, runner cuts them."""
        return None

    def class_names(self, data: Data) -> list[str] | None:
        """The name of each class id."""
        classes = getattr(data, "classes", None)
        return [str(name) for name in classes] if isinstance(classes, list | tuple) else None

    def labels(self, data: Data) -> np.ndarray | None:
        """Every row's target, if that is known without loading the samples."""
        declared = getattr(data, "targets", None)
        if not (isinstance(declared, list | np.ndarray | Tensor) and is_map_style(data)):
            return None
        if getattr(data, "target_transform", None) is not None or len(declared) != len(data):
            return None
        try:
            labels = np.asarray(declared)
        except ValueError:  # The targets have uneven lengths.
            return None
        return labels if labels.dtype.kind in "biuf" else None

    def as_tensors(self, data: Data) -> Data:
        """`data` in a form that torch's default collation can stack. It may be applied twice."""
        return data

    def resumable(self, data: Data, in_loader: bool) -> Data:
        """`data`, or a wrapper with which a run resumes exactly.

        A stream is resumed by its `state_dict`, or else by reading the epoch again. With
        `in_loader`, the user's own DataLoader reads it, perhaps in workers.
        """
        return data

    def fingerprint(self, data: Data) -> str | None:
        """A short digest of the content, to notice that it changed. None if it isn't known."""
        return short_digest(data) if isinstance(data, Tensor | np.ndarray) else None

    def is_shard(self, data: Data) -> bool:
        """Whether `data` is only this process's share already."""
        return False

    def max_shards(self, data: Data, processes: int, same_rows: bool) -> int:
        """How many parts `shard` can make. With `same_rows`, sharding must change no row."""
        method = getattr(type(data), "shard", None)
        if not (isinstance(data, IterableDataset) and callable(method)):
            return 1
        return processes if {"num_shards", "index"} <= {*signature(method).parameters} else 1

    def shard(self, data: Data, count: int, index: int) -> Data:
        """Part number `index` of `count`. `data` itself must stay whole."""
        fresh = copy.copy(data)
        part = fresh.shard(num_shards=count, index=index)
        return fresh if part is None else part


def adapter_for(data: object) -> DataAdapter:
    """The adapter that matches, or the default one. Installed plug-ins precede the built-in."""
    for kind in reversed(list(plugins.active("data_adapters"))):
        if (adapter := cast(type[DataAdapter], kind)()).matches(data):
            return adapter
    return DataAdapter()


def is_map_style(data: Data) -> bool:
    """Whether `data` is a data set whose samples can be read by index."""
    refused = (IterableDataset, DataLoader, Tensor, np.ndarray)
    return (
        hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, refused)
    )


def length_of(data: Data) -> int | None:
    try:
        return len(data)
    except TypeError:
        return None
