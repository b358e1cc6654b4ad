"""The `_target_` of `data=conll`: words as a model's tokens, with each tag on its word's first."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from runner.common import findings
from runner.common.artefacts import Artefact
from runner.common.words import counted
from runner.data import inherited
from runner.data.frames.names import show, show_all
from runner.data.preprocessing import Description, Inputs
from runner.data.splits import SPLITS, SplitOptions, SplitPlan, Splits
from runner.domains.language.conll.files import ConllFile, Layout, Sentence, untagged
from runner.domains.language.token_rows import (
    NO_LABEL,
    Arrays,
    RowWriter,
    Tokenising,
    TokenRows,
    data_sets,
    digest_of,
    padded,
)
from runner.errors import ConfigError, DataError, warn
from runner.integrations.hf.processors import keeps_processor
from runner.integrations.hf.prompts import Encoder

_USUAL_LENGTH = 512
_TAGS_SHOWN = 24
_ENOUGH_WORDS = 50
"""A part of this many gives most words their context, and few spans cross its ends."""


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


@dataclass
class TagPreprocessing(Tokenising):
    """Each word is tokenised as it is inside a sentence, and tagged at its first token."""

    kind = "conll"

    tags: list[str]
    layout: Layout
    max_length: int
    encoding: str | None = None

    def describe(self) -> Description:
        return super().describe() | {"encoding": None}  # Other files have their own.

    def with_options(self, **options: object) -> Self:
        if options.keys() != {"encoding"}:
            return super().with_options(**options)
        encoding = options["encoding"]
        return replace(self, encoding=None if encoding is None else str(encoding))

    def inputs(self, path: Path, batch_size: int) -> Iterator[Inputs]:
        """A prediction for each word. The key `sentence` counts from 1."""
        sentences = untagged(Path(path), self.layout, self.tags, self.encoding)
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

    def labelled(self, path: Path) -> TokenRows:
        file = ConllFile(path, self.encoding)
        sentences = file.sentences(file.as_trained(self.layout))
        for line, _, tags in sentences:
            if unseen := [tag for tag in tags if tag not in self.tags]:
                raise DataError(
                    f"{path}, line {line + tags.index(unseen[0])}: the model has no tag "
                    f"{show(unseen[0])}. Its tags are {show_all(self.tags, 12)}."
                )
        return TokenRows(self.encode(sentences, "val"), "val", self.encoder.pad)

    def encode(self, sentences: Sequence[Sentence], split: str) -> Arrays:
        writer, ids = RowWriter(), {tag: number for number, tag in enumerate(self.tags)}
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
    """Batches are what a model of transformers takes, with a label on each word's first token.

    Args:
        path, val_path, test_path: The files. A split without its own comes out of `path`.
        pretrained: A Hugging Face tokenizer's name or folder.
        split: The config's `split` section.
        max_length: How many tokens a row may have. A longer sentence makes several.
        word_column, tag_column: Counted from 1, where they are not to be told from the file.
        encoding: The name of a Python codec. By default it is detected.
    """
    given = zip(SPLITS, (path, val_path, test_path), strict=True)
    files = {name: ConllFile(each, encoding) for name, each in given if each is not None}
    layout = files["train"].layout(word_column, tag_column)
    parts = {name: file.sentences(file.as_trained(layout)) for name, file in files.items()}
    if not pretrained:
        raise ConfigError(
            "data=conll needs a tokenizer. Use model=hf with model.name, or for a model of your "
            "own, set data.pretrained to the tokenizer's name or folder."
        )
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
    encoder, whole = Encoder(pretrained), parts["train"]
    length = encoder.length(max_length, _USUAL_LENGTH)
    reader = TagPreprocessing(pretrained, tags, layout, length, encoding)
    vars(reader)["encoder"] = encoder
    rows = SplitPlan.of(split).split(
        len(whole),
        has_val="val" in files,
        has_test="test" in files,
        inputs=[[tuple(each.words) for each in whole]],
    )
    meant = [name for name, file in files.items() if file.path.samefile(files["train"].path)]
    parts |= {name: [whole[row] for row in chosen] for name, chosen in rows.items()}
    arrays: Arrays = {}
    for name, sentences in parts.items():
        arrays |= reader.encode(sentences, name)
    return Splits(
        **data_sets(arrays, encoder.pad),
        outputs=len(tags),
        classes=tags,
        preprocessing=reader.with_source_files(file.path for file in files.values()),
        fingerprint=digest_of(arrays),
        tables={"Tags": _tags_table(counts["train"], layout)},
        vouched=[*rows, *meant],
    )


def _tags_table(counts: Counter[str], layout: Layout) -> Artefact:
    columns = [f"tag (column {layout.tag})", "words"]
    return {"kind": "table", "columns": columns, "rows": counts.most_common(_TAGS_SHOWN)}
