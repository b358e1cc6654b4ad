"""The sentences of a CoNLL file, and those of a file that is to be tagged."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from runner.common import findings
from runner.common.words import counted
from runner.data.frames.collect import read_frame
from runner.data.frames.dialect import Dialect
from runner.data.frames.names import show, show_all
from runner.data.frames.sources import existing_file, open_source
from runner.data.frames.sources.text import TextFile
from runner.errors import ConfigError, DataError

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
    """Empty where they aren't wanted."""


@dataclass
class Layout:
    """Counted from 1."""

    columns: int
    word: int
    tag: int


class ConllFile:
    """Blank lines part the sentences. Comments and the starts of documents are passed over."""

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
        sure = [line for line in filled if not line.fields[0].startswith("#")]
        self.has_tabs = sum("\t" in self.lines[n - 1].strip() for n, _ in sure) * 2 > len(sure)
        counts = Counter(len(fields) for _, fields in sure)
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
        """A word may be `#` or a hashtag, but its line has the columns that the others have."""
        text = self.lines[line.number - 1]
        is_prose = "\t" not in text and (self.has_tabs or bool(re.match(r"#\s*[\w.]+\s*= ", text)))
        return text.startswith("#") and (len(line.fields) != self.columns or is_prose)

    def layout(self, word: int | None, tag: int | None) -> Layout:
        """What is None is told from the file."""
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
        layout = Layout(
            self.columns, word or usual_word, tag or (4 if is_universal else self.columns)
        )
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
        before = values[layout.tag - 2]
        if (
            not is_universal
            and layout.tag - 1 > layout.word
            and len(before.keys() & tags.keys()) > 1
        ):
            findings.fail(
                "guessed_tag_column",
                f"Columns {layout.tag - 1} and {layout.tag} of {self.path} hold tags of one kind. "
                f"Choose one: data.tag_column={layout.tag - 1} or data.tag_column={layout.tag}.",
            )

    def sentences(self, layout: Layout, tagged: bool = True) -> list[Sentence]:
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
            tags = [fields[layout.tag - 1] for _, fields in lines] if tagged else []
            found += [Sentence(lines[0].number, words, tags)] if lines else []
        if not found:
            raise DataError(f"{self.path} has no sentences.")
        return found

    def as_trained(self, layout: Layout) -> Layout:
        """The training file's layout, for a file that must have it."""
        if self.columns != layout.columns:
            raise DataError(
                f"{self.path} has {counted(self.columns, 'column')}, but the training file had "
                f"{layout.columns}, with the words in column {layout.word} and the tags in "
                f"{layout.tag}."
            )
        return layout


def _fields(line: str) -> list[str]:
    """A no-break space may be a word, or part of one."""
    if "\t" in line.strip(" \t") or line.startswith("\t"):
        return [field.strip(" ") for field in line.rstrip(" \t").split("\t")]
    return [field for field in line.strip(" \t").split(" ") if field]


def untagged(
    path: Path, layout: Layout, tags: Collection[str], encoding: str | None
) -> list[list[str]]:
    """The sentences to tag.

    They come from a CoNLL file with or without its tags, a table, or a text with one to a line.
    """
    if {suffix.lower() for suffix in path.suffixes[-2:]} & set(_TABLES):
        return _from_table(path, encoding)
    file = ConllFile(path, encoding)
    rows = [fields for block in file.blocks for _, fields in block]
    if file.columns == layout.columns:
        known = sum(each[layout.tag - 1] in (*tags, "_") for each in rows if each[layout.tag - 1 :])
        if file.has_tabs or known * 2 > len(rows):
            return [each.words for each in file.sentences(layout, tagged=False)]
    if file.has_tabs or all(len(fields) == 1 for fields in rows):
        own = Layout(file.columns, 1 + file.is_numbered, 0)
        return [each.words for each in file.sentences(own, tagged=False)]
    return [line.split() for line in file.lines if line.strip()]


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
