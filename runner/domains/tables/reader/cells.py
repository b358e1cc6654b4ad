"""A split's rows as its file spells them, read again when someone is to see them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from runner.data.frames.arrow import as_text
from runner.data.frames.collect import read_frame
from runner.data.frames.dialect import Dialect
from runner.data.frames.frame import Frame
from runner.data.frames.names import shorten, show
from runner.data.frames.sources import open_source
from runner.data.frames.sources.base import Source
from runner.data.frames.sources.files import table_files
from runner.domains.tables.reader.roles import name_by_position
from runner.domains.tables.reader.segments import Groups, group_rows
from runner.errors import ConfigError, DataError, did_you_mean


@dataclass
class TableCells:
    """`lines` has each row's number in the file. The other fields say how to read that."""

    path: Path
    lines: np.ndarray
    dialect: Dialect
    header: list[str]
    targets: list[str]
    features: list[str]
    stamp: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        self.path = self.path.absolute()
        self.stamp = self.stamp or _stamp(self.path)

    def __getitem__(self, rows: np.ndarray) -> Self:
        return replace(self, lines=self.lines[rows])

    def open(self) -> Source:
        if _stamp(self.path) != self.stamp:
            raise DataError(f"{self.path} has changed since it was read.")
        expected = self.targets if self.dialect.binding else self.features + self.targets
        source = open_source(self.path, self.dialect, expected)
        if source.headerless:
            name_by_position(source, self.header, self.targets)
        return source

    def values(self) -> list[dict[str, str]]:
        """The cells that the model was given, for a few rows. Reading stops at the last of them."""
        source, found = self.open(), {}
        names = {name: source.match(name) or name for name in self.features}
        for chunk in source.chunks({*source.names, *names.values()}):
            chunk = chunk.where(np.isin(chunk.lines, self.lines))
            cells = [as_text(chunk[own]).to_pylist() for own in names.values()]
            for line, *row in zip(chunk.lines.tolist(), *cells, strict=True):
                found[line] = dict(zip(names, row, strict=True))
            if len(found) == len(np.unique(self.lines)):
                break
        return [found[line] for line in self.lines.tolist()]

    def segments(self, wanted: Sequence[str], types: Mapping[str, str]) -> dict[str, Groups]:
        """For `runner explain --by`. `types` has the type of each column that the model reads."""
        source, names = self.open(), {}
        known = {source.match(name): kind for name, kind in types.items()}
        for name in wanted:
            if (own := source.match(name)) is None:
                hint = did_you_mean(name, [shorten(each, 60) for each in source.names])
                raise ConfigError(f"{source.path} has no column {show(name)} (--by). {hint}")
            names[own] = known.get(own)
        frame = self.frame(source, list(names))
        return {name: group_rows(frame, name, kind) for name, kind in names.items()}

    def frame(self, source: Source, names: Sequence[str]) -> Frame:
        """Some columns of every row, as strings. `source` is from `open`."""
        frame = read_frame(source, names, set(source.names) - set(names))
        return frame.where(np.searchsorted(frame.lines, self.lines))


def _stamp(path: Path) -> tuple[int, int] | None:
    """Tells of an edit, after which a line's number may be that of another row."""
    try:
        files = [file.stat() for file in table_files(path)]
    except (OSError, DataError):
        return None
    return sum(file.st_size for file in files), max(file.st_mtime_ns for file in files)
