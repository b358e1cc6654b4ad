"""Digests of arrays, and of the samples and batches that hold them."""

import hashlib
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from runner.common.tensors.containers import parts_of

MOST_BYTES = 2**28


def short_digest(value: object, objects: bool = False) -> str:
    add_to(digest := hashlib.sha256(), value, objects)
    return digest.hexdigest()[:16]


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
