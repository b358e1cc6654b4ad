"""A table's queries with their documents and hard negatives, for `task=embedding`."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, repeat, takewhile
from operator import eq
from pathlib import Path
from typing import Self
from unicodedata import normalize

import numpy as np
import torch

from runner.common import findings
from runner.common.arguments import one_of
from runner.common.types import Batch, Sample
from runner.common.words import counted
from runner.data.frames.dialect import as_name, as_names
from runner.data.frames.frame import Frame, read_strings
from runner.data.frames.names import show, show_all
from runner.data.frames.sources import open_source, open_texts
from runner.data.frames.sources.base import Source, match_columns, name_by_position
from runner.data.leaks import MOST_SHARED
from runner.data.preprocessing import Inputs
from runner.data.shown import ShownRow
from runner.data.splits import Splits
from runner.domains.language.from_tables.chats import parsed
from runner.domains.language.from_tables.reading import Tables, TableTokenising
from runner.domains.language.retrieval import NO_TEXT
from runner.domains.language.token_rows import Arrays, RowWriter, TokenRows, padded
from runner.domains.tables.reader.options import Names, Roles, Table
from runner.domains.tables.reader.splitting import split_rows
from runner.errors import ConfigError, DataError
from runner.integrations.hf.pooling import TextSettings
from runner.integrations.hf.processors import keeps_processor
from runner.integrations.hf.prompts import Chat, Encoder

ROLES = ("query", "document")
_TEXTS_AT_A_TIME, _ENOUGH_TEXTS, _NO_LIMIT = 2048, 10, 2**20
_EMPTY_LIST = re.compile(r"""^\[[\s,'"]*\]$""")


class Pairs(TokenRows):
    """Rows as `Embedding` takes them. Each distinct text is stored once, and rows point to it."""

    def __init__(self, arrays: Arrays, split: str, pad: int) -> None:
        super().__init__(arrays, split, pad)
        self.rows, self.labels, self.ids = (self.arrays[name] for name in ("rows", "labels", "ids"))
        self.starts = np.append(0, self.arrays["ids.ends"])
        self.lengths = np.diff(self.starts)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitems__(self, rows: Sequence[int]) -> list[Sample]:
        texts = self.rows[list(rows)]
        lengths = self.lengths[texts, None]
        places = np.arange(lengths.max())
        real = torch.from_numpy(places < lengths)
        ids = torch.from_numpy(self.ids.take(self.starts[texts, None] + places, mode="clip")).long()
        batch = {
            "input_ids": ids[:, 0].where(real[:, 0], self.pad),
            "attention_mask": real[:, 0].long(),
            "target": ids[:, 1:].where(real[:, 1:], ~self.pad),
            "labels": torch.from_numpy(self.labels[texts]),
        }
        return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]

    def row_digests(self) -> np.ndarray:
        """A hash of each row's query, which tells a later run what this one trained on."""
        return self.labels[self.rows[:, 0]].view(np.uint64)


@dataclass
class PairPreprocessing(TableTokenising):
    """Tokenises queries and documents as those of the training file were."""

    kind = "pairs"
    rows_type = Pairs

    columns: list[str]
    """The columns of the queries, of the documents, and of any negatives."""
    text: TextSettings
    may_cut: bool
    """Whether most texts may be cut, because the user chose the length or allowed it."""
    embed: str | None
    """Whether new texts are queries or documents. With None, their column's name tells."""

    def fit(self, table: Table) -> tuple[Arrays, Tables]:
        source = open_source(table.files["train"], self.dialect, self.columns)
        source.refuse_data_as_header()
        columns = list(map(source.find, self.columns, chain(ROLES, repeat("negative"))))
        if len(set(columns)) < len(columns):
            raise ConfigError("data.query, data.document and data.negative must be other columns.")
        self.columns, self.header = columns, source.names
        self.dialect, roles = source.dialect.for_other_files(), Roles.find(source, table.options)
        used = {*columns, *filter(None, [roles.group, roles.time])}
        frame, query = self._whole_pairs(read_strings(source, used)), columns[0]
        parts = split_rows(table, frame, roles, {query: frame.columns[query]}, [query])
        arrays = Arrays()
        for split, rows in parts.items():
            arrays |= self._encode(frame, split, rows)
        arrays |= self.held_out(table, frame, parts["train"], roles.group)
        for split in sorted(table.files.keys() - {"train", *table.vouched_splits()}):
            _check_copies(table.files[split], arrays, split)
        return arrays, {}

    def with_options(self, **options: object) -> Self:
        embed = _checked_role(options.pop("embed", self.embed))
        return replace(super().with_options(**options), embed=embed)

    def save(self, folder: Path) -> None:
        super().save(folder)
        self.text.save(folder)

    def inputs(self, path: Path, batch_size: int) -> Iterator[Inputs]:
        source, role, name = self._open_new(Path(path))
        texts, cut = read_strings(source, [name]).strings(name).tolist(), 0
        _texts_in(source, name, texts, takes_lists=False)
        for start in range(0, len(texts), batch_size):
            some = texts[start : start + batch_size]
            rows, shortened = self.tokens(some, role)
            keys = {"row": range(start + 1, start + len(some) + 1), name: some}
            yield Inputs(padded(rows, self.encoder.pad), keys)
            cut += shortened
        self._check_cuts(source, cut, len(texts), "text")

    def write_rows(self, rows: object, folder: Path) -> Path | None:
        """Write rows to a file. Rows without column names are a list of texts."""
        from runner.data.in_memory import named_columns

        if (columns := named_columns(rows)) is None:
            texts = list(rows) if isinstance(rows, Iterable) else [rows]
            if not all(isinstance(text, str) for text in texts):
                raise DataError("rows must be a list of texts or of dicts, or a DataFrame.")
            columns = {self.columns[ROLES.index(self._role_of_unnamed())]: texts}
        return super().write_rows(columns, folder)

    def encode_file(self, path: Path, split: str) -> Arrays:
        """The file may lack the negatives."""
        source = open_source(path, self.dialect, self.columns[:2])
        if source.headerless:
            name_by_position(source, self.header, self.columns[2:])
        wanted = self.columns[:2] + [name for name in self.columns[2:] if source.match(name)]
        names = dict(zip(wanted, match_columns(source, wanted, self.header), strict=True))
        frame = read_strings(source, names.values())
        frame.columns = {name: frame.columns[own] for name, own in names.items()}
        frame = self._whole_pairs(frame)
        return self._encode(frame, split, np.arange(len(frame)))

    def _whole_pairs(self, frame: Frame) -> Frame:
        for name in self.columns[:2]:
            blank = frame.strings(name).mapped(lambda cell: _EMPTY_LIST.sub("", cell)).blank()
            frame = self.without(frame, blank, f"column {show(name)} is empty")
        return frame

    def _encode(self, frame: Frame, split: str, rows: np.ndarray) -> Arrays:
        """The arrays of `Pairs` for these rows."""
        writer, labels, places = RowWriter(), list[int](), list[np.ndarray]()
        for name in filter(frame.columns.__contains__, self.columns):
            role, cut = ROLES[name != self.columns[0]], 0
            column = frame.strings(name)[rows].compact()
            cells = _texts_in(frame.source, name, column.values.to_pylist(), role == "document")
            width = max(1, *map(len, cells))
            cells = [cell + [""] * (width - len(cell)) for cell in cells]
            texts = list(dict.fromkeys(text for cell in cells for text in cell))
            place_of = {text: place for place, text in enumerate(texts, len(labels))}
            places.append(np.array([list(map(place_of.get, cell)) for cell in cells])[column.codes])
            labels += [_label(self.text.prompts[role], text) if text else NO_TEXT for text in texts]
            for start in range(0, len(texts), _TEXTS_AT_A_TIME):
                some, shortened = self.tokens(texts[start : start + _TEXTS_AT_A_TIME], role)
                cut += shortened
                for ids in some:
                    writer.add({"ids": ids})
            self._check_cuts(frame.source, cut, len(texts), f"{split} text", f" in {show(name)}")
        # A list of documents makes a row for each.
        row, slot = np.nonzero(np.array(labels)[places[1]] != NO_TEXT)
        places = [each[row] for each in places]
        places[1] = np.take_along_axis(places[1], slot[:, None], 1)
        pointers = {f"{split}/rows": np.hstack(places), f"{split}/labels": np.array(labels)}
        return writer.arrays(split) | pointers

    def tokens(self, texts: Sequence[str], role: str) -> tuple[list[list[int]], int]:
        """Each text's ids, with the role's prompt, and how many texts were cut."""
        encoder, prompt = self.encoder, self.text.prompts[role]
        before, after, texts = encoder.before, encoder.after, [prompt + text for text in texts]
        if self.text.chat:
            system: Chat = [{"role": "system", "content": prompt}] if prompt else []
            given = ["0", "1 2 3", *(text.removeprefix(prompt) for text in texts)]
            texts = [encoder.render([*system, {"role": "user", "content": t}]) for t in given]
        rows = encoder.bare([text.lower() for text in texts] if self.text.lower_case else texts)
        if self.text.chat:  # The end of a turn is what two chats have in common. A cut keeps it.
            ends = zip(reversed(rows[0]), reversed(rows[1]), strict=False)
            before, after = [], [one for one, _ in takewhile(lambda two: eq(*two), ends)][::-1]
            rows = [ids[: len(ids) - len(after)] for ids in rows[2:]]
        room = max(1, (self.text.max_length or _NO_LIMIT) - len(before) - len(after))
        kept = slice(-room, None) if encoder.tokenizer.truncation_side == "left" else slice(room)
        whole = [[*before, *ids[kept], *after] or [encoder.pad] for ids in rows]
        return whole, sum(len(ids) > room for ids in rows)

    def _open_new(self, path: Path) -> tuple[Source, str, str]:
        """A file of texts to embed, their role, and their column."""
        named = dict(zip(ROLES, self.columns, strict=False))
        if path.suffix.lower() == ".txt":
            named = {(role := self._role_of_unnamed()): named[role]}
        elif self.embed:
            named = {self.embed: named[self.embed]}
        source = open_texts(path, self.dialect, list(named.values()), keep_empty=True)
        if source.headerless and len(source.names) > 1:
            name_by_position(source, self.header, self.columns[2:])
        found = [(role, own) for role, name in named.items() if (own := source.match(name))]
        if len(found) > 1:
            source.decide(f"Embedding {show(found[0][1])}. data.embed=document takes the other.")
        if found:
            return source, *found[0]
        if other := source.names[0] if source.headerless else source.match("text"):
            return source, self._role_of_unnamed(), other
        raise DataError(
            f"{source.path} has none of the columns {show_all([*named.values(), 'text'])} to "
            f"embed. It has {show_all(source.names)}. Rename one, or give a .txt file of texts."
        )

    def _role_of_unnamed(self) -> str:
        if self.embed is None and self.text.prompts["query"] != self.text.prompts["document"]:
            raise ConfigError(
                "Queries and documents have different prompts, so say which these texts are: "
                "data.embed=query or data.embed=document."
            )
        return self.embed or ROLES[0]

    def _check_cuts(self, source: Source, cut: int, total: int, what: str, where: str = "") -> None:
        most = self.text.max_length
        problem = f"Cut {counted(cut, what)} of {total:,}{where} to {most:,} tokens"
        if 2 * cut > total >= _ENOUGH_TEXTS and not self.may_cut:
            fix = f"Divide them, or train with data.max_length: {most} if their start is enough."
            source.fail("cut_texts", f"{problem}, so the model never sees their end. {fix}")
            self.may_cut = source.dialect.binding  # If the user allows this, so may other files.
        elif cut:
            source.decide(f"{problem} (data.max_length).")

    def show_row(self, row: Mapping[str, Batch]) -> ShownRow:
        query = row["input_ids"][row["attention_mask"].bool()]
        texts = [query, *(ids[ids >= 0] for ids in row["target"])]
        names = [*self.columns[:2], *(f"negative {n}" for n in range(1, len(texts) - 1))]
        parts = zip(names, texts, row["labels"].tolist(), strict=True)
        return {name: self.encoder.text(ids.tolist()) for name, ids, key in parts if key != NO_TEXT}


@keeps_processor
def read_pairs(
    table: Table,
    *,
    pretrained: str | None = None,
    max_length: int | None = None,
    query: Names = None,
    document: Names = None,
    negative: Names = None,
    query_prompt: str | None = None,
    document_prompt: str | None = None,
    embed: str | None = None,
) -> Splits:
    """The table reader for `task=embedding`. docs/embeddings.md has its options."""
    options, named = table.options, (as_name("query", query), as_name("document", document))
    if None in named:
        raise ConfigError("task=embedding needs data.query=COLUMN and data.document=COLUMN.")
    for name in ("target", "features", "weight", "positive"):
        if getattr(options, name):
            raise ConfigError(f"data.{name} has no effect with task=embedding. Leave it out.")
    encoder = Encoder.needed_by(f"task={options.task}", pretrained)
    prompts = {"query": query_prompt, "document": document_prompt}
    text = TextSettings.of(encoder.source, encoder.has_chat_template, prompts)
    if max_length is not None or not text.max_length:
        text.max_length = encoder.length(max_length, _NO_LIMIT)
    columns, role = [*map(str, named), *as_names("negative", negative)], _checked_role(embed)
    usual = encoder.source, list[str](), options.missing_target, options.dialect
    reader = PairPreprocessing(*usual, columns, text, max_length is not None, role)
    return replace(reader.splits(table, encoder), vouched=["val", "test"])


def _texts_in(source: Source, name: str, cells: list[str], takes_lists: bool) -> list[list[str]]:
    """Each cell's texts. There may be several, if every cell of the column is a list."""
    found = (parsed(cell) if cell.startswith("[") else cell or [] for cell in cells)
    lists = [each for each in found if isinstance(each, list)]
    if len(lists) < len(cells) or not any(cells):
        return [[cell] for cell in cells]
    if not (takes_lists and all(isinstance(text, str) for text in chain(*lists))):
        wanted = "a text or a list of texts" if takes_lists else "one text"
        raise DataError(
            f"{source.path}: column {show(name)} holds lists such as {show(max(cells))}, but a "
            f"cell must be {wanted}. Give each text a row of its own."
        )
    return [[normalize("NFC", str(text).strip()) for text in each] for each in lists]


def _check_copies(path: Path, arrays: Arrays, split: str) -> None:
    trained, held_out = (
        list(map(tuple, arrays[f"{name}/labels"][arrays[f"{name}/rows"][:, :2]].tolist()))
        for name in ("train", split)
    )
    copies = sum(map(set(trained).__contains__, held_out))
    if copies >= min(3, len(held_out)) and copies > MOST_SHARED * len(held_out):
        findings.fail(
            "held_out_copies",
            f"{path.name}: {copies / len(held_out):.0%} of the rows are copies of training rows, "
            f"which flatters the score. Remove them from one side, or give no data.{split}_path.",
        )


def _checked_role(role: object) -> str | None:
    return None if role is None else one_of("data.embed", role, ROLES)


def _label(prompt: str, text: str) -> int:
    """A number for a text. Unlike its tokens, it tells apart texts that are cut or unknown."""
    digest = hashlib.blake2b(f"{prompt}\0{text}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)
