"""An Arrow table in memory, read as a Parquet file of it would be."""

from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from runner.data.frames.dialect import Dialect
from runner.data.frames.sources.base import Chunk, Source
from runner.data.frames.sources.parquet import flat, plain


class InMemory(Source):
    unit = "row"
    reads_ahead = False

    def __init__(self, table: pa.Table, dialect: Dialect, with_nan: Collection[str] = ()) -> None:
        super().__init__(Path("The input"), dialect)
        self.table = flat(table)
        self.name_columns(self.table.column_names)
        types = zip(self.names, self.table.schema.types, strict=True)
        self.lists = {name for name, kind in types if pa.types.is_nested(kind)}
        names = zip(self.names, self.table.column_names, strict=True)
        self.with_nan = {name for name, given in names if given in with_nan}

    def read(self, verbatim: Collection[str]) -> Iterator[Chunk]:
        row = 1
        for batch in self.table.to_batches(max(1000, 1_000_000 // len(self.names))):
            cells = dict(zip(self.names, map(plain, batch.columns), strict=True))
            yield Chunk(cells, np.arange(row, row + len(batch)))
            row += len(batch)
