"""Telling whether a run's data is still the same."""

import hashlib
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset

from runner.common import findings
from runner.common.tensors.deferred import value_of
from runner.common.tensors.digests import MOST_BYTES, add_to, short_digest
from runner.common.types import Batch, Data
from runner.data.adapters import adapter_for, length_of
from runner.data.array_data import ArrayData, as_arrays
from runner.data.splits import Splits, named_sets
from runner.distributed.ranks import Ranks
from runner.errors import DataError
from runner.loading import Loader
from runner.loading.by_rank import has_own_rows
from runner.loading.dataset_state import reading_repeatably
from runner.loading.indexed import DatasetLoader, fetches_batches
from runner.loading.sharded import ShardedLoader
from runner.loading.streamed import Streamed, StreamLoader
from runner.store.records import DataRecord
from runner.store.snapshot import is_plain_tensor
from runner.store.weights import read_weights
from runner.tasks.batches import TARGET_KEYS

_PROBES, _MOST_TARGETS = 8, 2**22
_NOT_REPEATABLE = (
    "The training data gives other values each time it is read, as from a generator that it makes "
    "without a seed, so the run could be neither repeated nor resumed exactly. Draw from torch's, "
    "NumPy's or Python's global generator, or give it state_dict and load_state_dict."
)


def fingerprint(splits: Splits) -> str:
    """A digest of the sizes, and of the arrays that the data sets hold. No sample is loaded."""
    if known := splits.fingerprint or splits.digest_as_built:
        return known
    digest = hashlib.sha256()
    for name, data in splits.sets().items():
        digest.update(f"{name} {length_of(data)}".encode())
        while isinstance(data, Subset):
            add_to(digest, np.asarray(data.indices))
            data = data.dataset
        arrays = as_arrays(data)
        held = getattr(data, "__dict__", {}).values() if arrays is None else arrays.fields
        add_to(digest, [length_of(data), *(v for v in held if isinstance(v, Tensor | np.ndarray))])
    return digest.hexdigest()


def describe(splits: Splits, loaders: Mapping[str, Loader], ranks: Ranks) -> DataRecord:
    """What a run records of its data. All processes must call this; rank 0 gets it whole."""
    train, is_own = loaders["train"], any(map(has_own_rows, loaders.values()))
    rows = {name: loader.rows for name, loader in loaders.items()}
    rows |= {"test": None} if splits.load_test else {}
    record: DataRecord = {"fingerprint": "", "probes": {}, "rows": rows}
    if ranks.is_main or is_own:
        record["fingerprint"] = whole = fingerprint(splits)
        record["probes"] = _probe_training_rows(splits, train) | content_digests(splits)
        record["held_out"] = {name: _rows_digest(splits, name, whole) for name in list(splits)[1:]}
    if is_own:
        record["processes"] = ranks.gather(record.copy())
    if isinstance(train, ShardedLoader) and not has_own_rows(train):
        record["shards"] = train.count
    return record


def late_test_digest(splits: Splits) -> str:
    """A digest of the test sets from `load_test`, which the data's fingerprint doesn't cover."""
    sets = named_sets("test", splits.test).values()
    return fingerprint(Splits(None, {str(n): getattr(e, "dataset", e) for n, e in enumerate(sets)}))


def probes_agree(
    probes: Mapping[str, str], splits: Splits, loader: Loader, epoch: int = 0, batches_done: int = 0
) -> bool:
    """Whether the recorded probes still match. Rows that this epoch has used aren't loaded."""
    of_sets = {name: digest for name, digest in probes.items() if not name.isdigit()}
    if of_sets and of_sets != content_digests(splits):
        return False
    probes = {row: digest for row, digest in probes.items() if row not in of_sets}
    if not probes or not isinstance(loader, DatasetLoader):
        return True
    consumed = loader.order(epoch)[: batches_done * loader.options.batch_size]
    ahead = (row for row in probes if not (consumed == int(row)).any())
    return all(_sample_digest(splits.train, int(row)) == probes[row] for row in ahead)


