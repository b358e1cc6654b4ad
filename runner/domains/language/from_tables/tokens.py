"""A table's text columns as the tokens of a Hugging Face model."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self, cast

import numpy as np
import torch
from torch import Tensor

from runner.common.types import Batch
from runner.data import inherited
from runner.data.array_data import ArrayData
from runner.data.frames.arrow import Strings
from runner.data.frames.frame import Column, Frame
from runner.data.frames.names import override, show_all
from runner.data.frames.sources.base import Source
from runner.data.preprocessing import Description, from_fields
from runner.data.shown import ShownRow
from runner.data.splits import Splits
from runner.domains.tables.reader.encoders import TextEncoder
from runner.domains.tables.reader.options import Kinds, Options, Roles, Table
from runner.domains.tables.reader.prepare import Featurizer, read_features
from runner.domains.tables.reader.preprocessing import TablePreprocessing
from runner.errors import ConfigError, DataError
from runner.integrations.hf import processors
from runner.integrations.hf.prompts import check_length

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer
    from transformers import PreTrainedTokenizerFast

# A token is stored as one int32: its id, with its segment in the high bits, or -1 for padding.
_SEGMENT_SHIFT, _PADDING = 24, -1
_ROWS_AT_A_TIME, _SAMPLE, _ENOUGH_ROWS = 2048, 500, 10
_FIRST_OF_PAIR = re.compile(r"(search.?)?(query|question|premise)(.?text)?", re.IGNORECASE)


@processors.keeps_processor
def read_tokens(
    table: Table, *, pretrained: str | None = None, max_length: int | None = None
) -> Splits:
    """The table reader for a text model that predicts classes or numbers."""
    if not pretrained:
        if max_length is not None:
            raise ConfigError("data.max_length counts tokens, so it applies only with model=hf.")
        return read_features(table, Featurizer())
    options = table.options
    # Every column that data.features chooses is read as text.
    texts = list(dict.fromkeys([*options.types["text"], *(options.features or [])]))
    table = replace(table, options=replace(options, types=options.types | {"text": texts}))
    return read_features(table, _TokenFeaturizer(Tokens.of(pretrained, max_length)))


@dataclass
class Tokens:
    """A tokenizer and how it is applied."""

    source: str
    """The Hugging Face tokenizer's name or folder."""
    max_length: int
    may_cut: bool = True
    """Whether most rows may be cut, because the user chose the length or allowed it."""
    pad_id: int | None = None
    """In place of the tokenizer's own."""

    @classmethod
    def of(cls, source: str, max_length: int | None) -> Self:
        made = cls(source, 0, max_length is not None)
        usual, most = processors.longest_input(source, made.tokenizer)
        least = made.tokenizer.num_special_tokens_to_add(pair=True) + 2
        check_length("data.max_length", max_length, least, most, source)
        made.max_length = max_length or usual
        return made

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerFast:
        return processors.load_tokenizer(self.source)

    @cached_property
    def backend(self) -> Tokenizer:
        backend = self.tokenizer.backend_tokenizer
        backend.no_padding()
        backend.enable_truncation(self.max_length)
        return backend

    @property
    def names(self) -> list[str]:
        """The keyword arguments that the model takes."""
        if "token_type_ids" in self.tokenizer.model_input_names:
            return ["input_ids", "attention_mask", "token_type_ids"]
        return ["input_ids", "attention_mask"]

    @property
    def pad(self) -> int:
        return (self.tokenizer.pad_token_id or 0) if self.pad_id is None else self.pad_id

    def spare_end_token(self, columns: Sequence[Strings]) -> None:
        """If texts end with the pad token, pad with another: a decoder would skip their end."""
        rows = [each.ids for each in self._encodings([each.sample(_SAMPLE) for each in columns])]
        if any(row[-1:] == [self.pad] for row in rows):
            own = processors.classifiers_pad(self.source)
            added = self.tokenizer.added_tokens_decoder
            spare = {number for number, token in added.items() if token.special}.difference(*rows)
            self.pad_id = min(spare, default=None) if own is None else own

    def _encodings(self, columns: Sequence[Strings]) -> list[Encoding]:
        """Tokenise each row. Two columns are a pair; any more are joined to the second."""
        rows = zip(*(column.tolist() for column in columns), strict=True)
        texts = [(first, " ".join(filter(None, rest))) if rest else first for first, *rest in rows]
        return list(self.backend.encode_batch_fast(texts))

    def count_cut(self, columns: Sequence[Strings]) -> int:
        self.backend.no_truncation()
        try:
            return sum(len(each) > self.max_length for each in self._encodings(columns))
        finally:
            self.backend.enable_truncation(self.max_length)

    def encode(self, columns: Sequence[Strings]) -> np.ndarray:
        """The packed tokens, padded to the longest row."""
        encoded = self._encodings(columns)
        packed = np.full((len(encoded), max(1, *map(len, encoded))), _PADDING, np.int32)
        for row, each in zip(packed, encoded, strict=True):
            # An empty text may have no tokens at all, and a model needs one to attend to.
            ids, segments = each.ids or [self.pad], each.type_ids or [0]
            row[: len(ids)] = np.array(ids) | np.array(segments) << _SEGMENT_SHIFT
        return packed


