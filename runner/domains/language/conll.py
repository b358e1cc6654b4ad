"""`data=conll`: files with a word and its tag on each line, as a model's tokens and labels."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from runner.common import findings
from runner.common.types import Batch
from runner.common.words import counted
from runner.data import inherited
from runner.data.frames.dialect import Dialect
from runner.data.frames.frame import read_frame
from runner.data.frames.names import show, show_all
from runner.data.frames.sources import open_source
from runner.data.frames.sources.files import existing_file
from runner.data.frames.sources.text import TextFile
from runner.data.preprocessing import Description, Inputs
from runner.data.shown import ShownRow
from runner.data.splits import SPLITS, SplitOptions, SplitPlan, Splits
from runner.domains.language import token_rows
from runner.domains.language.sequences import TakesEncoding
from runner.domains.language.token_rows import NO_LABEL, Arrays, Tokenising, TokenRows, padded
from runner.errors import ConfigError, DataError, warn
from runner.integrations.hf.processors import keeps_processor
from runner.integrations.hf.prompts import Encoder

_USUAL_LENGTH = 512
_TAGS_SHOWN = 24
_ENOUGH_WORDS = 50
"""A row of this many words gives most of them their context, and few spans cross its ends."""
MOST_TAGS = 2000
_NUMBERED = re.compile(r"\d+([-.]\d+)?")
_TABLES = (".csv", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx")
_SENTENCE_COLUMNS = ("tokens", "words", "text", "sentence")
_UNIVERSAL_COLUMNS = 10


class Line(NamedTuple):
    number: int
    fields: list[str]


class Sentence(NamedTuple):
    line: int
    words: list[str]
    tags: list[str]


@dataclass
class Layout:
    """The number of columns, and which hold the word and the tag, counted from 1."""

    columns: int
    word: int
    tag: int


class _Window(NamedTuple):
    """A sentence, or as much of it as fits in a row."""

    sentence: int
    words: range
    ids: list[int]
    starts: list[int]
    """Where each word's first token is."""

    def at_starts(self, values: Sequence[int], elsewhere: int) -> list[int]:
        row = np.full(len(self.ids), elsewhere)
        row[self.starts] = values
        return list(row.tolist())


@keeps_processor
def load_conll(
    path: str | Path,
    *,
    pretrained: str | None = None,
    val_path: str | Path | None = None,
    test_path: str | Path | None = None,
    split: SplitOptions | None = None,
    max_length: int | None = None,
    word_column: int | None = None,
    tag_column: int | None = None,
    encoding: str | None = None,
) -> Splits:
    """CoNLL files as batches for a transformers model, labelled at each word's first token.

    A split without its own file comes out of `path`. conf/data/conll.yaml describes the options.
    """
    given = zip(SPLITS, (path, val_path, test_path), strict=True)
    files = {name: ConllFile(each, encoding) for name, each in given if each is not None}
    layout = files["train"].layout(word_column, tag_column)
    parts = {name: file.sentences(layout) for name, file in files.items()}
    encoder = Encoder.needed_by("data=conll", pretrained)
    counts = {name: Counter(t for s in part for t in s.tags) for name, part in parts.items()}
    for name in list(files)[1:]:
        if unseen := sorted(counts[name].keys() - counts["train"].keys()):
            warn(
                f"{files[name].path} has {show_all(unseen)}, which {files['train'].path} lacks, "
                "so that can't be learnt."
            )
    # `O` first, and then each type's B- beside its I-.
    tags = sorted(set().union(*counts.values()), key=lambda t: (t != "O", t.partition("-")[::-1]))
    tags = inherited.labels(tags)
    whole, length = parts["train"], encoder.length(max_length, _USUAL_LENGTH)
    reader = TagPreprocessing(encoder.source, tags, layout, length, encoding)
    reader.encoder = encoder  # Loading a tokenizer is slow.
    plan, words = SplitPlan.of(split), [tuple(each.words) for each in whole]
    rows = plan.split(len(whole), has_val="val" in files, has_test="test" in files, inputs=[words])
    same_as_train = [name for name in files if files[name].path.samefile(files["train"].path)]
    parts |= {name: [whole[row] for row in chosen] for name, chosen in rows.items()}
    arrays: Arrays = {}
    for name, sentences in parts.items():
        arrays |= reader.encode(sentences, name)
    columns = [f"tag (column {layout.tag})", "words"]
    commonest = counts["train"].most_common(_TAGS_SHOWN)
    return Splits(
        **token_rows.data_sets(arrays, encoder.pad),
        outputs=len(tags),
        classes=tags,
        preprocessing=reader.with_source_files(file.path for file in files.values()),
        fingerprint=token_rows.digest_of(arrays),
        tables={"Tags": {"kind": "table", "columns": columns, "rows": commonest}},
        vouched=[*rows, *same_as_train],
    )


