"""What the readers of characters and of token ids share: splits, windows and prompts."""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from runner.common.types import Data
from runner.data.array_data import ArrayData, ConvertedData
from runner.data.preprocessing import Inputs
from runner.data.splits import SplitPlan
from runner.errors import DataError, warn

Span = tuple[int, int]


def split_spans(length: int, plan: SplitPlan) -> dict[str, list[Span]]:
    """Training, validation and test follow one another. A fold lies within the training part."""
    end = length - round(length * plan.test)
    if plan.folds > 1:
        low, high = (end * fold // plan.folds for fold in (plan.fold, plan.fold + 1))
    else:
        low, high = max(0, end - round(length * plan.val)), end
    spans = {"train": [(0, low), (high, end)]}
    if plan.val or plan.folds > 1:
        spans["val"] = [(low, high)]
    if plan.test:
        spans["test"] = [(end, length)]
    return spans


def window_batches(length: int, context: int, batch_size: int) -> Iterator[Span]:
    """Batches of consecutive windows. A shorter last window is a batch by itself."""
    whole, step = length - length % context, batch_size * context
    yield from ((start, min(start + step, whole)) for start in range(0, whole, step))
    if whole < length:
        yield whole, length


def prompt_batches(
    prompts: Iterable[tuple[np.ndarray, object]], context: int, batch_size: int
) -> Iterator[Inputs]:
    """From each prompt's ids and how it is shown, to what `Preprocessing.prompts` gives."""
    remaining, cut = iter(prompts), 0
    while batch := list(islice(remaining, batch_size)):
        rows = np.full((len(batch), context), -1, np.int64)
        for row, (ids, _) in zip(rows, batch, strict=True):
            row[: len(ids)] = ids[-context:]
            cut += len(ids) > context
        yield Inputs(torch.from_numpy(rows), {"prompt": [shown for _, shown in batch]})
    if cut:
        which = "a prompt that is" if cut == 1 else f"{cut:,} prompts that are"
        warn(f"The model saw only the last {context:,} tokens (data.context) of {which} longer.")


def windows(ids: np.ndarray, spans: list[Span], context: int, stride: int) -> ArrayData:
    """Views of `ids`, so overlapping rows cost no memory. A row and its targets stay in a span."""
    starts = np.concatenate([np.arange(start, end - context, stride) for start, end in spans])
    fields = (sliding_window_view(ids[:-1], context), sliding_window_view(ids[1:], context))
    return ConvertedData(fields, [np.int64, np.int64]).subset(torch.from_numpy(starts))


def windows_by_split(
    ids: np.ndarray, plan: SplitPlan, context: int, stride: int, held: str
) -> dict[str, Data]:
    """`held` says how much the file holds, as in `a.txt has 9 tokens`."""
    data: dict[str, Data] = {}
    for name, spans in split_spans(len(ids), plan).items():
        if (longest := max(end - start for start, end in spans)) <= context:
            lower = f", or set data.context={longest - 1}" if longest > 1 else ""
            raise DataError(
                f"{held}, which leaves {longest:,} for the {name} split, but one row needs "
                f"{context + 1:,}. Give more text{lower}."
            )
        data[name] = windows(ids, spans, context, stride if name == "train" else context)
    return data
