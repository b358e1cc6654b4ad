"""`data=text`: the characters of a file, in windows whose targets are the next characters."""

import hashlib
import re
import sys
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, TypedDict

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from runner.common import checks
from runner.common.text import GUESSED, detect_encoding, first_bad_line
from runner.common.types import Data
from runner.data.array_data import ArrayData, ConvertedData
from runner.data.cache import Prepared, cached, digest_files
from runner.data.preprocessing import Description, Inputs, Preprocessing
from runner.data.sequences import Span, prompt_batches, split_spans, window_batches
from runner.data.splits import SplitOptions, SplitPlan, Splits
from runner.errors import DataError, warn

MAX_BYTES = 4 * 2**30
BLOCK = 2**22
_TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".xlsx")
_NOT_TEXT = (b"\x1f\x8b", b"PK\x03\x04", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"%PDF-", b"{\\rtf")
"""How gzip, zip, xz, Zstandard, PDF and RTF files start."""


class _Summary(TypedDict):
    characters: str
    encoding: str
    fingerprint: str


def load_text(
    path: str | Path,
    *,
    context: int = 64,
    stride: int | None = None,
    encoding: str | None = None,
    split: SplitOptions | None = None,
) -> Splits:
    """Training, validation and test text follow one another in the file, and never overlap.

    Args:
        path: A plain text file.
        context: How many characters a row has.
        stride: How far apart training rows start. By default `context`, so that none overlap.
        encoding: The name of a Python codec. By default it is detected.
        split: The config's `split` section.
    """
    checks.whole_number("data.context", context)
    stride = checks.whole_number("data.stride", context if stride is None else stride)
    path = Path(str(path)).expanduser()
    ids, values = _characters(path, encoding)
    data: dict[str, Data] = {}
    for name, spans in split_spans(len(ids), SplitPlan.of(split)).items():
        if (longest := max(end - start for start, end in spans)) <= context:
            lower = f", or set data.context={longest - 1}" if longest > 1 else ""
            raise DataError(
                f"{path} has {len(ids):,} characters, which leaves {longest:,} for the {name} "
                f"split, but one row needs {context + 1:,}. Give more text{lower}."
            )
        data[name] = _windows(ids, spans, context, stride if name == "train" else context)
    characters = list(values["characters"])
    return Splits(
        **data,
        outputs=len(characters),
        classes=characters,
        preprocessing=TextPreprocessing(characters, context, encoding),
        fingerprint=values["fingerprint"],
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
        if path.suffix.lower() in _TABLES:
            return prompt_batches(self._table_prompts(path), self.context, batch_size)
        ids = self._ids(path)
        text = "".join(self.characters[number] for number in ids.tolist())
        return prompt_batches([(ids, text)], self.context, batch_size)

    def _table_prompts(self, path: Path) -> Iterator[tuple[np.ndarray, str]]:
        from runner.data.table.arrow import as_text
        from runner.data.table.options import Dialect
        from runner.data.table.sources import open_source

        source = open_source(path, Dialect(encoding=self.encoding, binding=False), ["prompt"])
        known = {character: number for number, character in enumerate(self.characters)}
        for chunk in source.chunks(["prompt"]):
            if (column := source.match("prompt")) is None:
                raise DataError(f"{path} has no column 'prompt'. Give the prompts that name.")
            for line, cell in zip(chunk.lines, as_text(chunk[column]).to_pylist(), strict=True):
                text = unicodedata.normalize("NFC", re.sub("\r\n?", "\n", cell))
                if unseen := "".join(sorted(set(text) - known.keys())):
                    raise source.error(line, f"the training text lacks {unseen[:40]!r}.")
                if not text:
                    raise source.error(line, "the prompt is empty. It needs a character at least.")
                yield np.array([known[character] for character in text]), text
        for note in source.notes:
            warn(note)

    def labelled(self, path: Path) -> ArrayData:
        ids = self._ids(path)
        if len(ids) < 2:
            raise DataError(f"{path} has one character, so there is no next one to predict.")
        context = min(self.context, len(ids) - 1)
        return _windows(ids, [(0, len(ids))], context, context)

    def _ids(self, path: Path) -> np.ndarray:
        ids, values = _characters(path, self.encoding)
        own, known = values["characters"], {c: n for n, c in enumerate(self.characters)}
        if unseen := [character for character in own if character not in known]:
            place = int(np.array([character not in known for character in own])[ids].argmax())
            line = 1 + np.count_nonzero(ids[:place] == own.index("\n")) if "\n" in own else 1
            raise DataError(
                f"{path} has {own[ids[place]]!r} at line {line:,}, which the training text lacks, "
                f"so the model has no id for it. Remove or replace: {''.join(unseen[:40])!r}."
            )
        table = np.array([known[c] for c in own], dtype=np.min_scalar_type(len(known) - 1))
        return np.asarray(table[ids])


def _characters(path: Path, encoding: str | None) -> tuple[np.ndarray, _Summary]:
    """The file as ids into its own sorted characters, in the smallest type that holds them."""
    if not path.is_file():
        problem = "is a folder. Join its texts into one file" if path.is_dir() else "does not exist"
        raise DataError(f"{path} {problem}.")
    try:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise DataError(f"{path} is {size / 2**30:.1f} GiB, and the limit is 4 GiB.")
        key = {"version": 1, "content": digest_files([path]), "encoding": encoding}
        arrays, values = cached("text", key, lambda: _prepare(path, encoding))
    except OSError as error:
        raise DataError(f"{path} can't be read: {error.strerror}.") from error
    if encoding is None and values["encoding"] == GUESSED:
        warn(
            f"{path} is not UTF-8, so it is read as Windows-1252. Set data.encoding=cp1252 to "
            "confirm that, or name its real encoding."
        )
    return arrays["ids"], values


def _prepare(path: Path, encoding: str | None) -> Prepared[_Summary]:
    # Two passes, so that only the ids are ever held whole.
    encoding = checks.codec("data.encoding", encoding or _encoding_of_plain_text(path))
    seen, length, digest = np.zeros(sys.maxunicode + 1, bool), 0, hashlib.sha256()
    for block in _blocks(path, encoding):
        seen[_code_points(block)] = True
        length += len(block)
        digest.update(block.encode())
    if not length:
        raise DataError(f"{path} is empty.")
    points = np.flatnonzero(seen)
    table = np.zeros(len(seen), np.min_scalar_type(len(points) - 1))
    table[points] = np.arange(len(points))
    ids, start = np.empty(length, table.dtype), 0
    for block in _blocks(path, encoding):
        ids[start : start + len(block)] = table[_code_points(block)]
        start += len(block)
    characters = "".join(map(chr, points))
    summary = _Summary(characters=characters, encoding=encoding, fingerprint=digest.hexdigest())
    return {"ids": ids}, summary


def _encoding_of_plain_text(path: Path) -> str:
    with path.open("rb") as file:
        head = file.peek()[:4096]
        encoding = detect_encoding(file)
    is_packed = head.startswith(_NOT_TEXT)
    if is_packed or "\0" in head.decode(encoding, "replace"):
        cause = "it is an archive or a document" if is_packed else "it has NUL bytes"
        raise DataError(
            f"{path} is not plain text: {cause}. Unpack it or save it as UTF-8 text, or set "
            "data.encoding to read it as it is."
        )
    return encoding


def _blocks(path: Path, encoding: str) -> Iterator[str]:
    """The text, with no byte-order mark, every line end as \\n, and accents composed (NFC)."""
    try:
        with path.open(encoding=encoding) as file:
            # A block ends with its line, so that no letter is parted from its accent.
            while block := file.read(BLOCK) + file.readline(BLOCK):
                yield unicodedata.normalize("NFC", block.replace("\ufeff", ""))
    except UnicodeError as error:
        with path.open("rb") as raw:
            line = first_bad_line(raw, encoding)
        raise DataError(
            f"{path} is not valid {encoding.removesuffix('-sig')} at line {line:,}. "
            "Save it as UTF-8, or name its encoding, as in data.encoding=cp1251."
        ) from error


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def _windows(ids: np.ndarray, spans: list[Span], context: int, stride: int) -> ArrayData:
    """Views of `ids`, so overlapping rows cost no memory. A row and its targets stay in a span."""
    starts = np.concatenate([np.arange(start, end - context, stride) for start, end in spans])
    fields = (sliding_window_view(ids[:-1], context), sliding_window_view(ids[1:], context))
    return ConvertedData(fields, [np.int64, np.int64]).subset(torch.from_numpy(starts))
