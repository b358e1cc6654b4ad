"""Text files in the encodings that people save them in, gzipped or not."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from runner.data.table.options import Dialect
from runner.errors import DataError

BLOCK = 1 << 22
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def filled_lines(data: bytes, first: int) -> np.ndarray:
    """The numbers of a block's lines, less the empty ones, which Arrow passes over."""
    ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
    return first + np.flatnonzero(np.diff(ends, prepend=-1, append=len(data)) > 1)


class TextFile:
    def __init__(self, path: Path, dialect: Dialect) -> None:
        self.path = path
        self.notes: list[str] = []
        self.is_binary = False
        self.encoding = self._detect(dialect)

    @contextmanager
    def open(self, errors: str = "strict") -> Iterator[IO[str]]:
        """The text, with every kind of line end turned into a line feed."""
        try:
            with self._bytes() as file:
                yield io.TextIOWrapper(file, self.encoding, errors)
        except UnicodeError:
            raise self._undecodable() from None

    def head(self) -> str:
        with self.open("replace") as file:
            return file.read(4096)

    @contextmanager
    def _bytes(self) -> Iterator[Any]:
        with self.path.open("rb") as file:
            try:
                yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise DataError(f"{self.path} is a damaged gzip file: {error}.") from None

    def _detect(self, dialect: Dialect) -> str:
        with self._bytes() as file:
            head = file.read(4096)
        for mark, encoding in _MARKS.items():
            if head.startswith(mark):
                return encoding
        if dialect.encoding and dialect.binding:
            return dialect.encoding
        even, odd = head[::2].count(0), head[1::2].count(0)
        if max(even, odd) > len(head) / 8 and min(even, odd) < max(even, odd) / 20:
            return "utf-16-be" if even > odd else "utf-16-le"
        self.is_binary = len(re.findall(rb"[\x00-\x08\x0e-\x19]", head)) > max(4, len(head) / 20)
        if self.is_binary or not self._is_legacy():
            return "utf-8"
        if dialect.encoding and not dialect.encoding.startswith("utf"):
            return dialect.encoding
        self.notes.append(
            "The file is not UTF-8, so it is read as Windows-1252. Set data.encoding=cp1252 to "
            "confirm, or name another encoding, such as cp1251, shift_jis or gb18030."
        )
        return "cp1252"

    def _is_legacy(self) -> bool:
        """Whether most of the first bytes beyond ASCII fail as UTF-8. A few would be damage."""
        with self._bytes() as file:
            while block := file.read(1 << 18):
                if not block.isascii():
                    block += file.read(BLOCK) + file.readline(BLOCK)
                    text = block.decode(errors="replace")
                    invalid = text.count("\ufffd") - block.count("\ufffd".encode())
                    return invalid * 2 > len(text) - len(text.encode("ascii", "ignore"))
        return False

    def _undecodable(self) -> DataError:
        with self._bytes() as file:
            try:
                lines = enumerate(io.TextIOWrapper(file, self.encoding, "replace"), 1)
                place = next((f", line {n}" for n, line in lines if "\ufffd" in line), "")
            except UnicodeError:
                place = ""
        example = "shift_jis" if self.encoding == "cp1252" else "cp1252"
        return DataError(
            f"{self.path}{place}: the text is not valid {self.encoding.removesuffix('-sig')}. "
            f"Save the file as UTF-8, or name its encoding, as in data.encoding={example}."
        )
