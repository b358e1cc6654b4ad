"""Where the tokens of a batch's texts go, so that a transformer computes on few."""

import heapq
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

_WIDTH_STEP = 1.04


class Layout(NamedTuple):
    slots: np.ndarray
    """For each token, text after text, its index in the flattened rows. Texts may share slots."""
    shape: tuple[int, int]
    ranks: np.ndarray
    """A number for each text. The texts that share a slot have consecutive ones."""

    def owners(self, texts: np.ndarray) -> np.ndarray:
        """The lowest and the highest rank of each slot's texts. `texts` has each token's text."""
        none = len(self.ranks)
        lowest, highest = np.full((2, self.shape[0] * self.shape[1]), [[none], [-1]])
        np.minimum.at(lowest, self.slots, self.ranks[texts])
        np.maximum.at(highest, self.slots, self.ranks[texts])
        return np.stack([lowest, np.maximum(lowest, highest)]).reshape(2, *self.shape)


def end_to_end(lengths: Sequence[int], width: int) -> Layout:
    """Several texts in a row. The longest goes first, to the emptiest row, to keep them even."""
    most, longest_first = max(width, *lengths), np.argsort(np.negative(lengths), kind="stable")
    places = np.empty((len(lengths), 2), np.int64)
    for count in range(-(-sum(lengths) // most), len(lengths) + 1):
        rows = [(0, row) for row in range(count)]
        for text in longest_first.tolist():
            used, row = places[text] = rows[0]
            heapq.heapreplace(rows, (used + lengths[text], row))
        if (widest := max(rows)[0]) <= most:
            break
    shifts = places[:, 1] * widest + places[:, 0] - (np.cumsum(lengths) - lengths)
    slots = np.repeat(shifts, lengths) + np.arange(sum(lengths))
    return Layout(slots, (count, widest), np.arange(len(lengths)))


class PrefixTree:
    """Texts in lexical order, in which each shares its start with the one before it."""

    def __init__(self, texts: Sequence[np.ndarray]) -> None:
        self.order = sorted(range(len(texts)), key=lambda text: texts[text].tobytes())
        self.lengths = [len(texts[text]) for text in self.order]
        self.common = [0, *(common_start([texts[a], texts[b]]) for a, b in pairwise(self.order))]

    def widths(self, widest: int) -> Iterator[int]:
        """Widths to choose from. A wide row repeats fewer tokens, but its attention costs more."""
        width, most = max(self.lengths), min(widest, sum(self.lengths) - sum(self.common))
        while width < most:
            yield width
            width = int(width * _WIDTH_STEP) + 1
        yield max(most, *self.lengths)

    def shape(self, width: int) -> tuple[int, int]:
        places = list(self._places(width))
        return places[-1][0] + 1, max(end for _, _, end in places)

    def layout(self, width: int) -> Layout:
        shape, previous = self.shape(width), np.zeros(0, np.int64)
        slots: dict[int, np.ndarray] = {}
        for text, length, (row, start, end) in zip(
            self.order, self.lengths, self._places(width), strict=True
        ):
            own = row * shape[1] + np.arange(start, end)
            slots[text] = previous = np.concatenate([previous[: length - len(own)], own])
        by_text = np.concatenate([slots[text] for text in range(len(slots))])
        return Layout(by_text, shape, np.argsort(self.order))

    def _places(self, width: int) -> Iterator[tuple[int, int, int]]:
        """Each text's row, and where the tokens that it adds to that row start and end."""
        row = used = 0
        for length, common in zip(self.lengths, self.common, strict=True):
            added = length - common
            if used + added > width:
                row, used, added = row + 1, 0, length
            yield row, used, used + added
            used += added


def common_start(texts: Sequence[Sequence[int] | np.ndarray]) -> int:
    """How many tokens all the texts begin with."""
    shortest = min(map(len, texts))
    starts = np.array([text[:shortest] for text in texts])
    return int((starts == starts[0]).all(0).cumprod().sum())


def group_cuts(ordered: np.ndarray, start: int, end: int, cost: int) -> Iterator[int]:
    """Where to cut these ascending lengths: at the place that saves the most padding, and again."""
    saved = np.arange(1, end - start + 1) * (ordered[end - 1] - ordered[start:end])
    if saved.max() > cost:
        cut = start + int(saved.argmax()) + 1
        yield from group_cuts(ordered, start, cut, cost)
        yield cut
        yield from group_cuts(ordered, cut, end, cost)
