"""A file of text, gzipped or not, and a .txt file as a table with a row for each line."""

import gzip
import io
import re
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO

import numpy as np

from runner.common import findings
from runner.common.files.encodings import GUESSED, MARKED, detect_encoding, first_bad_line
from runner.data.frames.dialect import Dialect
from runner.data.frames.names import show
from runner.data.frames.sources.base import Chunk, NoRows, Source, filled_rows
from runner.errors import DataError

_LINES_AT_A_TIME = 10_000
BLOCK = 1 << 22
_SWAPPED_NEWLINE = "\u0a00"
"""A line feed of UTF-16 that is read in the wrong byte order. No real text has it."""
_SIGNS = "\xa0€£¥¢§©®°±µ·«»¡¿¼½¾²³ªº´×–—‘’“”„…•™"
_FOREIGN = re.compile(rf"[À-ÿ]{{3,}}|(?<=[a-z])[³¿±¥](?=[a-z])|[^\0-\x7fÀ-ÿŒœŠšŽž{_SIGNS}]")
"""What other encodings give when read as Windows-1252: runs of accents, and rare signs."""


class TextFile:
    """Opens a file as text, in the encoding that is named or else detected."""

    def __init__(self, path: Path, dialect: Dialect, detected: str | None = None) -> None:
        """`detected` is the result of `detect_encoding`, if the caller has it."""
        self.path = path
        with self._bytes() as file:
            found = detected or detect_encoding(file)
        named = dialect.encoding
        if named and found not in MARKED and dialect.binding:
            found = named
        elif found == GUESSED:
            with self._bytes() as file:
                sample = list(islice((line[:2000] for line in file if not line.isascii()), 200))
            if any("\ufffd" not in line.decode("utf-8", "replace") for line in sample):
                raise self._undecodable("utf-8")  # The file is UTF-8 with stray bytes.
            if named and not named.startswith("utf"):
                found = named  # Another file is likely to have the training file's encoding.
            else:
                self._check_guess(b"".join(sample), dialect)
        self.encoding = found
        if found != named and found.endswith(("-le", "-be")) and _SWAPPED_NEWLINE in self.head():
            raise DataError(
                f"{path} has no byte-order mark, and is not {found}. Save the file as UTF-8, or "
                "name its encoding, as in data.encoding=utf-16-be or data.encoding=utf-16-le."
            )

    def _check_guess(self, sample: bytes, dialect: Dialect) -> None:
        """Windows-1252 is right if it gives words of a Western language."""
        text = sample.decode(GUESSED, "replace")
        name = "The file" if dialect.binding else self.path.name
        if 4 * len("".join(_FOREIGN.findall(text))) <= sum(not c.isascii() for c in text):
            findings.decide(f"{name} is read as Windows-1252 (data.encoding chooses).")
            return
        import chardet

        likely = chardet.detect(sample, compat_names=False)["encoding"] or "cp1251"
        findings.fail(
            "guessed_encoding",
            f"{name} is not UTF-8, and as Windows-1252 it has text such as "
            f"{show(max(re.split(r'[ -~]{3,}|[,;]', text), key=len).strip())}. Save it as UTF-8, "
            f"or name its encoding, perhaps data.encoding={likely}.",
        )

    @contextmanager
    def open(self, errors: str = "strict") -> Iterator[IO[str]]:
        """The text, with every kind of line end turned into a line feed."""
        try:
            with self._bytes() as file:
                yield io.TextIOWrapper(file, self.encoding, errors)
        except UnicodeError:
            raise self._undecodable(self.encoding) from None

    def head(self) -> str:
        with self.open("replace") as file:
            return file.read(4096)

    @contextmanager
    def _bytes(self) -> Iterator[gzip.GzipFile | io.BufferedReader]:
        with self.path.open("rb") as file:
            try:
                yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise DataError(f"{self.path} is a damaged gzip file: {error}.") from None

    def _undecodable(self, encoding: str) -> DataError:
        with self._bytes() as file:
            line = first_bad_line(file, encoding)
        example = "shift_jis" if encoding == GUESSED else "cp1252"
        return DataError(
            f"{self.path}, line {line}: the text is not valid {encoding.removesuffix('-sig')}."
            f" Save the file as UTF-8, or name its encoding, as in data.encoding={example}."
        )


class Lines(Source):
    """One column with a text on each line. Commas and quotation marks are part of the text."""

    def __init__(self, path: Path, dialect: Dialect, name: str, keep_empty: bool) -> None:
        super().__init__(path, dialect)
        self._text, self.names, self.keeps_empty = TextFile(path, dialect), [name], keep_empty
        if not self._text.head().strip():
            raise NoRows(f"{path} is empty.")
        self.decide(f"There is no column {show(name)}, so each line is read as one text.")

    def read(self, verbatim: Collection[str]) -> Iterator[Chunk]:
        with self._text.open() as file:
            rows = filled_rows(((n, [line]) for n, line in enumerate(file, 1)), self.keeps_empty)
            while some := list(islice(rows, _LINES_AT_A_TIME)):
                yield Chunk.from_rows(self.names, some)

    def _refuse_totals(self, chunk: Chunk) -> None:
        """A last line that says `Total` is an ordinary text here."""


def filled_lines(data: bytes, first: int) -> np.ndarray:
    """The numbers of a block's lines, less the empty ones, which Arrow skips."""
    ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
    return first + np.flatnonzero(np.diff(ends, prepend=-1, append=len(data)) > 1)
