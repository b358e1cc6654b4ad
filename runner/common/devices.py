"""Choosing a device and a thread count, and getting batches onto the device."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from runner.common.processes import CORES_VARIABLE
from runner.errors import ConfigError

# Below this many multiply-accumulates a batch, waking a second thread costs more than it saves.
_WORK_FOR_THREADS = 4_000_000
_MOST_THREADS = 16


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
    if index >= count:
        raise ConfigError(
            f"trainer.device asks for {device.type}:{index}, but PyTorch finds {count} such "
            "devices here. Use trainer.device=cpu or auto, or fewer trainer.devices."
        )
    if device.type == "cuda":
        torch.cuda.set_device(index)
    return torch.device(device.type, index)


def usable_cores() -> int:
    """The cores that this process may use, within its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if (share := os.environ.get(CORES_VARIABLE, "")).isdigit():
        cores = min(cores or 1, int(share))
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(cores or 1, math.ceil(int(quota) / int(period))))
    except (OSError, ValueError):
        return cores or 1


def choose_threads(model: nn.Module, rows: int, features: int, processes: int = 1) -> int:
    """A thread count from the model's size alone. Timing it would make the bits depend on luck."""
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdigit() and int(asked) > 0:
        return int(asked)
    work = rows * sum(p.numel() for p in model.parameters() if not nn.parameter.is_lazy(p))
    if any(isinstance(m, nn.modules.conv._ConvNd | nn.RNNBase) for m in model.modules()):
        work *= max(1, features // 16)  # These use each weight at many positions.
    if work < _WORK_FOR_THREADS:
        return 1
    return max(1, min(usable_cores() // processes, _MOST_THREADS))


def map_tensors(batch: Any, change: Callable[[Tensor], Any]) -> Any:
    if isinstance(batch, Tensor):
        return change(batch)
    if isinstance(batch, Mapping):
        return {key: map_tensors(value, change) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        values = [map_tensors(value, change) for value in batch]
        return type(batch)(*values) if hasattr(batch, "_fields") else type(batch)(values)
    return batch


def to_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    if hasattr(batch, "to"):
        return batch.to(device)
    return map_tensors(batch, lambda tensor: tensor.to(device))


def delivered(pieces: Iterator[tuple[Any, int]], device: torch.device) -> Iterator[tuple[Any, int]]:
    """The same (batch, rows) pairs on the device."""
    if device.type == "cpu":
        return pieces
    if device.type == "cuda":
        return _overlapped(pieces, device)
    return ((to_device(batch, device), rows) for batch, rows in pieces)


def _overlapped(
    pieces: Iterator[tuple[Any, int]], device: torch.device
) -> Iterator[tuple[Any, int]]:
    """Copy from pinned memory on a side stream, while the device still works on the last step."""
    copying = torch.cuda.Stream(device)

    def send(tensor: Tensor) -> Tensor:
        if tensor.is_cuda or tensor.layout != torch.strided:
            return tensor.to(device)
        with torch.cuda.stream(copying):
            sent = tensor.pin_memory().to(device, non_blocking=True)
        sent.record_stream(torch.cuda.current_stream(device))
        return sent

    for batch, rows in pieces:
        plain = isinstance(batch, Tensor | Mapping | list | tuple)
        sent = map_tensors(batch, send) if plain else to_device(batch, device)
        torch.cuda.current_stream(device).wait_stream(copying)
        yield sent, rows


def fits_on(device: torch.device, nbytes: int) -> bool:
    """Whether data of this size can live on the device and leave most of it to the model."""
    if device.type == "cuda":
        return nbytes < torch.cuda.mem_get_info(device)[0] // 4
    return nbytes < 2**28
