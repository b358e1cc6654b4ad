"""Readers of each file format. They give cells, and know nothing of what a column means."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from runner.common import findings
from runner.data.frames.dialect import Dialect
from runner.data.frames.sources.base import NoRows, Source
from runner.data.frames.sources.delimited import Delimited
from runner.data.frames.sources.files import FORMATS, Parts, existing_table, has_parts
from runner.data.frames.sources.json_lines import JsonLines
from runner.data.frames.sources.parquet import Parquet
from runner.data.frames.sources.sheet import Sheet
from runner.data.frames.sources.text import Lines, TextFile
from runner.errors import DataError

# A comment or a code fence may come first, so that the JSON reader reports that line.
_JSON = re.compile(r"""\s*((#|//|```).*\s+)*((\[\s*)?\{\s*["'}]|\[\s*\])""")


def open_source(
    path: Path, dialect: Dialect, expected: Sequence[str], keep_empty: bool = False
) -> Source:
    """The reader for a file's content, whatever its extension. `expected` names find the header."""

    def open_file(file: Path) -> Source:
        source = _open_file(file, dialect, expected)
        source.keeps_empty = keep_empty
        return source

    return Parts(path, dialect, open_file) if has_parts(existing_table(path)) else open_file(path)


def open_texts(
    path: Path, dialect: Dialect, names: Sequence[str], keep_empty: bool = False
) -> Source:
    """A table with these columns of text. For one column, a .txt file needs no header."""
    if len(names) > 1 or path.suffix.lower() != ".txt" or not path.is_file():
        return open_source(path, dialect, names, keep_empty)
    with suppress(DataError):  # Plain sentences often fail to parse as a table.
        with findings.recording() as found:
            source = open_source(path, dialect, names, keep_empty)
        if source.headerless or source.match(names[0]):
            findings.replay(found)
            return source
    return Lines(path, dialect, names[0], keep_empty)


def _open_file(path: Path, dialect: Dialect, expected: Sequence[str]) -> Source:
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"PAR1":
        return Parquet(path, dialect)
    if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        return Sheet(path, dialect, expected)
    text = TextFile(path, dialect)
    head = text.head()
    if not head.strip():
        raise NoRows(f"{path} is empty.")
    is_binary = len(re.findall(r"[\x00-\x08\x0e-\x19]", head)) > max(4, len(head) / 20)
    if is_binary or re.match(r"\s*<(!doctype|html|\?xml)|%PDF", head, re.I):
        hint = " If it is text, name its encoding, as in data.encoding=utf-16-le."
        problem = f"{path} is not a table that can be read. Save it as {FORMATS}."
        raise DataError(problem + hint if "\0" in head else problem)
    return JsonLines(text, dialect) if _JSON.match(head) else Delimited(text, dialect, expected)
