"""The IDX files in which MNIST and its relatives come."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from runner.errors import DataError

MAX_BYTES = 2**32
_NAME = re.compile(
    r"(?:.*[-_.])?(?P<split>train|t10k|test)[-_.](?P<part>images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?",
    re.IGNORECASE,
)


def is_idx(path: Path) -> bool:
    return "ubyte" in path.name.lower() and path.is_file()


def find_idx(folder: Path) -> dict[tuple[str, str], Path]:
    """Files by ("train" or "test", "images" or "labels"), in the folder or up to two levels down.

    That covers torchvision's `MNIST/raw`, and archives that unpack each file into its own folder.
    """
    found: dict[tuple[str, str], Path] = {}
    for pattern in ("*", "*/*", "*/*/*"):
        level: dict[tuple[str, str], Path] = {}
        for path in sorted(folder.glob(pattern)):
            match = _NAME.fullmatch(path.name)
            if not match or path.name.startswith(".") or not path.is_file():
                continue
            split = "train" if match["split"].lower() == "train" else "test"
            first = level.setdefault((split, match["part"].lower()), path)
            if _data_set(first) != _data_set(path):
                raise DataError(
                    f"{folder} holds more than one data set: {first.relative_to(folder)} and "
                    f"{path.relative_to(folder)}. Name a folder with only the one you want."
                )
        found = level | found
        if len(found) == 4:
            break
    return found


def _data_set(path: Path) -> tuple[Path, str]:
    """A key for the file's data set, equal for a packed and an unpacked copy."""
    folder = path.parent.parent if _NAME.fullmatch(path.parent.name) else path.parent
    return folder, re.sub(r"[-_.]|\.gz$", "", path.name.lower().removesuffix(".gz"))


def read_idx(path: Path, axes: int) -> np.ndarray:
    """An array of bytes. Whether the file is gzipped is told by its content, not by its name."""
    what = "images" if axes == 3 else "labels"
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            header = file.read(4 + 4 * axes)
            if header[:4] != bytes([0, 0, 8, axes]) or len(header) < 4 + 4 * axes:
                raise DataError(f"{path} is not an IDX file of {what}. Fetch it again.")
            shape = struct.unpack(f">{axes}I", header[4:])
            if not 0 < math.prod(shape) <= MAX_BYTES:
                raise DataError(f"{path} has shape {shape}, but must hold from 1 byte to 4 GiB.")
            array = np.empty(shape, np.uint8)
            size = file.readinto(array.reshape(-1).data) + len(file.read(1))
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path} can't be read: {error}. Fetch it again.") from error
    if size != array.size:
        raise DataError(
            f"{path} is {'shorter' if size < array.size else 'longer'} than the {shape[0]:,} "
            f"{what} that its header announces. Fetch it again."
        )
    return array


def read_pair(images: Path, labels: Path, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Images as (N, 1, H, W) bytes, and their class ids."""
    x, y = read_idx(images, 3), read_idx(labels, 1)
    if len(x) != len(y):
        raise DataError(f"{images} has {len(x):,} images, but {labels} has {len(y):,} labels.")
    if y.max() >= classes:
        raise DataError(
            f"{labels} has the label {y.max()}, but the classes are 0 to {classes - 1}. "
            "For another data set in this format, list its classes in data.classes."
        )
    return x[:, None], y.astype(np.int64)
