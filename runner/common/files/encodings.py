"""The encoding of a text file that a user gives: a table, a text or a config."""

from __future__ import annotations

import io
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gzip import GzipFile

GUESSED = "cp1252"
"""The one result of `detect_encoding` that is a guess. Readers check the decoded text."""
MARKED = ("utf-8-sig", "utf-16", "utf-32")
"""The encodings detected for a file that starts with a byte-order mark."""

_ENCODINGS = (*MARKED, GUESSED, "utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
_EXAMINED_BYTES = 2**26


def detect_encoding(file: io.BufferedIOBase) -> str:
    """UTF-8, UTF-16, UTF-32 or Windows-1252. What is not text fails when it is read as UTF-8."""
    import chardet

    found = chardet.detect(
        file.read(_EXAMINED_BYTES),
        max_bytes=_EXAMINED_BYTES,
        include_encodings=("ascii", *_ENCODINGS),  # Otherwise ASCII may be called Windows-1252.
        compat_names=False,
    )
    return found["encoding"] if found["encoding"] in _ENCODINGS else "utf-8"


def first_bad_line(file: io.BufferedReader | GzipFile, encoding: str) -> int:
    """The number of the first line that can't be decoded."""
    try:
        with io.TextIOWrapper(file, encoding, "replace") as text:
            return next((number for number, line in enumerate(text, 1) if "\ufffd" in line), 1)
    except UnicodeError:  # UTF-16 was named, but there is no byte-order mark.
        return 1
