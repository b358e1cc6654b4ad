"""Weights summed by key, for keys that are too many to give each a slot."""

from typing import Self

import torch
from torch import Tensor

from runner.common.types import StateDict
from runner.evaluators.labels import LabelEvaluator
from runner.evaluators.tensors import on_host

COMPACT_ROWS = 1 << 16


class TallyEvaluator(LabelEvaluator):
    """Keeps keys and weights beside its sums. On the CPU, compacts them whenever they double."""

    def __init__(self, prefix: str, ignore_index: int | None) -> None:
        super().__init__(prefix, ignore_index)
        self._chunks: list[tuple[Tensor, Tensor]] = []
        self._room = COMPACT_ROWS

    def _tally(self, keys: Tensor, weights: Tensor) -> None:
        """Keep (M,) or (M, 2) keys with their (M, ...) weights, which must not change later."""
        self._chunks.append((keys, weights))
        self._room -= keys.shape[0]
        if self._room < 0 and on_host(keys):  # on an accelerator, unique would wait for it
            self._compact()

    def _compact(self) -> list[tuple[Tensor, Tensor]]:
        """At most one chunk, on the CPU: the distinct keys in rising order, and their weights."""
        if self._chunks:
            keys, slots = _distinct(torch.cat([k.cpu() for k, _ in self._chunks]))
            weights = torch.cat([w.cpu() for _, w in self._chunks])
            # Each key's weights add up in order of arrival, so compacting early changes no bit.
            totals = weights.new_zeros(len(keys), *weights.shape[1:]).index_add_(0, slots, weights)
            self._chunks, self._room = [(keys, totals)], max(COMPACT_ROWS, len(keys))
        return self._chunks

    def reset(self) -> None:
        super().reset()
        self._chunks, self._room = [], COMPACT_ROWS

    def _get_state(self) -> StateDict:
        return {**super()._get_state(), "tally": self._compact()}

    def _set_state(self, state: StateDict) -> None:
        self._chunks, self._room = state.pop("tally"), COMPACT_ROWS
        super()._set_state(state)

    def _merge_state(self, other: Self) -> None:
        super()._merge_state(other)
        for keys, weights in list(other._chunks):
            self._tally(keys, weights)


def _distinct(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct keys in rising order, and each key's place among them."""
    if keys.ndim == 1:
        distinct, slots = keys.unique(return_inverse=True)
        return distinct, slots
    # A pair is a column's number and a value. unique(dim=0) would be many times slower.
    values, ranks = _distinct(keys[:, 1])
    pairs, slots = _distinct(keys[:, 0].long() * len(values) + ranks)
    columns = (pairs // len(values)).to(keys.dtype)
    return torch.stack((columns, values[pairs % len(values)]), 1), slots
