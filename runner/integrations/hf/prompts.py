"""Prompts, answers, chats and words as a model's tokens."""

from __future__ import annotations

import hashlib
import json
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from runner.errors import ConfigError
from runner.integrations.hf.chats import Chat, ChatTemplate, Conversation, Span
from runner.integrations.hf.processors import load_tokenizer, longest_input

if TYPE_CHECKING:
    from tokenizers import Tokenizer


def check_length(key: str, asked: int | None, least: int, most: int | None, source: str) -> None:
    """Refuse a number of tokens, set by `key`, that the model at `source` can't take."""
    if asked is not None and not least <= asked <= (most or asked):
        span = f"from {least} to {most}" if most else f"at least {least}"
        raise ConfigError(f"{key} must be {span} for {source}, not {asked}.")


class Encoder:
    """The tokenizer of `source`, a name on the hub or a folder. It neither cuts nor pads."""

    def __init__(self, source: str) -> None:
        self.source, self.tokenizer = source, load_tokenizer(source)
        self._backend: Tokenizer = self.tokenizer.backend_tokenizer
        self._backend.no_padding()
        self._backend.no_truncation()
        self.pad: int = self.tokenizer.pad_token_id or 0
        self.has_chat_template = bool(self.tokenizer.chat_template)
        self.template = ChatTemplate(self.tokenizer)
        self._seen: set[str] = set()
        self._unknown: set[str] = set()
        self._dropped: set[str] = set()
        marked = self._backend.encode("a")
        own = [place for place, text in enumerate(marked.sequence_ids) if text is not None]
        self.before: list[int] = marked.ids[: own[0]] if own else []
        self.after: list[int] = marked.ids[own[-1] + 1 :] if own else marked.ids
        """`before` and `after` are the special tokens that go around a text."""

    @classmethod
    def needed_by(cls, setting: str, source: str | None) -> Encoder:
        if not source:
            raise ConfigError(
                f"{setting} needs a tokenizer. Use model=hf with model.name, or for a model of "
                "your own, set data.pretrained to the tokenizer's name or folder."
            )
        return cls(source)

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
        return self.template.render(Conversation(chat), for_reply)

    def with_spans(self, text: str, spans: Sequence[Span]) -> tuple[list[int], list[bool]]:
        """The text's ids, and which of them overlap one of the ordered `spans`."""
        encoded = self._backend.encode(text, None, False, False)
        tokens = np.array(encoded.offsets, np.int64).reshape(-1, 2)
        starts, ends = np.array([*spans, (len(text), len(text) + 1)]).T
        following = np.searchsorted(ends, tokens[:, 0], "right")
        return encoded.ids, (starts[following] < tokens[:, 1]).tolist()

    def lost(self, text: str) -> str:
        """The characters that become the unknown token, or no token. Spacing doesn't count."""
        characters = set(text)
        for each in characters - self._seen:
            ids = self.bare([each])[0]
            if unicodedata.category(each)[0] not in "CMZ" and each != "▁":
                if self.tokenizer.unk_token_id in ids:
                    self._unknown.add(each)
                elif not self.text(ids).strip():
                    self._dropped.add(each)
        self._seen |= characters
        if characters.isdisjoint(self._unknown) and characters.isdisjoint(self._dropped):
            return ""
        # A character that is unknown by itself may be known within a word.
        encoded = self._backend.encode(text, None, False, False)
        unknown = self.tokenizer.unk_token_id
        tokens = zip(encoded.ids, encoded.offsets, strict=True)
        parts = [text[start:end].strip() for each, (start, end) in tokens if each == unknown]
        parts = [part for part in parts if part != self.tokenizer.unk_token]
        return "".join([*parts, *(each for each in text if each in self._dropped)])
