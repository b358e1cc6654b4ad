"""What a look at a bounded number of tokens tells of any amount."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from runner.domains.language.tokens.files import TokenFile
from runner.errors import DataError

MOST_READ = 2**22
"""Tokens of each split."""
_BLOCK = 2**14
_LARGEST_VOCABULARY = 2**20
"""Unless a larger one is stated. Pairs of narrow ids that are read as one lie beyond it."""


class Survey(NamedTuple):
    digest: str
    """Of the files' lengths and the ids that were read. Names and types play no part."""
    largest: int
    is_whole: bool


def survey(files: Sequence[TokenFile], vocabulary: int | None) -> Survey:
    """All of a small split. Of a large one, evenly spaced blocks, with each file's two ends."""
    total, digest, largest = sum(file.length for file in files), hashlib.sha256(), 0
    size = max(256, min(_BLOCK, MOST_READ // (2 * len(files))))
    for file in files:
        digest.update(f"{file.length} ".encode())
        blocks = max(2, MOST_READ * file.length // max(1, total * size))
        spans = [(0, file.length)]
        if total > MOST_READ and blocks * size < file.length:
            starts = (n * (file.length - size) // (blocks - 1) for n in range(blocks))
            spans = [(start, start + size) for start in starts]
        for (start, _), ids in zip(spans, file.read(spans), strict=True):
            check_ids(file, start, ids, vocabulary)
            digest.update(ids.astype("<u4").data)
            largest = max(largest, int(ids.max(initial=0)))
    return Survey(digest.hexdigest(), largest, total <= MOST_READ)


def check_ids(file: TokenFile, start: int, ids: np.ndarray, vocabulary: int | None) -> None:
    """On a GPU, an id out of range would end the process without saying which."""
    limit = vocabulary or _LARGEST_VOCABULARY
    if not len(ids) or 0 <= int(ids.min()) <= int(ids.max()) < limit:
        return
    place, value = next((n, each) for n, each in enumerate(ids.tolist()) if not 0 <= each < limit)
    found = f"Token {start + place:,} of {file.path} is {value:,}"
    if not 0 <= value < _LARGEST_VOCABULARY:
        raise DataError(
            f"{found}, which is no likely id. Check that the file holds {file.dtype.name} "
            "(data.dtype), and set data.vocabulary."
        )
    raise DataError(
        f"{found}, but the vocabulary has only {limit:,} ids. Check that the model's tokenizer "
        "made all the files, and train with its size as data.vocabulary."
    )