def _unpacked(name: str, packed: Tensor, pad: int) -> Tensor:
    """From stored tokens to the model's input of this name."""
    if name == "attention_mask":
        return (packed != _PADDING).long()
    if name == "token_type_ids":
        return (packed >> _SEGMENT_SHIFT).clamp(min=0).long()
    return torch.where(packed == _PADDING, pad, packed % 2**_SEGMENT_SHIFT).long()


class TokenData(ArrayData):
    """Batches are dicts of the model's keyword arguments, with `target` and perhaps `weight`."""

    def __init__(self, arrays: Sequence[np.ndarray], tokens: Tokens) -> None:
        packed, *rest = map(torch.from_numpy, arrays)
        others = dict(zip(("target", "weight"), rest, strict=False))
        super().__init__(dict.fromkeys(tokens.names, packed) | others)
        self.inputs, self.pad = tokens.names, tokens.pad

    def column(self, number: int, indices: Tensor) -> Tensor:
        values, names = super().column(number, indices), self.inputs
        return _unpacked(names[number], values, self.pad) if number < len(names) else values


@dataclass
class TokenPreprocessing(TablePreprocessing):
    """Tokenises the text columns of any table as those of the training file were."""

    kind = "tokens"
    variable_length = True
    flat_rows = False
    feature_names = None

    tokens: Tokens

    @property
    def width(self) -> int:
        return self.tokens.max_length

    def describe(self) -> Description:
        described = super().describe()
        del described["features"], described["methods"]
        return described | {
            "columns": [{"type": "text", "name": encoder.name} for encoder in self.encoders],
            "max_length": self.tokens.max_length,
            "may_cut": self.tokens.may_cut,
            "pad_id": self.tokens.pad,
            "steps": [
                "trim the cells of `columns`, and normalise them to Unicode NFC",
                "with several, make a pair of the first, and of the others joined by spaces",
                "encode with the tokenizer and its special tokens, cut to `max_length`",
                "pad on the right with `pad_id`; attention_mask is 1 for a token and 0 for padding",
            ],
        }

    def save(self, folder: Path) -> None:
        processors.save_tokenizer(self.tokens.source, folder, self.tokens.pad)

    @classmethod
    def load(cls, description: Description, folder: Path) -> Self:
        tokens = from_fields(Tokens, description | {"source": str(folder)})
        return cls.from_description(description | {"tokens": tokens})

    def export(self, model_file: Path) -> Description:
        copied = processors.copy_tokenizer(self.tokens.source, model_file)
        return self.describe() | {"tokenizer": copied}

    def encode(self, columns: Sequence[Column], rows: np.ndarray | None = None) -> np.ndarray:
        rows = np.arange(len(columns[0])) if rows is None else rows
        texts = [column for column in columns if isinstance(column, Strings)]
        blocks = [np.zeros((0, 1), np.int32)]
        for start in range(0, len(rows), _ROWS_AT_A_TIME):
            some = rows[start : start + _ROWS_AT_A_TIME]
            blocks.append(self.tokens.encode([column[some] for column in texts]))
        return self.join(blocks)

    def join(self, blocks: Sequence[np.ndarray]) -> np.ndarray:
        shape = (sum(map(len, blocks)), max(block.shape[1] for block in blocks))
        whole, start = np.full(shape, _PADDING, np.int32), 0
        for block in blocks:
            whole[start : start + len(block), : block.shape[1]] = block
            start += len(block)
        return whole

    def check_cuts(self, source: Source, columns: Sequence[Column]) -> None:
        sample = [column.sample(_SAMPLE) for column in columns if isinstance(column, Strings)]
        cut, rows, most = self.tokens.count_cut(sample), len(sample[0]), self.tokens.max_length
        problem = f"{max(cut / rows, 0.01):.0%} of the texts are cut to {most:,} tokens"
        if 2 * cut > rows >= _ENOUGH_ROWS and not self.tokens.may_cut:
            fix = "Shorten or divide them."
            if source.dialect.binding:
                self.tokens.may_cut = True  # If the user allows this, so may other files.
                fix = (
                    "Raise data.max_length if the model takes more, or else shorten or divide "
                    f"them. If their start is enough, set data.max_length={most}."
                )
            source.fail("cut_texts", f"{problem}, so the model never sees their end. {fix}")
        elif cut:
            source.decide(f"{problem} (data.max_length).")

    def check_size(self, rows: int) -> None:
        """There is nothing to check: the width is that of the longest text, not yet known."""

    def as_inputs(self, encoded: Tensor) -> Batch:
        return {name: _unpacked(name, encoded, self.tokens.pad) for name in self.tokens.names}

    def dataset(self, arrays: Sequence[np.ndarray]) -> ArrayData:
        return TokenData(arrays, self.tokens)

    def show_row(self, row: Mapping[str, Batch]) -> ShownRow:
        ids = row["input_ids"][row["attention_mask"].bool()].tolist()
        return {"text": self.tokens.backend.decode(ids, skip_special_tokens=False)}


