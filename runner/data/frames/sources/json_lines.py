"""JSON Lines, and a JSON array of objects. Nested objects give columns such as `user.age`."""

import json
from collections.abc import Collection, Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.json as arrow_json

from runner.common.types import Json
from runner.data.frames.arrow import from_strings
from runner.data.frames.dialect import Dialect
from runner.data.frames.names import clean, fold, show
from runner.data.frames.sources.base import MAX_COLUMNS, Chunk, NoRows, Source
from runner.data.frames.sources.text import BLOCK, TextFile, filled_lines
from runner.errors import DataError

# Numbers stay as they are written, so that a label 1.0 does not become 1.
_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str, strict=False)


class _Float(float):
    """A number in a list, which as a cell of its own keeps its spelling."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


_TYPED_DECODER = json.JSONDecoder(parse_float=_Float, parse_constant=_Float, strict=False)


class JsonLines(Source):
    sparse = has_types = True

    def __init__(self, text: TextFile, dialect: Dialect) -> None:
        super().__init__(text.path, dialect)
        self.text = text
        self._columns: dict[str, str] = {}
        """The column name for each key seen so far."""
        self._folded: dict[str, str] = {}
        if text.head().lstrip().startswith("["):
            self.unit = "item"
        next(self.read(()), None)
        if not self.names:
            raise NoRows(f"{self.path} has no rows of data.")

    def read(self, verbatim: Collection[str]) -> Iterator[Chunk]:
        with self.text.open() as file:
            if self.unit == "item":
                items = self._decode(file.read(), None)
                assert isinstance(items, list)
                for start in range(0, len(items), 10_000):
                    yield self._chunk(enumerate(items[start : start + 10_000], start + 1))
                return
            line = 1
            while block := file.read(BLOCK) + file.readline():
                yield self._read_with_arrow(block, line, verbatim) or self._chunk(
                    (number, self._decode(text, number))
                    for number, text in enumerate(block.split("\n"), line)
                    if text.strip() and number not in self.dialect.skip
                )
                line += block.count("\n")

    def _read_with_arrow(self, block: str, line: int, verbatim: Collection[str]) -> Chunk | None:
        """The fast path. None if the block has a new key, or Arrow would alter a value."""
        if not self.names:
            return None
        data = block.encode()
        options = arrow_json.ReadOptions(use_threads=False, block_size=len(data) + 1)
        try:
            table = arrow_json.read_json(pa.BufferReader(data), options)
            dates = [(f.name, pa.string()) for f in table.schema if f.type == pa.timestamp("s")]
            if dates:
                as_written = arrow_json.ParseOptions(explicit_schema=pa.schema(dates))
                table = arrow_json.read_json(pa.BufferReader(data), options, as_written)
        except pa.ArrowException:
            return None
        columns = {}
        for key, cells in zip(table.column_names, table.columns, strict=True):
            name = self._columns.get(key)
            respelled = name in verbatim and pa.types.is_floating(cells.type)
            if name is None or name in columns or respelled or pa.types.is_nested(cells.type):
                return None
            columns[name] = cells.combine_chunks()
        lines = filled_lines(data, line)
        return Chunk(columns, lines) if len(table) == len(lines) else None

    def _decode(self, text: str, line: int | None) -> Json:
        try:
            decoder = _TYPED_DECODER if self.exact else _DECODER
            return decoder.decode(text.strip("\ufeff") if line else text)
        except RecursionError:
            raise self.error(line or 1, "the JSON is nested too deeply.") from None
        except json.JSONDecodeError as error:
            shown = show(text.split("\n")[error.lineno - 1].strip())
            fix = f" Each line must hold one whole object. {self.skip_advice(line)}" if line else ""
            raise DataError(
                f"{self.path}, line {line or error.lineno}: {shown} is not valid JSON "
                f"({error.msg.removesuffix(' at')} at character {error.colno}).{fix}"
            ) from None
        except ValueError:
            raise self.error(line or 1, "a number has too many digits.") from None

    def _chunk(self, records: Iterable[tuple[int, Json]]) -> Chunk:
        rows: dict[int, dict[str, str]] = {}
        for line, record in records:
            if not isinstance(record, dict):
                advice = self.skip_advice(line)
                raise self.error(line, f'a row must be an object, like {{"a": 1}}. {advice}')
            self._flatten(record, "", rows.setdefault(line, {}))
        cells = {n: from_strings([row.get(n, "") for row in rows.values()]) for n in self.names}
        return Chunk(cells, np.array(list(rows), np.int64))

    def _flatten(self, record: dict[str, Json], prefix: str, row: dict[str, str]) -> None:
        for key, value in record.items():
            if isinstance(value, dict):
                self._flatten(value, f"{prefix}{key}.", row)
                continue
            name = self._columns.get(prefix + key) or self._add_key(prefix + key, row)
            if isinstance(value, list):
                self.lists.add(name)
            if isinstance(value, _Float):
                value = value.spelling
            elif not isinstance(value, str):
                value = "" if value is None else json.dumps(value, ensure_ascii=False)
            row[name] = value

    def _add_key(self, key: str, row: dict[str, str]) -> str:
        """The column for a new key. `Age` and `age` are one column, unless a row has both."""
        own = clean(key) or f"column {len(self.names) + 1}"
        name = self._folded.setdefault(fold(own), own)
        self._columns[key] = name = own if name in row else name
        if name not in self.names:
            self.names.append(name)
        if len(self.names) > MAX_COLUMNS:
            raise DataError(f"{self.path} has more than {MAX_COLUMNS:,} keys, which is the limit.")
        return name
