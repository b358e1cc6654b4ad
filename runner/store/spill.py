"""Tensors that wait in a nameless file, so that a large model's best weights take no memory."""

from __future__ import annotations

import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from runner.common.tensors.memory_layout import raw_bytes
from runner.common.types import StateDict
from runner.store.odd_values import is_plain_tensor

LARGE = 2**26
"""Bytes of weights from which a second copy in memory is worth avoiding."""
_CHUNK = 2**23


class _File:
    """Goes when the last tensor in it does, also if the process is killed."""

    def __init__(self, folder: Path) -> None:
        self._file, self._lock = tempfile.TemporaryFile(dir=folder), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, _close, self._file.close)

    def add(self, tensor: Tensor) -> Spilled:
        on_host = tensor.detach().cpu().contiguous()
        with self._lock:
            offset = self._file.seek(0, 2)
            self._file.write(raw_bytes(on_host).data)
            self._file.flush()
        return Spilled(self, offset, tensor.nbytes, tensor.dtype, tensor.shape)

    def read(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)


def _close(close: Callable[[], None]) -> None:
    with suppress(OSError):  # On a full disk, it tries again to write what it couldn't.
        close()


@dataclass(frozen=True)
class Spilled:
    file: _File
    offset: int
    nbytes: int
    dtype: torch.dtype
    shape: torch.Size

    def chunks(self) -> Iterator[bytes]:
        for start in range(0, self.nbytes, _CHUNK):
            yield self.file.read(self.offset + start, min(_CHUNK, self.nbytes - start))

    def load(self) -> Tensor:
        tensor = torch.empty(self.nbytes, dtype=torch.uint8, device="cpu")
        for number, chunk in enumerate(self.chunks()):
            tensor.numpy().data[number * _CHUNK : number * _CHUNK + len(chunk)] = chunk
        return tensor.view(self.dtype).view(self.shape)

    def __deepcopy__(self, _: object) -> Tensor:
        return self.load()


def is_large(state: StateDict) -> bool:
    tensors = (
        each for each in state.values() if is_plain_tensor(each) or hasattr(each, "to_local")
    )
    return sum(each.nbytes for each in tensors) >= LARGE


def spill(state: StateDict, folder: Path) -> None:
    """Move a flat state's tensors to a file, in place. With no room for them, they stay."""
    with suppress(OSError):
        file = _File(folder)
        for key, value in state.items():
            if is_plain_tensor(value) and value.numel():
                state[key] = file.add(value)


def spiller(folder: Path) -> Callable[[Tensor], Tensor | Spilled]:
    """For tensors that come one at a time. With no room for one, it stays on the host."""
    files: list[_File] = []

    def add(tensor: Tensor) -> Tensor | Spilled:
        with suppress(OSError):
            files[:] = files or [_File(folder)]
            return files[0].add(tensor) if tensor.numel() else tensor.cpu()
        return tensor.cpu()

    return add


def loaded(state: StateDict) -> StateDict:
    return {key: each.load() if isinstance(each, Spilled) else each for key, each in state.items()}
