"""RE2 patterns for all the texts that a table's reader takes for one value."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cache

from runner.data.frames.collect import PADDING
from runner.domains.tables.raw_export.graph import any_of

UNKNOWN_LETTERS = r"(?s).*[\x{1D400}-\x{1D7FF}\x{1EE00}-\x{1EEFF}\x{1F100}-\x{1F1AD}].*"
"""Mathematical and boxed letters. Listing them would make each pattern three times as large."""
_LEFT_OUT = (range(0x1D400, 0x1D800), range(0x1EE00, 0x1EF00), range(0x1F100, 0x1F1AE))
_WHOLE = r"-?\d+"
_LONGEST_EXPANSION = 18


def literal(text: str) -> str:
    return "".join(c if c.isalnum() or c > "\x7f" else rf"\x{ord(c):02x}" for c in text)


def padded(pattern: str) -> str:
    return f"{_one_of(PADDING)}*{pattern}{_one_of(PADDING)}*"


def spellings_of(value: str) -> str:
    """The pattern of the texts of which `fold_value` makes this value."""
    body = _unfolded(unicodedata.normalize("NFD", value))
    if not value.strip("."):
        return body
    points = _one_of(c for key in (".", "..", "...") for c in _sources()[key] | {"."})
    if re.fullmatch(_WHOLE, value):
        return body + any_of([f"{points}*", f"{_unfolded('.')}{_unfolded('0')}+"])
    needs_point = value[-1] in PADDING or re.fullmatch(rf"{_WHOLE}\.0+", value)
    return body + points + ("+" if needs_point else "*")


def _unfolded(text: str) -> str:
    """One character may stand for several, as ß does for ss, so each cut has its exceptions."""
    sources = _sources()
    if len(text) <= 1:
        return text and _one_of({text} | sources.get(text, set()))
    middle = len(text) // 2
    near = range(max(0, middle - _LONGEST_EXPANSION), min(len(text), middle + _LONGEST_EXPANSION))

    def across(cut: int) -> list[tuple[int, int]]:
        starts = range(max(0, cut - _LONGEST_EXPANSION), cut)
        ends = range(cut + 1, min(len(text), cut + _LONGEST_EXPANSION) + 1)
        return [(start, end) for start in starts for end in ends if text[start:end] in sources]

    cuts = sorted((cut for cut in near if cut), key=lambda cut: abs(cut - middle))
    cut = next((cut for cut in cuts if not across(cut)), middle)
    ways = [_unfolded(text[:cut]) + _unfolded(text[cut:])]
    ways += [
        _unfolded(text[:start]) + _one_of(sources[text[start:end]]) + _unfolded(text[end:])
        for start, end in across(cut)
    ]
    return any_of(ways) if len(ways) > 1 else ways[0]


def _one_of(characters: Iterable[str]) -> str:
    return f"[{literal(''.join(sorted(set(characters))))}]"


@cache
def _sources() -> dict[str, set[str]]:
    """For a folded and decomposed text, the other characters that become it."""
    sources = defaultdict(set)
    for character in map(chr, range(0x30000)):
        folded = unicodedata.normalize("NFD", unicodedata.normalize("NFKC", character).casefold())
        if folded != character and not any(ord(character) in each for each in _LEFT_OUT):
            sources[folded].add(character)
    return dict(sources)
