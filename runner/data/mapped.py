"""Noticing that a memory-mapped file changes, which would change the array during the run."""

import os
import weakref
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
from torch import Tensor

from runner.common.tensors.containers import held_objects
from runner.common.tensors.memory_layout import is_strided
from runner.errors import DataError

_BLOCK_BYTES = 2**17
_watched: dict[range, "MappedFile"] = {}
"""The watched files, by the addresses that each is mapped to."""


class MappedFile:
    """Holds the file open, so one that is deleted or replaced by a rename goes on being used.

    With `read_whole`, a checksum tells a file that was only touched from one that changed.
    """

    def __init__(self, path: Path, read_whole: bool = True) -> None:
        self.path = path.absolute()
        self.descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self._stamp = self._current_stamp()
        self.checksum = self._current_checksum() if read_whole else None

    def check(self) -> None:
        if (stamp := self._current_stamp()) == self._stamp:
            return
        if self.checksum is None:
            has_changed = stamp[:2] != self._stamp[:2]
        else:
            has_changed = self._current_checksum() != self.checksum
        if has_changed:
            raise DataError(
                f"{self.path} was changed while it was in use, so nothing more is read from it. "
                "Put its earlier content back and resume, or start a new run."
            )
        self._stamp = stamp

    def _current_stamp(self) -> tuple[int, int, int]:
        about = os.fstat(self.descriptor)
        return about.st_size, about.st_mtime_ns, about.st_ctime_ns

    def _current_checksum(self) -> int:
        checksum = place = 0
        while block := _read_at(self.descriptor, place):
            checksum, place = zlib.crc32(block, checksum), place + len(block)
        return checksum


def _read_at(descriptor: int, place: int) -> bytes:
    if hasattr(os, "pread"):  # Forked processes share the descriptor's position.
        return os.pread(descriptor, _BLOCK_BYTES, place)
    os.lseek(descriptor, place, os.SEEK_SET)
    return os.read(descriptor, _BLOCK_BYTES)


def watch(array: np.memmap, read_whole: bool = True) -> MappedFile:
    """Register a memory map, so that `files_behind` knows it and its views, tensors too."""
    file = MappedFile(Path(str(array.filename)), read_whole)
    addresses = range(array.ctypes.data, array.ctypes.data + max(1, array.nbytes))
    _watched[addresses] = file
    weakref.finalize(array, _watched.pop, addresses, None).atexit = False
    return file


def files_behind(arrays: Iterable[object]) -> list[MappedFile]:
    """The files that these arrays map. A user's own read-only map is watched from here on."""
    found: dict[MappedFile, None] = {}
    for array in arrays:
        if isinstance(array, np.ndarray):
            address = array.ctypes.data
        elif type(array) is Tensor and array.is_cpu and is_strided(array):
            address = array.data_ptr()
        else:
            continue
        known = [file for addresses, file in list(_watched.items()) if address in addresses]
        found |= dict.fromkeys(known or _watch_users_map(array))
    return list(found)


def files_held_by(owners: Iterable[object]) -> list[MappedFile]:
    """As `files_behind`, for the arrays that are attributes of data sets, a few levels deep."""
    held = held_objects(owners, _parts, depth=6, width=100)
    return files_behind(each for each in held if isinstance(each, np.ndarray))


def _parts(owner: object) -> Iterable[object]:
    if isinstance(owner, dict):
        return owner.values()
    if isinstance(owner, list | tuple):
        return owner
    is_data = hasattr(type(owner), "__getitem__") or hasattr(type(owner), "__iter__")
    return getattr(owner, "__dict__", {}).values() if is_data else ()


def _watch_users_map(array: object) -> list[MappedFile]:
    while isinstance(array, np.ndarray) and isinstance(array.base, np.ndarray):
        array = array.base
    if isinstance(array, np.memmap) and array.filename and array.mode in ("r", "c"):
        with suppress(OSError):
            return [watch(array, read_whole=False)]
    return []
