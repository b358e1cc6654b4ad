"""From a row's prompt, answer or chat to tokens and labels, within a model's length."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import add
from typing import NamedTuple

import numpy as np

from runner.common import findings
from runner.common.artefacts import Artefact, Cell
from runner.common.words import counted
from runner.data.frames.frame import Frame
from runner.data.frames.names import shorten, show, show_all
from runner.domains.language.from_tables import chats
from runner.domains.language.from_tables.wording import Wording
from runner.domains.language.token_rows import NO_LABEL
from runner.errors import DataError
from runner.integrations.hf.chats import Chat, Conversation, Span, calls_of, without_end_tag
from runner.integrations.hf.prompts import Encoder
from runner.integrations.hf.targets import TextTargets

Example = Mapping[str, Sequence[int]]
_ROWS_AT_A_TIME, _ENOUGH_ROWS = 1024, 10


class Answered(NamedTuple):
    """A decoder's whole row: a prompt and its answer, or a chat."""

    ids: list[int]
    learnt: list[bool]
    """For each token, whether the loss is on it."""
    answer: str
    """The last reply that is learnt, as the text that generation should give."""


class Examples:
    """Encodes a frame's rows, and counts what it has to cut, and what the model wouldn't get."""

    learns_history = True

    def __init__(self, wording: Wording, encoder: Encoder, frame: Frame) -> None:
        self.wording, self.encoder, self.frame = wording, encoder, frame
        self.longest = 0
        """The length of the longest answer so far, in tokens."""
        self.left_out = np.zeros(len(frame), bool)
        """The rows for which a subclass has made no example."""
        self._lengths: list[tuple[int, int]] = []
        self._cut: dict[str, list[int]] = {"prompt": [], "answer": []}
        self._first: Example | None = None
        self._faults: dict[tuple[str, str], set[int]] = defaultdict(set)
        """The rows that fail a check, by its name and message."""
        self._lost: dict[str, dict[int, str]] = {"prompt": {}, "answer": {}}
        self._characters: Counter[str] = Counter()
        self._systems: set[str] = set()
        self._adds_end = False
        self._context = {
            key: frame.strings(name)
            for key in chats.CONTEXT
            if (name := chats.context_column(key)) in frame.columns
        }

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
            self._check_plain(rows, answers, "prompt", [])
            for row, ids in zip(rows, encoder.bare(answers), strict=True):
                ids = [*encoder.before, *ids, encoder.end]
                # Windows overlap by one token, so that each token but the first is predicted once.
                for start in range(0, max(1, len(ids) - 1), most - 1):
                    window = ids[start : start + most]
                    yield row, {"input_ids": window, "labels": window}
        elif self.wording.task == TextTargets.TEXT:
            self._check_plain(rows, answers, "answer", [self.wording.answer])
            pairs = zip(self.prompts(rows), encoder.answers(answers), answers, strict=True)
            for row, (prompt, ids, answer) in zip(rows, pairs, strict=True):
                if len(ids) > most:
                    self._cut["answer"].append(row)
                self.longest = max(self.longest, len(ids[:most]))
                text = answer.strip().encode()
                yield row, {"input_ids": prompt, "labels": ids[:most], "answer": text}
        else:
            for row, whole in zip(rows, self.answered(rows, self.wording.answer), strict=True):
                yield row, self.cut_to_fit(row, whole)[0]

    def answered(self, rows: np.ndarray, column: str) -> Iterator[Answered]:
        """Each row's prompt with its answer in `column`, uncut. Either may be text or messages."""
        answers = self.cells(column, rows)
        if not self.wording.chat:
            self._check_plain(rows, answers, "answer", [column])
            yield from self._plain_answered(self._prompt_texts(rows), answers)
            return
        for row, cells, answer in zip(rows, self._prompt_cells(rows), answers, strict=True):
            with self._errors_at(row):
                whole = self._answered(row, self._conversation(row, cells, answer))
            yield whole

    def _plain_answered(self, texts: list[str], answers: list[str]) -> Iterator[Answered]:
        encoder, wording = self.encoder, self.wording
        prompts = wording.encode_prompts(encoder, texts)
        wholes = wording.encode_prompts(encoder, list(map(add, texts, answers)))
        for prompt, whole, answer in zip(prompts, wholes, answers, strict=True):
            # Alone, an answer may gain a leading space. Joined, it may merge with the prompt's end.
            if not (wording.verbatim and whole[: len(prompt)] == prompt):
                whole = prompt + encoder.bare([answer])[0]
            if wording.verbatim and whole[len(prompt) :][-1:] == [encoder.end]:
                whole, answer = whole[:-1], answer.removesuffix(encoder.text(whole[-1:]))
            learnt = [place >= len(prompt) for place in range(len(whole) + 1)]
            yield Answered([*whole, encoder.end], learnt, answer)

    def _answered(self, row: int, chat: Conversation) -> Answered:
        encoder, messages = self.encoder, chat.messages
        while messages and messages[-1]["role"] != "assistant":
            messages.pop()
        replies = [m for m in messages if m["role"] == "assistant" and m.get("weight", 1)]
        if not replies:
            raise DataError("the chat has no reply of the assistant to learn from.")
        text, spans = self._write(row, chat, for_reply=False)
        ids, learnt = encoder.with_spans(text, spans)
        if self.wording.verbatim and learnt[-1] and not encoder.template.closes_replies:
            self._adds_end = True
            ids, learnt = [*ids, encoder.end], [*learnt, True]
        last = without_end_tag(text[slice(*spans[-1])])
        return Answered(ids, learnt, last if calls_of(replies[-1]) else str(replies[-1]["content"]))

    def cut_to_fit(self, row: int, *wholes: Answered) -> list[Example]:
        """Cut a row's versions, so that equal prompts stay equal.

        The last answer may take half of the row from the prompt.
        """
        most, spans = self.wording.max_length, []
        for whole in wholes:
            edges = np.flatnonzero(np.diff(whole.learnt, prepend=False, append=False))
            if not len(edges):
                raise self.frame.error(row, "the answer has no tokens.")
            # The answers of a pair may have several replies, and only their prompt is alike.
            spans.append((int(edges[-2 if len(wholes) == 1 else 0]), int(edges[-1])))
        kept = [min(end - start, max(most - start, most // 2)) for start, end in spans]
        room = most - max(kept)
        if any(length < end - start for length, (start, end) in zip(kept, spans, strict=True)):
            self._cut["answer"].append(row)
        if max(spans)[0] > room:
            self._cut["prompt"].append(row)
        self.longest = max(self.longest, *kept)
        examples: list[Example] = []
        for (ids, learnt, answer), (start, _), length in zip(wholes, spans, kept, strict=True):
            labels = np.where(learnt, ids, NO_LABEL).tolist()
            end = len(ids) if self.wording.verbatim and len(ids) <= most else start + length
            seam = start - (room - room // 2)
            loses_turns = self.wording.verbatim and start > room and any(learnt[:seam])
            if loses_turns and (first := learnt.index(True, seam)) < start:
                # The first reply after the cut has lost its question, or its own beginning.
                stop = learnt.index(False, first)
                labels[first:stop] = [NO_LABEL] * (stop - first)
            ids, labels = (without_middle(s[:start], room) + s[start:end] for s in (ids, labels))
            examples.append({"input_ids": ids, "labels": labels, "answer": answer.strip().encode()})
        return examples

    def prompts(self, rows: np.ndarray, longest_answer: int = 0) -> list[list[int]]:
        """The ids of each row's prompt, cut to leave room for the answer."""
        most = self.wording.room_for_prompt(longest_answer)
        prompts = self.wording.encode_prompts(self.encoder, self._prompt_texts(rows))
        self._cut["prompt"] += [r for r, ids in zip(rows, prompts, strict=True) if len(ids) > most]
        return [without_middle(ids, most) for ids in prompts]

    def _prompt_texts(self, rows: np.ndarray) -> list[str]:
        wording, texts = self.wording, []
        for row, cells in zip(rows, self._prompt_cells(rows), strict=True):
            if not wording.chat:
                texts.append(wording.format_prompt(cells) if wording.prompt else cells[0])
                self._require_prompt(row, any(cells))
                continue
            with self._errors_at(row):
                chat = self._conversation(row, cells, None)
                if wording.form == "chats" and chat.messages[-1]["role"] == "assistant":
                    chat.messages.pop()
                texts.append(self._write(row, chat, for_reply=True)[0])
        if not wording.chat:
            self._check_plain(rows, texts, "prompt", wording.prompt)
        return texts

    def _prompt_cells(self, rows: np.ndarray) -> Iterator[tuple[str, ...]]:
        return zip(*(self.cells(name, rows) for name in self.wording.inputs), strict=True)

    def _conversation(self, row: int, prompt: Sequence[str], answer: str | None) -> Conversation:
        """A row's messages in their context. `prompt` has the cells of the wording's `inputs`."""
        wording, cells = self.wording, {key: c.at(row) for key, c in self._context.items()}
        is_typed = wording.form == "pairs" and not (len(prompt) == 1 and chats.is_chat(prompt[0]))
        if is_typed:
            messages: Chat = [{"role": "user", "content": wording.format_prompt(prompt)}]
            self._require_prompt(row, any(prompt))
        else:
            is_whole = wording.form == "chats" and answer is not None
            messages = chats.read_chat(str(answer) if is_whole else prompt[0])
            self._require_prompt(row, chats.has_prompt(messages))
            messages = wording.worded(messages)
        if wording.form == "pairs" and answer is not None:
            reply: Chat = [{"role": "assistant", "content": answer}]
            reply = wording.worded(chats.read_chat(answer)) if chats.is_chat(answer) else reply
            messages = chats.joined(messages, reply)
        if history := cells.get("history"):
            opening = int(bool(chats.system_prompt(messages)))
            earlier = wording.worded(chats.read_history(history))
            if not self.learns_history:
                earlier = chats.joined(earlier, [])
            messages[opening:opening] = earlier
        for key in {*wording.filled, *(wording.shared if is_typed else ())} - cells.keys():
            if key == "system" and chats.system_prompt(messages):
                continue
            if key not in wording.shared:
                problem = f"{show(wording.context[key])} is missing, which every training row had"
                self._faults["missing_prompt", f"{problem}. Add that column."].add(row)
            cells[key] = wording.shared.get(key, "")
        chat = chats.in_context(messages, cells)
        if len(self._systems) < 2:
            self._systems.add(chats.system_prompt(chat.messages))
        return chat

    def _write(self, row: int, chat: Conversation, for_reply: bool) -> tuple[str, list[Span]]:
        trims = not self.wording.verbatim
        text, spans, dropped = self.encoder.template.write(chat, for_reply, trims)
        if not (spans or for_reply):
            raise DataError(f"the chat template leaves out {' and '.join(dropped) or 'the reply'}.")
        for what in dropped:
            fix = "Move that to a message that it writes, or choose a model with another template."
            self._faults["dropped_content", f"the chat template leaves out {what}. {fix}"].add(row)
        for each in chat.messages:
            is_learnt = each["role"] == "assistant" and each.get("weight", 1) and not for_reply
            calls = json.dumps(calls_of(each), ensure_ascii=False) if calls_of(each) else ""
            self._count_lost(row, f"{each['content']}{calls}", "answer" if is_learnt else "prompt")
        return text, spans

    def _require_prompt(self, row: int, has_prompt: bool) -> None:
        # In a file of prompts, an empty line stands for itself, but an absent key is a mistake.
        is_labelled = self.wording.prompt and self.wording.answer in self.frame.columns
        is_needed = is_labelled or self.wording.form == "chats" or self.frame.source.sparse
        if is_needed and not has_prompt:
            problem = f"there is no prompt in {show_all(self.wording.inputs)}"
            self._faults["missing_prompt", f"{problem}. Fill it in, or remove such rows."].add(row)

    def _check_plain(self, rows: np.ndarray, texts: list[str], part: str, names: list[str]) -> None:
        """Check texts that go through no chat template. They come from the columns `names`."""
        context = self._context if part == "prompt" else {}
        has_lists = not self.frame.source.lists.isdisjoint(names)
        for row, text in zip(rows, texts, strict=True):
            self._count_lost(row, text, part)
            for key in (key for key, column in context.items() if column.at(row)):
                name = self.wording.context[key]
                problem = f"{show(name)} needs a chat template, and none is used"
                fix = f"Add the column to data.prompt, or ignore it with data.{key}=false."
                self._faults["unused_prompt", f"{problem}. {fix}"].add(row)
            if has_lists and any(chats.is_chat(self.frame.strings(n).at(row)) for n in names):
                problem = f"the {part} is a list of messages, and no chat template is used"
                fix = "Choose an instruction-tuned model, or write it as text."
                self._faults["unused_prompt", f"{problem}. {fix}"].add(row)

    def _count_lost(self, row: int, text: str, part: str) -> None:
        self._characters[part] += len(text)
        if lost := self.encoder.lost(text):
            self._lost[part][row] = self._lost[part].get(row, "") + lost

    def usual_context(self) -> tuple[list[str], dict[str, str]]:
        """A wording's `filled` and `shared`, once all training rows are encoded."""
        columns = {key: c.compact() for key, c in self._context.items() if key != "history"}
        filled = [key for key, column in columns.items() if not column.blank().any()]
        shared = {key: columns[key].at(0) for key in filled if len(columns[key].values) == 1}
        if len(self._systems) == 1 and all(self._systems):
            shared["system"] = min(self._systems)
        return (filled, shared) if self.wording.chat else ([], {})

    @contextmanager
    def _errors_at(self, row: int) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            advice = self.frame.source.skip_advice(int(self.frame.lines[row]))
            raise self.frame.error(row, f"{error} {advice}") from None

    def check(self) -> None:
        """Report what the model doesn't get of the rows so far."""
        source, total = self.frame.source, len(self.frame)
        for (check, problem), rows in self._faults.items():
            share = f"{counted(len(rows), 'row')} of {total:,}"
            source.fail(check, f"In {share}, from {self._first_of(rows)}, {problem}")
        for part, lost in self._lost.items():
            if not lost:
                continue
            characters = Counter("".join(lost.values()))
            problem = (
                f"The tokenizer can't write {show_all([c for c, _ in characters.most_common()])}, "
                f"which are unknown or left out in {counted(len(lost), part)} of {total:,}. The "
                f"first is on {self._first_of(lost)}."
            )
            # A model can read past a stray character, but can never write one.
            is_much = 4 * len(lost) > total or 100 * characters.total() > self._characters[part]
            if 100 * len(lost) > total if part == "answer" else is_much and len(lost) > 1:
                fix = "Replace them, or choose a model whose tokenizer has them."
                source.fail("unknown_characters", f"{problem} {fix}")
            else:
                source.decide(problem)
        if self._adds_end:
            findings.decide("The chat template closes no reply, so each row gets the end token.")
        self._check_cuts()

    def _first_of(self, rows: Iterable[int]) -> str:
        return self.frame.source.place(self.frame.lines[min(rows)])

    def _check_cuts(self) -> None:
        """Report the cuts. Cutting most answers always fails: the model wouldn't learn to stop."""
        source, wording, total = self.frame.source, self.wording, len(self.frame)
        for part, lost in (("prompt", "middle"), ("answer", "end")):
            if not (rows := self._cut[part]):
                continue
            problem = (
                f"Cut the {lost} from {counted(len(rows), part)} of {total:,}, to fit in "
                f"{wording.max_length:,} tokens. The first is on {self._first_of(rows)}."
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


def without_middle(items: list[int], most: int) -> list[int]:
    """Cut the middle: the start has the instruction, and the end has the question."""
    return items if len(items) <= most else items[: most // 2] + items[most // 2 - most :]


def _excerpt(text: str) -> str:
    text = shorten(text, 10_000)
    return text if len(text) <= 240 else f"{text[:120]} ... {text[-120:]}"
