"""A table of plain numbers, read as arrays: a row for each sample, with its values flattened."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from runner.data.frames.dialect import Dialect
from runner.data.frames.frame import stream_frames
from runner.data.frames.sources import open_source
from runner.data.frames.sources.base import Source, is_number
from runner.errors import DataError


def read_rows(path: Path, shape: Sequence[int | None]) -> Iterator[np.ndarray]:
    """Blocks of float64, shaped (rows, *shape). Columns count by position, not by name."""
    source = _open(path)
    names, fixed = source.names, math.prod(size or 1 for size in shape)
    if len(names) % fixed if None in shape else len(names) != fixed:
        size = f"a multiple of {fixed:,}" if None in shape else f"{fixed:,}"
        raise DataError(
            f"{path} has {len(names):,} columns, but a sample is {size} numbers. "
            "Give only the inputs, in their order, without an id or a target."
        )
    if list(shape).count(None) > 1:
        raise DataError(f"The shape of a sample can't be told from {path}. Give a .npy file.")
    for frame in stream_frames(source, names, (), {}):
        values = np.stack([frame.numbers(name) for name in names], axis=1)
        if np.isnan(values).any():
            row, column = np.argwhere(np.isnan(values))[0]
            raise frame.error(
                int(row), f"column {column + 1} has no value, and the model needs it."
            )
        yield values.reshape(len(values), *(size or -1 for size in shape))


def _open(path: Path) -> Source:
    source = open_source(path, Dialect(header=0, binding=False), ())
    if not source.headerless:
        return source
    chunk = next(iter(source.read(source.names)))
    first = [str(chunk[name][0].as_py() or "").strip() for name in source.names]
    # pandas names unnamed columns 0, 1, 2 and so on.
    numbered = len(first) > 2 and first == [str(number) for number in range(len(first))]
    has_header = numbered or not any(map(is_number, first))
    return open_source(
        path, Dialect(header=None if has_header else 0, binding=False), (), keep_empty=True
    )
