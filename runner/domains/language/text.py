"""`data=text`: the characters of a file, in windows whose targets are the next characters."""

import hashlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self, TypedDict

import numpy as np
import torch

from runner.common import arguments
from runner.data import inherited
from runner.data.array_data import ArrayData
from runner.data.cache import Prepared
from runner.data.preprocessing import Description, Inputs, Preprocessing
from runner.data.splits import SplitOptions, SplitPlan, Splits
from runner.domains.language.sequences import (
    prompt_batches,
    window_batches,
    windows,
    windows_by_split,
)
from runner.domains.language.text_files import TABLES, blocks, prepared, table_prompts
from runner.domains.language.tokenised_text import load_tokenised
from runner.errors import DataError
from runner.integrations.hf.processors import keeps_processor


class _Summary(TypedDict):
    characters: str
    encoding: str
    fingerprint: str


@keeps_processor
def load_text(
    path: str | Path,
    *,
    context: int = 64,
    stride: int | None = None,
    encoding: str | None = None,
    split: SplitOptions | None = None,
    pretrained: str | None = None,
) -> Splits:
    """Training, validation and test text follow one another in the file, and never overlap.

    Args:
        path: A plain text file.
        context: How many characters a row has.
        stride: How far apart training rows start. By default `context`, so that none overlap.
        encoding: The name of a Python codec. By default it is detected.
        split: The config's `split` section.
        pretrained: A Hugging Face tokenizer, whose tokens take the place of characters.
    """
    arguments.whole_number("data.context", context)
    stride = arguments.whole_number("data.stride", context if stride is None else stride)
    path = Path(str(path)).expanduser()
    if pretrained:
        return load_tokenised(path, pretrained, context, stride, encoding, SplitPlan.of(split))
    ids, values = _characters(path, encoding)
    characters = inherited.labels(values["characters"])
    ids = _renumbered(ids, values["characters"], characters)
    held = f"{path} has {len(ids):,} characters"
    data = windows_by_split(ids, SplitPlan.of(split), context, stride, held)
    return Splits(
        **data,
        outputs=len(characters),
        classes=characters,
        preprocessing=TextPreprocessing(characters, context, encoding).with_source_files([path]),
        fingerprint=values["fingerprint"],
        vouched=list(data),
    )


@dataclass
class TextPreprocessing(Preprocessing):
    kind = "text"
    variable_length = True

    characters: list[str]
    """A character's id is its place in this list."""
    context: int
    encoding: str | None = None

    def describe(self) -> Description:
        return super().describe() | {
            "steps": [
                "drop byte-order marks, end lines with \\n, and normalise to Unicode NFC",
                "replace each character by its place in `characters`",
                "cut into rows of at most `context` ids, as int64 of shape (batch, length)",
            ],
        }

    def with_options(self, **options: object) -> Self:
        if options.keys() != {"encoding"}:
            return super().with_options(**options)
        encoding = options["encoding"]
        return replace(self, encoding=None if encoding is None else str(encoding))

    def inputs(self, path: Path, batch_size: int) -> Iterator[Inputs]:
        """Consecutive windows. A shorter last one is a batch by itself."""
        ids = self._ids(path)
        for start, end in window_batches(len(ids), self.context, batch_size):
            rows = ids[start:end].astype(np.int64).reshape(-1, min(self.context, end - start))
            texts = ["".join(self.characters[number] for number in row) for row in rows.tolist()]
            offsets = list(range(start, end, self.context))
            yield Inputs(torch.from_numpy(rows), {"offset": offsets, "text": texts})

    def prompts(self, path: Path, batch_size: int) -> Iterator[Inputs]:
        """The whole file is one prompt, unless its ending is a table's."""
        if path.suffix.lower() in TABLES:
            return prompt_batches(self._table_prompts(path), self.context, batch_size)
        ids = self._ids(path)
        text = "".join(self.characters[number] for number in ids.tolist())
        return prompt_batches([(ids, text)], self.context, batch_size)

    def _table_prompts(self, path: Path) -> Iterator[tuple[np.ndarray, str]]:
        known = {character: number for number, character in enumerate(self.characters)}
        for text, place in table_prompts(path, self.encoding):
            if unseen := "".join(sorted(set(text) - known.keys())):
                raise DataError(f"{place}: the training text lacks {unseen[:40]!r}.")
            yield np.array([known[character] for character in text]), text

    def labelled(self, path: Path) -> ArrayData:
        ids = self._ids(path)
        if len(ids) < 2:
            raise DataError(f"{path} has one character, so there is no next one to predict.")
        context = min(self.context, len(ids) - 1)
        return windows(ids, [(0, len(ids))], context, context)

    def _ids(self, path: Path) -> np.ndarray:
        ids, values = _characters(path, self.encoding)
        own, known = values["characters"], set(self.characters)
        if unseen := [character for character in own if character not in known]:
            place = int(np.array([character not in known for character in own])[ids].argmax())
            line = 1 + np.count_nonzero(ids[:place] == own.index("\n")) if "\n" in own else 1
            raise DataError(
                f"{path} has {own[ids[place]]!r} at line {line:,}, which the training text lacks, "
                f"so the model has no id for it. Remove or replace: {''.join(unseen[:40])!r}."
            )
        return _renumbered(ids, own, self.characters)


def _renumbered(ids: np.ndarray, own: str, characters: list[str]) -> np.ndarray:
    """From places in `own` to places in `characters`."""
    if list(own) == characters:
        return ids
    known = {character: number for number, character in enumerate(characters)}
    table = np.array([known[c] for c in own], dtype=np.min_scalar_type(len(known) - 1))
    return np.asarray(table[ids])


def _characters(path: Path, encoding: str | None) -> tuple[np.ndarray, _Summary]:
    """The file as ids into its own sorted characters, in the smallest type that holds them."""
    arrays, values = prepared(path, encoding, {"version": 1}, partial(_prepare, path))
    return arrays["ids"], values


def _prepare(path: Path, encoding: str) -> Prepared[_Summary]:
    # Two passes, so that only the ids are ever held whole.
    seen, length, digest = np.zeros(sys.maxunicode + 1, bool), 0, hashlib.sha256()
    for block in blocks(path, encoding):
        seen[_code_points(block)] = True
        length += len(block)
        digest.update(block.encode())
    if not length:
        raise DataError(f"{path} is empty.")
    points = np.flatnonzero(seen)
    table = np.zeros(len(seen), np.min_scalar_type(len(points) - 1))
    table[points] = np.arange(len(points))
    ids, start = np.empty(length, table.dtype), 0
    for block in blocks(path, encoding):
        ids[start : start + len(block)] = table[_code_points(block)]
        start += len(block)
    characters = "".join(map(chr, points))
    summary = _Summary(characters=characters, encoding=encoding, fingerprint=digest.hexdigest())
    return {"ids": ids}, summary


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")
