"""From a row's prompt, answer or chat to tokens and labels, within a model's length."""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import numpy as np

from runner.common.artefacts import Artefact, Cell
from runner.common.words import counted
from runner.data.frames.dialect import as_names
from runner.data.frames.frame import Frame
from runner.data.frames.names import override, shorten, show
from runner.data.frames.sources.base import Source
from runner.domains.language.token_rows import NO_LABEL
from runner.domains.tables.reader.options import Names, Options
from runner.errors import ConfigError, DataError
from runner.integrations.hf.prompts import Chat, Encoder
from runner.integrations.hf.targets import TextTargets

_ROLE_ALIASES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_ROLES = ("system", "developer", "user", "assistant", "tool")
_EXAMPLE_CHAT = '[{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]'
Example = Mapping[str, Sequence[int]]
_ROWS_AT_A_TIME, _USUAL_LENGTH, _ENOUGH_ROWS = 1024, 1024, 10
_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")


@dataclass
class Wording:
    """Which columns a model reads and writes, and how its prompt is formatted."""

    task: str
    form: Literal["pairs", "chats", "text"]
    prompt: list[str]
    answer: str
    """The column that is learnt: the answers, the chats or the plain texts."""
    template: str | None
    chat: bool | None
    """Whether the model's chat template is used. None until the tokenizer is known."""
    max_length: int = 0
    may_cut: bool = True
    """Whether most prompts may be cut, because the user chose the length or allowed it."""

    def for_tokenizer(self, encoder: Encoder, max_length: int | None) -> Self:
        """A copy with `chat` and `max_length` resolved for this tokenizer."""
        is_possible = encoder.has_chat_template and self.task == TextTargets.CONTINUATION
        if self.chat and not is_possible:
            raise ConfigError(
                f"{encoder.source} has no chat template. Choose its instruction-tuned version, or "
                "train on columns of prompts and answers, without data.chat or data.messages."
            )
        chat = is_possible if self.chat is None else self.chat
        length = encoder.length(max_length, _USUAL_LENGTH)
        return replace(self, chat=chat, max_length=length, may_cut=max_length is not None)

    def matched_to(self, source: Source) -> Self:
        """A copy with the columns as the file spells them."""
        own = {name: source.find(name, "prompt") for name in self.prompt}
        key = {"pairs": "target", "chats": "messages", "text": "text"}[self.form]
        answer = source.find(self.answer, key)
        if answer in own.values():
            raise ConfigError(f"{show(answer)} is in data.target, so it can't be in data.prompt.")
        template = self.template and _PLACEHOLDER.sub(
            lambda found: "{" + own.get(found[1], found[1]) + "}", self.template
        )
        return replace(self, prompt=list(own.values()), answer=answer, template=template)

    def check_template(self, source: Source) -> None:
        """Fail for placeholders and escapes that would stay in the prompt as they are typed."""
        template = self.template or ""
        for name in _PLACEHOLDER.findall(template):
            if name in ("prompt", *self.prompt) or not re.fullmatch(r"\w[\w .-]*", name):
                continue
            fix = f"It may hold {', '.join(f'{{{each}}}' for each in ('prompt', *self.prompt))}."
            if source.match(name) == self.answer:
                fix = "Leave it out: the answer is put after the template."
            elif source.match(name) not in (None, *self.prompt):
                fix = f"To fill it in, set {override('prompt', *self.prompt, name)}."
            problem = f"{{{name}}} in data.template is not replaced by anything."
            source.fail("template", f"{problem} {fix}")
        if "\\n" in template and "\n" not in template:
            source.fail(
                "template",
                "\\n in data.template is a backslash and an n. For a line break, use double quotes "
                "in YAML, or let the shell make one, as in $'data.template=\"Q: {prompt}\\nA:\"'.",
            )

    @property
    def columns(self) -> list[str]:
        return [*self.prompt, self.answer]

    @property
    def inputs(self) -> list[str]:
        """The columns that a prediction starts from."""
        return self.prompt or [self.answer]

    def format_prompt(self, cells: Sequence[str]) -> str:
        whole = "\n\n".join(filter(None, cells))
        if self.template is None:
            # Without a chat template, only a line break shows the model where a prompt ends.
            needs_break = self.task == TextTargets.CONTINUATION and not self.chat
            return f"{whole}\n" if needs_break else whole
        values = {"prompt": whole} | dict(zip(self.prompt, cells, strict=True))
        return _PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), self.template)

    def format_text(self, text: str) -> str:
        """A typed text as the prompt. It stands for the first column, and the others are empty."""
        return self.format_prompt([text, *[""] * len(self.prompt[1:])]) if self.prompt else text

    def plain_prompts(self, encoder: Encoder, texts: Sequence[str]) -> list[list[int]]:
        """The ids of formatted prompts, without a chat template."""
        after = encoder.after if self.task == TextTargets.TEXT else []
        return [[*encoder.before, *ids, *after] or [encoder.end] for ids in encoder.bare(texts)]

    def room_for_prompt(self, longest_answer: int) -> int:
        most = self.max_length
        if self.task == TextTargets.TEXT:
            return most
        return most - min(longest_answer or most // 8, most // 2)


def wording_of(
    options: Options, prompt: Names, messages: Names, template: str | None, chat: bool | None
) -> Wording:
    """Checks that the `data.*` options describe one form of text to learn from."""
    task, prompts = options.task, as_names("prompt", prompt)
    if options.features or options.positive:
        key = "features" if options.features else "positive"
        raise ConfigError(f"data.{key} has no effect with task={task}, which reads data.prompt.")
    learnt = [*options.target, *as_names("messages", messages), *options.types["text"]]
    is_plain = not prompts and task == TextTargets.CONTINUATION
    if len(learnt) != 1 or not (is_plain or (prompts and options.target)):
        others = "; or data.messages=COLUMN for chats; or data.text=COLUMN for plain text"
        raise ConfigError(
            f"task={task} needs data.prompt=COLUMN and one data.target=COLUMN"
            f"{others if task == TextTargets.CONTINUATION else ''}."
        )
    named = set(_PLACEHOLDER.findall(template or ""))
    if template is not None and not (prompts and ("prompt" in named or named >= set(prompts))):
        raise ConfigError(
            "data.template words the prompt, so it needs data.prompt, and must hold {prompt}, or "
            "the name of each of those columns in braces."
        )
    if prompts:
        return Wording(task, "pairs", prompts, learnt[0], template, chat)
    if chat not in (None, bool(messages)):
        raise ConfigError(
            "data.chat is for data.prompt. Chats always use the template, text never."
        )
    return Wording(task, "chats" if messages else "text", [], learnt[0], None, bool(messages))


class Answered(NamedTuple):
    """A decoder's whole row: a prompt and its answer, or a chat."""

    ids: list[int]
    learnt: list[bool]
    """For each token, whether the loss is on it."""
    answer: str
    """The last reply that is learnt, as the text that generation should give."""


class Examples:
    """Encodes a frame's rows, and counts what it has to cut."""

    def __init__(self, wording: Wording, encoder: Encoder, frame: Frame) -> None:
        self.wording, self.encoder, self.frame = wording, encoder, frame
        self.longest = 0
        """The length of the longest answer so far, in tokens."""
        self._lengths: list[tuple[int, int]] = []
        self._cut: dict[str, list[int]] = {"prompt": [], "answer": []}
        self._first: Example | None = None

    def cells(self, name: str, rows: np.ndarray) -> list[str]:
        return self.frame.strings(name)[rows].tolist()

    def labelled(self, rows: np.ndarray) -> Iterator[tuple[int, Example]]:
        """Each example, with its row. A long plain text makes several."""
        for start in range(0, len(rows), _ROWS_AT_A_TIME):
            some = rows[start : start + _ROWS_AT_A_TIME]
            for row, example in self._labelled(some, self.cells(self.wording.answer, some)):
                learnt = sum(label != NO_LABEL for label in example["labels"])
                self._lengths.append((len(example["input_ids"]), learnt))
                self._first = self._first or dict(example)
                yield row, example

    def _labelled(self, rows: np.ndarray, answers: list[str]) -> Iterator[tuple[int, Example]]:
        encoder, most = self.encoder, self.wording.max_length
        if self.wording.form == "text":
            for row, ids in zip(rows, encoder.bare(answers), strict=True):
                ids = [*encoder.before, *ids, encoder.end]
                # Windows overlap by one token, so that each token but the first is predicted once.
                for start in range(0, max(1, len(ids) - 1), most - 1):
                    window = ids[start : start + most]
                    yield row, {"input_ids": window, "labels": window}
        elif self.wording.task == TextTargets.TEXT:
            pairs = zip(self.prompts(rows), encoder.answers(answers), answers, strict=True)
            for row, (prompt, ids, answer) in zip(rows, pairs, strict=True):
                if len(ids) > most:
                    self._cut["answer"].append(row)
                self.longest = max(self.longest, len(ids[:most]))
                yield row, {"input_ids": prompt, "labels": ids[:most], "answer": answer.encode()}
        else:
            for row, whole in zip(rows, self.answered(rows, self.wording.answer), strict=True):
                yield row, self.cut_to_fit(row, whole)[0]

    def answered(self, rows: np.ndarray, column: str) -> Iterator[Answered]:
        """Each row's prompt with its answer in `column`, uncut. Either may be text or messages."""
        encoder, answers = self.encoder, self.cells(column, rows)
        if not self.wording.chat:
            pairs = zip(self._whole_prompts(rows), encoder.bare(answers), answers, strict=True)
            for prompt, ids, answer in pairs:
                learnt = [False] * len(prompt) + [True] * (len(ids) + 1)
                yield Answered([*prompt, *ids, encoder.end], learnt, answer)
            return
        for row, chat in zip(rows, self._chats(rows, answers), strict=True):
            with self._errors_at(row):
                while chat and chat[-1]["role"] != "assistant":
                    chat.pop()
                if len(chat) < 2:
                    raise DataError("the chat has no reply of the assistant to learn from.")
                ids, learnt = encoder.chat(chat)
            yield Answered(ids, learnt, str(chat[-1]["content"]))

    def cut_to_fit(self, row: int, *wholes: Answered) -> list[Example]:
        """Cut a row's versions, so that equal prompts stay equal.

        The last answer may take half of the row from the prompt.
        """
        most, spans = self.wording.max_length, []
        for whole in wholes:
            edges = np.flatnonzero(np.diff(whole.learnt, prepend=False, append=False))
            if not len(edges):
                raise self.frame.error(row, "the answer has no tokens.")
            spans.append((int(edges[-2]), int(edges[-1])))
        kept = [min(end - start, max(most - start, most // 2)) for start, end in spans]
        room = most - max(kept)
        if any(length < end - start for length, (start, end) in zip(kept, spans, strict=True)):
            self._cut["answer"].append(row)
        if max(spans)[0] > room:
            self._cut["prompt"].append(row)
        self.longest = max(self.longest, *kept)
        examples: list[Example] = []
        for (ids, learnt, answer), (start, _), length in zip(wholes, spans, kept, strict=True):
            labels = [
                each if counts else NO_LABEL for each, counts in zip(ids, learnt, strict=True)
            ]
            ids, labels = (
                without_middle(each[:start], room) + each[start : start + length]
                for each in (ids, labels)
            )
            examples.append({"input_ids": ids, "labels": labels, "answer": answer.strip().encode()})
        return examples

    def prompts(self, rows: np.ndarray, longest_answer: int = 0) -> list[list[int]]:
        """The ids of each row's prompt, cut to leave room for the answer."""
        most = self.wording.room_for_prompt(longest_answer)
        prompts = self._whole_prompts(rows)
        self._cut["prompt"] += [r for r, ids in zip(rows, prompts, strict=True) if len(ids) > most]
        return [without_middle(ids, most) for ids in prompts]

    def _whole_prompts(self, rows: np.ndarray) -> list[list[int]]:
        encoder, wording = self.encoder, self.wording
        if not wording.chat:
            return wording.plain_prompts(encoder, self._prompt_texts(rows))
        texts = []
        for row, chat in zip(rows, self._chats(rows, None), strict=True):
            with self._errors_at(row):
                is_answered = chat[-1]["role"] == "assistant"
                texts.append(encoder.render(chat[:-1] if is_answered else chat, for_reply=True))
        return encoder.bare(texts)

    def _prompt_texts(self, rows: np.ndarray) -> list[str]:
        if not self.wording.prompt:
            return self.cells(self.wording.answer, rows)
        columns = [self.cells(name, rows) for name in self.wording.prompt]
        return list(map(self.wording.format_prompt, zip(*columns, strict=True)))

    def _chats(self, rows: np.ndarray, answers: list[str] | None) -> Iterator[Chat]:
        if self.wording.form == "chats":
            for row, cell in zip(rows, self.cells(self.wording.answer, rows), strict=True):
                with self._errors_at(row):
                    chat = _read_chat(cell)
                yield chat
            return
        for number, prompt in enumerate(self._prompt_texts(rows)):
            reply: Chat = [{"role": "assistant", "content": answers[number]}] if answers else []
            yield [{"role": "user", "content": prompt}, *reply]

    @contextmanager
    def _errors_at(self, row: int) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            advice = self.frame.source.skip_advice(int(self.frame.lines[row]))
            raise self.frame.error(row, f"{error} {advice}") from None

    def check_cuts(self) -> None:
        """Report the cuts. Cutting most answers always fails: the model wouldn't learn to stop."""
        source, wording, total = self.frame.source, self.wording, len(self.frame)
        for part, lost in (("prompt", "middle"), ("answer", "end")):
            if not (rows := self._cut[part]):
                continue
            problem = (
                f"Cut the {lost} from {counted(len(rows), part)} of {total:,}, to fit in "
                f"{wording.max_length:,} tokens. The first is on "
                f"{source.place(self.frame.lines[min(rows)])}."
            )
            is_known = part == "prompt" and wording.may_cut
            if is_known or not 2 * len(rows) > total >= _ENOUGH_ROWS:
                source.decide(problem)
                continue
            fix = "Shorten them, or train with a larger data.max_length."
            source.fail("cut_texts", f"{problem} {fix}")
            if part == "prompt" and source.dialect.binding:
                wording.may_cut = True  # If the user allows this, so may other files.

    def table(self) -> Artefact:
        """The lengths, and the first row as the model gets it."""
        assert self._first is not None
        ids, labels = self._first["input_ids"], self._first["labels"]
        shown = [ids, [label for label in labels if label != NO_LABEL]]
        lengths = np.array(self._lengths).T
        rows: list[list[Cell]] = [
            [name, int(np.median(each)), int(each.max()), _excerpt(self.encoder.text(tokens))]
            for name, each, tokens in zip(("read", "learnt"), lengths, shown, strict=True)
        ]
        return {"kind": "table", "columns": ["tokens", "median", "most", "first row"], "rows": rows}


def _read_chat(cell: str) -> Chat:
    """A cell's messages, with `role` and `content`. ShareGPT's `from` and `value` work too."""
    for parse in (json.loads, ast.literal_eval):  # pandas writes a list as Python would print it.
        try:
            messages = parse(cell)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(messages, list) and messages and all(type(m) is dict for m in messages):
            return list(map(_message, messages))
    raise DataError(f"{show(cell)} is not a chat, which is a list such as {_EXAMPLE_CHAT}.")


def _message(given: dict[str, object]) -> dict[str, object]:
    names = {"from": "role", "value": "content"}
    # Parquet gives every message the keys of all the others.
    message = {names.get(key, key): value for key, value in given.items() if value is not None}
    role, content = str(message.get("role", "")).strip().lower(), message.get("content")
    if (role := _ROLE_ALIASES.get(role, role)) not in _ROLES:
        raise DataError(f"a message has the role {show(role)}. Use one of: {', '.join(_ROLES)}.")
    if isinstance(content, list) and all(type(part) is dict and "text" in part for part in content):
        content = "".join(str(part["text"]) for part in content)
    if not isinstance(content, str) and not (content is None and "tool_calls" in message):
        raise DataError(f"a message of the {role} has no text as its `content`.")
    return message | {"role": role, "content": content or ""}


def without_middle(items: list[int], most: int) -> list[int]:
    """Cut the middle: the start has the instruction, and the end has the question."""
    return items if len(items) <= most else items[: most // 2] + items[most // 2 - most :]


def _excerpt(text: str) -> str:
    text = shorten(text, 10_000)
    return text if len(text) <= 240 else f"{text[:120]} ... {text[-120:]}"
