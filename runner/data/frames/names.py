"""Column names and cell values: how they are matched, ordered and shown in messages."""

import re
import unicodedata
from collections.abc import Sequence

from runner.common import words


def clean(name: str) -> str:
    """The name in Unicode NFC, with single spaces and no byte-order mark."""
    return " ".join(unicodedata.normalize("NFC", name).replace("\ufeff", "").split())


def fold(name: str) -> str:
    """A key for matching names that differ only in letter case or in word separators."""
    folded = unicodedata.normalize("NFKC", clean(name)).casefold()
    return re.sub(r"(?<=\w)-(?=\w)|[\s_]", "", folded)


def fold_value(value: str) -> str:
    """One spelling for `True` and `TRUE`, for `3` and `3.0`, and for `tea` and `tea.`."""
    if not value.isascii():
        value = unicodedata.normalize("NFKC", value)
    whole = "." in value and re.fullmatch(r"(-?\d+)\.0+", value)
    return whole[1] if whole else value.casefold().rstrip(".") or value


def natural(text: str) -> tuple[object, ...]:
    """A sort key under which -1 < 2 < 10, `a2` < `a10` and `no` < `Yes`."""
    if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text):
        return (0, float(text), text)
    # Class ids depend on this order, in which the digits of every script count.
    return (1, words.natural_order(text.casefold(), number=r"\d{1,30}")[0], text)


def shorten(text: str, width: int) -> str:
    """One line of at most `width` characters, with control codes spelled out."""
    safe = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[: width + 1])
    return safe if len(safe) <= width else f"{safe[: width - 3]}..."


def show(text: str) -> str:
    """The text quoted and shortened, for a message."""
    return f"'{shorten(text, 60)}'"


def show_all(texts: Sequence[str], most: int = 5) -> str:
    return words.first_few(map(show, texts), most)


def override(key: str, *values: str) -> str:
    """The override `data.<key>=<values>`, quoted so that it can be pasted into a shell."""
    is_whole = re.compile(r"0|-?[1-9][0-9]{0,17}").fullmatch
    plain = [int(value) if is_whole(value) else shorten(value, 200) for value in values]
    return words.override(f"data.{key}", plain[0] if len(plain) == 1 else plain)