def require_same_everywhere(splits: Splits, loaders: Mapping[str, Loader], ranks: Ranks) -> None:
    """Raise unless all processes have the same data. Sets that shard themselves are exempt."""
    sets, train = splits.sets(), loaders["train"]
    shared = {name: each for name, each in sets.items() if not has_own_rows(loaders.get(name))}
    digests = [digest for name, digest in content_digests(splits).items() if name in shared]
    if len(shared) == len(sets) or splits.fingerprint:
        digests.append(fingerprint(splits))
    else:
        digests += [fingerprint(Splits(each)) for each in shared.values()]
    is_unprobed = isinstance(train, StreamLoader) and train.options.shard == "never"
    found = ranks.gather((tuple(digests), short_digest(train.sample()[0] if is_unprobed else None)))
    if len({data for data, _ in found}) > 1:
        raise DataError(
            "The processes have different data. Give each machine the same files, and seed any "
            "generator that makes the data. If it shards itself by rank, set loader.shard=own."
        )
    if len(set(found)) > 1:
        findings.fail(
            "data_differs_by_process",
            "The training stream begins differently in each process, and with loader.shard=never "
            "each would use only its share of it. If it shards itself by rank, set "
            "loader.shard=own. If not, seed any generator that makes or shuffles it.",
        )


def check_repeatable(loader: Loader, sample: Batch) -> None:
    """Load the first batch of iterated data again, and compare it with `sample`."""
    if isinstance(loader, Streamed) and short_digest(sample) != short_digest(loader.sample()[0]):
        findings.fail("unrepeatable_data", _NOT_REPEATABLE)


def weights_digest(path: Path, lazily: bool = False) -> str:
    """A digest of the tensors in a file, whatever else it holds and in whatever order."""
    weights = read_weights(path, lazily)
    digest = hashlib.sha256()
    for name in sorted(weights, key=str):
        digest.update(str(name).encode())
        value = value_of(weights[name])
        is_dense = isinstance(value, Tensor) and is_plain_tensor(value)
        # Hash in pieces, since `add_to` samples only some rows of a large array.
        add_to(digest, value.reshape(-1).split(MOST_BYTES // 16) if is_dense else value)
    return digest.hexdigest()


def _rows_digest(splits: Splits, split: str, whole: str) -> str:
    """A digest of a split's targets and rows' places. If those can't tell, the `whole` data's."""
    parts: list[object] = [np.asarray(splits.val_origins.values)] if splits.val_origins else []
    for data in named_sets(split, splits[split]).values():
        if (arrays := as_arrays(data)) is None or not (targets := _targets_of(arrays)):
            return whole
        parts += [arrays.rows, targets]
        if _is_regular(targets[0]):
            parts.append(splits.files_digest or whole)
    return short_digest(parts, objects=True)


def _targets_of(arrays: ArrayData) -> list[Tensor]:
    """All the rows' targets, and any weights. Empty if there are too many to read quickly."""
    names = arrays.names or ["inputs", *["target"] * len(arrays.fields[1:])]
    places = [place for place, name in enumerate(names) if name in (*TARGET_KEYS, "weight")]
    size = len(arrays) * sum(math.prod(arrays.fields[place].shape[1:]) for place in places)
    if not 0 < size <= _MOST_TARGETS:
        return []
    return [arrays.column(place, torch.arange(len(arrays))).cpu().to_dense() for place in places]


def _is_regular(targets: Tensor) -> bool:
    """Whether the classes come in blocks or in turn, as they might for other rows too."""
    rows = targets.real.reshape(len(targets), -1).float()
    ids = (rows * torch.linspace(1, 2, rows.shape[1])).sum(
        1
    )  # One number for each distinct target.
    kinds = len(ids.unique())
    is_ordered = len(ids.unique_consecutive()) == kinds or ids[kinds:].equal(ids[:-kinds])
    return is_ordered and 2 * kinds <= len(ids)


def content_digests(splits: Splits) -> dict[str, str]:
    """The digest of each set whose adapter knows its content, by the set's name."""
    found = {}
    for name, data in splits.sets().items():
        while isinstance(data, Subset | DataLoader):
            data = data.dataset
        if digest := splits.once("fingerprint", data, adapter_for(data).fingerprint):
            found[name] = digest
    return found


def _probe_training_rows(splits: Splits, loader: Loader) -> dict[str, str]:
    """Digests of a few samples, for a data set that may read them from files."""
    if splits.fingerprint is not None or not isinstance(loader, DatasetLoader):
        return {}
    # The first epoch's last rows: a resume may look only at rows that are still to come.
    rows = loader.order(0)[-_PROBES:].tolist()
    probes = {str(row): _sample_digest(splits.train, row) for row in rows}
    if all(probes[str(row)] == _sample_digest(splits.train, row) for row in rows[:2]):
        return probes
    findings.fail("unrepeatable_data", _NOT_REPEATABLE)
    return {}


def _sample_digest(dataset: Data, row: int) -> str:
    dataset = dataset.dataset if isinstance(dataset, DataLoader) else dataset
    with reading_repeatably(dataset, seed=row):
        sample = dataset.__getitems__([row]) if fetches_batches(dataset) else dataset[row]
        return short_digest(sample)
