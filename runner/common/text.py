"""Text files in the encodings that people save them in, read a block at a time."""

import codecs
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from runner.errors import ConfigError, DataError

BLOCK = 2**22
GUESSED = "cp1252"
"""The one result of `detect_encoding` that the bytes can't prove."""

# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_PACKED = (b"\x1f\x8b", b"PK\x03\x04", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"%PDF-", b"{\\rtf")
# What Python's surrogateescape handler puts in place of a byte that it can't decode.
_ESCAPED = re.compile("[\udc80-\udcff]")


def detect_encoding(path: Path) -> str:
    """By byte-order mark; else UTF-16 by its zero bytes; else UTF-8 if it is; else Windows-1252."""
    with path.open("rb") as file:
        head = file.read(4096)
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 20 and min(even, odd) <= max(even, odd) / 10:
        return "utf-16-be" if even > odd else "utf-16-le"
    if even or odd or head.startswith(_PACKED):
        cause = "it is an archive or a document" if head.startswith(_PACKED) else "it has NUL bytes"
        raise DataError(
            f"{path} is not plain text: {cause}. Unpack it or save it as UTF-8 text, or set "
            "data.encoding to read it as it is."
        )
    wide = broken = 0
    with path.open(encoding="utf-8", errors="surrogateescape", newline="") as text:
        while block := text.read(BLOCK):
            if not block.isascii():
                escaped = len(_ESCAPED.findall(block))
                broken += escaped
                wide += len(block) - len(block.encode("ascii", "ignore")) - escaped
    # Windows-1252 forms a UTF-8 sequence only by rare chance. A file with many is damaged or
    # mixed UTF-8, which reading will report, and not something to turn into mojibake.
    return GUESSED if broken > 20 * wide else "utf-8"


def read_text(path: Path, encoding: str) -> Iterator[str]:
    """The text in blocks: no byte-order mark, every line end as \\n, accents composed (NFC)."""
    try:
        file = path.open(encoding=encoding)
    except LookupError as error:
        raise ConfigError(
            f"data.encoding can't be '{encoding}'. Use a name such as utf-8, cp1251 or shift_jis."
        ) from error
    with file:
        try:
            # A block ends with its line, so that no letter is parted from its accent.
            while block := file.read(BLOCK) + file.readline(BLOCK):
                yield unicodedata.normalize("NFC", block.replace("\ufeff", ""))
        except UnicodeError as error:
            raise DataError(
                f"{path} is not valid {encoding} at line {_first_bad_line(path, encoding):,}. "
                "Save it as UTF-8, or name its encoding, as in data.encoding=cp1251."
            ) from error


def _first_bad_line(path: Path, encoding: str) -> int:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    with path.open("rb") as file:
        try:
            while piece := file.readline(BLOCK):
                line += decoder.decode(piece).count("\n")
        except UnicodeError:
            pass
    return line
