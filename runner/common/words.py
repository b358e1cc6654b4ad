"""Counts, lists and commands in a message, and names in the order that people expect."""

import os
import re
import shlex
from collections.abc import Iterable

from runner.common.trees import escaped

_PLAIN = re.compile(r"(?!(null|none|true|false|inf|nan)$)[a-z_/][\w./-]*", re.IGNORECASE | re.ASCII)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_few(names: Iterable[str], most: int = 6, separator: str = ", ") -> str:
    every = list(names)
    more = f" and {len(every) - most:,} more" if every[most:] else ""
    return separator.join(every[:most]) + more


def error_line(error: BaseException) -> str:
    """An exception's type and the first line of its message."""
    first = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first}"


def natural_order(text: str, number: str = r"[0-9]{1,300}") -> tuple[list[str | int], str]:
    """A sort key under which `a2` comes before `a10`.

    `number` is the pattern of a number. It has a limit, as Python refuses very long ones.
    """
    parts = re.split(f"({number})", text)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], text


def as_text(value: object) -> str:
    """A value in the grammar of overrides, such that it reads back the same."""
    if isinstance(value, list):
        return f"[{','.join(map(as_text, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{as_text(item)}" for key, item in value.items()) + "}"
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    if _PLAIN.fullmatch(value):
        return value
    # Hydra reads backslashes as escapes only before a quote, the closing one included.
    return '"' + re.sub(r'(\\*)("|\Z)', lambda m: m[1] * 2 + ('\\"' if m[2] else ""), value) + '"'


def override(key: str, value: object) -> str:
    """`key=value` to paste, with Hydra's quotes inside the shell's. Text is meant literally."""
    plain = os.fspath(value) if isinstance(value, os.PathLike) else value
    return shlex.quote(f"{key}={as_text(escaped(plain))}")


def argument(path: str | os.PathLike[str]) -> str:
    """A path to paste as a word of a command, where it must not read as a flag or a deletion."""
    text = os.fspath(path)
    return shlex.quote(f"./{text}" if re.match(r"-|~[^/]*$", text) else text)
