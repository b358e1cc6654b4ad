"""Prompts, answers, chats and words as a model's tokens."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from datetime import date
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, cast

from runner.errors import ConfigError, DataError
from runner.integrations.hf.processors import load_tokenizer, longest_input

if TYPE_CHECKING:
    from tokenizers import Tokenizer

Chat: TypeAlias = list[dict[str, object]]
Span: TypeAlias = tuple[int, int]
_FIXED_DAY = date(2024, 7, 26)
"""The date for chat templates that insert today's, which would change the data overnight."""


def check_length(key: str, asked: int | None, least: int, most: int | None, source: str) -> None:
    """Refuse a number of tokens, set by `key`, that the model at `source` can't take."""
    if asked is not None and not least <= asked <= (most or asked):
        span = f"from {least} to {most}" if most else f"at least {least}"
        raise ConfigError(f"{key} must be {span} for {source}, not {asked}.")


class Labelled(NamedTuple):
    ids: list[int]
    learnt: list[bool]
    """For each token, whether the loss is on it."""


class Encoder:
    """The tokenizer of `source`, a name on the hub or a folder. It neither cuts nor pads."""

    def __init__(self, source: str) -> None:
        self.source, self.tokenizer = source, load_tokenizer(source)
        self._backend: Tokenizer = self.tokenizer.backend_tokenizer
        self._backend.no_padding()
        self._backend.no_truncation()
        self.pad: int = self.tokenizer.pad_token_id or 0
        self.has_chat_template = bool(self.tokenizer.chat_template)
        marked = self._backend.encode("a")
        own = [place for place, text in enumerate(marked.sequence_ids) if text is not None]
        self.before: list[int] = marked.ids[: own[0]] if own else []
        self.after: list[int] = marked.ids[own[-1] + 1 :] if own else marked.ids
        """`before` and `after` are the special tokens that go around a text."""

    @cached_property
    def digest(self) -> str:
        parts = [self._backend.to_str(), self.tokenizer.chat_template, self.tokenizer.eos_token]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def length(self, asked: int | None, usual: int, key: str = "data.max_length") -> int:
        """How many tokens a row may have: what the setting `key` asks, or else up to `usual`."""
        _, most = longest_input(self.source, self.tokenizer)
        check_length(key, asked, len(self.before + self.after) + 4, most, self.source)
        return asked or min(usual, most or usual)

    @property
    def end(self) -> int:
        """The id of the token that ends a text."""
        if self.tokenizer.eos_token_id is None:
            raise ConfigError(
                f"{self.source} has no token that ends a text, so it is no model that writes. "
                "Choose one that is, or task=classification or task=tagging."
            )
        return int(self.tokenizer.eos_token_id)

    def bare(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's ids, without special tokens."""
        return [each.ids for each in self._backend.encode_batch_fast(texts, False, False)]

    def text(self, ids: Sequence[int]) -> str:
        """The decoded text, with its special tokens."""
        return str(self._backend.decode(list(ids), skip_special_tokens=False))

    def answers(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids that a decoder is to write. Translation models mark targets differently."""
        return list(self.tokenizer(text_target=list(texts), verbose=False)["input_ids"])

    def words(self, words: Sequence[str]) -> list[list[int]]:
        """Each word's ids as inside a sentence. A word without any gets the unknown token."""
        together, first, second = self.bare(["a b", "a", "b"])
        space = "" if together == first + second else " "
        unknown = self.tokenizer.unk_token_id
        pieces = self.bare([space + word for word in words])
        return [each or [self.pad if unknown is None else unknown] for each in pieces]

    def render(self, chat: Chat, for_reply: bool = False) -> str:
        try:
            text = self.tokenizer.apply_chat_template(
                chat,
                tokenize=False,
                add_generation_prompt=for_reply,
                strftime_now=_FIXED_DAY.strftime,
            )
        except Exception as error:  # A template may raise anything, for roles out of turn, say.
            raise DataError(f"the chat template refuses this chat: {error}") from None
        return cast(str, text)

    def chat(self, chat: Chat) -> Labelled:
        """The chat's ids, with the loss on the assistant's replies and their end tokens."""
        text = self.render(chat)
        spans, encoded = self._replies(chat, text), self._backend.encode(text, None, False, False)
        learnt = [any(a < end and start < b for a, b in spans) for start, end in encoded.offsets]
        return Labelled(encoded.ids, learnt)

    def _replies(self, chat: Chat, text: str) -> list[Span]:
        """Where the assistant's replies are in `text`, the rendered chat."""
        spans, place = [], 0
        for number, message in enumerate(chat):
            content = str(message.get("content") or "").strip()
            found = text.find(content, place)
            place = place if found < 0 else found + len(content)
            if message["role"] != "assistant" or not number:
                continue
            start, end = self.render(chat[:number], for_reply=True), self.render(chat[: number + 1])
            if end.startswith(start) and text.startswith(end):
                spans.append((len(start), place := len(end)))
            elif found >= 0:  # Some templates write a reply differently once another follows.
                marks = (mark.content for mark in self._backend.get_added_tokens_decoder().values())
                closing = max((len(m) for m in marks if text.startswith(m, place)), default=0)
                spans.append((found, place + closing))
            elif number == len(chat) - 1:
                raise DataError("the chat template leaves out the last reply, or rewrites it.")
        return spans
