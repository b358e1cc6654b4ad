"""Rows of token ids of uneven lengths, stored end to end and padded a batch at a time."""

import hashlib
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from runner.common.types import Batch, Data, Sample
from runner.data.preprocessing import Description, Preprocessing
from runner.data.shown import Piece, ShownRow
from runner.integrations.hf.processors import copy_tokenizer, save_tokenizer
from runner.integrations.hf.prompts import Encoder

NO_LABEL = -100
Arrays = dict[str, np.ndarray]


@dataclass
class Tokenising(Preprocessing):
    """Preprocessing with a Hugging Face tokenizer, which the run keeps a copy of."""

    variable_length = True

    source: str

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.source)

    def describe(self) -> Description:
        return super().describe() | {"source": "pretrained"}

    def save(self, folder: Path) -> None:
        save_tokenizer(self.source, folder)

    @classmethod
    def load(cls, description: Description, folder: Path) -> Self:
        return cls.from_description(description | {"source": str(folder)})

    def export(self, model_file: Path) -> Description:
        return self.describe() | {"tokenizer": copy_tokenizer(self.source, model_file)}

    def show_row(self, row: Mapping[str, Batch]) -> ShownRow:
        return {"text": self.pieces(row)}

    def pieces(self, row: Mapping[str, Batch], names: Sequence[str] = ()) -> list[Piece]:
        """A row's text in learnt and other stretches. With `names`, labels are places in that."""
        real = row["attention_mask"].bool()
        ids, labels = row["input_ids"][real].tolist(), row["labels"][real].tolist()
        kinds = [(label != NO_LABEL, n if names else 0) for n, label in enumerate(labels)]
        pieces, done, end = list[Piece](), "", 0
        for (learnt, place), run in groupby(kinds, lambda kind: kind if kind[0] else (False, 0)):
            end += len(list(run))
            # A token's text depends on those before it, and may be a part of a character.
            text = self.encoder.text(ids[:end]).rstrip("\ufffd" if end < len(ids) else "")
            label = names[labels[place]] if names and learnt else None
            pieces.append(Piece(text[len(done) :], learnt, label))
            done = text
        return pieces


class RowWriter:
    """Gathers each field's values in one array, and where its rows end in `<field>.ends`."""

    def __init__(self) -> None:
        self._values: dict[str, array[int]] = {}
        self._ends: dict[str, array[int]] = {}
        self._weights: list[float] = []

    def add(self, row: Mapping[str, Sequence[int]], weight: float | None = None) -> None:
        """Append a row. A field of `bytes` is text."""
        for name, values in row.items():
            stored = self._values.setdefault(name, array("B" if type(values) is bytes else "i"))
            stored.extend(values)
            self._ends.setdefault(name, array("q")).append(len(stored))
        if weight is not None:
            self._weights.append(weight)

    def arrays(self, split: str) -> Arrays:
        found = {name: np.asarray(values) for name, values in self._values.items()}
        found |= {f"{name}.ends": np.asarray(ends) for name, ends in self._ends.items()}
        if self._weights:
            found["weight"] = np.array(self._weights, np.float32)
        return {f"{split}/{name}": values for name, values in found.items()}


class TokenRows(Dataset[Sample]):
    """Rows of tokens, batched as a transformers model takes them, with `labels`.

    `arrays` is what `RowWriter` made, for any number of splits. `pad` fills rows on the right.
    """

    def __init__(self, arrays: Arrays, split: str, pad: int) -> None:
        own = (name for name in arrays if name.startswith(f"{split}/"))
        self.arrays, self.pad = {name.partition("/")[2]: arrays[name] for name in own}, pad

    def __len__(self) -> int:
        return len(self.arrays["input_ids.ends"])

    def __getitem__(self, row: int) -> Sample:
        return self.__getitems__([row])[0]

    def __getitems__(self, rows: Sequence[int]) -> list[Sample]:
        batch: dict[str, Iterable[object]] = dict(padded(self._field("input_ids", rows), self.pad))
        batch["labels"] = stacked(self._field("labels", rows), NO_LABEL)
        if "answer" in self.arrays:
            batch["answer"] = [bytes(each).decode() for each in self._field("answer", rows)]
        if "weight" in self.arrays:
            batch["weight"] = torch.from_numpy(self.arrays["weight"][rows])
        return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]

    def row_digests(self) -> np.ndarray:
        """A hash of each row's tokens, which tells a later run what this one trained on."""
        rows = self._field("input_ids", range(len(self)))
        digests = (hashlib.blake2b(row.tobytes(), digest_size=8).digest() for row in rows)
        return np.frombuffer(b"".join(digests), "<u8")

    def _field(self, name: str, rows: Sequence[int]) -> list[np.ndarray]:
        values, ends = self.arrays[name], self.arrays[f"{name}.ends"]
        return [values[ends[row - 1] if row % len(ends) else 0 : ends[row]] for row in rows]


def padded(rows: Sequence[Sequence[int] | np.ndarray], pad: int) -> dict[str, Tensor]:
    """A model's `input_ids` and `attention_mask`."""
    mask = stacked([np.ones(len(row), np.int64) for row in rows], 0)
    return {"input_ids": stacked(rows, pad), "attention_mask": mask}


def stacked(rows: Sequence[Sequence[int] | np.ndarray], filler: int) -> Tensor:
    tensors = [torch.tensor(row, dtype=torch.int64) for row in rows]
    return nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=filler)


def data_sets(arrays: Arrays, pad: int, kind: type[TokenRows] = TokenRows) -> dict[str, Data]:
    splits = dict.fromkeys(name.partition("/")[0] for name in arrays)
    return {split: kind(arrays, split, pad) for split in splits}


def digest_of(arrays: Arrays) -> str:
    """A hash of the tokens, so that a changed tokenizer or template counts as changed data."""
    digest = hashlib.sha256()
    for name, values in sorted(arrays.items()):
        digest.update(f"{name} {len(values)}".encode())
        digest.update(values.data)
    return digest.hexdigest()
