"""What the readers of characters and of token ids share: splits, windows and prompts."""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
import torch

from runner.data.preprocessing import Inputs
from runner.data.splits import SplitPlan
from runner.errors import warn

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
