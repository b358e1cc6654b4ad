"""`data=tokens`: files of token ids, in windows whose targets are the next ids."""

from runner.domains.language.tokens.loading import load_tokens
from runner.domains.language.tokens.preprocessing import TokenIds

__all__ = ["TokenIds", "load_tokens"]