@dataclass
class TagPreprocessing(TakesEncoding, Tokenising):
    """Each word is tokenised as it is inside a sentence, and tagged at its first token."""

    kind = "conll"

    tags: list[str]
    layout: Layout
    max_length: int
    encoding: str | None = None

    def describe(self) -> Description:
        return super().describe() | {"encoding": None}  # Each file has its own encoding.

    def inputs(self, path: Path, batch_size: int) -> Iterator[Inputs]:
        """Batches that give a prediction for each word. The key `sentence` counts from 1."""
        sentences = self._sentences_to_tag(Path(path))
        windows = self._windows(sentences)
        while batch := list(islice(windows, batch_size)):
            starts = [window.at_starts([1] * len(window.words), 0) for window in batch]
            values = padded([window.ids for window in batch], self.encoder.pad)
            places = [(window.sentence, word) for window in batch for word in window.words]
            keys: dict[str, Sequence[object]] = {
                "sentence": [sentence + 1 for sentence, _ in places],
                "word": [sentences[sentence][word] for sentence, word in places],
            }
            yield Inputs(values | {"word_starts": padded(starts, 0)["input_ids"]}, keys)

    def _sentences_to_tag(self, path: Path) -> list[list[str]]:
        """The sentences of a CoNLL file, tagged or not, a table, or a text with one a line."""
        if {suffix.lower() for suffix in path.suffixes[-2:]} & set(_TABLES):
            return _from_table(path, self.encoding)
        file, tag = ConllFile(path, self.encoding), self.layout.tag - 1
        rows = [fields for block in file.blocks for _, fields in block]
        if file.columns == self.layout.columns:
            known = sum(fields[tag] in (*self.tags, "_") for fields in rows if fields[tag:])
            if file.has_tabs or known * 2 > len(rows):
                return [each.words for each in file.sentences(self.layout)]
        if file.has_tabs or all(len(fields) == 1 for fields in rows):
            own = Layout(file.columns, 1 + file.is_numbered, file.columns)
            return [each.words for each in file.sentences(own)]
        return [line.split() for line in file.lines if line.strip()]

    def labelled(self, path: Path) -> TokenRows:
        sentences = ConllFile(path, self.encoding).sentences(self.layout)
        for line, _, tags in sentences:
            if unseen := [tag for tag in tags if tag not in self.tags]:
                raise DataError(
                    f"{path}, line {line + tags.index(unseen[0])}: the model has no tag "
                    f"{show(unseen[0])}. Its tags are {show_all(self.tags, 12)}."
                )
        return TokenRows(self.encode(sentences, "val"), "val", self.encoder.pad)

    def encode(self, sentences: Sequence[Sentence], split: str) -> Arrays:
        writer, ids = token_rows.RowWriter(), {tag: number for number, tag in enumerate(self.tags)}
        for window in self._windows([each.words for each in sentences], split):
            tags = [ids[sentences[window.sentence].tags[word]] for word in window.words]
            writer.add({"input_ids": window.ids, "labels": window.at_starts(tags, NO_LABEL)})
        return writer.arrays(split)

    def _windows(self, sentences: Sequence[list[str]], split: str = "") -> Iterator[_Window]:
        encoder, long, cuts = self.encoder, 0, 0
        room = self.max_length - len(encoder.after)
        distinct = list(dict.fromkeys(word for words in sentences for word in words))
        pieces = dict(zip(distinct, encoder.words(distinct), strict=True))
        for number, words in enumerate(sentences):
            first, ids, starts = 0, list(encoder.before), list[int]()
            for place, word in enumerate(words):
                if starts and len(ids) + len(pieces[word]) > room:
                    yield _Window(number, range(first, place), ids + encoder.after, starts)
                    long, cuts = long + (not first), cuts + 1
                    first, ids, starts = place, list(encoder.before), []
                starts.append(len(ids))
                ids += pieces[word][: room - len(ids)]
            if starts:
                yield _Window(number, range(first, len(words)), ids + encoder.after, starts)
        found = (
            f"{counted(long, f'{split} sentence'.lstrip())} of {len(sentences):,} into parts of "
            f"{self.max_length} tokens"
        )
        is_short = sum(map(len, sentences)) < _ENOUGH_WORDS * cuts
        if split == "train" and 2 * long > len(sentences) and is_short:
            findings.fail(
                "cut_sentences",
                f"This would cut {found}. A word sees only its part, and a span across a cut "
                "counts as two. Raise data.max_length.",
            )
        elif long:
            findings.decide(f"Cut {found} (data.max_length). Every word is kept.")

    def show_row(self, row: Mapping[str, Batch]) -> ShownRow:
        return {"text": self.pieces(row, self.tags)}


