"""Weights summed by key, for keys that are too many to give each a slot."""

from typing import Any, Self

import torch
from torch import Tensor

from runner.evaluators.labels import LabelEvaluator
from runner.evaluators.tensors import on_host

FOLD_ROWS = 1 << 16


class Tally:
    """Keeps batches as they come. On the CPU, it folds equal keys whenever it has doubled."""

    def __init__(self, chunks: list[tuple[Tensor, Tensor]] | None = None) -> None:
        self.chunks = chunks or []
        self._room = FOLD_ROWS

    def add(self, keys: Tensor, weights: Tensor) -> None:
        """Keep (M,) keys with their (M, ...) weights. The caller must not change them later."""
        self.chunks.append((keys, weights))
        self._room -= keys.shape[0]
        if self._room < 0 and on_host(keys):  # on an accelerator, unique would wait for it
            self.fold()

    def extend(self, other: "Tally") -> None:
        for keys, weights in list(other.chunks):
            self.add(keys, weights)

    def fold(self) -> list[tuple[Tensor, Tensor]]:
        """At most one chunk, on the CPU: the distinct keys in rising order, and their weights."""
        if self.chunks:
            keys, weights = (
                torch.cat([part.cpu() for part in parts])
                for parts in zip(*self.chunks, strict=True)
            )
            keys, slots = keys.unique(return_inverse=True)
            # Each key's weights add up in order of arrival, so when a fold happens changes no bit.
            totals = weights.new_zeros(len(keys), *weights.shape[1:]).index_add_(0, slots, weights)
            self.chunks, self._room = [(keys, totals)], max(FOLD_ROWS, len(keys))
        return self.chunks


class TallyEvaluator(LabelEvaluator):
    """An evaluator whose state is a tally as well as sums."""

    def __init__(self, prefix: str, ignore_index: int | None) -> None:
        super().__init__(prefix, ignore_index)
        self._tally = Tally()

    def reset(self) -> None:
        super().reset()
        self._tally = Tally()

    def _get_state(self) -> dict[str, Any]:
        return {**super()._get_state(), "tally": self._tally.fold()}

    def _set_state(self, state: dict[str, Any]) -> None:
        self._tally = Tally(state.pop("tally"))
        super()._set_state(state)

    def _merge_state(self, other: Self) -> None:
        super()._merge_state(other)
        self._tally.extend(other._tally)
