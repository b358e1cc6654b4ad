"""A table's prompts, each with a chosen and a rejected answer."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress
from os.path import commonprefix
from pathlib import Path
from typing import Self

import numpy as np

from runner.common.types import Batch, Sample
from runner.data.frames.arrow import Strings, from_strings
from runner.data.frames.dialect import as_names
from runner.data.frames.frame import Frame
from runner.data.frames.names import show
from runner.data.frames.sources.base import Source
from runner.data.shown import ShownRow
from runner.data.splits import Splits
from runner.domains.language.from_tables.chats import is_chat, read_chat
from runner.domains.language.from_tables.examples import Example, Examples
from runner.domains.language.from_tables.prompts import PromptPreprocessing
from runner.domains.language.from_tables.wording import ContextOption, Wording, wording_of
from runner.domains.language.token_rows import NO_LABEL, Arrays, TokenRows, padded, stacked
from runner.domains.tables.reader.options import Names, Table
from runner.errors import ConfigError, DataError
from runner.integrations.hf.chats import Chat
from runner.integrations.hf.processors import keeps_processor
from runner.integrations.hf.targets import TextTargets

Answer = str | Chat
_SAID = ("role", "content", "tool_calls", "reasoning_content", "thinking")
"""What tells two messages apart, unlike an id or a score."""
_PROMPT = "prompt"
"""The default column of prompts, and the name of those that are taken from the answers."""


@dataclass
class PreferenceWording(Wording):
    """`answer` is the column of chosen answers."""

    rejected: str = ""
    is_implicit: bool = False
    """Whether both answers begin with their prompt, which has no column of its own."""

    @property
    def columns(self) -> list[str]:
        made = self.prompt if self.is_implicit else []
        return [*(name for name in super().columns if name not in made), self.rejected]

    def matched_to(self, source: Source) -> Self:
        chosen = source.find(self.answer, "chosen")
        rejected = source.find(self.rejected, "rejected")
        is_implicit = self.is_implicit and source.match(_PROMPT) is None
        prompt = [] if is_implicit else self.prompt
        if len({chosen, rejected} - set(map(source.match, prompt))) < 2:
            raise ConfigError("data.prompt, data.chosen and data.rejected must be other columns.")
        own = Wording.matched_to(replace(self, prompt=prompt), source)
        prompt = own.prompt or self.prompt
        return replace(own, prompt=prompt, rejected=rejected, is_implicit=is_implicit)


class PreferenceExamples(Examples):
    learns_history = False
    wording: PreferenceWording

    def _labelled(self, rows: np.ndarray, answers: list[str]) -> Iterator[tuple[int, Example]]:
        names = self.wording.answer, self.wording.rejected
        for row, *pair in zip(rows, *(self.answered(rows, name) for name in names), strict=True):
            chosen, rejected = self.cut_to_fit(row, *pair)
            if chosen["input_ids"] == rejected["input_ids"]:
                self.left_out[row] = True
                continue
            other = {"rejected_ids": rejected["input_ids"], "rejected_labels": rejected["labels"]}
            yield row, {**chosen, **other}


class PreferenceRows(TokenRows):
    """Rows as `Preference` takes them. A row's digest is that of its prompt and chosen answer."""

    def __getitems__(self, rows: Sequence[int]) -> list[Sample]:
        ids = self._field("input_ids", rows) + self._field("rejected_ids", rows)
        labels = self._field("labels", rows) + self._field("rejected_labels", rows)
        both = padded(ids, self.pad) | {"labels": stacked(labels, NO_LABEL)}
        return [
            chosen | {key: values[number :: len(rows)] for key, values in both.items()}
            for number, chosen in enumerate(super().__getitems__(rows))
        ]


