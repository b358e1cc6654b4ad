"""The fitted encoding of a table, and its use on other files."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Self, cast

import numpy as np
import torch

from runner.common.arguments import one_of
from runner.common.types import Batch
from runner.data.array_data import ArrayData
from runner.data.frames.dialect import Dialect
from runner.data.frames.frame import Column, Frame, stream_frames
from runner.data.frames.names import show
from runner.data.frames.sources import open_source, open_texts
from runner.data.frames.sources.base import Source, match_columns, name_by_position
from runner.data.frames.sources.files import table_files
from runner.data.frames.sources.parquet import InMemory
from runner.data.preprocessing import Description, InputColumn, Inputs, Preprocessing, from_fields
from runner.data.splits import Origins
from runner.data.targets import Targets
from runner.domains.tables.reader.cells import TableCells
from runner.domains.tables.reader.drift import Drift, NaWords, Profile, report_drift
from runner.domains.tables.reader.encoders import ENCODERS, Encoder
from runner.domains.tables.reader.options import POLICIES, ColumnType
from runner.domains.tables.reader.targets import TARGET_TYPES, Target, read_weights
from runner.errors import DataError, warn

FORMAT = 3
"""The version of the description. 2 added `limits` and `transform`, and 3 `codes` and `rare`."""
MAX_FEATURES = 50_000
_BLOCK = 1 << 20
"""How many features are encoded at a time."""
_METHODS = {
    "limits": "if given, x or t is clipped to them before it is standardised, but not for cycles",
    "codes": "a number that is one of these counts as missing",
    "aliases": "a cell that is one of these keys, after case folding, is read as that key's value",
    "transform": "if given, the target's mean and std are those of this function of it",
}


@dataclass
class TablePreprocessing(Preprocessing):
    """Encodes the columns of any table as those of the training file were."""

    kind = "table"
    flat_rows = True

    encoders: list[Encoder]
    target: Target
    keys: list[str]
    """Columns that make no features, and that help to join predictions back."""
    header: list[str]
    """Every column of the training file."""
    units: dict[str, str]
    dialect: Dialect
    profiles: dict[str, Profile] = field(default_factory=dict, kw_only=True)

    @property
    def width(self) -> int:
        return sum(encoder.width for encoder in self.encoders)

    @property
    def target_names(self) -> list[str]:
        return self.target.names

    @property
    def feature_names(self) -> list[str] | None:
        return [name for encoder in self.encoders for name in encoder.feature_names]

    @property
    def input_columns(self) -> list[InputColumn]:
        return [InputColumn(each.name, each.type, place) for each, place in self._layout()]

    def describe(self) -> Description:
        columns = []
        for encoder, features in self._layout():
            place = {"type": encoder.type, "start": features.start, "width": encoder.width}
            columns.append(place | asdict(encoder) | {"aliases": encoder.aliases})
        target = asdict(self.target)
        description = {
            "format": FORMAT,
            "kind": self.kind,
            "target": target.pop("names"),
            "target_encoding": target,
            "features": self.width,
            "columns": columns,
            "methods": {encoder.type: encoder.method for encoder in self.encoders} | _METHODS,
            "keys": self.keys,
            "header": self.header,
            "units": self.units,
            "dialect": asdict(self.dialect),
            "profiles": {name: asdict(profile) for name, profile in self.profiles.items()},
        }
        return dict(json.loads(json.dumps(description)))

    @classmethod
    def from_description(cls, description: Description) -> Self:
        if (found := description.get("format")) not in range(1, FORMAT + 1):
            raise DataError(
                f"This table preprocessing has format {found}, but this version reads up to "
                f"format {FORMAT}. Upgrade runner."
            )
        columns = cast("list[Description]", description["columns"])
        encoding = cast("Description", description["target_encoding"])
        form = TARGET_TYPES[Targets(str(encoding["task"]))]
        profiles = cast("dict[str, Description]", description.get("profiles", {}))
        parts = {
            "profiles": {name: from_fields(Profile, each) for name, each in profiles.items()},
            "encoders": [from_fields(ENCODERS[cast("ColumnType", c["type"])], c) for c in columns],
            "target": from_fields(form, encoding | {"names": description["target"]}),
            "dialect": from_fields(Dialect, cast("Description", description["dialect"])),
        }
        return from_fields(cls, description | parts)

    def with_options(self, **options: object) -> Self:
        """A copy that reads files with these `data.*` settings, such as `date_order="dmy"`.

        It takes the settings of how a file is written, `missing_target` and `unseen_label`.
        """
        target = replace(self.target)
        for key in ("missing_target", "unseen_label"):
            if key in options:
                setattr(target, key, one_of(f"data.{key}", options.pop(key), POLICIES))
        return replace(self, dialect=self.dialect.changed(options), target=target)

    def inputs(self, path: Path | Source, batch_size: int) -> Iterator[Inputs]:
        """Batches in the file's order. The key `row` counts its rows of data from 1."""
        source, names = self._open(path, labelled=False)
        keys = {key: found for key in self.keys if (found := source.match(key))}
        done = 0
        step = batch_size * max(1, 2 * _BLOCK // self.width // batch_size)
        for frame, columns in self._frames(source, names, list(keys.values())):
            for first in range(0, len(frame), step):
                rows = slice(first, first + step)
                values = torch.from_numpy(self.encode([column[rows] for column in columns]))
                labels: dict[str, Sequence[object]] = {}
                labels["row"] = list(range(done + 1, done + 1 + len(values)))
                for key, name in keys.items():
                    title = f"{key} (input)" if key in ("row", "prediction") else key
                    labels[title] = frame.strings(name)[rows].tolist()
                done += len(values)
                for start in range(0, len(values), batch_size):
                    batch = slice(start, start + batch_size)
                    keyed = {key: cells[batch] for key, cells in labels.items()}
                    yield Inputs(self.as_inputs(values[batch]), keyed)
        warn_about_file(source.path, source.notes)

    def inputs_from_rows(
        self, rows: object, batch_size: int, *, are_prompts: bool = False
    ) -> Iterator[Inputs]:
        """Batches from rows in memory. No file is written, so a row takes only milliseconds."""
        from runner.data import in_memory

        if (columns := in_memory.named_columns(rows)) is None:
            columns = self._named_by_position(in_memory.as_array(rows, object))
        if len(table := in_memory.as_table(columns)):
            with_nan = [name for name in columns if table[name].null_count]
            if not in_memory.is_pandas(rows):
                with_nan = [name for name in with_nan if in_memory.has_nan(columns[name])]
            yield from self.inputs(InMemory(table, self.dialect, with_nan), batch_size)

    def files_at(self, path: Path) -> list[Path]:
        return table_files(path)

    def labelled(self, path: Path) -> ArrayData:
        arrays, origins, notes = self.read_labelled(Path(path))
        warn_about_file(Path(path), notes)
        data = self.dataset(arrays)
        data.cells = self.cells(Path(path), np.asarray(origins.values), self.dialect)
        return data

    def cells(self, path: Path, lines: np.ndarray, dialect: Dialect) -> TableCells:
        features = [encoder.name for encoder in self.encoders]
        return TableCells(path, lines, dialect, self.header, self.target.names, features)

    def as_inputs(self, encoded: torch.Tensor) -> Batch:
        return encoded

    def dataset(self, arrays: Sequence[np.ndarray]) -> ArrayData:
        return ArrayData(tuple(map(torch.from_numpy, arrays)))

    def join(self, blocks: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate(blocks)

    def read_labelled(self, path: Path) -> tuple[list[np.ndarray], Origins, list[str]]:
        """The features, targets and any weights of a file, their lines, and what to warn of."""
        source, names = self._open(path, labelled=True)
        targets = [source.find(name, "target") for name in self.target.names]
        weight = source.match(self.target.weight) if self.target.weight else None
        if self.target.weight and not weight:
            source.decide(f"There is no column {show(self.target.weight)}, so all rows weigh 1.")
        blocks, dropped = [], []
        drifts = list(map(self._drift, self.target.as_columns(), targets))
        for frame, columns in self._frames(source, names, [*targets, *filter(None, [weight])]):
            lines = frame.lines
            rows = np.flatnonzero(self.target.labelled_rows(frame, targets))
            if len(rows):
                frame = frame.where(rows)
                values = self.target.encode(frame, targets)
                for place, drift in enumerate(drifts):
                    drift.add(values[:, place])
                known = values >= 0 if values.ndim == 1 else np.ones(len(rows), bool)
                rows = rows[known]
                block = [self.encode(columns, rows), values[known].astype(self.target.dtype)]
                if self.target.weight:
                    ones = np.ones(len(frame), np.float32)
                    block.append((read_weights(frame, weight) if weight else ones)[known])
                blocks.append([*block, lines[rows]])
            dropped += np.delete(lines, rows).tolist()
        if not sum(len(block[0]) for block in blocks):
            raise DataError(f"{path} has no row with a target that is known from training.")
        report_drift(source, drifts)
        if dropped:
            source.report_dropped(dropped, "a missing or unseen target")
        features, *others = zip(*blocks, strict=True)
        *arrays, lines = map(np.concatenate, others)
        return [self.join(features), *arrays], Origins(source.unit, lines), source.notes

    def encode(self, columns: Sequence[Column], rows: np.ndarray | None = None) -> np.ndarray:
        """The features of some rows, from the columns as each encoder has read them."""
        rows = np.arange(len(columns[0])) if rows is None else rows
        self.check_size(len(rows))
        features = np.zeros((len(rows), self.width), np.float32)
        step = max(2048, _BLOCK // self.width)

        def fill(first: int) -> None:
            some = rows[first : first + step]
            for (encoder, place), column in zip(self._layout(), columns, strict=True):
                encoder.encode(column[some], features[first : first + step, place])

        if len(rows) <= step:  # Starting a thread takes longer than encoding a row.
            fill(0)
            return features
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(fill, range(0, len(rows), step)))
        return features

    def write_training_means(self, features: np.ndarray, means: Mapping[str, np.ndarray]) -> None:
        """Overwrite the training rows' mean-target features with those from `fit_means`."""
        for encoder, place in self._layout():
            if (own := means.get(encoder.name)) is not None:
                features[:, place.stop - own.shape[1] : place.stop] = own

    def check_cuts(self, source: Source, columns: Sequence[Column]) -> None:
        """Report rows that are too long for the model. Only a subclass has such a limit."""

    def check_size(self, rows: int) -> None:
        width = self.width
        size, memory = 4 * rows * width, _physical_memory()
        if width <= MAX_FEATURES and size <= 0.75 * memory:
            return
        problem = f"{rows:,} rows of them need {size / 1e9:.1f} of {memory / 1e9:.1f} GB of memory"
        if width > MAX_FEATURES:
            problem = f"the limit is {MAX_FEATURES:,}"
        widest = sorted(self.encoders, key=lambda encoder: -encoder.width)[:3]
        raise DataError(
            f"The columns make {width:,} features, and {problem}. The widest are "
            f"{', '.join(f'{show(e.name)} ({e.width:,})' for e in widest)}. Lower "
            "data.max_categories or data.text_features, or leave columns out with data.drop."
        )

    def _layout(self) -> Iterator[tuple[Encoder, slice]]:
        """Each encoder, with the positions of its features in a row."""
        start = 0
        for encoder in self.encoders:
            yield encoder, slice(start, start := start + encoder.width)

    def _open(self, path: Path | Source, labelled: bool) -> tuple[Source, list[str]]:
        """The file, and its own name for each encoder's column."""
        wanted = [encoder.name for encoder in self.encoders]
        if isinstance(path, Source):
            return path, match_columns(path, wanted, self.header)
        is_text = not labelled and all(encoder.type == "text" for encoder in self.encoders)
        expected = wanted + self.target.names if labelled else wanted
        opener = open_texts if is_text else open_source
        source = opener(Path(path), self.dialect, expected, keep_empty=not labelled)
        if source.headerless:
            name_by_position(source, self.header, self.target.names)
        return source, match_columns(source, wanted, self.header)

    def _named_by_position(self, array: np.ndarray) -> dict[str, object]:
        """Name an array's columns: as the features, all but the targets, or all of the file's."""
        features = {encoder.name for encoder in self.encoders}
        orders = [
            [name for name in self.header if name in features],
            [name for name in self.header if name not in self.target_names],
            self.header,
        ]
        array = array[:, None] if array.ndim == 1 and len(features) == 1 else array
        for names in orders:
            if array.shape[1:] == (len(names),):
                return dict(zip(names, array.T.tolist(), strict=True))
        if array.ndim == 1:
            raise DataError(
                "rows is one row or one column. For a row, give predict([row]) or frame.iloc[[0]]."
            )
        shown = ", ".join(orders[0][:12]) + (", ..." if len(orders[0]) > 12 else "")
        raise DataError(
            f"rows has shape {array.shape}, but the model takes (N, {len(orders[0])}): the table's "
            f"own columns {shown}. A DataFrame or a list of dicts may have them in any order."
        )

    def _drift(self, encoder: Encoder, name: str) -> Drift:
        return Drift(name, encoder, self.profiles.get(encoder.name) or Profile.implied_by(encoder))

    def _frames(
        self, source: Source, names: list[str], others: list[str]
    ) -> Iterator[tuple[Frame, list[Column]]]:
        """Each chunk, with the columns that the encoders take. `others` are kept as strings."""
        pairs = list(zip(self.encoders, names, strict=True))
        verbatim = {name for encoder, name in pairs if encoder.type != "numeric"} | set(others)
        units = {found: unit for name, unit in self.units.items() if (found := source.match(name))}
        drifts = list(map(self._drift, self.encoders, names))
        na_words = [
            NaWords(each.name, each.profile.na_words, each.name in source.with_nan)
            for each in drifts
            if each.profile.na_words and "" not in each.encoder.aliases
        ]
        for chunk, frame in enumerate(stream_frames(source, {*names, *others}, verbatim, units)):
            for each in na_words:
                frame.columns[each.name] = each.restored(frame.strings(each.name))
            for drift in drifts:
                if units.get(drift.name) == "%" and drift.profile.span:
                    largest = max(map(abs, drift.profile.span))
                    frame.conventions.largest_percents[drift.name] = largest
                    if isinstance(bare := frame.columns[drift.name], np.ndarray):
                        frame.check_percents(drift.name, bare)
            columns = [encoder.values_of(frame, name) for encoder, name in pairs]
            for drift, column in zip(drifts, columns, strict=True):
                drift.add(column, frame.columns[drift.name])
            if not chunk:
                self.check_cuts(source, columns)
            yield frame, columns
        report_drift(source, drifts, [fail for each in na_words if (fail := each.failure())][:1])


def warn_about_file(path: Path, notes: Sequence[str]) -> None:
    for note in dict.fromkeys(notes):
        warn(f"{path.name}: {note}")


def _physical_memory() -> float:
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError):  # Windows has no sysconf.
        return float("inf")
