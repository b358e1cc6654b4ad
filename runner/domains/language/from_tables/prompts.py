"""A table's prompts and answers, chats or plain texts, for a model that writes text."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import ClassVar, Self, TypedDict

import numpy as np

from runner.common import findings
from runner.common.arguments import one_of
from runner.common.artefacts import Artefact
from runner.common.types import Batch
from runner.common.words import counted
from runner.data.cache import Prepared, cached
from runner.data.frames.dialect import Dialect
from runner.data.frames.frame import Frame, read_strings
from runner.data.frames.names import override, show, show_all
from runner.data.frames.sources import open_source, open_texts
from runner.data.frames.sources.base import Source, match_columns, name_by_position
from runner.data.frames.sources.files import table_files
from runner.data.preprocessing import Description, Inputs
from runner.data.shown import Piece, ShownRow
from runner.data.splits import Splits
from runner.domains.language import token_rows
from runner.domains.language.from_tables import chats
from runner.domains.language.from_tables.examples import Examples, without_middle
from runner.domains.language.from_tables.wording import ContextOption, Wording, wording_of
from runner.domains.language.token_rows import RowWriter, Tokenising, TokenRows, padded
from runner.domains.tables.reader.leaks import check_shared_groups
from runner.domains.tables.reader.options import POLICIES, Names, Policy, Roles, Table
from runner.domains.tables.reader.splitting import split_rows
from runner.domains.tables.reader.targets import read_weights
from runner.errors import ConfigError, DataError
from runner.integrations.hf.processors import keeps_processor
from runner.integrations.hf.prompts import Encoder
from runner.integrations.hf.targets import TextTargets

VERSION = 5
"""Raise this whenever the same file and settings would be prepared differently."""


class _Metadata(TypedDict):
    description: Description
    table: Artefact


@dataclass
class PromptPreprocessing(Tokenising):
    """Formats and tokenises the rows of any table as those of the training file were."""

    kind = "prompts"
    examples_type: ClassVar[type[Examples]] = Examples
    rows_type: ClassVar[type[TokenRows]] = TokenRows

    wording: Wording
    header: list[str]
    """Every column of the training file."""
    weight: str | None
    missing_target: Policy
    dialect: Dialect
    longest_answer: int = 0

    def with_options(self, **options: object) -> Self:
        policy = options.pop("missing_target", self.missing_target)
        policy = one_of("data.missing_target", policy, POLICIES)
        return replace(self, missing_target=policy, dialect=self.dialect.changed(options))

    def inputs(self, path: Path, batch_size: int) -> Iterator[Inputs]:
        frame = self.read(Path(path), labelled=False)
        examples = Examples(self.wording, self.encoder, frame)
        for start in range(0, len(frame), batch_size):
            rows = np.arange(start, min(start + batch_size, len(frame)))
            keys: dict[str, Sequence[object]] = {"row": (rows + 1).tolist()}
            keys |= {n: examples.cells(n, rows) for n in self.wording.prompt if n != "row"}
            prompts = examples.prompts(rows, self.longest_answer)
            yield Inputs(padded(prompts, self.encoder.pad), keys)
        examples.check()

    def prompt_ids(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """The ids that ask for the next reply in a running conversation, worded as in training.

        A model that was trained without a chat template gets only the last message.
        """
        wording, encoder = self.wording, self.encoder
        worded = wording.worded([dict(each) for each in messages])
        if wording.chat:
            usual = wording.shared | ({"system": ""} if chats.system_prompt(worded) else {})
            written = encoder.template.write(chats.in_context(worded, usual), for_reply=True)
            for what in written.dropped:
                findings.fail("dropped_content", f"The chat template leaves out {what}.")
            ids = encoder.bare([written.text])[0]
        else:
            ids = wording.plain_prompts(encoder, [str(worded[-1]["content"])])[0]
        return without_middle(ids, wording.room_for_prompt(self.longest_answer))

    def write_rows(self, rows: object, folder: Path) -> Path | None:
        """Write rows to a file. Rows without column names are a list of texts, or of chats."""
        from runner.data.in_memory import named_columns

        if (columns := named_columns(rows)) is not None:
            return super().write_rows({n: _as_json(cells) for n, cells in columns.items()}, folder)
        names = self.wording.inputs
        if len(names) > 1 or not isinstance(rows, Iterable):
            raise DataError(f"rows must be a DataFrame or a list of dicts, with {show_all(names)}.")
        cells = list(rows)
        if not self.wording.chat and not all(isinstance(cell, str) for cell in cells):
            raise DataError(f"rows must be a list of texts, or of dicts with {show_all(names)}.")
        return super().write_rows({names[0]: _as_json(cells)}, folder)

    def usage(self) -> Description:
        """How to prompt the bare model. `prompt` has a column's name in braces for its cell."""
        usage: Description = {"chat": bool(self.wording.chat)}
        if names := self.wording.prompt:
            usage["prompt"] = self.wording.format_prompt([f"{{{name}}}" for name in names])
        if self.wording.shared:
            chat = chats.in_context([{"role": "user", "content": ""}], self.wording.shared)
            usual = chats.system_prompt(chat.messages), chat.tools, chat.options
            usage |= {
                k: v for k, v in zip(("system", "tools", chats.OPTIONS), usual, strict=True) if v
            }
        return usage

    def files_at(self, path: Path) -> list[Path]:
        return table_files(path)

    def labelled(self, path: Path) -> TokenRows:
        frame = self.read(Path(path), labelled=True)
        arrays, _ = self.encode(frame, {"val": np.arange(len(frame))})
        return self.rows_type(arrays, "val", self.encoder.pad)

    def read(self, path: Path, labelled: bool) -> Frame:
        """The columns that are used, under the names that they have in the training file."""
        wanted = self.wording.columns if labelled else self.wording.inputs
        takes_lines = not labelled and self.wording.form != "chats"
        opener = open_texts if takes_lines else open_source
        source = opener(path, self.dialect, wanted, keep_empty=takes_lines)
        if source.headerless:
            name_by_position(source, self.header, [self.wording.answer])
        names = dict(zip(wanted, match_columns(source, wanted, self.header), strict=True))
        if labelled and self.weight and (found := source.match(self.weight)):
            names[self.weight] = found
        frame = self.read_columns(source, names)
        return self.rows_with_answer(frame) if labelled else frame

    def read_columns(self, source: Source, names: Mapping[str, str]) -> Frame:
        """These columns, each by the file's own name for it, and the rows' context."""
        wording = self.wording
        if not wording.trims:
            texts = *wording.columns, *wording.inputs
            source.exact = {own for name, own in names.items() if name in texts}
        frame = chats.read_with_context(source, names.values(), wording.context)
        context = set(map(chats.context_column, wording.context)) & frame.columns.keys()
        renamed = dict(names) | {name: name for name in context}
        frame.columns = {name: frame.columns[own] for name, own in renamed.items()}
        return frame

    def rows_with_answer(self, frame: Frame) -> Frame:
        """The rows that have an answer. Other rows are refused, or dropped if the user says so."""
        name, source = self.wording.answer, frame.source
        if not (blank := frame.strings(name).blank()).any():
            return frame
        if blank.all():
            raise DataError(f"{source.path} has no row with a value for {show(name)}.")
        if self.missing_target == "error":
            raise frame.error(
                int(blank.argmax()),
                f"column {show(name)} is empty ({counted(int(blank.sum()), 'row')} in all). Fill "
                "it in, or leave such rows out with data.missing_target=drop.",
            )
        source.report_dropped(frame.lines[blank].tolist(), "a missing target")
        return frame.where(~blank)

    def encode(
        self, frame: Frame, parts: dict[str, np.ndarray]
    ) -> tuple[dict[str, np.ndarray], Examples]:
        examples = self.examples_type(self.wording, self.encoder, frame)
        arrays: dict[str, np.ndarray] = {}
        weights = read_weights(frame, self.weight) if self.weight in frame.columns else None
        for split, rows in parts.items():
            writer = RowWriter()
            for row, example in examples.labelled(rows):
                # The answer's text is only needed to score generated text, so training omits it.
                kept = {k: v for k, v in example.items() if k != "answer" or split != "train"}
                writer.add(kept, None if weights is None else weights[row])
            arrays |= writer.arrays(split)
        examples.check()
        return arrays, examples

    def show_row(self, row: Mapping[str, Batch]) -> ShownRow:
        if self.wording.task != TextTargets.TEXT:
            return super().show_row(row)
        prompt = self.encoder.text(row["input_ids"][row["attention_mask"].bool()].tolist())
        answer = self.encoder.text(row["labels"][row["labels"] >= 0].tolist())
        return {"prompt": prompt, "answer": [Piece(answer, learnt=True)]}


