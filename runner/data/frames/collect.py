"""Reads a source's chunks into frames: the whole file at once, or one frame a chunk."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.data.frames.arrow import Strings, as_text, from_strings, is_text, to_numpy
from runner.data.frames.frame import Column, Conventions, Frame
from runner.data.frames.numbers import SPELLINGS, file_decimal, plain_numbers
from runner.data.frames.sources.base import Chunk, NumbersHint, Source

PADDING = " \t\n\r\x0b\x0c\0\xa0\u2009\u200b\u202f\u3000\ufeff"


def read_frame(source: Source, verbatim: Collection[str], ignore: Collection[str]) -> Frame:
    """All rows. The `verbatim` columns stay strings even if they hold numbers."""
    chunks = source.chunks(verbatim)
    first = next(chunks)
    conventions = _conventions(source, first)
    names = [name for name in source.names if name not in ignore]
    codes = {name for name in names if _has_codes(first[name])}
    frame = _collect(source, conventions, chain([first], chunks), names, {*verbatim, *codes})
    # Columns that stopped being plain numbers part way, and keys that JSON rows brought late.
    if again := [n for n in source.names if n not in ignore and n not in frame.columns]:
        frame.columns |= _collect(source, conventions, source.chunks(again), again, again).columns
    return frame


def stream_frames(
    source: Source, names: Collection[str], verbatim: Collection[str], units: Mapping[str, str]
) -> Iterator[Frame]:
    conventions = None
    for chunk in source.chunks(verbatim):
        conventions = conventions or _conventions(source, chunk)
        conventions.units.update(units)
        yield _collect(source, conventions, [chunk], names, verbatim)


def _conventions(source: Source, first: Chunk) -> Conventions:
    given = source.dialect.decimal if source.dialect.binding else None
    return Conventions(given or file_decimal(first.columns.values()))


def _has_codes(cells: pa.Array) -> bool:
    """Whether cells have leading zeros, as postcodes do, which reading as numbers would lose."""
    return is_text(cells) and pc.match_substring_regex(cells[:2000], r"^\s*0\d+\s*$").true_count > 0


def _collect(
    source: Source,
    conventions: Conventions,
    chunks: Iterable[Chunk],
    names: Collection[str],
    verbatim: Collection[str],
) -> Frame:
    frame = Frame(source, conventions, {}, np.empty(0))
    missing = source.dialect.missing
    # A bytearray grows in place, where joining chunks would need the memory twice.
    floats = {name: bytearray() for name in names if name not in verbatim}
    texts = {name: _Texts() for name in names if name in verbatim}
    lines = bytearray()
    for chunk in chunks:
        for name in list(floats):
            if (values := plain_numbers(chunk[name], frame.marks, missing)) is not None:
                floats[name] += values.data
                continue
            del floats[name]
            if not lines:
                texts[name] = _Texts()
        for name, column in texts.items():
            column.add(chunk[name])
        if floats and frame.marks:
            source.numbers_hint = NumbersHint(list(floats), frame.marks[0], [*SPELLINGS, *missing])
        lines += chunk.lines.astype(np.int64).data
    columns: dict[str, Column] = {name: np.frombuffer(data) for name, data in floats.items()}
    while texts:
        name, column = texts.popitem()
        columns[name] = column.finish(missing)
    frame.columns, frame.lines = columns, np.frombuffer(lines, np.int64)
    return frame


class _Texts:
    """Gathers a column's chunks as `Strings`."""

    def __init__(self) -> None:
        self.values: list[pa.Array] = []
        self.codes = bytearray()
        self.count = 0

    def add(self, cells: pa.Array) -> None:
        encoded = as_text(cells).dictionary_encode()
        self.codes += (to_numpy(encoded.indices) + np.int32(self.count)).data
        self.values.append(encoded.dictionary.cast(pa.large_string()))
        self.count += len(encoded.dictionary)

    def finish(self, missing: list[str]) -> Strings:
        values = pc.utf8_trim(pa.concat_arrays(self.values), PADDING)
        self.values.clear()
        if pc.string_is_ascii(values).false_count:
            values = pc.utf8_normalize(values, "NFC")
        if missing:
            absent = pc.is_in(values, value_set=from_strings(missing))
            values = pc.if_else(absent, from_strings([""]).cast(values.type)[0], values)
        return Strings(values, np.frombuffer(self.codes, np.int32)).mapped(values)
