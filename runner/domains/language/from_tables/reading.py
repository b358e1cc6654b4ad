"""What the readers of prompts, preferences and pairs share: files, empty rows and the cache."""

from abc import abstractmethod
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from runner.common.arguments import one_of
from runner.common.artefacts import Artefact
from runner.data.cache import Prepared, cached
from runner.data.frames.dialect import Dialect
from runner.data.frames.frame import Frame
from runner.data.frames.sources.files import table_files
from runner.data.preprocessing import Description
from runner.data.splits import Splits
from runner.domains.language.token_rows import Arrays, Tokenising, TokenRows, data_sets, digest_of
from runner.domains.tables.reader.leaks import check_shared_groups
from runner.domains.tables.reader.options import POLICIES, Policy, Table
from runner.integrations.hf.prompts import Encoder

VERSION = 6
"""Raise this whenever the same file and settings would be prepared differently."""
Tables = dict[str, Artefact]


@dataclass
class TableTokenising(Tokenising):
    rows_type: ClassVar[type[TokenRows]] = TokenRows

    header: list[str]
    """Every column of the training file."""
    missing_target: Policy
    dialect: Dialect

    @abstractmethod
    def fit(self, table: Table) -> tuple[Arrays, Tables]:
        """Settle the fields from the training file, and encode all the splits."""

    @abstractmethod
    def encode_file(self, path: Path, split: str) -> Arrays:
        """The arrays of `rows_type` for all of another file."""

    def splits(self, table: Table, encoder: Encoder) -> Splits:
        """The table's splits, with a fitted copy of this as their preprocessing."""

        def prepare() -> Prepared[tuple[Description, Tables]]:
            arrays, tables = self.fit(table)
            return arrays, (self.describe(), tables)

        self.encoder = encoder
        key = table.fingerprint_key() | {"options": asdict(table.options), "version": VERSION}
        key |= {"parts": table.names_of_parts(), "tokenizer": encoder.digest}
        arrays, (fitted, tables) = cached(self.kind, key | {"reader": self.describe()}, prepare)
        reader = self.from_description(fitted | {"source": self.source})
        return Splits(
            **data_sets(arrays, encoder.pad, self.rows_type),
            preprocessing=reader.with_source_files(table.source_files()),
            fingerprint=digest_of(arrays),
            tables=tables,
            vouched=table.vouched_splits(),
        )

    def held_out(self, table: Table, frame: Frame, train: np.ndarray, group: str | None) -> Arrays:
        """The arrays of the splits that have their own file. `train` are rows of `frame`."""
        arrays = Arrays()
        for split, path in list(table.files.items())[1:]:
            if group and split not in table.vouched_splits():
                trained = frame.strings(group)[train].compact().values
                check_shared_groups(path, self.dialect, group, trained)
            with table.reading(split):
                arrays |= self.encode_file(path, split)
        return arrays

    def with_options(self, **options: object) -> Self:
        policy = options.pop("missing_target", self.missing_target)
        policy = one_of("data.missing_target", policy, POLICIES)
        return replace(self, missing_target=policy, dialect=self.dialect.changed(options))

    def files_at(self, path: Path) -> list[Path]:
        return table_files(path)

    def labelled(self, path: Path) -> TokenRows:
        return self.rows_type(self.encode_file(Path(path), "val"), "val", self.encoder.pad)

    def without(self, frame: Frame, bad: np.ndarray, problem: str, may_drop: bool = True) -> Frame:
        """The other rows, if the user lets the `bad` ones be dropped."""
        if not bad.any():
            return frame
        may_drop = may_drop and not bad.all()
        if self.missing_target == "error" or not may_drop:
            drop = ", or leave such rows out with data.missing_target=drop" if may_drop else ""
            share = f"{bad.sum():,} of {len(frame):,} rows"
            raise frame.error(int(bad.argmax()), f"{problem}, in {share}. Correct that{drop}.")
        frame.source.report_dropped(frame.lines[bad].tolist(), f"a missing target, as {problem}")
        return frame.where(~bad)