def _as_json(cells: object) -> object:
    """A column with its lists and dicts as text, since Parquet would give them all one type."""
    if not isinstance(cells, list):
        return cells
    return [
        json.dumps(cell, ensure_ascii=False, default=str) if isinstance(cell, list | dict) else cell
        for cell in cells
    ]


@keeps_processor
def read_prompts(
    table: Table,
    *,
    pretrained: str | None = None,
    max_length: int | None = None,
    prompt: Names = None,
    messages: Names = None,
    template: str | None = None,
    chat: bool | None = None,
    **context: ContextOption,
) -> Splits:
    """The table reader for a model that writes text. docs/language-models.md has its options."""
    wording = wording_of(table.options, prompt, messages, template, chat, **context)
    return read_splits(PromptPreprocessing, table, wording, pretrained, max_length)


def read_splits(
    kind: type[PromptPreprocessing],
    table: Table,
    wording: Wording,
    pretrained: str | None,
    max_length: int | None,
) -> Splits:
    """The table's splits, as this `kind` of preprocessing encodes them."""
    options = table.options
    if not pretrained:
        raise ConfigError(
            f"task={options.task} needs a tokenizer. Use model=hf with model.name, or for a model "
            "of your own, set data.pretrained to the tokenizer's name or folder."
        )
    encoder = Encoder(pretrained)
    wording = wording.for_tokenizer(encoder, max_length)
    key = table.fingerprint_key() | {"options": asdict(options), "parts": table.names_of_parts()}
    key |= {"version": VERSION, "tokenizer": encoder.digest, "wording": asdict(wording)}
    arrays, found = cached(kind.kind, key, lambda: _prepare(kind, table, wording, encoder))
    reader = kind.from_description(found["description"] | {"source": pretrained})
    return Splits(
        **token_rows.data_sets(arrays, encoder.pad, kind.rows_type),
        preprocessing=reader.with_source_files(table.source_files()),
        fingerprint=token_rows.digest_of(arrays),
        tables={"Text": found["table"]},
        facts={"longest_answer": reader.longest_answer or None},
        vouched=table.vouched_splits(),
    )


