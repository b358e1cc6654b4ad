"""`data=text`: a file's characters, or a tokenizer's tokens, in windows that predict the next."""

import hashlib
import re
import sys
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from runner.common import arguments
from runner.common.files.encodings import GUESSED, detect_encoding, first_bad_line
from runner.common.types import Batch
from runner.data import inherited
from runner.data.array_data import ArrayData
from runner.data.cache import Prepared, cached, digest_files
from runner.data.preprocessing import Description, Inputs
from runner.data.shown import Piece, ShownRow
from runner.data.splits import SplitOptions, SplitPlan, Splits
from runner.domains.language import sequences
from runner.domains.language.sequences import TakesEncoding, prompt_batches, window_batches
from runner.domains.language.token_rows import Tokenising
from runner.errors import DataError
from runner.integrations.hf.processors import keeps_processor

MAX_BYTES = 4 * 2**30
BLOCK = 2**22
_TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".xlsx")
_NOT_TEXT = (b"\x1f\x8b", b"PK\x03\x04", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"%PDF-", b"{\\rtf")
"""How gzip, zip, xz, Zstandard, PDF and RTF files start."""
_Text = Prepared[dict[str, str]]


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
    """A text file as windows. Training, validation and test text follow one another in it.

    conf/data/text.yaml describes the options.
    """
    arguments.whole_number("data.context", context)
    stride = arguments.whole_number("data.stride", context if stride is None else stride)
    path = Path(str(path)).expanduser()
    reader: TokenisedText | TextPreprocessing
    if pretrained:
        reader, classes = TokenisedText(pretrained, context, encoding), None
        reader.encoder.length(context, context, "data.context")
        ids, outputs = reader.ids(path), len(reader.encoder.tokenizer)
        fingerprint = hashlib.sha256(ids.data).hexdigest()
    else:
        ids, own, fingerprint = _characters(path, encoding)
        classes = inherited.labels(own)
        reader = TextPreprocessing(classes, context, encoding)
        ids, outputs = _renumbered(ids, own, classes), len(classes)
    size_text = f"{path} has {len(ids):,} {reader.unit}s"
    data = sequences.windows_by_split(ids, SplitPlan.of(split), context, stride, size_text)
    return Splits(
        **data,
        outputs=outputs,
        classes=classes,
        preprocessing=reader.with_source_files([path]),
        fingerprint=fingerprint,
        vouched=list(data),
    )


@dataclass
class TextPreprocessing(TakesEncoding):
    """Text as the ids of the training file's characters."""

    kind, unit = "text", "character"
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

    def inputs(self, path: Path, batch_size: int) -> Iterator[Inputs]:
        passage = sequences.passage_of(self._ids(path))
        for rows, offsets in window_batches(passage, self.context, batch_size):
            texts = ["".join(self.characters[number] for number in row) for row in rows.tolist()]
            yield Inputs(rows, {"offset": list(offsets), "text": texts})

    def prompts(self, path: Path, batch_size: int) -> Iterator[Inputs]:
        """The whole file is one prompt, unless it has a table's suffix."""
        if path.suffix.lower() in _TABLES:
            return prompt_batches(self._table_prompts(path), self.context, batch_size)
        ids = self._ids(path)
        text = "".join(self.characters[number] for number in ids.tolist())
        return prompt_batches([(ids, text)], self.context, batch_size)

    def _table_prompts(self, path: Path) -> Iterator[tuple[np.ndarray, str]]:
        known = {character: number for number, character in enumerate(self.characters)}
        for text, place in _prompts_in_table(path, self.encoding):
            if unseen := "".join(sorted(set(text) - known.keys())):
                raise DataError(f"{place}: the training text lacks {unseen[:40]!r}.")
            yield np.array([known[character] for character in text]), text

    def labelled(self, path: Path) -> ArrayData:
        return _all_windows(self._ids(path), self.context, path, self.unit)

    def _ids(self, path: Path) -> np.ndarray:
        ids, own, _ = _characters(path, self.encoding)
        known = set(self.characters)
        if unseen := [character for character in own if character not in known]:
            place = int(np.array([character not in known for character in own])[ids].argmax())
            line = 1 + np.count_nonzero(ids[:place] == own.index("\n")) if "\n" in own else 1
            raise DataError(
                f"{path} has {own[ids[place]]!r} at line {line:,}, which the training text lacks, "
                f"so the model has no id for it. Remove or replace: {''.join(unseen[:40])!r}."
            )
        return _renumbered(ids, own, self.characters)

    def show_row(self, row: Mapping[str, Batch]) -> ShownRow:
        first, *rest = (self.characters[n] for n in [int(row["input"][0]), *row["target"].tolist()])
        return {"text": [Piece(first), Piece("".join(rest), learnt=True)]}


