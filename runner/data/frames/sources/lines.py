"""A .txt file with a text on each line, for a model that reads one column of text."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from runner.common import findings
from runner.data.frames.dialect import Dialect
from runner.data.frames.names import show
from runner.data.frames.sources import open_source
from runner.data.frames.sources.base import Chunk, NoRows, Source, filled_rows
from runner.data.frames.sources.text import TextFile
from runner.errors import DataError

_LINES_AT_A_TIME = 10_000


class Lines(Source):
    """Commas and quotation marks are part of the text."""

    def __init__(self, path: Path, dialect: Dialect, name: str) -> None:
        super().__init__(path, dialect)
        self._text, self.names = TextFile(path, dialect), [name]
        if not self._text.head().strip():
            raise NoRows(f"{path} is empty.")
        self.decide(f"There is no column {show(name)}, so each line is read as one text.")

    def read(self, verbatim: Collection[str]) -> Iterator[Chunk]:
        with self._text.open() as file:
            rows = filled_rows(((n, [line]) for n, line in enumerate(file, 1)), self.keeps_empty)
            while some := list(islice(rows, _LINES_AT_A_TIME)):
                yield Chunk.from_rows(self.names, some)

    def _refuse_totals(self, chunk: Chunk) -> None:
        """`Total` is a text like any other."""


def open_texts(
    path: Path, dialect: Dialect, names: Sequence[str], keep_empty: bool = False
) -> Source:
    """A table with these columns of text. For one column, a .txt file needs no header."""
    if len(names) > 1 or path.suffix.lower() != ".txt" or not path.is_file():
        return open_source(path, dialect, names, keep_empty)
    with suppress(DataError):  # Sentences seldom pass for a table.
        with findings.recording() as found:
            source = open_source(path, dialect, names, keep_empty)
        if source.headerless or source.match(names[0]):
            findings.replay(found)
            return source
    lines = Lines(path, dialect, names[0])
    lines.keeps_empty = keep_empty
    return lines
