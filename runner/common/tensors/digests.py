"""Digests of arrays, and of the samples and batches that hold them."""

import hashlib
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from runner.common.tensors.containers import parts_of
from runner.common.tensors.memory_layout import is_strided
from runner.common.tensors.torch_compat import writes_to

MOST_BYTES = 2**28
_ROW = 1021


def short_digest(value: object, objects: bool = False) -> str:
    add_to(digest := hashlib.sha256(), value, objects)
    return digest.hexdigest()[:16]


def checksum_of(array: Tensor | np.ndarray, may_sample: bool = False) -> tuple[object, ...]:
    """Tells whether an array has changed, about as fast as memory can be read.

    With `may_sample`, only some rows of a very large one are read, and its count of writes.
    """
    if isinstance(array, Tensor):
        array = array.to_local() if hasattr(array, "to_local") else array
        if torch.nn.parameter.is_lazy(array):
            return ()
        is_special = type(array).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if is_special or array.is_quantized or not is_strided(array):
            return (_writes_to(array),)
    form: tuple[object, ...] = (tuple(array.shape), str(array.dtype))
    if may_sample and array.nbytes > MOST_BYTES // 4:
        form, array = (*form, _writes_to(array)), array[:: -(-array.nbytes * 16 // MOST_BYTES)]
    if isinstance(array, Tensor):
        flat = array.detach().as_subclass(Tensor).resolve_conj().contiguous().flatten()
        raw = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy(force=True)
    else:
        raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    # A change moves the sum of its row and of its column, even if it only swaps two values.
    end = len(raw) - len(raw) % (8 * _ROW)
    rows = raw[:end].view(np.int64).reshape(-1, _ROW)
    return *form, short_digest([rows.sum(0), rows.sum(1), raw[end:]] if end else raw)


def _writes_to(array: Tensor | np.ndarray) -> int:
    return writes_to(array) if isinstance(array, Tensor) else 0


def add_to(digest: "hashlib._Hash", value: object, objects: bool = False) -> None:
    """Add the arrays and numbers in `value`. With `objects`, also text, images and attributes."""
    if isinstance(value, Tensor):
        if value.is_nested:
            add_to(digest, value.unbind())
            return
        value = value.detach().cpu()
        if value.layout != torch.strided and value.numel() > MOST_BYTES // 8:
            value = value.to_sparse().coalesce().values()
        value = value.dequantize() if value.is_quantized else value.to_dense()
        if value.is_floating_point() and value.element_size() < 4 and value.dtype != torch.half:
            value = value.float()  # NumPy has no such type.
        value = value.numpy(force=True)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        digest.update(f"{value.dtype} {value.shape}".encode())
        rows = value[:: -(-value.nbytes // MOST_BYTES)] if value.ndim and value.size else value
        digest.update(np.ascontiguousarray(rows).reshape(-1).view(np.uint8).data)
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            add_to(digest, item, objects)
    elif isinstance(value, int | float | np.number):  # Text may be a path, which may move.
        digest.update(repr(value).encode())
    elif objects and isinstance(value, str | bytes):
        digest.update(b"" if value[:1] == "/" else repr(value).encode())
    elif objects and hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        add_to(digest, array.tolist() if array.dtype.hasobject else array, objects)
    elif objects:
        is_graph = callable(getattr(type(value), "to_dict", None))
        held = value.to_dict() if is_graph else getattr(value, "__dict__", parts_of(value))  # type: ignore[attr-defined]
        add_to(digest, held)  # No deeper, as objects may refer to one another.
