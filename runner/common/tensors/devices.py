"""Choosing a device and a thread count, and getting batches onto the device."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache

import torch
from torch import Tensor, nn

from runner.common.processes.settings import usable_cores
from runner.common.signatures import signature
from runner.common.tensors.containers import map_parts, moves_itself, parts_of
from runner.common.tensors.memory_layout import is_dense, is_strided
from runner.common.types import Batch
from runner.errors import ConfigError

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_NARROWER = {torch.float64: torch.float32, torch.complex128: torch.complex64}
# Below this many multiply-accumulates a batch, waking a second thread costs more than it saves.
_WORK_FOR_THREADS = 4_000_000
_MOST_THREADS = 16
_REUSE_WEIGHTS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
"""Layers that apply each weight at many positions."""
_tf32_before: dict[tuple[str, bool] | None, tuple[str, bool] | None] = {}
"""The TF32 flags as the latest run set them, and as they were before."""


def choose_device(name: str | torch.device = "auto", local_rank: int = 0) -> torch.device:
    if name == "auto":
        has_mps = torch.backends.mps.is_available()
        name = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ConfigError(
            f"trainer.device can't be '{name}'. Use auto, cpu, cuda, cuda:N or mps."
        ) from None
    if device.type == "cpu":
        return torch.device("cpu")
    module = getattr(torch, device.type, None)
    count = module.device_count() if module is not None and module.is_available() else 0
    index = (device.index or 0) + local_rank
    if device.type == "mps" and local_rank:
        raise ConfigError(
            "A Mac has one GPU, which several processes can't train on together. "
            "Use trainer.devices=1, or trainer.device=cpu."
        )
    if index >= count:
        raise ConfigError(
            f"trainer.device asks for {device.type}:{index}, but PyTorch finds {count} such "
            "devices here. Use trainer.device=cpu or auto, or fewer trainer.devices."
        )
    if device.type == "cuda":
        torch.cuda.set_device(index)
    return torch.device(device.type, index)


def set_tf32(wanted: bool | None) -> None:
    """Switch TF32 for the process. None leaves it as torch or the user had it before any run."""
    cudnn = torch.backends.cudnn
    now: tuple[str, bool] | None = None
    with suppress(RuntimeError):  # torch refuses to read these once `fp32_precision` has been set.
        now = torch.get_float32_matmul_precision(), cudnn.allow_tf32
    users = _tf32_before.get(now, now)
    _tf32_before.clear()
    flags = users if wanted is None else ("high" if wanted else "highest", wanted)
    if flags and flags != now:
        torch.set_float32_matmul_precision(flags[0])
        cudnn.allow_tf32 = flags[1]
    _tf32_before[flags] = users


def choose_threads(model: nn.Module, rows: int, features: int, processes: int = 1) -> int:
    """A thread count from the model's size. Timing would make results differ between runs."""
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdigit() and int(asked) > 0:
        return int(asked)
    work = rows * sum(p.numel() for p in model.parameters() if not nn.parameter.is_lazy(p))
    if any(isinstance(module, _REUSE_WEIGHTS) for module in model.modules()):
        work *= max(1, features // 16)
    if work < _WORK_FOR_THREADS:
        return 1
    return max(1, min(usable_cores() // processes, _MOST_THREADS))


def map_tensors(batch: Batch, change: Callable[[Tensor], object]) -> Batch:
    if isinstance(batch, Tensor):
        return change(batch)
    return map_parts(batch, lambda part: map_tensors(part, change))


def tensors_in(batch: Batch) -> list[Tensor]:
    """The tensors in the order that `map_tensors` visits them."""
    if isinstance(batch, Tensor):
        return [batch]
    return [each for part in (parts_of(batch) or {}).values() for each in tensors_in(part)]


@cache
def has_float64(device: torch.device) -> bool:
    """Whether the device supports float64. Apple's GPUs don't."""
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


@cache
def _has_layout(device: torch.device, layout: torch.layout) -> bool:
    if layout not in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc):
        return True
    try:
        torch.ones(1, 1).to_sparse(layout=layout).to(device)
    except NotImplementedError:
        return False
    return True


def to_device(
    batch: Batch, device: torch.device, send: Callable[[Tensor], Tensor] | None = None
) -> Batch:
    """Move a batch. `send` replaces `Tensor.to`; other objects with a `to` move themselves."""
    if device.type == "cpu":
        return batch
    if isinstance(batch, Tensor):
        if batch.dtype in _NARROWER and not has_float64(device):
            batch = batch.to(_NARROWER[batch.dtype])
        if batch.layout != torch.strided and not _has_layout(device, batch.layout):
            batch = batch.to_dense()
        # On MPS, a copy that doesn't wait may read a source that has been freed.
        return send(batch) if send else batch.to(device, non_blocking=device.type != "mps")
    if moves_itself(batch):
        waits = device.type == "mps" or not _takes_non_blocking(type(batch).to)
        moved = batch.to(device) if waits else batch.to(device, non_blocking=True)
        return batch if moved is None else moved
    return map_parts(batch, lambda part: to_device(part, device, send))


def has_streams(device: torch.device) -> bool:
    """Whether the device copies from pinned memory while it computes, as CUDA does."""
    return device.type != "cpu" and hasattr(torch.get_device_module(device), "Stream")


def pinned(batch: Batch) -> Batch:
    """The batch in pinned memory. That only gains speed, so what can't be pinned stays as it is."""
    if isinstance(batch, Tensor):
        if not (batch.is_cpu and is_strided(batch)):
            return batch
        # Pinning keeps the strides, so it refuses an expanded tensor, and pads a slice.
        batch = batch if is_dense(batch) else batch.clone()
    if hasattr(type(batch), "pin_memory"):
        with suppress(RuntimeError):
            return batch.pin_memory()
    return map_parts(batch, pinned)


@cache
def _takes_non_blocking(to: Callable[..., object]) -> bool:
    with suppress(ValueError):  # A method written in C has no signature.
        return to is nn.utils.rnn.PackedSequence.to or "non_blocking" in signature(to).parameters
    return False


def autocast(precision: str, device: torch.device) -> AbstractContextManager[object]:
    dtype = PRECISIONS[precision]
    return nullcontext() if dtype is None else torch.autocast(device.type, dtype)
