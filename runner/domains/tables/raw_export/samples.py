"""Rows to check an exported file on: made-up ones, and some of the training file's."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path

import numpy as np

from runner.data.frames.collect import stream_frames
from runner.data.frames.dialect import Dialect
from runner.domains.tables.reader.encoders import (
    CategoricalEncoder,
    DateEncoder,
    Encoder,
    NumericEncoder,
)
from runner.domains.tables.reader.preprocessing import TablePreprocessing
from runner.domains.tables.reader.roles import match_columns
from runner.errors import UserError

Rows = dict[str, np.ndarray]
"""Each column as the file takes it: doubles, or strings."""
_LEAST_ROWS, _MOST_ROWS, _MOST_FEATURES = 64, 1000, 2**24
_LATEST = 2.5e11
"""In seconds, near the year 9999."""


def made_up_rows(table: TablePreprocessing) -> Rows:
    """With each category, and with values that are unknown, missing, or far out of range."""
    random = np.random.default_rng(0)
    columns = {encoder.name: _made_up(encoder, random) for encoder in table.encoders}
    count = min(max(_LEAST_ROWS, *map(len, columns.values())), _MOST_FEATURES // table.width)
    rows = {name: np.resize(random.permutation(cells), count) for name, cells in columns.items()}
    for cells in rows.values():  # Or a category named Total could pass for a row of totals.
        cells[-1] = "" if cells.dtype == object else np.nan
    return rows


def _made_up(encoder: Encoder, random: np.random.Generator) -> np.ndarray:
    if isinstance(encoder, CategoricalEncoder):
        known = [*encoder.values, *encoder.aliases, *encoder.rare[:: 1 + len(encoder.rare) // 500]]
        return np.array([*known, *(f" {v.upper()}" for v in known[:9]), "", "never seen"], object)
    assert isinstance(encoder, NumericEncoder)
    values = encoder.mean + encoder.std * np.append(random.normal(size=40), [-8, 8])
    if not isinstance(encoder, DateEncoder):
        return np.append(values.clip(-3e38, 3e38), [*encoder.codes, np.nan])
    moments = values.clip(-_LATEST / 5, _LATEST).astype(np.int64).astype("datetime64[s]")
    return np.array([*map(str, moments), ""], object)


def training_rows(table: TablePreprocessing, settings: Mapping[str, object]) -> Rows | None:
    """From the start of the file that the `data` settings name. None if that can't be read."""
    try:
        given = {
            each.name: settings[each.name] for each in fields(Dialect) if each.name in settings
        }
        path = Path(str(settings.get("path"))).expanduser()
        source = table.cells(path, np.empty(0), Dialect.checked(**given)).open()
        names = match_columns(source, [encoder.name for encoder in table.encoders], table.header)
        frame = next(stream_frames(source, names, names, table.units))
        count = min(len(frame), _MOST_ROWS, _MOST_FEATURES // table.width)
        frame = frame.where(np.linspace(0, len(frame) - 1, count).astype(int))
        return {
            encoder.name: frame.numbers(name)
            if encoder.type == "numeric"
            else np.array(frame.strings(name).to_arrow().to_pylist(), object)
            for encoder, name in zip(table.encoders, names, strict=True)
        }
    except UserError:
        return None
