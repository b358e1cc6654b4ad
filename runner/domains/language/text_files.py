"""Reading a plain text file, and a file of prompts to continue."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from runner.common import arguments
from runner.common.files.encodings import GUESSED, detect_encoding, first_bad_line
from runner.data.cache import Prepared, cached, digest_files
from runner.errors import DataError

MAX_BYTES = 4 * 2**30
BLOCK = 2**22
TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".xlsx")
_NOT_TEXT = (b"\x1f\x8b", b"PK\x03\x04", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"%PDF-", b"{\\rtf")
"""How gzip, zip, xz, Zstandard, PDF and RTF files start."""
Values = TypeVar("Values")


def prepared(
    path: Path,
    encoding: str | None,
    made_by: dict[str, object],
    prepare: Callable[[str], Prepared[Values]],
) -> Prepared[Values]:
    """What `prepare` makes of the file from its encoding, cached under that and `made_by`."""
    if not path.is_file():
        problem = "is a folder. Join its texts into one file" if path.is_dir() else "does not exist"
        raise DataError(f"{path} {problem}.")
    try:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise DataError(f"{path} is {size / 2**30:.1f} GiB, and the limit is 4 GiB.")
        found = arguments.codec("data.encoding", encoding or _encoding_of_plain_text(path))
        key = made_by | {"content": digest_files([path]), "encoding": encoding}
        return cached("text", key, lambda: prepare(found))
    except OSError as error:
        raise DataError(f"{path} can't be read: {error.strerror}.") from error


def _encoding_of_plain_text(path: Path) -> str:
    with path.open("rb") as file:
        head = file.peek()[:4096]
        encoding = detect_encoding(file)
    is_packed = head.startswith(_NOT_TEXT)
    if is_packed or "\0" in head.decode(encoding, "replace"):
        cause = "it is an archive or a document" if is_packed else "it has NUL bytes"
        raise DataError(
            f"{path} is not plain text: {cause}. Unpack it or save it as UTF-8 text, or set "
            "data.encoding to read it as it is."
        )
    if encoding != GUESSED:
        return encoding
    from runner.data.frames.dialect import Dialect
    from runner.data.frames.sources.text import TextFile

    return TextFile(path, Dialect(binding=False)).encoding  # It checks the guess by the words.


def blocks(path: Path, encoding: str) -> Iterator[str]:
    """The text, with no byte-order mark, every line end as \\n, and accents composed (NFC)."""
    try:
        with path.open(encoding=encoding) as file:
            # A block ends with its line, so that no letter is parted from its accent.
            while block := file.read(BLOCK) + file.readline(BLOCK):
                yield unicodedata.normalize("NFC", block.replace("\ufeff", ""))
    except UnicodeError as error:
        with path.open("rb") as raw:
            line = first_bad_line(raw, encoding)
        raise DataError(
            f"{path} is not valid {encoding.removesuffix('-sig')} at line {line:,}. "
            "Save it as UTF-8, or name its encoding, as in data.encoding=cp1251."
        ) from error


def table_prompts(path: Path, encoding: str | None) -> Iterator[tuple[str, str]]:
    """The cells of the column `prompt`, each with its place in the file for a message."""
    from runner.data.frames.arrow import as_text
    from runner.data.frames.dialect import Dialect
    from runner.data.frames.sources import open_source

    source = open_source(
        path, Dialect(encoding=encoding, binding=False), ["prompt"], keep_empty=True
    )
    for chunk in source.chunks(["prompt"]):
        if (column := source.match("prompt")) is None:
            raise DataError(f"{path} has no column 'prompt'. Give the prompts that name.")
        for line, cell in zip(chunk.lines, as_text(chunk[column]).to_pylist(), strict=True):
            if not (text := unicodedata.normalize("NFC", re.sub("\r\n?", "\n", cell))):
                raise source.error(line, "the prompt is empty. It needs a character at least.")
            yield text, f"{source.path}, {source.unit} {line}"
