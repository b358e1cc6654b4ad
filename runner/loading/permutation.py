"""A shuffled order that is computed a block at a time, so it takes no memory and no start-up."""

import math

import numpy as np
import torch
from torch import Tensor

from runner.common.tensors import rng

_ROUNDS, _BLOCK = 8, 2**13


class LazyOrder:
    """The numbers below `rows`, to be read in slices. With no `seed`, they are in their own order.

    A place is written as two digits, and each round of a Feistel network adds a hash of one to the
    other. That can be undone, so no number comes twice. Runs depend on this very order to resume.
    """

    def __init__(self, rows: int, seed: int | None) -> None:
        self.rows = rows
        self._base = np.uint64(math.isqrt(rows - 1) + 1)
        rounds = () if seed is None else range(_ROUNDS)
        self._keys = [np.uint64(rng.derive_seed(seed, number)) for number in rounds]
        self._first, self._held = 0, torch.empty(0, dtype=torch.int64)

    def __getitem__(self, places: slice) -> Tensor:
        start, stop, _ = places.indices(self.rows)
        if not self._first <= start <= stop <= self._first + len(self._held):
            ahead = np.arange(start, min(self.rows, max(stop, start + _BLOCK)), dtype=np.uint64)
            self._first, self._held = start, torch.from_numpy(self._rows_at(ahead))
        return self._held[start - self._first : stop - self._first]

    def _rows_at(self, places: np.ndarray) -> np.ndarray:
        rows = self._scrambled(places)
        # Two digits reach a little beyond `rows`. Going on from there leads back inside.
        while (outside := rows >= self.rows).any():
            rows[outside] = self._scrambled(rows[outside])
        return rows.astype(np.int64)

    def _scrambled(self, places: np.ndarray) -> np.ndarray:
        high, low = np.divmod(places, self._base)
        for key in self._keys:
            high, low = low, (high + _hashed(low + key) % self._base) % self._base
        return high * self._base + low


def _hashed(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)