@dataclass
class TokenisedText(TakesEncoding, Tokenising):
    """Text as the ids of a pretrained model's tokenizer."""

    kind, unit = "tokenised_text", "token"

    context: int
    encoding: str | None = None

    def ids(self, path: Path) -> np.ndarray:
        def prepare(encoding: str) -> _Text:
            texts = _blocks(path, encoding)
            parts = [np.array(self.encoder.bare([text])[0], np.int32) for text in texts]
            if not any(map(len, parts)):
                raise DataError(f"{path} is empty.")
            return {"ids": np.concatenate([np.array(self.encoder.before, np.int32), *parts])}, {}

        return _cached(path, self.encoding, prepare, tokenizer=self.encoder.digest)[0]["ids"]

    def inputs(self, path: Path, batch_size: int) -> Iterator[Inputs]:
        passage = sequences.passage_of(self.ids(path))
        for rows, offsets in window_batches(passage, self.context, batch_size):
            yield Inputs(rows, {"offset": offsets})

    def prompts(self, path: Path, batch_size: int) -> Iterator[Inputs]:
        """The whole file is one prompt, unless it has a table's suffix."""
        encoder = self.encoder
        if path.suffix.lower() not in _TABLES:
            ids = self.ids(path)
            shown = encoder.text(ids[len(encoder.before) :].tolist())
            return prompt_batches([(ids, shown)], self.context, batch_size)
        texts = (text for text, _ in _prompts_in_table(path, self.encoding))
        pairs = ((np.array(encoder.before + encoder.bare([text])[0]), text) for text in texts)
        return prompt_batches(pairs, self.context, batch_size)

    def labelled(self, path: Path) -> ArrayData:
        return _all_windows(self.ids(path), self.context, path, self.unit)

    def show_row(self, row: Mapping[str, Batch]) -> ShownRow:
        first = self.encoder.text(start := row["input"][:1].tolist())
        rest = self.encoder.text(start + row["target"].tolist())[len(first) :]
        return {"text": [Piece(first), Piece(rest, learnt=True)]}


def _all_windows(ids: np.ndarray, context: int, path: Path, unit: str) -> ArrayData:
    if len(ids) < 2:
        raise DataError(f"{path} has one {unit}, so there is no next one to predict.")
    context = min(context, len(ids) - 1)
    return sequences.windows(ids, [(0, len(ids))], context, context)


def _cached(path: Path, encoding: str | None, prepare: Callable[[str], _Text], **key: str) -> _Text:
    """The result of `prepare(encoding)`, cached by the file's content and `key`."""
    if not path.is_file():
        problem = "is a folder. Join its texts into one file" if path.is_dir() else "does not exist"
        raise DataError(f"{path} {problem}.")
    try:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise DataError(f"{path} is {size / 2**30:.1f} GiB, and the limit is 4 GiB.")
        found = arguments.codec("data.encoding", encoding or _encoding_of_plain_text(path))
        of_file = {"version": 1, "content": digest_files([path]), "encoding": encoding}
        return cached("text", of_file | key, lambda: prepare(found))
    except OSError as error:
        raise DataError(f"{path} can't be read: {error.strerror}.") from error


def _blocks(path: Path, encoding: str) -> Iterator[str]:
    """The text, with no byte-order mark, every line end as \\n, and accents composed (NFC)."""
    try:
        with path.open(encoding=encoding) as file:
            # A block ends with its line, so that no letter is split from its accent.
            while block := file.read(BLOCK) + file.readline(BLOCK):
                yield unicodedata.normalize("NFC", block.replace("\ufeff", ""))
    except UnicodeError as error:
        with path.open("rb") as raw:
            line = first_bad_line(raw, encoding)
        raise DataError(
            f"{path} is not valid {encoding.removesuffix('-sig')} at line {line:,}. "
            "Save it as UTF-8, or name its encoding, as in data.encoding=cp1251."
        ) from error


def _prompts_in_table(path: Path, encoding: str | None) -> Iterator[tuple[str, str]]:
    """The cells of the column `prompt`, each with its place in the file for a message."""
    from runner.data.frames.arrow import as_text
    from runner.data.frames.dialect import Dialect
    from runner.data.frames.sources import open_source

    dialect = Dialect(encoding=encoding, binding=False)
    source = open_source(path, dialect, ["prompt"], keep_empty=True)
    for chunk in source.chunks(["prompt"]):
        if (column := source.match("prompt")) is None:
            raise DataError(f"{path} has no column 'prompt'. Give the prompts that name.")
        for line, cell in zip(chunk.lines, as_text(chunk[column]).to_pylist(), strict=True):
            if not (text := unicodedata.normalize("NFC", re.sub("\r\n?", "\n", cell))):
                raise source.error(line, "the prompt is empty. It needs a character at least.")
            yield text, f"{source.path}, {source.unit} {line}"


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
    if encoding != GUESSED:
        return encoding
    from runner.data.frames.dialect import Dialect
    from runner.data.frames.sources.text import TextFile

    return TextFile(path, Dialect(binding=False), encoding).encoding  # It checks the guess.


def _renumbered(ids: np.ndarray, own: str, characters: list[str]) -> np.ndarray:
    """Turn ids into the file's `own` characters into ids into `characters`."""
    if list(own) == characters:
        return ids
    known = {character: number for number, character in enumerate(characters)}
    table = np.array([known[c] for c in own], dtype=np.min_scalar_type(len(known) - 1))
    return np.asarray(table[ids])


def _characters(path: Path, encoding: str | None) -> tuple[np.ndarray, str, str]:
    """The file as ids into its own sorted characters, then those, and a digest of the text."""
    arrays, values = _cached(path, encoding, lambda found: _encode_characters(path, found))
    return arrays["ids"], values["characters"], values["fingerprint"]


def _encode_characters(path: Path, encoding: str) -> _Text:
    # Two passes, so that only the ids are ever held whole, in the smallest type that fits them.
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
    return {"ids": ids}, {"characters": characters, "fingerprint": digest.hexdigest()}


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")
