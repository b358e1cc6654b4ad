"""Reads samples of any data set, to see whether its held-out splits give an honest score."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler, Subset

from runner.common import findings
from runner.common.types import Data, Sample
from runner.data.adapters import is_map_style
from runner.data.array_data import ArrayData, as_arrays
from runner.data.leaks import MUCH, Input, as_scores, find_copies, find_overlaps, unlikeness
from runner.data.splits import Splits
from runner.experiment.assembly.labels import samples_at
from runner.loading.dataset_state import position_of_dataset
from runner.tasks.batches import TARGET_KEYS

# Counts and not seconds, so that every process and every repeat comes to the same split.
_MOST_BYTES, _MOST_LOADED, _PROBES = 2**25, 1000, 48
_NO_INPUT = re.compile("|".join([*TARGET_KEYS, r"weight|(.*_)?(id|idx|index|uid)"]))


class _Rows(NamedTuple):
    inputs: list[Input]
    targets: list[Input]


def inputs_if_copied(dataset: Data) -> list[Input]:
    """The inputs of all rows, if a sample of them has copies."""
    with _trying(), position_of_dataset(dataset).kept():
        rows = _affordable(dataset)
        inputs = _read(dataset, rows).inputs
        if len(rows) == len(dataset):
            return inputs
        if find_copies(inputs) is not None:
            blocks = np.array_split(np.arange(len(dataset)), len(dataset) // len(rows))
            return _joined([[_hashes(e) for e in _read(dataset, b).inputs] for b in blocks])
    return []


def check_held_out(splits: Splits) -> None:
    train = _dataset(splits.train)
    for name, data in splits.sets().items():
        if name == "train" or (held := _dataset(data)) is None:
            continue
        is_cut = name.partition("/")[0] in splits.vouched
        checks = {"augmented_held_out": _augmentation}
        if train is not None and held is not train:  # Whoever names the training set means it.
            checks["overlapping_windows"] = _overlap
            if not is_cut:
                checks["held_out_copies"] = _copies
        for check, problem_of in checks.items():
            problem = None
            if not findings.is_allowed(check):
                with _trying(), position_of_dataset(held).kept(), position_of_dataset(train).kept():
                    problem = problem_of(_Pair(name, held, train, splits.preprocessing is None))
            if problem:
                findings.fail(check, problem)


class _Pair(NamedTuple):
    name: str
    held: Data
    train: Data
    is_users: bool
    """Whether the user's code made the sets, and not a reader of files."""


