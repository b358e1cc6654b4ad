"""Column names and cell values: how they are matched, ordered and shown in messages."""

import re
import unicodedata
from collections.abc import Sequence

from runner.common import words


def clean(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).replace("\ufeff", "").split())


def fold(name: str) -> str:
    """What is left of a name without its letter case and the spacing between its words."""
    return re.sub(
        r"(?<=\w)-(?=\w)|[\s_]", "", unicodedata.normalize("NFKC", clean(name)).casefold()
    )


def natural(text: str) -> tuple[object, ...]:
    """A sort key under which -1 < 2 < 10, `a2` < `a10` and `no` < `Yes`."""
    if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text):
        return (0, float(text), text)
    parts = re.split(r"(\d{1,30})", text.casefold())
    return (1, [int(part) if place % 2 else part for place, part in enumerate(parts)], text)


def shorten(text: str, width: int) -> str:
    """One line of at most `width` characters, with control codes spelled out."""
    safe = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[: width + 1])
    return safe if len(safe) <= width else f"{safe[: width - 3]}..."


def show(text: str) -> str:
    return f"'{shorten(text, 60)}'"


def show_all(texts: Sequence[str], most: int = 5) -> str:
    return words.first_few(map(show, texts), most)


def override(key: str, *values: str) -> str:
    """An override that can be pasted into a shell."""
    plain = [
        int(v) if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", v) else shorten(v, 200) for v in values
    ]
    return words.override(f"data.{key}", plain[0] if len(plain) == 1 else plain)
