"""Checks that a held-out score is honest: no random augmentation, no copies of training rows.

Samples that can't be read or compared prove nothing, so errors are ignored. Training reports them.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler, Subset

from runner.common import findings
from runner.common.types import Data, Sample
from runner.data.adapters import is_map_style
from runner.data.array_data import ArrayData, as_arrays
from runner.data.leaks import MOST_SHARED, Input, as_scores, find_copies, find_overlaps, unlikeness
from runner.data.splits import Splits
from runner.loading.dataset_state import position_of_dataset
from runner.loading.samples import as_array, samples_at
from runner.tasks.batches import TARGET_KEYS

# Limits are counts, not seconds, so that every process and every repeat makes the same split.
_MOST_BYTES, _MOST_LOADED, _PROBES = 2**25, 1000, 48
_NOT_AN_INPUT = re.compile("|".join([*TARGET_KEYS, r"weight|(.*_)?(id|idx|index|uid)"]))


def inputs_if_copied(dataset: Data) -> list[Input]:
    """The inputs of all rows, if a sample of the rows has copies. Otherwise none."""
    with suppress(Exception), position_of_dataset(dataset).kept():
        reader = _Reader(dataset)
        rows = reader.affordable_rows()
        inputs = reader.read(rows).inputs
        if len(rows) == len(dataset):
            return inputs
        if find_copies(inputs) is not None:
            blocks = np.array_split(np.arange(len(dataset)), len(dataset) // len(rows))
            return _joined([list(map(_hashes, reader.read(block).inputs)) for block in blocks])
    return []


def check_held_out(splits: Splits) -> None:
    """Fail a check for each held-out set whose score would mislead."""
    train = _Reader(_served_rows(splits.train))
    for name, data in splits.sets().items():
        if name == "train" or (held := _served_rows(data)) is None:
            continue
        reader, is_users = _Reader(held), splits.preprocessing is None
        checks = {"augmented_held_out": partial(_augmentation_problem, name, reader)}
        # A user who gives the training set itself as held-out data means to score that.
        if train.dataset is not None and held is not train.dataset:
            checks["overlapping_windows"] = partial(_overlap_problem, name, reader, train, is_users)
            if name.partition("/")[0] not in splits.vouched:
                checks["held_out_copies"] = partial(_copies_problem, name, reader, train)
        for check, find_problem in checks.items():
            problem = None
            if not findings.is_allowed(check):
                with suppress(Exception), position_of_dataset(held, train.dataset).kept():
                    problem = find_problem()
            if problem:
                findings.fail(check, problem)


class _Rows(NamedTuple):
    inputs: list[Input]
    targets: list[Input]


class _Reader:
    """Reads rows of one data set as arrays, and keeps what several checks need."""

    def __init__(self, dataset: Data) -> None:
        self.dataset = dataset

    @cached_property
    def arrays(self) -> ArrayData | None:
        return as_arrays(self.dataset)

    @cached_property
    def row_bytes(self) -> int:
        inputs = self.read(np.zeros(1, int)).inputs
        return sum(each.nbytes if isinstance(each, np.ndarray) else 8 for each in inputs)

    @cached_property
    def rows_in_whole(self) -> np.ndarray | None:
        """Where the rows are in the data set that they were cut from, if they were."""
        if isinstance(self.dataset, ArrayData) and self.dataset.rows is not None:
            return self.dataset.rows.cpu().numpy()
        return np.asarray(self.dataset.indices) if isinstance(self.dataset, Subset) else None

    @cached_property
    def sample(self) -> tuple[int, _Rows]:
        """How many rows can be read cheaply, and those rows."""
        rows = self.affordable_rows()
        return len(rows), self.read(rows)

    def affordable_rows(self, most: int | None = None) -> np.ndarray:
        """All rows, or as many random ones as are cheap to read."""
        rows = len(self.dataset)
        most = most or (_MOST_LOADED if self.arrays is None else rows)
        count = min(rows, most, max(8, _MOST_BYTES // max(1, self.row_bytes)))
        return np.sort(np.random.default_rng([rows]).choice(rows, count, False))

    def read(self, rows: np.ndarray) -> _Rows:
        if (arrays := self.arrays) is not None:
            indices = torch.from_numpy(rows)
            batch = arrays.pack(arrays.column(n, indices) for n in range(len(arrays.fields)))
            given, wanted = map(_leaves, _sides(batch))
            return _Rows([*map(np.asarray, given)], [*map(np.asarray, wanted)])
        sides = map(_sides, samples_at(self.dataset, rows))
        samples = [(list(_leaves(given)), list(_leaves(wanted))) for given, wanted in sides]
        inputs, targets = (
            [_stacked(values) for values in zip(*side, strict=True)]
            for side in zip(*samples, strict=True)
        )
        # Beside an image or a row of features, text is only a name or a path.
        pairs = list(zip(inputs, samples[0][0], strict=True))
        if any(isinstance(leaf, np.ndarray) and leaf.ndim for _, leaf in pairs):
            inputs = [each for each, leaf in pairs if isinstance(leaf, np.ndarray)]
        return _Rows(inputs, targets)


def _augmentation_problem(name: str, held: _Reader) -> str | None:
    if held.arrays is not None:
        return None
    rows = held.affordable_rows(_PROBES // 2)
    first, second = held.read(rows), held.read(rows)
    if _are_equal(first.inputs, second.inputs):
        return None
    # Samples that are generated afresh, target and all, come from the true distribution.
    if not _are_equal(first.targets, second.targets) and not _are_related(first, second):
        return None
    return (
        f"The {name} samples differ each time they are read, as with random augmentation, so "
        "their score is not that of real inputs. Return {'train': ..., 'val': ...} from `data`, "
        "and augment only train."
    )


def _are_related(first: _Rows, second: _Rows) -> bool:
    """Whether two readings of a row are more alike than those of two rows, flipped or not."""
    if not isinstance(values := _joined([first.inputs, second.inputs])[0], np.ndarray):
        return True
    one, other = np.split(np.sort(values.reshape(len(values), -1).astype(np.float32)), 2)
    return bool(np.square(one - other).sum() < np.square(one - np.roll(other, 1, 0)).sum() / 4)


def _copies_problem(name: str, held_out: _Reader, train: _Reader) -> str | None:
    (count, trained), (held_count, held) = train.sample, held_out.sample
    if (originals := find_copies(_joined([trained.inputs, held.inputs]))) is None:
        return None
    shared = count + np.flatnonzero(originals[count:] < count)
    share, allowed = len(shared) / held_count, MOST_SHARED
    if share < 4 * np.mean(originals[:count] != np.arange(count)):
        allowed *= 3  # Training rows repeat about as often, so new data may well do so too.
    else:  # A sample of the training rows finds only its own part of the copies.
        share = min(1.0, share * len(train.dataset) / count)
    if len(shared) < min(3, held_count) or share <= allowed:
        return None
    # Inputs that recur with other targets, as short phrases do, give nothing away.
    for targets in map(np.asarray, _joined([trained.targets, held.targets])):
        same = (targets[shared] == targets[originals[shared]]).reshape(len(shared), -1)
        if same.all(1).mean() < 0.85:
            return None
    about = "About " if count < len(train.dataset) else ""
    return (
        f"{about}{share:.0%} of the {name} rows are copies of training rows, which flatters their "
        f"score. Remove them from one side, or give no separate {name} data, so that it is cut "
        "from the training data without copies."
    )


def _overlap_problem(name: str, held_out: _Reader, train: _Reader, is_users: bool) -> str | None:
    """The problem, if windows overlap. `is_users` is False if a reader made the sets."""
    probes = held_out.affordable_rows(_PROBES)
    held_at, train_at = held_out.rows_in_whole, train.rows_in_whole
    if not is_users and held_at is None:
        return None
    rows = train.affordable_rows(4 * _PROBES if train.arrays is None else 4096)
    if held_at is not None and train_at is not None:  # A window overlaps the one before it.
        order = np.argsort(train_at)
        rows = np.union1d(rows, order[np.searchsorted(train_at[order], held_at[probes]) - 1])
    held, trained = held_out.read(probes), train.read(rows)
    for windows, others in zip(held.inputs, trained.inputs, strict=True):
        if not (isinstance(windows, np.ndarray) and isinstance(others, np.ndarray)):
            continue
        if not is_users and windows.dtype.kind != "f":
            continue  # A reader of text splits it before making windows.
        pairs = find_overlaps(windows, others)
        if pairs is not None and _gives_targets_away(held.targets, trained.targets, pairs):
            fix = "return {'train': ..., 'val': ...}" if is_users else "save x_val and y_val"
            return (
                f"The {name} samples are windows that overlap those of training, which give "
                f"their targets away. Cut the series in time before making windows, and {fix}."
            )
    return None


def _gives_targets_away(held: list[Input], trained: list[Input], pairs: np.ndarray) -> bool:
    """Whether overlapping windows share targets. Sequences do; single ones must be alike."""
    targets = _joined([held, trained])[0] if held else None
    if not isinstance(targets, np.ndarray) or targets.size > len(targets):
        return True
    ours, theirs = pairs[0], pairs[1] + len(held[0])
    random_rows = np.random.default_rng(0).integers(len(targets), size=len(ours))
    near, far = np.stack([ours, theirs]), np.stack([ours, random_rows])
    return bool(np.median(unlikeness(as_scores(targets.reshape(-1)), near, far)) < 1)


def _served_rows(data: Data) -> Data:
    """The rows that a set or its DataLoader serves, or None if they aren't known."""
    if isinstance(data, DataLoader):
        sampler = getattr(data.batch_sampler, "sampler", None)
        if (indices := getattr(sampler, "indices", None)) is not None:
            return Subset(data.dataset, indices)
        data = data.dataset if isinstance(sampler, SequentialSampler | RandomSampler) else None
    return data if is_map_style(data) else None


