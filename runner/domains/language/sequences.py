"""What the readers of running text share: splits, windows, prompts and the check for leaks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, pairwise
from typing import Self

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from runner.common import findings
from runner.common.types import Data
from runner.common.words import counted
from runner.data.array_data import ArrayData, ConvertedData
from runner.data.preprocessing import Inputs, Preprocessing
from runner.data.splits import SplitPlan
from runner.errors import DataError

Span = tuple[int, int]
Passage = tuple[int, Callable[[int, int], np.ndarray]]
"""A run of ids: its length, and a function that reads them from a start to an end."""
_PROBES, _PROBE_IDS = 32, 200
_MOST_SEARCHED = 2**22
_BOILERPLATE_COUNT = 8
"""Text that occurs this often, such as a licence, is no leak: new text will have it too."""


class TakesEncoding(Preprocessing):
    """A base for a dataclass with an `encoding`, which `data.encoding` may change for a file."""

    def with_options(self, **options: object) -> Self:
        if options.keys() != {"encoding"}:
            return super().with_options(**options)
        encoding = None if options["encoding"] is None else str(options["encoding"])
        return replace(self, encoding=encoding)  # type: ignore[type-var]


def split_spans(length: int, plan: SplitPlan) -> dict[str, list[Span]]:
    """Each split's spans: training, validation, then test. A fold lies within training's."""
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


def windows(ids: np.ndarray, spans: list[Span], context: int, stride: int) -> ArrayData:
    """Windows as views of `ids`, so overlaps cost no memory. No row leaves its span."""
    starts = np.concatenate([np.arange(start, end - context, stride) for start, end in spans])
    fields = (sliding_window_view(ids[:-1], context), sliding_window_view(ids[1:], context))
    return ConvertedData(fields, [np.int64, np.int64]).subset(torch.from_numpy(starts))


def windows_by_split(
    ids: np.ndarray, plan: SplitPlan, context: int, stride: int, size_text: str
) -> dict[str, Data]:
    """Each split's windows. `size_text` starts a message, as in `a.txt has 9 tokens`."""
    data: dict[str, Data] = {}
    passages: dict[str, list[Passage]] = {}
    for name, spans in split_spans(len(ids), plan).items():
        if (longest := max(end - start for start, end in spans)) <= context:
            lower = f", or set data.context={longest - 1}" if longest > 1 else ""
            raise DataError(
                f"{size_text}, which leaves {longest:,} for the {name} split, but one row needs "
                f"{context + 1:,}. Give more text{lower}."
            )
        data[name] = windows(ids, spans, context, stride if name == "train" else context)
        passages[name] = [passage_of(ids[start:end]) for start, end in spans]
    check_held_out(passages, "Remove the repeated parts from the file.")
    return data


def window_batches(
    passage: Passage, context: int, batch_size: int
) -> Iterator[tuple[torch.Tensor, range]]:
    """Batches of consecutive windows, with their offsets. A shorter last one is a batch alone."""
    length, read = passage
    whole, step = length - length % context, batch_size * context
    for start, end in pairwise(dict.fromkeys([*range(0, whole, step), whole, length])):
        rows = read(start, end).astype(np.int64).reshape(-1, min(context, end - start))
        yield torch.from_numpy(rows), range(start, end, context)


def passage_of(ids: np.ndarray) -> Passage:
    return len(ids), lambda start, end: ids[start:end]


def prompt_batches(
    prompts: Iterable[tuple[np.ndarray, object]], context: int, batch_size: int
) -> Iterator[Inputs]:
    """Batches for `Preprocessing.prompts`, from each prompt's ids and its value in the output."""
    remaining, cut, kept, lost = iter(prompts), 0, 0, 0
    while batch := list(islice(remaining, batch_size)):
        rows = np.full((len(batch), context), -1, np.int64)
        for row, (ids, _) in zip(rows, batch, strict=True):
            row[: len(ids)] = ids[-context:]
            cut += len(ids) > context
            kept, lost = kept + min(context, len(ids)), lost + max(0, len(ids) - context)
        yield Inputs(torch.from_numpy(rows), {"prompt": [shown for _, shown in batch]})
    found = f"The model sees only the last {context:,} tokens of {counted(cut, 'longer prompt')}"
    if lost > kept:
        findings.fail(
            "cut_prompts",
            f"{found}, so {lost / (lost + kept):.0%} of all the prompts' tokens would be ignored. "
            "Shorten them, or train with a larger data.context.",
        )
    elif cut:
        findings.decide(f"{found} (data.context).")


def check_held_out(passages: dict[str, list[Passage]], fix: str) -> None:
    """Fails if much of a held-out split is in `train` too, wherever its rows begin.

    A long training text is searched only in evenly spaced pieces.
    """
    held = {n: _evenly_spaced(passages[n], _PROBES, _PROBE_IDS) for n in passages if n != "train"}
    if not any(held.values()):
        return
    if sum(length for length, _ in passages["train"]) <= _MOST_SEARCHED:
        pieces = [read(0, length) for length, read in passages["train"]]
    else:
        pieces = _evenly_spaced(passages["train"], _PROBES, _MOST_SEARCHED // _PROBES)
    searched = b"".join(map(_as_bytes, pieces))
    for name, probes in held.items():
        copies = sum(_is_copied(_as_bytes(each), searched) for each in probes)
        if 4 * copies > len(probes):
            findings.fail(
                "held_out_copies",
                f"{copies} of {len(probes)} passages from the {name} split are in the training "
                f"text too, so its score would be too good. {fix}",
            )


def _evenly_spaced(passages: Sequence[Passage], count: int, size: int) -> list[np.ndarray]:
    """Up to `count` evenly spaced pieces of `size` ids."""
    starts = np.cumsum([0, *(max(0, length - size + 1) for length, _ in passages)])
    places = np.unique(np.linspace(0, starts[-1] - 1, count).astype(np.int64))[: starts[-1]]
    owners = np.searchsorted(starts, places, "right") - 1
    pairs = zip(owners.tolist(), (places - starts[owners]).tolist(), strict=True)
    return [passages[owner][1](start, start + size) for owner, start in pairs]


def _as_bytes(ids: np.ndarray) -> bytes:
    """A byte for each id. That loses bits, but a probe is too long to match by chance."""
    return (ids % 251 if ids.itemsize > 1 else ids).astype(np.uint8).tobytes()


def _is_copied(probe: bytes, text: bytes) -> bool:
    """Whether `probe` occurs in `text`, but not as often as boilerplate. Overlaps count."""
    count = place = 0
    while count < _BOILERPLATE_COUNT and (place := text.find(probe, place) + 1):
        count += 1
    return 0 < count < _BOILERPLATE_COUNT
