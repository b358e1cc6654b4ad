"""Has `from_pretrained` read each tensor only when it is used, while tensors are deferred."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from safetensors import safe_open
from torch import Tensor

from runner.common.tensors import deferred
from runner.common.types import Batch


@contextmanager
def reading_lazily() -> Iterator[None]:
    if not (deferred.is_deferring() and "transformers" in sys.modules):
        yield
        return
    with deferred.ordinary():
        names = vars(importlib.import_module("transformers.modeling_utils"))
    usual, names["safe_open"] = names.get("safe_open"), _File
    try:
        yield
    finally:
        names["safe_open"] = usual


class _File:
    """Stands in for `safe_open`."""

    def __init__(self, path: str, *args: Batch, **options: Batch) -> None:
        self._path, self._file = path, safe_open(path, *args, **options)

    def __enter__(self) -> "_File":
        return self

    def __exit__(self, *error: Batch) -> None:
        self._file.__exit__(*error)

    def __getattr__(self, name: str) -> object:
        return getattr(self._file, name)

    def get_slice(self, name: str) -> "_Slice":
        with deferred.ordinary():
            mapped = self._file.get_tensor(name)
        tensor = deferred.from_reader(partial(_read, self._path, name), mapped)
        return _Slice(self._file.get_slice(name), tensor)


class _Slice:
    def __init__(self, real: object, tensor: Tensor) -> None:
        self._real, self._tensor = real, tensor

    def __getitem__(self, index: Batch) -> Tensor:
        return self._tensor[index]

    def __getattr__(self, name: str) -> object:
        return getattr(self._real, name)


def _read(path: str, name: str) -> Tensor:
    with safe_open(path, "pt", backend="pread") as file:
        return file.get_tensor(name).clone()