class ConllFile:
    """A file of sentences parted by blank lines. Comments and -DOCSTART- lines are skipped."""

    def __init__(self, path: str | Path, encoding: str | None) -> None:
        self.path = existing_file(path)
        text = TextFile(self.path, Dialect.checked(encoding=encoding))
        with text.open() as file:
            self.lines = [line.strip("\ufeff\x1a\n") for line in file]
        if not any(map(str.strip, self.lines)):
            raise DataError(f"{self.path} is empty.")
        if any("\0" in line for line in self.lines[:100]):
            raise DataError(f"{self.path} is not text. Unpack it, or save it as UTF-8.")
        filled = [Line(n, _fields(line)) for n, line in enumerate(self.lines, 1) if line.strip()]
        uncommented = [line for line in filled if not line.fields[0].startswith("#")]
        with_tabs = sum("\t" in self.lines[line.number - 1].strip() for line in uncommented)
        self.has_tabs = 2 * with_tabs > len(uncommented)
        counts = Counter(len(fields) for _, fields in uncommented)
        self.columns = counts.most_common(1)[0][0] if counts else 0
        self.blocks = list(self._blocks(filled))
        firsts = [line.fields[0] for block in self.blocks for line in block]
        self.is_numbered = self.columns > 2 and all(map(_NUMBERED.fullmatch, firsts))

    def _blocks(self, filled: list[Line]) -> Iterator[list[Line]]:
        block, last = list[Line](), 0
        for line in filled:
            if block and line.number > last + 1:
                yield block
                block = []
            last = line.number
            if line.fields[0] != "-DOCSTART-" and not self._is_comment(line):
                block.append(line)
        if block:
            yield block

    def _is_comment(self, line: Line) -> bool:
        """Whether a line is a comment. The line of a word such as `#` has the usual columns."""
        text = self.lines[line.number - 1]
        is_prose = "\t" not in text and (self.has_tabs or bool(re.match(r"#\s*[\w.]+\s*= ", text)))
        return text.startswith("#") and (len(line.fields) != self.columns or is_prose)

    def layout(self, word: int | None, tag: int | None) -> Layout:
        """The file's layout. A column that is None is detected."""
        if self.columns < 2 or self.lines[0].lstrip().startswith(('{"', "[{")):
            raise DataError(
                f"{self.path} is not in CoNLL's form: on each line a word and its tag, parted by a "
                "tab or spaces, and a blank line after each sentence."
            )
        for key, column in (("word_column", word), ("tag_column", tag)):
            if column is not None and not 1 <= column <= self.columns:
                raise ConfigError(
                    f"data.{key} is {column}, but {self.path} has the columns 1 to {self.columns}."
                )
        is_universal = self.is_numbered and self.columns == _UNIVERSAL_COLUMNS
        usual_word = (self.columns if tag == 1 else 1) + self.is_numbered
        usual_tag = 4 if is_universal else self.columns
        layout = Layout(self.columns, word or usual_word, tag or usual_tag)
        if layout.word == layout.tag:
            raise ConfigError(
                "The words and the tags are one column. Set data.word_column and data.tag_column."
            )
        if tag is None:
            self._check_tags(layout, is_universal)
        return layout

    def _check_tags(self, layout: Layout, is_universal: bool) -> None:
        whole = [f for block in self.blocks for _, f in block if len(f) == self.columns]
        values = [Counter(column) for column in zip(*whole, strict=True)]
        words, tags = values[layout.word - 1], values[layout.tag - 1]
        if len(tags) < 2 or len(tags) > min(MOST_TAGS, max(len(words), 20)):
            raise DataError(
                f"Column {layout.tag} of {self.path} has {counted(len(tags), 'different value')}, "
                f"such as {show_all(list(tags)[:3])}, so it doesn't look like tags. Name the right "
                "one, counted from 1, as in data.tag_column=1."
            )
        # Nested entities come after the outer ones, and are nearly all `O`.
        shared = values[layout.tag - 2].keys() & tags.keys()
        if not is_universal and layout.tag - 1 > layout.word and len(shared) > 1:
            findings.fail(
                "guessed_tag_column",
                f"Columns {layout.tag - 1} and {layout.tag} of {self.path} hold tags of one kind. "
                f"Choose one: data.tag_column={layout.tag - 1} or data.tag_column={layout.tag}.",
            )

    def sentences(self, layout: Layout) -> list[Sentence]:
        if self.columns != layout.columns:
            raise DataError(
                f"{self.path} has {counted(self.columns, 'column')}, but the training file had "
                f"{layout.columns}, with the words in column {layout.word} and the tags in "
                f"{layout.tag}."
            )
        found = []
        for block in self.blocks:
            # CoNLL-U's 1-2 spans two words that follow, and its 1.1 is a word that isn't there.
            lines = [line for line in block if not self.is_numbered or line.fields[0].isdigit()]
            for number, fields in lines:
                if len(fields) != layout.columns:
                    raise DataError(
                        f"{self.path}, line {number}: {show(self.lines[number - 1])} has "
                        f"{counted(len(fields), 'column')}, and the others {layout.columns}. Each "
                        "word needs its tag; if a word has spaces, part the columns by tabs."
                    )
            words = [fields[layout.word - 1] for _, fields in lines]
            tags = [fields[layout.tag - 1] for _, fields in lines]
            if lines:
                found.append(Sentence(lines[0].number, words, tags))
        if not found:
            raise DataError(f"{self.path} has no sentences.")
        return found


def _fields(line: str) -> list[str]:
    """Split at tabs or else at plain spaces. A no-break space may be part of a word."""
    if "\t" in line.strip(" \t") or line.startswith("\t"):
        return [field.strip(" ") for field in line.rstrip(" \t").split("\t")]
    return [field for field in line.strip(" \t").split(" ") if field]


def _from_table(path: Path, encoding: str | None) -> list[list[str]]:
    source = open_source(path, Dialect.checked(encoding=encoding), [])
    name = next(filter(None, map(source.match, _SENTENCE_COLUMNS)), None)
    if name is None:
        raise DataError(
            f"{path} has {show_all(source.names)}. Name its column of sentences one of: "
            f"{', '.join(_SENTENCE_COLUMNS)}."
        )
    frame = read_frame(source, [name], set(source.names) - {name})
    cells: list[str] = frame.strings(name).to_arrow().to_pylist()
    is_list = name in source.lists
    return [
        list(map(str, json.loads(cell))) if is_list and cell.startswith("[") else cell.split()
        for cell in cells
    ]
