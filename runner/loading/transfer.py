"""Getting a loader's batches onto the device."""

from collections.abc import Iterator

import torch
from torch import Tensor

from runner.common.tensors.devices import to_device
from runner.loading.base import MicroBatch


def on_device(batches: Iterator[MicroBatch], device: torch.device) -> Iterator[MicroBatch]:
    if device.type == "cpu":
        return batches
    if device.type == "cuda":
        return _overlapped(batches, device)
    return ((to_device(batch, device), rows) for batch, rows in batches)


def _overlapped(batches: Iterator[MicroBatch], device: torch.device) -> Iterator[MicroBatch]:
    """Copy from pinned memory on a side stream, while the device still works on the last step."""
    copying = torch.cuda.Stream(device)

    def send(tensor: Tensor) -> Tensor:
        if tensor.is_cuda or tensor.layout != torch.strided:
            return tensor.to(device)
        with torch.cuda.stream(copying):
            sent = tensor.pin_memory().to(device, non_blocking=True)
        sent.record_stream(torch.cuda.current_stream(device))
        return sent

    for batch, rows in batches:
        sent = to_device(batch, device, send)
        torch.cuda.current_stream(device).wait_stream(copying)
        yield sent, rows


def fits_on(device: torch.device, nbytes: int) -> bool:
    """Whether data of this size can live on the device and leave most of it to the model."""
    if device.type == "cuda":
        return nbytes < torch.cuda.mem_get_info(device)[0] // 4
    return nbytes < 2**28