def _sides(sample: Sample) -> tuple[object, object]:
    """A sample's inputs and its target."""
    if isinstance(sample, Mapping):
        inputs = [sample[key] for key in sorted(sample) if not _NOT_AN_INPUT.fullmatch(key)]
        return inputs, [sample[key] for key in TARGET_KEYS if key in sample]
    if isinstance(sample, tuple | list) and len(sample) > 1 and not np.isscalar(sample[0]):
        return tuple(sample[:-1]), sample[1 if len(sample) == 3 else -1]
    return (sample[:1], sample[1:]) if isinstance(sample, tuple) else (sample, ())


def _leaves(value: object) -> Iterator[np.ndarray | str | bytes]:
    if isinstance(value, Tensor):
        yield as_array(value)
    elif isinstance(value, str | bytes):
        yield value
    elif isinstance(value, Mapping | tuple) or (
        isinstance(value, list) and not all(isinstance(each, int | float) for each in value[:1])
    ):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(part)
    elif (array := np.asarray(value)).dtype.kind not in "biuf":
        raise TypeError(f"A {type(value).__name__} can't be compared.")
    elif array.size:
        yield array


def _stacked(values: Sequence[np.ndarray | str | bytes]) -> Input:
    shapes = {value.shape if isinstance(value, np.ndarray) else None for value in values}
    return np.stack(values) if len(shapes) == 1 and None not in shapes else _hashes(values)


def _hashes(values: Input | Sequence[np.ndarray | str | bytes]) -> Input:
    """A hash for each row. Narrow arrays are kept, as their rows may be equal by chance."""
    if isinstance(values, np.ndarray) and values[0].size <= 64:
        return values
    return [hash(v.tobytes() if isinstance(v, np.ndarray) else v) for v in values]


def _joined(parts: Sequence[list[Input]]) -> list[Input]:
    """The rows of several readings, end to end."""
    joined: list[Input] = []
    for pieces in zip(*parts, strict=True):
        arrays = [each for each in pieces if isinstance(each, np.ndarray)]
        if len(arrays) < len(pieces):
            joined.append([row for each in pieces for row in _hashes(list(each))])
        elif arrays[0].ndim == 2:  # Each set of tokens is padded to its own longest row.
            joined.append(np.concatenate([a[:, : min(b.shape[1] for b in arrays)] for a in arrays]))
        else:
            joined.append(np.concatenate(arrays))
    return joined


def _are_equal(first: list[Input], second: list[Input]) -> bool:
    pairs = zip(first, second, strict=True)
    return all(np.array_equal(np.asarray(a), np.asarray(b), equal_nan=True) for a, b in pairs)
