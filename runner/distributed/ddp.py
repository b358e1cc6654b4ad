"""Several processes that each hold the whole model."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from runner.common.torch_compat import broadcast_all
from runner.distributed.collectives import Channels, Group, TaskWrapper

_SAME_UPDATES = "fit_step must make the same updates, in the same order, in every process."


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

    def broadcast_parameters(self, model: nn.Module) -> None:
        broadcast_all([weight.detach() for weight in model.parameters()])

    def average_gradients(self, params: list[Tensor]) -> None:
        self.checked_barrier(f"gradients of {len(params)}", advice=_SAME_UPDATES)
        # 0 for no gradient, 1 for a dense one and 2 for a sparse one, in any process.
        kinds = torch.tensor([0 if p.grad is None else 1 + p.grad.is_sparse for p in params])
        dist.all_reduce(kinds, dist.ReduceOp.MAX, self.channels.control)
        dense: dict[torch.dtype, list[Tensor]] = defaultdict(list)
        for param, kind in zip(params, kinds.tolist(), strict=True):
            if kind == 2:
                own = torch.zeros_like(param).to_sparse(1) if param.grad is None else param.grad
                param.grad = self.all_reduce_sum(own) / self.size
            elif kind == 1:
                param.grad = torch.zeros_like(param) if param.grad is None else param.grad
                dense[param.dtype].append(param.grad)
        for grads in dense.values():
            flat = self.all_reduce_sum(torch.cat([grad.reshape(-1) for grad in grads])) / self.size
            for grad, mean in zip(grads, flat.split([g.numel() for g in grads]), strict=True):
                grad.copy_(mean.view(grad.shape))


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