@dataclass
class PreferencePreprocessing(PromptPreprocessing):
    kind = "preferences"
    examples_type = PreferenceExamples
    rows_type = PreferenceRows

    wording: PreferenceWording

    def show_row(self, row: Mapping[str, Batch]) -> ShownRow:
        keys, names = ("input_ids", "attention_mask", "labels"), ("chosen", "rejected")
        return {name: self.pieces({k: row[k][n] for k in keys}) for n, name in enumerate(names)}

    def read(self, path: Path, labelled: bool) -> Frame:
        try:
            return super().read(path, labelled)
        except DataError:
            if self.wording.is_implicit and not labelled:  # The prompts may be in pairs too.
                with suppress(DataError):
                    return replace(self, missing_target="error").read(path, labelled=True)
            raise

    def rows_with_answer(self, frame: Frame) -> Frame:
        """The rows that state a preference, with their prompts."""
        names = self.wording.answer, self.wording.rejected
        pairs = list(zip(*(_answers(frame, name) for name in names), strict=True))
        for side, name in enumerate(names):
            is_empty = np.array([_is_empty(pair[side]) for pair in pairs])
            frame = self.without(frame, is_empty, f"the answer in {show(name)} is empty")
            pairs = list(compress(pairs, ~is_empty))
        are_same = np.array([chosen == rejected for chosen, rejected in pairs])
        frame = self.without(frame, are_same, "the chosen and the rejected answer are the same")
        if self.wording.is_implicit:
            self._take_out_prompts(frame, list(compress(pairs, ~are_same)))
        return frame

    def encode(self, frame: Frame, parts: dict[str, np.ndarray]) -> tuple[Arrays, Examples]:
        arrays, examples = super().encode(frame, parts)
        alike, most = examples.left_out, self.wording.max_length
        problem = f"the answers don't differ in the {most:,} tokens that fit (data.max_length)"
        has_others = not any(alike[rows].all() for rows in parts.values())
        self.without(replace(frame, columns={}), alike, problem, has_others)  # Only to report.
        return arrays, examples

    def _take_out_prompts(self, frame: Frame, pairs: list[tuple[Answer, ...]]) -> None:
        """Move what both answers begin with into a column of prompts."""
        wording, parts = self.wording, list[list[str]]()
        if frame.source.dialect.binding and isinstance(pairs[0][0], str):
            # Whole transcripts have their own format, to which nothing may be added.
            wording.chat, wording.template = False, wording.template or "{prompt}"
        for row, (chosen, rejected) in enumerate(pairs):
            is_alike = isinstance(chosen, list) == isinstance(rejected, list) == bool(wording.chat)
            if not (is_alike and (end := _prompt_length(chosen, rejected))):
                form = "chats" if wording.chat else "texts"
                raise frame.error(
                    row,
                    f"the answers are not whole {form} that begin with the same prompt and go on "
                    "from it. If the prompt has its own column, name it with data.prompt.",
                )
            own = chosen[:end], chosen[end:], rejected[end:]
            parts.append([each if isinstance(each, str) else json.dumps(each) for each in own])
        names = _PROMPT, wording.answer, wording.rejected
        for name, cells in zip(names, zip(*parts, strict=True), strict=True):
            frame.columns[name] = Strings.of(from_strings(cells), np.arange(len(frame)))


@keeps_processor
def read_preferences(
    table: Table,
    *,
    pretrained: str | None = None,
    max_length: int | None = None,
    prompt: Names = None,
    chosen: str | int = "chosen",
    rejected: str | int = "rejected",
    template: str | None = None,
    chat: bool | None = None,
    **context: ContextOption,
) -> Splits:
    """The table reader for `task=preference`. docs/preferences.md has its options."""
    if table.options.target or table.options.types["text"]:
        key = "target" if table.options.target else "text"
        raise ConfigError(f"task=preference reads data.chosen and data.rejected, not data.{key}.")
    # Each answer is worded as `causal_lm` would, so that this can follow its training.
    options = replace(table.options, task=TextTargets.CONTINUATION, target=[str(chosen)])
    prompts = as_names("prompt", prompt) or _PROMPT
    single = wording_of(options, prompts, None, template, chat, **context)
    wording = PreferenceWording(**vars(single), rejected=str(rejected), is_implicit=prompt is None)
    return PreferencePreprocessing.read_splits(table, wording, pretrained, max_length)


def _answers(frame: Frame, name: str) -> Iterator[Answer]:
    for row, cell in enumerate(frame.strings(name).tolist()):
        try:
            yield read_chat(cell) if is_chat(cell) else cell
        except DataError as error:
            raise frame.error(row, str(error)) from None


def _is_empty(answer: Answer) -> bool:
    last = {"content": answer} if isinstance(answer, str) else answer[-1]
    return not (str(last.get("content") or "").strip() or last.get("tool_calls"))


def _prompt_length(chosen: Answer, rejected: Answer) -> int:
    """The messages before a reply, or the characters of whole words, that both begin with."""
    if isinstance(chosen, str) or isinstance(rejected, str):
        shared = commonprefix([str(chosen), str(rejected)])  # noqa: RUF071
        # A token begins with the space before it, so that goes with the answers.
        return len("".join(f"{shared}.".rsplit(maxsplit=1)[:-1]))
    end = 0
    for number, (one, other) in enumerate(zip(chosen, rejected, strict=False)):
        if one["role"] == other["role"] == "assistant":
            end = number
        if any(one.get(key) != other.get(key) for key in _SAID):
            break
    return end
