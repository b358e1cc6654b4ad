"""The arrays in a .npz file, a .npy file or a folder of them, by split and role; or in a table."""

import math
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from runner.data.mapped import watch
from runner.errors import DataError

BLOCK_BYTES = 16 * 2**20
_ROLE = r"(?P<x>x)|(?P<y>y)|(?P<weights>w|(?:sample_)?weights?)"
_SPLIT = r"(?P<train>train)|(?P<val>val(?:id(?:ation)?)?)|(?P<test>test)"
_NAMES = (
    re.compile(rf"(?:{_ROLE})(?:[-_ ]?(?:{_SPLIT}))?", re.IGNORECASE),
    re.compile(rf"(?:{_SPLIT})[-_ ]?(?:{_ROLE})", re.IGNORECASE),
)
_HOW_TO_SAVE = "Save them with np.savez('data.npz', x=inputs, y=targets), or as x.npy and y.npy."


@dataclass
class Array:
    """An array, and where it came from, for messages."""

    values: np.ndarray
    where: str
    dtype: DTypeLike = np.float32
    """The type that batches are converted to."""

    def checked(self, dtype: DTypeLike) -> "Array":
        """The same values, known to be finite numbers that survive the change of type."""
        source, target = self.values.dtype, np.dtype(dtype)
        if source.kind not in "biuf":
            raise DataError(
                f"{self.where} holds {source} values, not real numbers. "
                "For text, dates and named columns, use data=table."
            )
        if source.kind == "f" or (not np.can_cast(source, target, "safe") and target.kind != "f"):
            for start, block in blocks(self.values):
                with np.errstate(over="ignore", invalid="ignore"):
                    cast = block.astype(target, copy=False)
                    good = np.isfinite(cast) if target.kind == "f" else cast == block
                if not good.all():
                    row, value = first(~good, block, start)
                    problem = f"does not fit {target}" if np.isfinite(value) else "is not finite"
                    raise DataError(
                        f"{self.where} has the value {value} in row {row} (counting from 0), "
                        f"which {problem}. Replace such values, or drop their rows."
                    )
        return Array(self.values, self.where, target)


