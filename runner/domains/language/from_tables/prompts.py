"""A table's prompts and answers, chats or plain texts, for a model that writes text."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import numpy as np

from runner.common import findings
from runner.common.types import Batch
from runner.data.frames.frame import Frame, read_strings
from runner.data.frames.names import override, show, show_all
from runner.data.frames.sources import open_source, open_texts
from runner.data.frames.sources.base import Source, match_columns, name_by_position
from runner.data.preprocessing import Description, Inputs
from runner.data.shown import Piece, ShownRow
from runner.data.splits import Splits
from runner.domains.language.from_tables import chats
from runner.domains.language.from_tables.examples import Examples, without_middle
from runner.domains.language.from_tables.reading import Tables, TableTokenising
from runner.domains.language.from_tables.wording import ContextOption, Wording, wording_of
from runner.domains.language.token_rows import Arrays, RowWriter, padded
from runner.domains.tables.reader.options import Names, Roles, Table
from runner.domains.tables.reader.splitting import split_rows
from runner.domains.tables.reader.targets import read_weights
from runner.errors import DataError
from runner.integrations.hf.processors import keeps_processor
from runner.integrations.hf.prompts import Encoder
from runner.integrations.hf.targets import TextTargets


@dataclass
class PromptPreprocessing(TableTokenising):
    """Formats and tokenises the rows of any table as those of the training file were."""

    kind = "prompts"
    examples_type: ClassVar[type[Examples]] = Examples

    wording: Wording
    weight: str | None = None
    longest_answer: int = 0

    @classmethod
    def read_splits(
        cls, table: Table, wording: Wording, pretrained: str | None, max_length: int | None
    ) -> Splits:
        options = table.options
        encoder = Encoder.needed_by(f"task={options.task}", pretrained)
        wording = wording.for_tokenizer(encoder, max_length)
        reader = cls(encoder.source, [], options.missing_target, options.dialect, wording)
        splits = reader.splits(table, encoder)
        assert isinstance(splits.preprocessing, cls)
        return replace(
            splits, facts={"longest_answer": splits.preprocessing.longest_answer or None}
        )

    def fit(self, table: Table) -> tuple[Arrays, Tables]:
        source = open_source(table.files["train"], self.dialect, self.wording.columns)
        source.refuse_data_as_header()
        self.wording = wording = self.wording.matched_to(source)
        wording.check_template(source)
        roles = Roles.find(source, replace(table.options, target=[wording.answer]))
        taken = (*wording.columns, *roles.dropped)
        wording.context = {k: n for k, n in wording.context.items() if source.match(n) not in taken}
        used = {*wording.columns, *filter(None, [roles.weight, roles.group, roles.time])}
        _check_unused(source, wording, used, bool(table.options.target))
        self.header, self.weight = source.names, roles.weight
        self.dialect = source.dialect.for_other_files()
        frame = self.rows_with_answer(self.read_columns(source, {name: name for name in used}))
        inputs = {name: frame.columns[name] for name in wording.inputs}
        parts = split_rows(table, frame, roles, inputs, wording.inputs)
        arrays, examples = self.encode(frame, parts)
        self.longest_answer = examples.longest
        wording.filled, wording.shared = examples.usual_context()
        arrays |= self.held_out(table, frame, parts["train"], roles.group)
        return arrays, {"Text": examples.table()}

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
        text = str(worded[-1]["content"])
        if wording.chat:
            usual = wording.shared | ({"system": ""} if chats.system_prompt(worded) else {})
            chat = chats.in_context(worded, usual)
            text, _, dropped = encoder.template.write(chat, for_reply=True)
            for what in dropped:
                findings.fail("dropped_content", f"The chat template leaves out {what}.")
        [ids] = wording.encode_prompts(encoder, [text])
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
            usual = {"system": chats.system_prompt(chat.messages), "tools": chat.tools}
            usage |= {k: v for k, v in (usual | {chats.OPTIONS: chat.options}).items() if v}
        return usage

    def encode_file(self, path: Path, split: str) -> Arrays:
        frame = self.read(path, labelled=True)
        return self.encode(frame, {split: np.arange(len(frame))})[0]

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
        name = self.wording.answer
        if (blank := frame.strings(name).blank()).all():
            raise DataError(f"{frame.source.path} has no row with a value for {show(name)}.")
        return self.without(frame, blank, f"column {show(name)} is empty")

    def encode(self, frame: Frame, parts: dict[str, np.ndarray]) -> tuple[Arrays, Examples]:
        arrays, examples = Arrays(), self.examples_type(self.wording, self.encoder, frame)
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
    return PromptPreprocessing.read_splits(table, wording, pretrained, max_length)


def _check_unused(source: Source, wording: Wording, used: set[str], has_target: bool) -> None:
    """Fail if a column that isn't `used` seems to be the prompt, or a part of it."""
    others = [name for name in source.names if name not in used]
    if has_target and wording.form == "text" and others:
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
