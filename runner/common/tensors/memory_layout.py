"""How tensors lie in memory, which decides whether a fast path may touch them."""

from collections.abc import Iterable
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_strided(tensor: Tensor) -> bool:
    """Whether the values lie in memory as an array's do: not sparse, nested or meta."""
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one memory block, in any order, without gaps or repeats."""
    return tensor.layout == torch.strided and (
        tensor.is_contiguous() or (_span(tensor) == tensor.numel() and 0 not in tensor.stride())
    )


def _span(tensor: Tensor) -> int:
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def overlap(tensors: Iterable[Tensor]) -> bool:
    """Whether any two share memory. Neighbouring views of one flat buffer don't."""
    blocks = sorted(
        (str(tensor.device), tensor.data_ptr(), _span(tensor) * tensor.element_size())
        for tensor in tensors
        if type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        if tensor.numel()
    )
    return any(a[0] == b[0] and a[1] + a[2] > b[1] for a, b in pairwise(blocks))


def laid_out_like(tensor: Tensor, model: Tensor) -> Tensor:
    """`tensor`, or a copy of it with the strides of `model`, which has its shape."""
    is_plain = type(tensor) is Tensor and tensor.layout == model.layout == torch.strided
    if is_plain and tensor.stride() != model.stride():
        return torch.empty_like(model, dtype=tensor.dtype).copy_(tensor)
    return tensor


def raw_bytes(tensor: Tensor) -> np.ndarray:
    """The memory of a contiguous CPU tensor, valid while the tensor lives.

    No torch operation is used: from the writer's thread, each would stall training to swap the GIL.
    """
    if not (tensor.is_cpu and tensor.is_contiguous()):
        raise ValueError("Only a contiguous tensor on the CPU can be stored.")
    shape = (tensor.nbytes,)
    layout = {"data": (tensor.data_ptr(), True), "shape": shape, "typestr": "|u1", "version": 3}
    view = SimpleNamespace(__array_interface__=layout, owner=tensor)
    return np.asarray(view) if tensor.nbytes else np.empty(0, np.uint8)


def as_integers(tensor: Tensor) -> Tensor:
    """A view of the bits, in which NaN equals itself and -0.0 differs from 0.0."""
    return tensor.detach().view(_INTEGERS[tensor.element_size()])
