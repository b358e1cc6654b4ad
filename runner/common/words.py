"""Counts and lists in a message, and names in the order that people expect."""

import re
from collections.abc import Iterable


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_few(names: Iterable[str], most: int = 6, separator: str = ", ") -> str:
    every = list(names)
    more = f" and {len(every) - most:,} more" if every[most:] else ""
    return separator.join(every[:most]) + more


def natural_order(text: str) -> tuple[list[str | int], str]:
    """A sort key under which `a2` comes before `a10`."""
    parts = re.split(r"([0-9]{1,300})", text)  # Python refuses to read very long numbers.
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], text