class ArrayFiles:
    """The named arrays at a path. Each is read on demand, and a .npy file is memory-mapped."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.files: dict[str, Path] = {}
        if path.is_dir():
            found = (f for f in sorted(path.iterdir()) if f.suffix.lower() == ".npy")
            self.files = {file.stem: file for file in found if not file.name.startswith(".")}
        elif not path.exists():
            raise DataError(f"{path} does not exist.")
        with _reading(str(path)):
            if path.is_file():
                with path.open("rb") as file:
                    start = file.read(6)
                if start == b"\x93NUMPY":
                    self.files = {path.stem: path}
                elif not start.startswith(b"PK"):
                    raise DataError(
                        f"{path} is not a .npz or .npy file. For a CSV, use data=table."
                    )
            if path.is_dir() or self.files:
                self.names = list(self.files)
            else:
                with zipfile.ZipFile(path) as archive:
                    self.names = [n[:-4] for n in archive.namelist() if n.endswith(".npy")]
        self.roles: dict[str, dict[str, str]] = {}
        """split -> role -> the name in the file."""
        self.unknown: list[str] = []
        for name in self.names:
            self._assign_role(name)

    def _assign_role(self, name: str) -> None:
        match = _NAMES[0].fullmatch(name) or _NAMES[1].fullmatch(name)
        if not match:
            self.unknown.append(name)
            return
        role = next(role for role in ("x", "y", "weights") if match[role])
        split = next((split for split in ("val", "test") if match[split]), "train")
        other = self.roles.setdefault(split, {}).setdefault(role, name)
        if other != name:
            raise DataError(f"{self.path} has both '{other}' and '{name}'. Keep only one of them.")

    def read(self, name: str) -> Array:
        where = str(self.files[name]) if self.files else f"'{name}' in {self.path}"
        with _reading(where):
            if self.files:
                values = np.load(self.files[name], mmap_mode="r", allow_pickle=False)
                watch(values)
            else:
                with np.load(self.path, allow_pickle=False) as archive:
                    values = archive[name]
        if not values.ndim or not values.size:
            raise DataError(f"{where} has shape {values.shape}, so it holds no samples.")
        return Array(values, where)

    def split(self, split: str) -> dict[str, Array]:
        """`x`, `y` and perhaps `weights`, with the same number of rows."""
        roles, suffix = self.roles.get(split, {}), "" if split == "train" else f"_{split}"
        if missing := [f"'{role}{suffix}'" for role in ("x", "y") if role not in roles]:
            raise DataError(
                f"{self.path} lacks {' and '.join(missing)}; {self._listing()}. {_HOW_TO_SAVE}"
            )
        part = {role: self.read(name) for role, name in sorted(roles.items())}
        x = part["x"]
        for array in part.values():
            if len(array.values) != len(x.values):
                raise DataError(
                    f"{x.where} has shape {x.values.shape}, but {array.where} has shape "
                    f"{array.values.shape}. The first axis of each must count the samples."
                )
        return part

    def only_split(self) -> dict[str, Array]:
        """The data to score: `x` and `y`, or else the one split that the file has."""
        roles = self.roles.get("train", {})
        if len(self.roles) > 1 and roles.get("x", "").lower() != "x":
            raise DataError(
                f"{self.path} holds several splits; {self._listing()}. Save one of them as x and y."
            )
        return self.split("train" if roles else next(iter(self.roles), "train"))

    def inputs(self) -> Array:
        """The samples to predict: `x`, the only inputs, or the only array."""
        names = [roles["x"] for roles in self.roles.values() if "x" in roles] or self.names
        names = [name for name in names if name.lower() == "x"] or names
        if len(names) != 1:
            raise DataError(f"{self.path} has no array named 'x' to predict; {self._listing()}.")
        return self.read(names[0])

    def _listing(self) -> str:
        names = ", ".join(self.names[:10]) + (", ..." if len(self.names) > 10 else "")
        return f"it has {names or 'no arrays'}"


def read_rows(path: Path, shape: Sequence[int | None]) -> Iterator[np.ndarray]:
    """A table of numbers as blocks of float64, shaped (rows, *shape). Column names don't count."""
    from runner.data.frames.dialect import Dialect  # These import pyarrow.
    from runner.data.frames.frame import stream_frames
    from runner.data.frames.sources import open_source
    from runner.data.frames.sources.base import is_number

    source = open_source(path, Dialect(header=0, binding=False), ())
    if source.headerless:
        chunk = next(iter(source.read(source.names)))
        cells = [str(chunk[name][0].as_py() or "").strip() for name in source.names]
        # pandas names unnamed columns 0, 1, 2 and so on.
        numbered = len(cells) > 2 and cells == [str(number) for number in range(len(cells))]
        header = None if numbered or not any(map(is_number, cells)) else 0
        source = open_source(path, Dialect(header=header, binding=False), (), keep_empty=True)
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
            problem = f"column {column + 1} has no value, and the model needs it."
            raise frame.error(int(row), problem)
        yield values.reshape(len(values), *(size or -1 for size in shape))


def blocks(array: np.ndarray, itemsize: int = 0) -> Iterator[tuple[int, np.ndarray]]:
    """The rows, a few megabytes at a time, each block with the number of its first row.

    `itemsize` is the size of a wider type, if the caller converts the rows to one.
    """
    row = math.prod(array.shape[1:])
    step = max(1, BLOCK_BYTES // max(1, row * (itemsize or array.itemsize)))
    # Pages read through the map would count as the process's memory until it ends.
    from_file = isinstance(array, np.memmap) and not isinstance(array.base, np.ndarray)
    for start in range(0, len(array), step):
        block = array[start : start + step]
        if isinstance(array, np.memmap) and from_file and array.flags.c_contiguous:
            offset = array.offset + start * row * array.itemsize
            values = np.fromfile(str(array.filename), array.dtype, block.size, offset=offset)
            block = values.reshape(block.shape)
        yield start, block


def first(mask: np.ndarray, block: np.ndarray, start: int = 0) -> tuple[int, np.generic]:
    """The row and the value of the first place that the mask marks."""
    place = np.unravel_index(mask.argmax(), mask.shape)
    return start + int(place[0]), block[place]


@contextmanager
def _reading(where: str) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except MemoryError as error:
        raise DataError(
            f"{where} does not fit in memory. Save each array as a .npy file in one folder: "
            "those are memory-mapped."
        ) from error
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "Python objects" in str(error) or "Object arrays" in str(error):
            raise DataError(
                f"{where} holds Python objects, which are not loaded because they can run code. "
                "Save numbers with .astype('float32') and labels with .astype(str); "
                "rows of unequal length must be padded."
            ) from error
        reason = getattr(error, "strerror", None) or "it is damaged or was cut short"
        raise DataError(f"{where} can't be read: {reason}.") from error
