"""Rows cut from token files. Nothing is stored for a row, so there may be billions."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from runner.domains.language.tokens.files import TokenFile
from runner.domains.language.tokens.survey import check_ids


class Stretch(NamedTuple):
    file: TokenFile
    start: int
    end: int

    def read(self, start: int, end: int) -> np.ndarray:
        """Counted from its own start."""
        return self.file.read([(self.start + start, self.start + end)])[0]


def stretches(files: Sequence[TokenFile], spans: Sequence[tuple[int, int]]) -> list[Stretch]:
    """Where these spans of the files, taken end to end, lie in each."""
    offsets = [0, *accumulate(file.length for file in files)]
    every = (
        Stretch(file, max(0, start - offset), min(file.length, end - offset))
        for start, end in spans
        for file, offset in zip(files, offsets, strict=False)
    )
    return [each for each in every if each.start < each.end]


class TokenWindows(Dataset[tuple[Tensor, Tensor]]):
    """`context` ids, and the same one place later. A row stays within its stretch."""

    shuffles_lazily = True
    """Tells the loader to compute each place of the order, and not to hold it."""

    def __init__(
        self, parts: Sequence[Stretch], context: int, stride: int, vocabulary: int
    ) -> None:
        self.parts, self.context, self.stride, self.vocabulary = parts, context, stride, vocabulary
        rows = (len(range(part.start, part.end - context, stride)) for part in parts)
        self._first_rows = [0, *accumulate(rows)]

    def __len__(self) -> int:
        return self._first_rows[-1]

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.__getitems__([range(len(self))[index]])[0]

    def __getitems__(self, indices: list[int]) -> list[tuple[Tensor, Tensor]]:
        wanted: dict[int, dict[int, int]] = defaultdict(dict)  # By stretch, each row's start.
        for row, index in enumerate(indices):
            number = bisect_right(self._first_rows, index) - 1
            within = (index - self._first_rows[number]) * self.stride
            wanted[number][row] = self.parts[number].start + within
        ids = np.empty((len(indices), self.context + 1), np.int64)
        for number, starts in wanted.items():
            file = self.parts[number].file
            spans = [(start, start + self.context + 1) for start in starts.values()]
            for (row, start), read in zip(starts.items(), file.read(spans), strict=True):
                check_ids(file, start, read, self.vocabulary)
                ids[row] = read
        rows = torch.from_numpy(ids)
        return list(zip(rows[:, :-1], rows[:, 1:], strict=True))
