"""A digest of each row that a run's weights were trained on, for a later `init_from` to avoid."""

import hashlib
import math
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from runner.common import findings
from runner.common.files.atomic import replacing
from runner.common.types import Data
from runner.common.words import counted
from runner.data.adapters import is_map_style
from runner.data.array_data import ArrayData, as_arrays
from runner.data.splits import Splits

_MOST_BYTES = 2**30
_MOST_ROWS = 10**7
_BLOCK_BYTES = 2**22
_MOST_PIXELS = 128
"""How many values of an image or a signal are enough to tell it from any other."""


class TrainedRows(NamedTuple):
    digests: np.ndarray
    chance: float
    """The share of held-out rows that equalled a training row, as in a table of a few flags."""

    @classmethod
    def of(cls, splits: Splits, earlier: Self | None) -> Self | None:
        """The training rows, with the `earlier` run's. None if rows can't be told apart cheaply."""
        if (own := _digests_of(splits.train, splits)) is None:
            return None
        held = _digests_of(splits.val, splits) if "val" in splits.vouched else None
        chance = 0.0
        if held is not None and not np.array_equal(held, own):
            # np.isin would import numpy.ma, in every run.
            ordered = np.sort(own)
            chance = float(np.mean(ordered.take(ordered.searchsorted(held), mode="clip") == held))
        return cls(own if earlier is None else np.union1d(own, earlier.digests), chance)

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """The stored rows, or None if there is no file. Raises ValueError if it is damaged."""
        if not path.is_file():
            return None
        try:
            with np.load(path) as stored:
                return cls(stored["digests"], float(stored["chance"]))
        except (OSError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise ValueError(f"{path} can't be read.") from error

    def write(self, path: Path) -> None:
        with replacing(path, durable=False) as partial, partial.open("wb") as file:
            np.savez(file, format=1, digests=self.digests, chance=self.chance)

    def leave_out_of(self, splits: Splits) -> bool:
        """Drop these rows from the held-out sets. False if a set's rows can't be told apart."""
        own = _digests_of(splits.train, splits)
        for name, data in list(splits.sets().items())[1:]:
            if own is None or (digests := _digests_of(data, splits)) is None:
                return False
            if np.array_equal(digests, own):  # The user means to score the training set.
                continue
            if (seen := self.among(digests)).any():
                _keep_unseen(splits, name, np.flatnonzero(~seen))
        return True

    def among(self, digests: np.ndarray) -> np.ndarray:
        """Which of these rows were trained on. None was, if as many would be equal by chance."""
        seen, by_chance = np.isin(digests, self.digests), self.chance * len(digests)
        is_chance = seen.sum() <= by_chance + 4 * math.sqrt(by_chance * (1 - self.chance))
        return np.zeros_like(seen) if is_chance else seen


def is_known_by_content(data: Data) -> bool:
    """Whether the rows can be recognised by their values, wherever they turn up."""
    if (arrays := as_arrays(data)) is None:
        return hasattr(data, "row_digests")
    inputs, targets = arrays.fields[0], arrays.fields[-1]
    # Windows of a text, each with its next tokens, would match only if they were cut alike.
    are_windows = inputs.ndim == 2 and inputs.shape == targets.shape and "int" in str(inputs.dtype)
    if are_windows and not arrays.names:
        return False
    return 0 < arrays.row_bytes * len(arrays) <= _MOST_BYTES


def _keep_unseen(splits: Splits, name: str, rows: np.ndarray) -> None:
    data = splits.sets()[name]
    found = f"The run of init_from trained on {len(data) - len(rows):,} of the {len(data):,}"
    if len(rows) < min(10, len(data) / 2):
        findings.fail(
            "trained_on_held_out",
            f"{found} {name} rows, which flatters their score. Give rows that it hasn't seen, "
            "or the `split` settings that it had. To train without validation, set split.val=0.",
        )
        return
    findings.decide(f"{found} {name} rows, so only {counted(len(rows), 'row')} are scored.")
    is_array = isinstance(data, ArrayData)
    kept = data.subset(torch.from_numpy(rows)) if is_array else Subset(data, rows.tolist())
    split, _, part = name.partition("/")
    setattr(splits, split, {**splits[split], part: kept} if part else kept)
    if name == "val" and (origins := splits.val_origins):
        splits.val_origins = origins._replace(values=[origins.values[row] for row in rows])


def _digests_of(data: Data, splits: Splits) -> np.ndarray | None:
    return splits.once("row digests", data, lambda _: _compute_digests(data, splits))


def _compute_digests(data: Data, splits: Splits) -> np.ndarray | None:
    """A digest of each row's content if that is at hand, or else of its index in the data."""
    if is_known_by_content(data):
        names = splits.preprocessing.feature_names if splits.preprocessing else None
        arrays = as_arrays(data)
        return data.row_digests() if arrays is None else _digest_arrays(arrays, names)
    whole, rows = _rows_in_whole(data)
    if not splits.digest_as_built or rows is None or whole is not _rows_in_whole(splits.train)[0]:
        return None
    return rows.astype(np.uint64) + _factors([splits.digest_as_built])


def _rows_in_whole(data: Data) -> tuple[Data, np.ndarray | None]:
    rows = np.arange(len(data)) if is_map_style(data) and len(data) <= _MOST_ROWS else None
    while rows is not None and isinstance(data, Subset):
        rows, data = np.asarray(data.indices)[rows], data.dataset
    return data, rows


def _digest_arrays(arrays: ArrayData, feature_names: Sequence[str] | None) -> np.ndarray:
    """A weighted sum of each row's bits. New zero features or padding don't change it."""
    fields = [n for n, name in enumerate(arrays.names or ["x", "y"]) if name != "weight"]
    digests, size = np.zeros(len(arrays), np.uint64), 1 + int(_BLOCK_BYTES / arrays.row_bytes)
    factors = {} if feature_names is None else {0: _factors(feature_names)}
    for rows in torch.arange(len(arrays)).split(size):
        columns = {n: arrays.column(n, rows).cpu().to_dense() for n in fields[: len(arrays.fields)]}
        mask = dict(zip(arrays.names or (), columns.values(), strict=False)).get("attention_mask")
        for number, column in columns.items():
            values = column * mask if mask is not None and column.shape == mask.shape else column
            bits = _bits(values)
            if number not in factors:
                factors[number] = _factors([f"{number} {n}" for n in range(bits.shape[1])])
            digests[rows.numpy()] += bits @ factors[number]
    return digests


def _bits(values: Tensor) -> np.ndarray:
    flat = values.reshape(len(values), -1)
    flat = flat[:, :: flat.shape[1] // _MOST_PIXELS | 1] if values.dim() > 2 else flat
    return flat.real.float().contiguous().numpy().view(np.uint32).astype(np.uint64)


def _factors(names: Sequence[str]) -> np.ndarray:
    """An odd number for each name, but 0 for a `~` feature, which depends on other rows."""
    joined = b"".join(hashlib.sha256(name.encode(errors="replace")).digest()[:8] for name in names)
    counts = np.array([name[0] != "~" for name in names])
    return (np.frombuffer(joined, "<u8") | np.uint64(1)) * counts
