"""How many rows a ready-made batch has, which is its weight in a mean over batches."""

from collections.abc import Mapping
from contextlib import suppress

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from runner.common.tensors.containers import parts_of
from runner.common.types import Batch
from runner.errors import DataError
from runner.tasks.batches import first_tensor, target_of


def count_rows(batch: Batch, samples: int | None = None) -> tuple[int, bool]:
    """The rows, and whether they are certain. `samples` is how many were collated, if known."""
    of_parts = _shared((parts_of(batch) or {}).values()) if type(batch) in (list, tuple) else None
    possible = of_parts or _possible(batch)
    # A collate function may drop samples, or make several rows of each.
    if samples is not None and (_has_axis(batch, samples) or len(possible or ()) != 1):
        return samples, True
    if possible is None or len(possible) == 1:
        return min(possible or {1}), True
    with suppress(DataError):
        if len(of_target := _possible(target_of(batch)) or set()) == 1:
            return of_target.pop(), False
    return (1 if (first := first_tensor(batch)) is None else len(first)), False


def has_rows(value: Batch) -> bool:
    parts = (parts_of(value) or {}).values()
    return all(_possible(part) for part in parts) and bool(_shared(parts))


def _possible(value: Batch) -> set[int] | None:
    """What the number of rows could be. None if `value` doesn't tell."""
    if isinstance(value, PackedSequence):
        return {int(value.batch_sizes[0])}
    if isinstance(value, Tensor):
        return {value.size(0)} if value.dim() else None
    if isinstance(getattr(type(value), "num_graphs", None), property):  # PyTorch Geometric's batch.
        return {value.num_graphs}
    if (parts := parts_of(value)) is None:
        return {value.shape[0]} if getattr(value, "ndim", 0) else None
    shared = _shared(parts.values())
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        return {len(value)} | (shared or set())  # An item for each row, or several inputs.
    return shared


def _shared(parts: Batch) -> set[int] | None:
    known = [each for each in map(_possible, parts) if each is not None]
    return set.intersection(*known) if known else None


def _has_axis(batch: Batch, size: int) -> bool:
    """Sequences may have time as their first axis."""
    if isinstance(batch, Tensor):
        return size in (
            batch.size(axis) for axis in range(1 if batch.is_nested else min(2, batch.dim()))
        )
    parts = batch.values() if isinstance(batch, Mapping) else batch
    return isinstance(batch, Mapping | list | tuple) and any(_has_axis(p, size) for p in parts)
