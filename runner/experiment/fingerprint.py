"""Telling whether a run's data is still the same."""

import hashlib
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset

from runner.common import rng
from runner.common.types import Data
from runner.data.splits import Splits
from runner.distributed.ranks import Ranks
from runner.errors import DataError, warn
from runner.loading import Loader
from runner.loading.choose import as_arrays
from runner.loading.indexed import DatasetLoader
from runner.loading.streamed import StreamLoader, length_of

_PROBES = 8
_MOST_BYTES = 2**28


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
    found = ranks.gather((fingerprint(splits), digest.hexdigest()))
    advice = "runner shares out the batches itself: don't split the data by rank."
    if len({data for data, _ in found}) > 1:
        raise DataError(
            f"The processes have different data. {advice} Give each machine the same files, and "
            "seed any generator that makes the data."
        )
    if len(set(found)) > 1:
        warn(f"The training stream begins differently in each process. {advice}")


def probe_rows(splits: Splits, loader: Loader) -> dict[str, str]:
    """Digests of a few training samples, for a data set that may read them from files."""
    if splits.fingerprint is not None or not isinstance(loader, DatasetLoader):
        return {}
    # The first epoch's last rows: a resume may look only at rows that are still to come.
    rows = loader.order(0)[-_PROBES:].tolist()
    probes = {str(row): _sample_digest(splits.train, row) for row in rows}
    repeatable = probes[str(rows[0])] == _sample_digest(splits.train, rows[0])
    return probes if repeatable else {}


def probes_agree(
    probes: Mapping[str, str], splits: Splits, loader: Loader, epoch: int, batches_done: int
) -> bool:
    if not probes or not isinstance(loader, DatasetLoader):
        return True
    consumed = loader.order(epoch)[: batches_done * loader.options.batch_size]
    ahead = (row for row in probes if not (consumed == int(row)).any())
    return all(_sample_digest(splits.train, int(row)) == probes[row] for row in ahead)


def _sample_digest(dataset: Data, row: int) -> str:
    digest = hashlib.sha256()
    dataset = dataset.dataset if isinstance(dataset, DataLoader) else dataset
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(0)
    with rng.fork_rng(row):
        _add_to(digest, dataset[row])
    return digest.hexdigest()[:16]


def _add_to(digest: "hashlib._Hash", value: object) -> None:
    if isinstance(value, Tensor):
        value = value.detach().cpu().to_dense()
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        digest.update(f"{value.dtype} {value.shape}".encode())
        rows = value[:: -(-value.nbytes // _MOST_BYTES)] if value.ndim and value.size else value
        digest.update(np.ascontiguousarray(rows).reshape(-1).view(np.uint8).data)
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            _add_to(digest, item)
    elif isinstance(value, int | float | np.number):  # Text may be a path, which may move.
        digest.update(repr(value).encode())
