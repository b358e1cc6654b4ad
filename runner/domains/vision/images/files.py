"""A list of image files as one cached array, held on disk when it is large."""

import hashlib
import math
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Literal

import numpy as np
import PIL

from runner.common.files.atomic import cache_folder
from runner.data.cache import Prepared, cached
from runner.data.progress import progress_bar
from runner.domains.vision.images.normalise import pixel_sums
from runner.domains.vision.images.pixels import ImageFormat, read_headers
from runner.errors import DataError

VERSION = 2
IN_MEMORY_BYTES = 512 * 2**20
_BLOCK = 256
_Failures = dict[Literal["failures"], list[tuple[int, str]]]
"""The row and the reason of each file that can't be read."""


class ImageFiles:
    """Files known by their content, so a moved or copied collection is not decoded again."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = paths
        self.digests = []
        with progress_bar("Reading images", len(paths)) as advance:
            for path in paths:
                self.digests.append(_digest(path))
                advance(1)
        self.digest = hashlib.sha256(b"".join(self.digests)).hexdigest()
        self._key = {"version": VERSION, "pillow": PIL.__version__, "content": self.digest}

    def headers(self) -> tuple[np.ndarray, dict[int, str]]:
        def prepare() -> Prepared[_Failures]:
            headers, failures = read_headers(self.paths)
            return {"headers": headers}, {"failures": list(failures.items())}

        arrays, values = cached("image-headers", self._key, prepare)
        return arrays["headers"], dict(values["failures"])

    def decode(self, form: ImageFormat) -> tuple[np.ndarray, np.ndarray, dict[int, str]]:
        """The images, their `pixel_sums`, and the reason for each that failed."""

        def prepare() -> Prepared[_Failures]:
            images, failures = _allocate(len(self.paths), form), []
            with progress_bar("Decoding images", len(self.paths)) as advance:
                for start in range(0, len(self.paths), _BLOCK):
                    paths = self.paths[start : start + _BLOCK]
                    failed = form.read_into(images[start : start + _BLOCK], paths)
                    failures += [(start + row, reason) for row, reason in failed.items()]
                    advance(len(paths))
            return {"images": images, "sums": pixel_sums(images)}, {"failures": failures}

        arrays, values = cached("images", self._key | asdict(form), prepare)
        return arrays["images"], arrays["sums"], dict(values["failures"])


def _digest(path: Path) -> bytes:
    digest = hashlib.sha256()
    try:
        with path.open("rb", buffering=0) as file:
            while block := file.read(2**16):
                digest.update(block)
    except OSError as error:  # Reported with the other unreadable images, once it is opened.
        return hashlib.sha256(f"unreadable: {error.errno}".encode()).digest()
    return digest.digest()


def _allocate(count: int, form: ImageFormat) -> np.ndarray:
    shape = (count, *form.shape)
    size = math.prod(shape) * form.dtype.itemsize
    if size <= IN_MEMORY_BYTES:
        return np.zeros(shape, form.dtype)
    folder = cache_folder()
    try:
        # Twice: this scratch file is copied into the cache before it is deleted.
        if (free := shutil.disk_usage(folder).free) >= 2 * size:
            with tempfile.TemporaryFile(dir=folder) as file:
                return np.memmap(file, form.dtype, "w+", shape=shape)
        problem = f"has {free / 1e9:,.1f} GB free"
    except OSError as error:
        problem = f"can't be used ({error.strerror})"
    raise DataError(
        f"Preparing {count:,} images at {form.height}x{form.width} needs {2 * size / 1e9:,.1f} GB "
        f"of disk, but {folder} {problem}. Lower data.size, or set RUNNER_CACHE to another folder."
    )
