"""The kinds of target of language tasks. A model of transformers has a head for each."""

from enum import StrEnum


class TextTargets(StrEnum):
    """As with `Targets`, each value is what `${facts.task}` says. Runs store these spellings."""

    NEXT_TOKENS = "language"
    """The id that follows each position of the input."""
    CONTINUATION = "causal_lm"
    """A tokenizer's ids of a prompt and its answer in one row, with labels on the answer."""
    TEXT = "seq2seq"
    """A tokenizer's ids of an answer, apart from those of its prompt."""
    TAGS = "tagging"
    """A class id for the first token of each word."""
    PREFERENCE = "preference"
    """A prompt with a chosen and a rejected answer, each as for `CONTINUATION`."""
    EMBEDDING = "embedding"
    """A query with its document, and perhaps hard negatives."""


GENERATED = (TextTargets.CONTINUATION, TextTargets.TEXT)
"""The targets that are text, which a model writes token by token."""
