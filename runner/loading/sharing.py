"""Each process's share of a batch."""

import torch
from torch import Tensor

from runner.common.tensors.containers import map_parts, moves_itself, parts_of
from runner.common.types import Batch
from runner.distributed.ranks import Ranks
from runner.loading.base import MicroBatch


def own_part(batch: Batch, rank: int, size: int, full: int) -> tuple[Batch, int]:
    """A process's share of a batch's indices or samples. An empty share gets filler, as 0 rows.

    Batch norm fails on a single row, so a short batch goes to fewer processes than a `full` one.
    """
    least = 2 if full >= 2 * size else 1
    sharers = max(1, min(size, len(batch) // least))
    if rank >= sharers:
        return batch[:least], 0
    part = batch[rank::sharers]
    return part, len(part)


def own_micro_batch(batch: Batch, rows: int, number: int, ranks: Ranks) -> MicroBatch:
    """A share of a ready-made batch. One that can't be cut by rows goes whole to one process."""
    taken, own = own_part(range(rows), ranks.rank, ranks.size, rows)

    def cut(field: Batch) -> Batch:
        if isinstance(field, Tensor) and field.layout == torch.strided:
            if field.shape[:1] == (rows,):
                return field[taken.start : taken.stop : taken.step].contiguous()
        elif not moves_itself(field) and parts_of(field):
            return map_parts(field, cut)
        raise TypeError

    try:
        return cut(batch), own
    except TypeError:
        return batch, rows if number % ranks.size == ranks.rank else 0
