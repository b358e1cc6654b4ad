"""Several processes that each hold the whole model."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from runner.common.tensors.torch_compat import broadcast_all
from runner.common.types import StateDict
from runner.distributed.collectives import Channels, Group, TaskWrapper

_SAME_UPDATES = "fit_step must make the same updates, in the same order, in every process."


class _Wrapper:
    """DistributedDataParallel, with buckets that are the same in a resumed run.

    If it doesn't search for unused parameters, DDP regroups its buckets after the first backward
    pass, by the order in which the gradients came, and that changes the order of its sums. So
    the first pass is a dummy one. DDP also waits for a gradient of every weight, so `finish`
    gives it zeros for those that a step left out.

    With `searches`, DDP walks each step's graph for the weights that it doesn't use.
    """

    def __init__(self, model: nn.Module, searches: bool) -> None:
        self.searches, root = searches, TaskWrapper(model)
        self._weights = list(model.parameters())
        self._were_trainable = [weight.requires_grad for weight in self._weights]
        self._trained = [weight for weight in self._weights if weight.requires_grad]
        self._reached: dict[int, None] = {}
        self._hooks = []
        if not searches:
            self._all_used = self._trained[0].new_ones(len(self._trained))
            root.used = self._used = nn.Parameter(self._all_used.clone())
            """A dummy weight, whose gradient tells the others which weights this process used."""
            for number, weight in enumerate(self._trained):
                note = partial(_note_gradient, self._reached, number)
                self._hooks.append(weight.register_hook(note))
        self.ddp = DistributedDataParallel(root, find_unused_parameters=searches)
        if not searches:
            self._fix_bucket_order()

    def _fix_bucket_order(self) -> None:
        self.ddp(lambda: None)
        weights = [*reversed(self._trained), self._used]
        before = [weight.grad for weight in weights]
        for weight in weights:
            weight.grad = None
            weight.backward(torch.zeros_like(weight))
        for weight, grad in zip(weights, before, strict=True):
            weight.grad = grad

    def __call__(self, compute_loss: Callable[[], Tensor]) -> Tensor:
        loss: Tensor = self.ddp(compute_loss)
        self._reached.clear()
        return loss

    def finish(self) -> bool:
        """Call after a step's last backward pass. Returns whether a weight got no gradient."""
        self._used.grad = None
        if len(self._reached) == len(self._trained):
            self._used.backward(self._all_used)
            return False
        missed = [weight for n, weight in enumerate(self._trained) if n not in self._reached]
        used = self._all_used.new_tensor([weight.grad is not None for weight in self._trained])
        torch.autograd.backward([*missed, self._used], [*map(torch.zeros_like, missed), used])
        # A weight that no process used has no gradient, not one of 0: it must not decay.
        shares = cast(Tensor, self._used.grad).tolist()
        for weight, share in zip(self._trained, shares, strict=True):
            if not share:
                weight.grad = None
        return True

    def is_outdated(self, must_search: bool) -> bool:
        """Whether DDP must now look for unused weights, or a layer was frozen or unfrozen."""
        trainable = [weight.requires_grad for weight in self._weights]
        return trainable != self._were_trainable or (must_search and not self.searches)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


def _note_gradient(reached: dict[int, None], number: int, _gradient: Tensor) -> None:
    reached[number] = None


class Replicated(Group):
    """DistributedDataParallel.

    Each step starts from the first process's buffers. Evaluating and resuming broadcast those
    too, so neither changes a result.
    """

    def __init__(self, channels: Channels) -> None:
        super().__init__(channels)
        self._wrapper: _Wrapper | None = None
        self._searches: bool | None = None
        """Whether the first step left a weight unused, so that DDP must look for such weights."""

    def _wrapped(self, model: nn.Module) -> _Wrapper:
        if self._wrapper is None:
            if searches := bool(self._searches) or any(map(_needs_search, model.modules())):
                _silence_unused_parameters_warning()
            self._wrapper = _Wrapper(model, searches)
            if any(map(_is_sparse, model.modules())):
                self._wrapper.ddp.register_comm_hook(self, _average_bucket)
        return self._wrapper

    def forward(self, model: nn.Module, compute_loss: Callable[[], Tensor]) -> Tensor:
        return self._wrapped(model)(compute_loss)

    @contextmanager
    def micro_batch(self, model: nn.Module, number: int, of: int) -> Iterator[None]:
        if number == 1 and self._wrapper and self._wrapper.is_outdated(bool(self._searches)):
            self._wrapper.close()
            self._wrapper = None
        wrapper = self._wrapped(model)
        with wrapper.ddp.no_sync() if number < of else nullcontext():
            yield
        if number == of and not wrapper.searches:
            left_out = wrapper.finish()
            if self._searches is None:
                self._searches = bool(self.all_reduce_max(left_out)[0])

    def state_dict(self) -> StateDict:
        return {"searches": self._searches}

    def load_state_dict(self, state: StateDict) -> None:
        self._searches = state.get("searches")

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


def _average_bucket(ranks: Group, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """DDP's own averaging, except that a sparse gradient doesn't go through NCCL."""
    if not (grads := bucket.buffer()).is_sparse:
        summing = dist.all_reduce(grads.mul_(1 / ranks.size), async_op=True).get_future()
        return cast("torch.futures.Future[Tensor]", summing.then(lambda done: done.value()[0]))
    mean = torch.futures.Future[Tensor]()
    mean.set_result(ranks.all_reduce_sum(grads / ranks.size))
    return mean


def _is_sparse(module: nn.Module) -> bool:
    return getattr(module, "sparse", False) is True


def _needs_search(module: nn.Module) -> bool:
    """Whether `finish` won't do: it has no sparse zeros, and would upset SyncBatchNorm."""
    return _is_sparse(module) or isinstance(module, nn.SyncBatchNorm)


def _silence_unused_parameters_warning() -> None:
    """Trigger DDP's once-only C++ warning about a needless search, with stderr closed."""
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