@dataclass
class _TokenFeaturizer(Featurizer):
    inherits_encoding = reads_names_as_categories = False

    tokens: Tokens

    def cache_key(self) -> object:
        digest = hashlib.sha256(self.tokens.backend.to_str().encode()).hexdigest()
        return [digest, self.tokens.may_cut, self.tokens.pad]

    def column_types(self, frame: Frame, roles: Roles, options: Options) -> Kinds:
        """The columns' types. A text model reads only text, so the others become `unused`."""
        source, kinds = frame.source, super().column_types(frame, roles, options)
        ids = [n for n, kind in kinds.items() if kind == "id" and type(frame.columns[n]) is Strings]
        words = [name for name, kind in kinds.items() if kind == "categorical"] or ids
        if "text" not in kinds.values():
            if len(words) != 1:
                example = override("text", (words or list(kinds) or ["COLUMN"])[0])
                raise DataError(
                    f"A text model needs a column of text, and none in {source.path} is clearly "
                    f"one. Name it, as in {example}."
                )
            kinds[words[0]] = "text"
        if options.rules.orders_texts:
            kinds = _in_order_of_pair(frame, kinds, options)
        if options.rules.spares_end_token:
            self.tokens.spare_end_token([frame.strings(n) for n in kinds if kinds[n] == "text"])
        if unused := [name for name, kind in kinds.items() if kind not in ("text", "id", "empty")]:
            texts = [name for name, kind in kinds.items() if kind == "text"]
            source.decide(
                f"A text model reads only {show_all(texts)}, and not {show_all(unused)} "
                "(data.features chooses)."
            )
            kinds.update(dict.fromkeys(unused, "unused"))
        return kinds

    def adapt(self, fitted: TablePreprocessing) -> TablePreprocessing:
        fitted.encoders = [TextEncoder(encoder.name) for encoder in fitted.encoders]
        return TokenPreprocessing(**vars(fitted), tokens=self.tokens)

    def restore(self, description: Description) -> TablePreprocessing:
        self.tokens.may_cut = bool(description["may_cut"])
        self.tokens.pad_id = cast(int, description["pad_id"])
        return TokenPreprocessing.from_description(description | {"tokens": self.tokens})


def _in_order_of_pair(frame: Frame, kinds: Kinds, options: Options) -> Kinds:
    """The columns in the order that the user lists them in, or else with a query first."""
    source, listed = frame.source, options.features or options.types["text"]
    words = [name for name, kind in kinds.items() if kind in ("text", "categorical")]
    first = list(filter(_FIRST_OF_PAIR.fullmatch, words))
    if options.features or len(listed) > 1:
        first = [source.find(name, "features") for name in listed]
    elif len(first) == 1 and (not listed or kinds[first[0]] == "text"):
        if kinds[first[0]] != "text" or first[0] != words[0]:  # Queries recur, as categories do.
            source.decide(f"{show_all(first)} is the first text of a pair (data.features chooses).")
    else:
        first = []
        if len(inherited.head_labels()) == 1 and len(words) > 1 and not listed:
            source.fail(
                "pair_order",
                "A model with one logit may score a query and a passage, in that order, and there "
                f"are {show_all(words)}. List what it reads: {override('features', *words[:2])}.",
            )
    return {name: "text" if name in first else kinds[name] for name in (*first, *kinds)}