def _augmentation(pair: _Pair) -> str | None:
    if as_arrays(pair.held) is not None:
        return None
    rows = _affordable(pair.held, _PROBES // 2)
    first, second = _read(pair.held, rows), _read(pair.held, rows)
    if _are_equal(first.inputs, second.inputs):
        return None
    # Samples that are made up afresh, target and all, come from the true distribution.
    if not _are_equal(first.targets, second.targets) and not _are_related(first, second):
        return None
    return (
        f"The {pair.name} samples differ each time they are read, as with random augmentation, so "
        "their score is not that of real inputs. Return {'train': ..., 'val': ...} from `data`, "
        "and augment only train."
    )


def _are_related(first: _Rows, second: _Rows) -> bool:
    """Whether two readings of a row are more alike than those of two rows, flipped or not."""
    if not isinstance(values := _joined([first.inputs, second.inputs])[0], np.ndarray):
        return True
    one, other = np.split(np.sort(values.reshape(len(values), -1).astype(np.float32)), 2)
    return bool(np.square(one - other).sum() < np.square(one - np.roll(other, 1, 0)).sum() / 4)


def _copies(pair: _Pair) -> str | None:
    trained, held = _affordable(pair.train), _affordable(pair.held)
    read, count = [_read(pair.train, trained), _read(pair.held, held)], len(trained)
    if (originals := find_copies(_joined([each.inputs for each in read]))) is None:
        return None
    shared = count + np.flatnonzero(originals[count:] < count)
    share, much = len(shared) / len(held), MUCH
    if share < 4 * np.mean(originals[:count] != np.arange(count)):
        much *= 3  # Training rows repeat as often, so new data may well do so.
    else:  # A sample finds only its own part of the copies.
        share = min(1.0, share * len(pair.train) / count)
    if len(shared) < min(3, len(held)) or share <= much:
        return None
    # Inputs that recur with other targets, as short phrases do, give nothing away.
    for targets in map(np.asarray, _joined([each.targets for each in read])):
        same = (targets[shared] == targets[originals[shared]]).reshape(len(shared), -1)
        if same.all(1).mean() < 0.85:
            return None
    return (
        f"{'About ' * (len(trained) < len(pair.train))}{share:.0%} of the {pair.name} rows are "
        "copies of training rows, which flatters their score. Remove them from one side, or give "
        f"no separate {pair.name} data, so that it is cut from the training data without copies."
    )


def _overlap(pair: _Pair) -> str | None:
    probes = _affordable(pair.held, _PROBES)
    ours, theirs = _places(pair.held), _places(pair.train)
    if not pair.is_users and ours is None:
        return None
    rows = _affordable(pair.train, 4 * _PROBES if as_arrays(pair.train) is None else 4096)
    if ours is not None and theirs is not None:  # A window overlaps the one before it.
        order = np.argsort(theirs)
        rows = np.union1d(rows, order[np.searchsorted(theirs[order], ours[probes]) - 1])
    held, trained = _read(pair.held, probes), _read(pair.train, rows)
    for windows, others in zip(held.inputs, trained.inputs, strict=True):
        if not (isinstance(windows, np.ndarray) and isinstance(others, np.ndarray)):
            continue
        if not pair.is_users and windows.dtype.kind != "f":  # Readers of text cut it in time.
            continue
        pairs = find_overlaps(windows, others)
        if pairs is not None and _tell_targets(held.targets, trained.targets, pairs):
            fix = "return {'train': ..., 'val': ...}" if pair.is_users else "save x_val and y_val"
            return (
                f"The {pair.name} samples are windows that overlap those of training, which give "
                f"their targets away. Cut the series in time before making windows, and {fix}."
            )
    return None


def _tell_targets(held: list[Input], trained: list[Input], pairs: np.ndarray) -> bool:
    """Targets that are sequences overlap as their windows do. Single ones must be alike."""
    targets = _joined([held, trained])[0] if held else None
    if not isinstance(targets, np.ndarray) or targets.size > len(targets):
        return True
    ours, theirs = pairs[0], pairs[1] + len(held[0])
    strangers = np.random.default_rng(0).integers(len(targets), size=len(ours))
    near, far = np.stack([ours, theirs]), np.stack([ours, strangers])
    return bool(np.median(unlikeness(as_scores(targets.reshape(-1)), near, far)) < 1)


def _trying() -> suppress:
    """Samples that can't be read or compared prove nothing. Training reports a reading error."""
    return suppress(Exception)


def _dataset(data: Data) -> Data:
    """The rows that a set serves, or None if they can't be told."""
    if isinstance(data, DataLoader):
        sampler = getattr(data.batch_sampler, "sampler", None)
        if (indices := getattr(sampler, "indices", None)) is not None:
            return Subset(data.dataset, indices)
        data = data.dataset if isinstance(sampler, SequentialSampler | RandomSampler) else None
    return data if is_map_style(data) else None


def _places(data: Data) -> np.ndarray | None:
    """Where a part's rows are in the whole that it was cut from."""
    if isinstance(data, ArrayData) and data.rows is not None:
        return data.rows.cpu().numpy()
    return np.asarray(data.indices) if isinstance(data, Subset) else None


def _affordable(dataset: Data, most: int | None = None) -> np.ndarray:
    """All rows, or as many random ones as are cheap to read."""
    first = _read(dataset, np.zeros(1, int))
    size = sum(each.nbytes if isinstance(each, np.ndarray) else 8 for each in first.inputs)
    most = most or (_MOST_LOADED if as_arrays(dataset) is None else len(dataset))
    count = min(len(dataset), most, max(8, _MOST_BYTES // max(1, size)))
    return np.sort(np.random.default_rng([len(dataset)]).choice(len(dataset), count, False))


def _read(dataset: Data, rows: np.ndarray) -> _Rows:
    if (arrays := as_arrays(dataset)) is not None:
        places = torch.from_numpy(rows)
        batch = arrays.pack(arrays.column(n, places) for n in range(len(arrays.fields)))
        given, wanted = _sides(batch)
        return _Rows([*map(np.asarray, _leaves(given))], [*map(np.asarray, _leaves(wanted))])
    samples = [[list(_leaves(part)) for part in _sides(s)] for s in samples_at(dataset, rows)]
    inputs, targets = (
        [_stacked(values) for values in zip(*side, strict=True)]
        for side in zip(*samples, strict=True)
    )
    # Beside an image or a row of features, text is a name or a path.
    pairs = list(zip(inputs, samples[0][0], strict=True))
    if any(isinstance(leaf, np.ndarray) and leaf.ndim for _, leaf in pairs):
        inputs = [each for each, leaf in pairs if isinstance(leaf, np.ndarray)]
    return _Rows(inputs, targets)


def _sides(sample: Sample) -> tuple[object, object]:
    """The inputs and the target."""
    if isinstance(sample, Mapping):
        inputs = [sample[key] for key in sorted(sample) if not _NO_INPUT.fullmatch(key)]
        return inputs, [sample[key] for key in TARGET_KEYS if key in sample]
    if isinstance(sample, tuple | list) and len(sample) > 1 and not np.isscalar(sample[0]):
        return tuple(sample[:-1]), sample[1 if len(sample) == 3 else -1]
    return (sample[:1], sample[1:]) if isinstance(sample, tuple) else (sample, ())


def _leaves(value: object) -> Iterator[np.ndarray | str | bytes]:
    if isinstance(value, Tensor):
        value = value.detach().cpu().to_dense()
        yield (value.float() if value.dtype is torch.bfloat16 else value).numpy()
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
    """Narrow arrays stay as they are, as their rows may be equal by chance."""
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
