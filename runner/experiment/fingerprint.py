"""Telling whether a run's data is still the same."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset

from runner.common import rng
from runner.common.types import Batch, Data
from runner.data.array_data import as_arrays
from runner.data.splits import Splits
from runner.distributed.ranks import Ranks
from runner.errors import DataError, warn
from runner.integrations.hf import datasets
from runner.loading import Loader
from runner.loading.indexed import DatasetLoader, fetches_batches
from runner.loading.position import position_of_dataset
from runner.loading.streamed import Streamed, StreamLoader, length_of
from runner.store.odd_values import is_plain_tensor
from runner.store.weights import read_weights

_PROBES = 8
_MOST_BYTES = 2**28
_NOT_REPEATABLE = (
    "The training data gives other values each time it is read, as from a generator of its own, "
    "which can't be saved. So a repeat or a resume won't be exact. Draw from torch's, NumPy's or "
    "Python's global generator, or give it state_dict and load_state_dict."
)


def fingerprint(splits: Splits) -> str:
    """A digest of the sizes, and of the arrays that the data sets hold. No sample is loaded."""
    if known := splits.fingerprint or splits.digest_as_built:
        return known
    digest = hashlib.sha256()
    for name, data in splits.sets().items():
        digest.update(f"{name} {length_of(data)}".encode())
        while isinstance(data, Subset):
            _add_to(digest, np.asarray(data.indices))
            data = data.dataset
        arrays = as_arrays(data)
        held = getattr(data, "__dict__", {}).values() if arrays is None else arrays.fields
        _add_to(digest, [length_of(data), *(v for v in held if isinstance(v, Tensor | np.ndarray))])
    return digest.hexdigest()


def require_same_everywhere(splits: Splits, loaders: Mapping[str, Loader], ranks: Ranks) -> None:
    """Each process takes its share of every batch, so each must start from all of the data."""
    digest = hashlib.sha256()
    if isinstance(loaders["train"], StreamLoader):
        _add_to(digest, loaders["train"].sample()[0])
    found = ranks.gather(((fingerprint(splits), *_contents(splits).values()), digest.hexdigest()))
    advice = "runner shares out the batches itself: don't split the data by rank."
    if len({data for data, _ in found}) > 1:
        raise DataError(
            f"The processes have different data. {advice} Give each machine the same files, and "
            "seed any generator that makes the data."
        )
    if len(set(found)) > 1:
        warn(f"The training stream begins differently in each process. {advice}")


def probe_rows(splits: Splits, loader: Loader) -> dict[str, str]:
    """Digests of a few samples, for a data set that may read them from files."""
    return _probe_training_rows(splits, loader) | _contents(splits)


def _contents(splits: Splits) -> dict[str, str]:
    """Of each set that is an object of the `datasets` library, by its name."""
    found, known = {}, dict[int, str]()
    for name, data in splits.sets().items():
        while isinstance(data, Subset | DataLoader):
            data = data.dataset
        if datasets.is_table(data) or datasets.is_stream(data):
            found[name] = known[id(data)] = known.get(id(data)) or datasets.content_digest(data)
    return found


def _probe_training_rows(splits: Splits, loader: Loader) -> dict[str, str]:
    if splits.fingerprint is not None or not isinstance(loader, DatasetLoader):
        return {}
    # The first epoch's last rows: a resume may look only at rows that are still to come.
    rows = loader.order(0)[-_PROBES:].tolist()
    probes = {str(row): _sample_digest(splits.train, row) for row in rows}
    if all(probes[str(row)] == _sample_digest(splits.train, row) for row in rows[:2]):
        return probes
    warn(_NOT_REPEATABLE)
    return {}


def warn_unless_repeatable(loader: Loader, sample: Batch) -> None:
    """For data that is iterated. `sample` is its first batch, as loaded before."""
    if isinstance(loader, Streamed) and _digest(sample) != _digest(loader.sample()[0]):
        warn(_NOT_REPEATABLE)


def probes_agree(
    probes: Mapping[str, str], splits: Splits, loader: Loader, epoch: int, batches_done: int
) -> bool:
    of_sets = {name: digest for name, digest in probes.items() if not name.isdigit()}
    if of_sets and of_sets != _contents(splits):
        return False
    probes = {row: digest for row, digest in probes.items() if row not in of_sets}
    if not probes or not isinstance(loader, DatasetLoader):
        return True
    consumed = loader.order(epoch)[: batches_done * loader.options.batch_size]
    ahead = (row for row in probes if not (consumed == int(row)).any())
    return all(_sample_digest(splits.train, int(row)) == probes[row] for row in ahead)


def weights_digest(path: Path) -> str:
    """Of the tensors in a file, whatever else it holds and in whatever order."""
    weights = read_weights(path)
    digest = hashlib.sha256()
    for name in sorted(weights, key=str):
        digest.update(str(name).encode())
        value = weights[name]
        is_dense = isinstance(value, Tensor) and is_plain_tensor(value)
        # In pieces, as only some rows of a large array would count.
        _add_to(digest, value.reshape(-1).split(_MOST_BYTES // 16) if is_dense else value)
    return digest.hexdigest()


def _sample_digest(dataset: Data, row: int) -> str:
    dataset = dataset.dataset if isinstance(dataset, DataLoader) else dataset
    with rng.fork_rng(row), position_of_dataset(dataset).kept():
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(0)
        return _digest(dataset.__getitems__([row]) if fetches_batches(dataset) else dataset[row])


def _digest(value: object) -> str:
    _add_to(digest := hashlib.sha256(), value)
    return digest.hexdigest()[:16]


def _add_to(digest: "hashlib._Hash", value: object) -> None:
    if isinstance(value, Tensor):
        if value.is_nested:
            _add_to(digest, value.unbind())
            return
        value = value.detach().cpu()
        if value.layout != torch.strided and value.numel() > _MOST_BYTES // 8:
            value = value.to_sparse().coalesce().values()
        value = value.dequantize() if value.is_quantized else value.to_dense()
        is_narrow = value.is_floating_point() and value.element_size() < 4
        value = (value.float() if is_narrow and value.dtype != torch.half else value).numpy(
            force=True
        )
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        digest.update(f"{value.dtype} {value.shape}".encode())
        rows = value[:: -(-value.nbytes // _MOST_BYTES)] if value.ndim and value.size else value
        digest.update(np.ascontiguousarray(rows).reshape(-1).view(np.uint8).data)
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            _add_to(digest, item)
    elif isinstance(value, int | float | np.number):  # Text may be a path, which may move.
        digest.update(repr(value).encode())