def _prepare(
    kind: type[PromptPreprocessing], table: Table, wording: Wording, encoder: Encoder
) -> Prepared[_Metadata]:
    files, options = table.files, table.options
    source = open_source(files["train"], options.dialect, wording.columns)
    source.refuse_data_as_header()
    wording = wording.matched_to(source)
    wording.check_template(source)
    roles = Roles.find(source, replace(options, target=[wording.answer]))
    taken = (*wording.columns, *roles.dropped)
    wording.context = {k: n for k, n in wording.context.items() if source.match(n) not in taken}
    used = {*wording.columns, *filter(None, [roles.weight, roles.group, roles.time])}
    others = [name for name in source.names if name not in used]
    if options.target and wording.form == "text" and others:
        source.fail(
            "unused_prompt",
            f"Without data.prompt, all of {show(wording.answer)} is learnt as plain text, and "
            f"{show_all(others)} unused. Name the prompt, as in {override('prompt', others[0])}, "
            f"or set {override('text', wording.answer)} in place of data.target.",
        )
    is_alpaca = wording.verbatim and "instruction" in wording.prompt and "input" in others
    if is_alpaca and not read_strings(source, ["input"]).strings("input").blank().all():
        source.fail(
            "unused_prompt",
            "Column 'input' has a part of the prompts, and is unused. Set "
            f"{override('prompt', *wording.prompt, 'input')}.",
        )
    dialect = source.dialect.for_other_files()
    reader = kind(
        encoder.source, wording, source.names, roles.weight, options.missing_target, dialect
    )
    vars(reader)["encoder"] = encoder
    frame = reader.rows_with_answer(reader.read_columns(source, {name: name for name in used}))
    inputs = {name: frame.columns[name] for name in wording.inputs}
    parts = split_rows(table, frame, roles, inputs, wording.inputs)
    arrays, examples = reader.encode(frame, parts)
    reader.longest_answer, overview = examples.longest, examples.table()
    wording.filled, wording.shared = examples.usual_context()
    for split in list(files)[1:]:
        if roles.group and split not in table.vouched_splits():
            trained = frame.strings(roles.group)[parts["train"]].compact().values
            check_shared_groups(files[split], reader.dialect, roles.group, trained)
        other = reader.read(files[split], labelled=True)
        arrays |= reader.encode(other, {split: np.arange(len(other))})[0]
    return arrays, _Metadata(description=reader.describe(), table=overview)
