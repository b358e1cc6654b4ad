"""Several processes that each hold the whole model."""

import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from runner.distributed.collectives import Channels, Group, TaskWrapper


class Replicated(Group):
    """DistributedDataParallel.

    Each step starts from the first process's buffers. Evaluating and resuming broadcast those
    too, so neither changes a result.
    """

    def __init__(self, channels: Channels) -> None:
        super().__init__(channels)
        self._wrapper: DistributedDataParallel | None = None
        self._weights: list[nn.Parameter] = []
        self._trainable: list[bool] = []
        _silence_unused_parameters_warning()

    def _wrapped(self, model: nn.Module) -> DistributedDataParallel:
        if self._wrapper is None:
            self._weights = list(model.parameters())
            self._trainable = [weight.requires_grad for weight in self._weights]
            # Looking for unused parameters also stops DDP from regrouping its buckets after the
            # first step, which would give a resumed run another order of sums.
            self._wrapper = DistributedDataParallel(TaskWrapper(model), find_unused_parameters=True)
        return self._wrapper

    def forward(self, model: nn.Module, compute_loss: Callable[[], Tensor]) -> Tensor:
        return self._wrapped(model)(compute_loss)

    def micro_batch(self, model: nn.Module, number: int, of: int) -> AbstractContextManager[None]:
        if number == 1 and self._trainable != [weight.requires_grad for weight in self._weights]:
            self._wrapper = None  # A hook has frozen or thawed a layer.
        return self._wrapped(model).no_sync() if number < of else nullcontext()


def _silence_unused_parameters_warning() -> None:
    """DDP's C++ code advises, once in a process, against `find_unused_parameters`, which we need.

    So it is made to say that here, with stderr closed.
    """
    layer = nn.PReLU(device="cpu")
    sys.stderr.flush()
    errors = os.dup(2)
    try:
        wrapped = DistributedDataParallel(layer, find_unused_parameters=True)
        with Path(os.devnull).open("w") as nowhere, torch.enable_grad():
            os.dup2(nowhere.fileno(), 2)
            wrapped(torch.ones(1, device="cpu"))
    finally:
        os.dup2(errors, 2)
        os.close(errors)
