"""Finds rows that give each other away, so that no score is measured on what was trained on."""

import math
from collections.abc import Hashable, Iterable, Sequence
from itertools import islice

import numpy as np

Input = np.ndarray | Sequence[Hashable]
"""One of the model's inputs, for every row: an array of numbers, or a list of whole contents,
such as texts or the digests of files. Equal contents are never put down to chance."""

MOST_SHARED = 0.05
"""The share of a held-out set that may also be in training. Public benchmarks have a little."""

_NARROW = 64
"""A row of more numbers than this is digested as a whole."""
_WIDEST, _MOST_CELLS = 512, 2**25
"""Arrays beyond these sizes are not checked by column for rows that are equal by chance."""
_COMMON = 20
"""Content in more than 1 of this many rows, such as a blank, will be in new data too."""


def find_copies(inputs: Sequence[Input]) -> np.ndarray | None:
    """For each row, the first row of which it is a copy, or itself. None if there are no copies.

    Rows that may be equal by chance, as in a table of a few yes/no columns, are not copies.
    """
    if not (identifying := [column for each in inputs for column in _row_keys(each)]):
        return None
    keys = _hash_columns(identifying)
    if np.diff(np.sort(keys)).all():
        return None
    _, first, which, sizes = np.unique(keys, True, True, True)
    others, rows = sizes[which] - 1, len(keys)
    chance = np.zeros(rows)
    arrays = [each for each in inputs if isinstance(each, np.ndarray) and _is_small(each)]
    if len(arrays) == len(inputs):
        columns = _without_one_hot(c for each in arrays for c in each.reshape(rows, -1).T)
        chance = _expected_by_chance(columns, others) / others.clip(1)
    rare = (chance < 0.1) & (others < max(2, rows // _COMMON))
    copied, expected = rare & (others > 0), chance[rare].sum()
    if copied.sum() <= 4 * expected + 8 * math.sqrt(expected):
        return None
    return np.where(copied, first[which], np.arange(rows))


def find_overlaps(held: np.ndarray, trained: np.ndarray) -> np.ndarray | None:
    """(held-out, training) pairs of windows, if most held-out ones continue a training one."""
    fewest = 3 if held.dtype.kind == "f" else 12  # Short runs of tokens recur in any text.
    for axis in range(1, held.ndim):
        if held.shape[axis] <= fewest or held.shape[1:] != trained.shape[1:]:
            continue
        ours, theirs = _step_hashes(held, axis), _step_hashes(trained, axis)
        pairs = _continuations(ours, theirs, fewest)
        # Backwards, rows overlap only by chance, as those of a few symbols often do.
        is_most = 2 * len(pairs) > len(held) >= 8
        if is_most and 4 * len(_continuations(ours[:, ::-1], theirs, fewest)) < len(pairs):
            return np.array(pairs).T
    return None


def find_near_copies(columns: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray] | None:
    """Pairs of rows that are all but equal, if many are, and pairs that are only neighbours."""
    varied = (column for column in columns if len(np.unique(column[:2000])) >= 30)
    if len(chosen := list(islice(varied, _NARROW))) < 6 or len(chosen[0]) < 100:
        return None
    random = np.random.default_rng(0)
    rows = random.choice(len(chosen[0]), min(len(chosen[0]), 8000), replace=False)
    x = standardised(np.column_stack([column[rows] for column in chosen])).astype(np.float32)
    # Where the columns follow from a few causes, any row has a very close neighbour.
    if x.shape[1] ** 2 < 4 * np.square(x.T @ x / len(x)).sum():
        return None
    distances = np.square(x).sum(1) - 2 * x[:200] @ x.T
    np.fill_diagonal(distances, np.inf)
    nearest, further = np.argpartition(distances, [0, 30])[:, [0, 30]].T
    close, apart = (np.median(np.abs(x[:200] - x[other]), 1) for other in (nearest, further))
    if (is_twin := close < apart / 5).mean() < 0.25:
        return None
    near, far = (rows[np.stack([np.arange(len(other)), other])] for other in (nearest, further))
    return near[:, is_twin], far[:, is_twin]


def _step_hashes(windows: np.ndarray, axis: int) -> np.ndarray:
    """A hash of each step along the axis."""
    steps = np.moveaxis(windows, axis, 1)[..., None]
    return _hash_columns(list(np.moveaxis(_spaced_values(steps, 2, 6), 2, 0)))


def _spaced_values(array: np.ndarray, axis: int, count: int) -> np.ndarray:
    """Some evenly spaced values from `axis` onwards, in one last axis."""
    shape = array.shape[axis:]
    places = np.unique(np.linspace(0, math.prod(shape) - 1, count).astype(int))
    return np.stack([array[(..., *at)] for at in np.transpose(np.unravel_index(places, shape))], -1)


def _continuations(held: np.ndarray, trained: np.ndarray, fewest: int) -> list[tuple[int, int]]:
    """Each held-out row that begins as some training row ends, with the nearest such row."""
    length, pairs = held.shape[1], []
    shifts = length - max(fewest, length // 4)
    starts = np.ascontiguousarray(trained[:, 1 : 1 + shifts].T)
    for place, steps in enumerate(held):
        if (steps[: length - shifts] == steps[0]).all():
            continue  # The window is padding or silence.
        at, rows = np.divmod(np.flatnonzero(starts == steps[0]), len(trained))
        begins = (trained[rows, at + 2] == steps[1]) & (trained[rows, at + 3] == steps[2])
        for shift, row in zip(at[begins][:20].tolist(), rows[begins][:20].tolist(), strict=True):
            if (trained[row, shift + 1 :] == steps[: length - shift - 1]).all():
                pairs.append((place, row))
                break
    return pairs


def unlikeness(values: np.ndarray, near: np.ndarray, far: np.ndarray) -> np.ndarray:
    """For each column, how much pairs of `near` rows differ, as a share of what `far` ones do.

    Two standard errors are added, so that a few pairs prove nothing. A constant gives 1.
    """
    close, apart = (np.square(values[a] - values[b]) for a, b in (near, far))
    error = np.sqrt((close.var(0) + apart.var(0)) / len(close))
    usual = apart.mean(0)
    ratio = close.mean(0) / usual.clip(1e-12)
    return np.where(usual > 1e-12, ratio + 2 * np.sqrt(ratio) * error / usual.clip(1e-12), 1.0)


def as_scores(targets: np.ndarray) -> np.ndarray:
    """Columns in which like targets are close. Class ids have no order, so each gets a point."""
    if targets.dtype.kind in "iu" and targets.ndim == 1:
        ids = np.unique(targets, return_inverse=True)[1]
        return np.random.default_rng(0).normal(size=(ids.max() + 1, 8))[ids]
    return standardised(targets.reshape(len(targets), -1)[:, :8])


def standardised(values: np.ndarray) -> np.ndarray:
    """Standard scores, with missing values filled by the mean and outliers clipped."""
    known = np.isfinite(values)
    values = np.where(known, values, 0).astype(np.float64)
    values = np.where(known, values, values.sum(0) / known.sum(0).clip(1))
    values = values.clip(*np.quantile(values, [0.01, 0.99], axis=0))
    return (values - values.mean(0)) / values.std(0).clip(1e-12)


def _row_keys(each: Input) -> list[np.ndarray]:
    """One number for each row, equal for equal rows. Nothing for an input without values."""
    if not isinstance(each, np.ndarray):
        return [np.fromiter(map(hash, each), np.int64, len(each))]
    width = math.prod(each.shape[1:])
    if each.ndim == 1 or width > _NARROW:
        return [each if each.ndim == 1 else _digests(each)]
    return [_hash_rows(each.reshape(len(each), width))] if each.size else []


def _hash_rows(rows: np.ndarray) -> np.ndarray:
    """A hash of each row, made in blocks so that a mapped file is read once."""
    return np.concatenate(
        [_hash_columns(list(rows[n : n + 2**14].T)) for n in range(0, len(rows), 2**14)]
    )


def _is_small(array: np.ndarray) -> bool:
    width = math.prod(array.shape[1:])
    return width <= _NARROW or (width <= _WIDEST and array.size <= _MOST_CELLS)


def _without_one_hot(columns: Iterable[np.ndarray]) -> list[np.ndarray]:
    """Joins flags that exclude each other, which would pass for independent evidence."""
    joined: list[np.ndarray] = []
    category = None
    for column in map(np.ascontiguousarray, columns):
        is_set = column != column.min()
        if (is_set & (column != column.max())).any():
            joined.append(column)
        elif category is None or category[is_set].any():
            joined.append(category := is_set.astype(np.int32))
        else:
            category[is_set] = category.max() + 1
    return joined


def _expected_by_chance(columns: list[np.ndarray], others: np.ndarray) -> np.ndarray:
    """How many other rows would equal each row by chance."""
    rows = len(others)
    expected, keys, commonness = np.full(rows, rows - 1.0), np.zeros(rows, np.uint64), []
    for place, column in enumerate(columns):
        keys += (hashed := _hashed(column, place))
        shares = _shares(hashed)
        expected *= shares
        commonness.append(shares.mean())
    # Columns depend on each other, so rows that differ in one column alone give a second estimate.
    for place in np.argsort(commonness, kind="stable")[:6].tolist():
        hashed = _hashed(columns[place], place)
        _, which, sizes = np.unique(keys - hashed, return_inverse=True, return_counts=True)
        shares = _shares(hashed).clip(max=0.75)
        expected = np.maximum(expected, (sizes[which] - 1 - others) * shares / (1 - shares))
    return expected


def _shares(hashed: np.ndarray) -> np.ndarray:
    """The share of rows that have each row's value. Buckets are much quicker than sorting."""
    buckets = (hashed >> np.uint64(44)).astype(np.intp)
    return np.bincount(buckets)[buckets] / len(buckets)


def _hash_columns(columns: Sequence[np.ndarray]) -> np.ndarray:
    keys = np.zeros(columns[0].shape, np.uint64)
    for place, column in enumerate(columns):
        keys += _hashed(column, place)
    return keys


def _hashed(column: np.ndarray, place: int) -> np.ndarray:
    """SplitMix64 of each value, different for each place in the row."""
    if column.dtype.kind in "fc":
        column = (column.real.astype(np.float64) + 0.0).view(np.uint64)  # Adding turns -0 into 0.
    return split_mix(column.astype(np.uint64) + np.uint64((place + 1) * 0x9E3779B97F4A7C15 % 2**64))


def split_mix(bits: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser. It overwrites `bits`. Stored runs' lazy orders depend on it."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    return bits ^ (bits >> np.uint64(31))


def _digests(array: np.ndarray) -> np.ndarray:
    """A number for each wide row. Only rows that agree in a few places are read whole."""
    keys = _hash_rows(_spaced_values(array, 1, _NARROW // 2))
    _, which, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    alike = np.flatnonzero(sizes[which] > 1)
    keys[alike] = np.array([hash(array[row].tobytes()) for row in alike], np.int64).view(np.uint64)
    return keys
