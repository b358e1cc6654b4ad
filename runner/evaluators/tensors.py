"""Tensor helpers for evaluators: converting inputs, float64 sums, and copies of state."""

import copy

import numpy as np
import torch
from torch import Tensor

from runner.common.tensors.devices import has_float64
from runner.common.types import StateDict
from runner.errors import DataError


def on_host(tensor: Tensor) -> bool:
    """Whether the tensor's values can be read without waiting for an accelerator."""
    return tensor.is_cpu


def as_tensor(value: object, what: str, like: Tensor | None = None) -> Tensor:
    """A dense tensor without a gradient, on the device of `like` if that is given."""
    if not isinstance(value, Tensor):
        value = _convert(value, what)
    if value.requires_grad:
        value = value.detach()
    if value.layout is not torch.strided:
        value = value.to_dense()
    if like is not None:
        return to_device_of(value, like)
    return value if value.is_cpu or has_float64(value.device) else value.cpu()


def _convert(value: object, what: str) -> Tensor:
    try:
        if hasattr(value, "toarray"):  # a SciPy sparse matrix
            value = value.toarray()
        if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
            return torch.stack(list(value))
        # A copy, since torch takes neither read-only arrays nor negative strides.
        return torch.from_numpy(np.array(value, order="C"))
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(
            f"expected the {what} as a tensor or a rectangular array of numbers, "
            f"but got {type(value).__name__}."
        ) from error


def to_device_of(tensor: Tensor, like: Tensor) -> Tensor:
    if tensor.device == like.device:
        return tensor
    # Only a copy towards an accelerator is safe to use without waiting for it.
    return tensor.to(like.device, non_blocking=not like.is_cpu)


def as_scores(output: object) -> Tensor:
    """The output as at least float32, so that a threshold isn't rounded to half precision."""
    scores = as_tensor(output, "output")
    if scores.ndim == 0:
        raise DataError("expected an output with one row a sample, but got a single number.")
    if scores.dtype is torch.float32 or scores.dtype is torch.float64:
        return scores
    return scores.float() if scores.is_floating_point() else scores.double()


def argmax(scores: Tensor) -> Tensor:
    """The first best index along the last axis."""
    if not on_host(scores):
        return scores.argmax(-1)
    # NumPy's is vectorised, and several times faster than torch's, but only from 32 columns on.
    array = scores.numpy()
    if 16 <= array.shape[-1] < 32:
        padded = np.full((*array.shape[:-1], 32), -np.inf, array.dtype)
        padded[..., : array.shape[-1]] = array
        array = padded
    return torch.from_numpy(array.argmax(-1))


def repeat_for_tokens(weight: Tensor | None, shape: torch.Size) -> Tensor | None:
    """Repeat each row's weight for its tokens; `shape` is (N, ...) without the class axis."""
    if weight is None or len(shape) == 1:
        return weight
    return weight[:, None].expand(-1, shape[1:].numel()).reshape(-1)


def weighted_sum(values: Tensor, weight: Tensor | None) -> Tensor:
    """Σ w·v over the first axis, in float64. A row of weight 0 adds nothing, even if it is NaN."""
    if weight is None:
        return values.sum(0, dtype=torch.float64)
    weight = weight.view(-1, *[1] * (values.ndim - 1))
    if values.is_floating_point():
        values = values.masked_fill(weight == 0, 0)
    return (values * weight).sum(0)


def total_weight(weight: Tensor | None, rows: int) -> Tensor | int:
    return rows if weight is None else weight.sum()


def ratio(top: Tensor | float, bottom: Tensor | float) -> float:
    return float(top) / float(bottom) if bottom else float("nan")


def is_plain(value: object) -> bool:
    """Whether the value survives JSON, and `torch.load` with `weights_only`."""
    if type(value) is list or type(value) is tuple:
        return all(map(is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def host_copy(state: StateDict) -> StateDict:
    """A deep copy, with tensors on the CPU and NumPy values as tensors or Python numbers."""
    return {key: _copied(value) for key, value in state.items()}


def _copied(value: object) -> object:
    if isinstance(value, Tensor):
        with torch.inference_mode(False):  # An inference tensor can't be updated in place.
            return value.detach().to("cpu", copy=True)
    if isinstance(value, np.ndarray):
        return _copied(as_tensor(value, "state"))
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, set):
        return [_copied(item) for item in value]
    if isinstance(value, dict):
        return host_copy(value)
    if type(value) is list or type(value) is tuple:
        return type(value)(map(_copied, value))
    return copy.deepcopy(value)
