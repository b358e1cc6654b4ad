"""How tensors lie in memory, which decides whether a fast path may touch them."""

from collections.abc import Iterable
from itertools import pairwise

import torch
from torch import Tensor


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill one block of memory, in any order, without gaps or repeats."""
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
