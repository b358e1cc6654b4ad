"""The encoding of a text file that a user gives: a table, a text or a config."""

from __future__ import annotations

import io
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gzip import GzipFile

GUESSED = "cp1252"
"""The one result of `detect_encoding` that the bytes can't prove, so that readers warn of it."""
MARKED = ("utf-8-sig", "utf-16", "utf-32")
"""The results for a file that starts with a byte-order mark."""

_ENCODINGS = (*MARKED, GUESSED, "utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
_BLOCK = 2**18
_SAMPLE = 2**12
_NOT_PLAIN = re.compile(rb"[^\x01-\x7f]")
_LINE_END = re.compile(rb"[\r\n]")
# chardet picks the byte order of UTF-16 that gives more letters, and digits with their bytes
# swapped are Chinese characters. So it is shown a letter for each digit and punctuation mark.
_AS_LETTERS = bytes.maketrans(bytes(range(0x21, 0x41)), b"a" * 0x20)


def detect_encoding(file: io.BufferedIOBase) -> str:
    """UTF-8, UTF-16, UTF-32 or Windows-1252. What is not text fails when it is read as UTF-8."""
    import chardet

    sample = _sample(file).translate(_AS_LETTERS)
    found = chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)
    return found["encoding"] or "utf-8"


def _sample(file: io.BufferedIOBase) -> bytes:
    """From the first byte that is not plain ASCII, however deep in the file, to its line's end.

    What comes before would only mislead chardet, which takes a header `BMI` for a bitmap, and
    cost 0.1 s for its language models. A stray byte on a later line would make it call a whole
    UTF-8 file Windows-1252, where the reader should name that line.
    """
    while block := file.read(_BLOCK):
        if (not block.isascii() or 0 in block) and (first := _NOT_PLAIN.search(block)):
            # A zero byte lies inside a character of UTF-16 or UTF-32, so cut between those.
            start = first.start() - first.start() % (4 if first[0] == b"\0" else 2)
            sample = (block[start:] + file.read(_SAMPLE))[:_SAMPLE]
            end = None if 0 in sample else _LINE_END.search(sample, 2)
            return sample[: end.end()] if end else sample
    return b""


def first_bad_line(file: io.BufferedReader | GzipFile, encoding: str) -> int:
    """The number of the first line that can't be decoded."""
    try:
        with io.TextIOWrapper(file, encoding, "replace") as text:
            return next((number for number, line in enumerate(text, 1) if "\ufffd" in line), 1)
    except UnicodeError:  # UTF-16 was named, but there is no byte-order mark.
        return 1
