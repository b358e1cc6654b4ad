"""Which columns a language model reads and writes, and how its prompt is worded."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from runner.data.frames.dialect import as_name, as_names
from runner.data.frames.names import override, show
from runner.data.frames.sources.base import Source
from runner.domains.language.from_tables import chats
from runner.domains.tables.reader.options import Names, Options
from runner.errors import ConfigError
from runner.integrations.hf.chats import Chat
from runner.integrations.hf.prompts import Encoder
from runner.integrations.hf.targets import TextTargets

ContextOption = str | int | bool | None
"""A column's name, None for the default one, or False for none."""
_USUAL_LENGTH = 1024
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
    verbatim: bool = False
    """Whether rows are learnt exactly as they are written, as they are from `data.revision` 4."""
    trims: bool = True
    """Whether prompts and answers are trimmed and normalised, as a CSV file's cells are."""
    context: dict[str, str] = field(default_factory=dict)
    """The column for each of `chats.CONTEXT` that is sought."""
    named: list[str] = field(default_factory=list)
    """The keys of `context` that the user has set, so that the training file must have them."""
    filled: list[str] = field(default_factory=list)
    """The keys of `context` whose column every training row has filled."""
    shared: dict[str, str] = field(default_factory=dict)
    """What all training rows have alike, by those keys. A system message counts too."""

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
        matched = replace(self, prompt=list(own.values()), answer=answer, template=template)
        is_exact = self.form == "chats" or (self.form == "pairs" and source.has_types)
        matched.trims = not (self.verbatim and is_exact)
        for key in self.named:
            name = self.context[key]
            if not any(each.startswith(f"{name}.") for each in source.names):
                source.find(name, key)
        return matched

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
            return whole.removesuffix("\n") + "\n" if needs_break else whole
        values = {"prompt": whole} | dict(zip(self.prompt, cells, strict=True))
        return _PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), self.template)

    def format_text(self, text: str) -> str:
        """A typed text as the prompt. It stands for the first column, and the others are empty."""
        return self.format_prompt([text, *[""] * len(self.prompt[1:])]) if self.prompt else text

    def worded(self, messages: Chat) -> Chat:
        """The chat with each message of the user formatted as a prompt."""
        return [
            each | {"content": self.format_text(str(each["content"]))}
            if each["role"] == "user"
            else each
            for each in messages
        ]

    def encode_prompts(self, encoder: Encoder, texts: Sequence[str]) -> list[list[int]]:
        """The ids of formatted prompts. A chat template has written the special tokens itself."""
        if self.chat:
            return encoder.bare(texts)
        after = encoder.after if self.task == TextTargets.TEXT else []
        return [[*encoder.before, *ids, *after] or [encoder.end] for ids in encoder.bare(texts)]

    def room_for_prompt(self, longest_answer: int) -> int:
        most = self.max_length
        if self.task == TextTargets.TEXT:
            return most
        return most - min(longest_answer or most // 8, most // 2)


def wording_of(
    options: Options,
    prompt: Names,
    messages: Names,
    template: str | None,
    chat: bool | None,
    **context: ContextOption,
) -> Wording:
    """Checks that the `data.*` options describe one form of text to learn from.

    `context` has the options of `chats.CONTEXT`.
    """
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
    used = set(_PLACEHOLDER.findall(template or ""))
    if template is not None and not (prompts and ("prompt" in used or used >= set(prompts))):
        raise ConfigError(
            "data.template words the prompt, so it needs data.prompt, and must hold {prompt}, or "
            "the name of each of those columns in braces."
        )
    if not prompts and chat not in (None, bool(messages)):
        raise ConfigError(
            "data.chat is for data.prompt. Chats always use the template, text never."
        )
    named = {key: as_name(key, name) for key, name in context.items() if type(name) is not bool}
    given = {key: name for key, name in named.items() if name}
    if not (prompts or messages):
        if given:
            raise ConfigError(f"data.{min(given)} needs data.prompt or data.messages.")
        return Wording(task, "text", [], learnt[0], None, False)
    verbatim = options.rules.reads_chats_verbatim
    usual = {key: key for key in chats.CONTEXT if verbatim and context.get(key) is not False}
    form: Literal["pairs", "chats"] = "pairs" if prompts else "chats"
    wording = Wording(task, form, prompts, learnt[0], template, chat if prompts else True)
    return replace(wording, verbatim=verbatim, context=usual | given, named=list(given))
