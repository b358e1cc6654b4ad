"""Several processes that each hold the whole model."""

import io
import os
import re
import socket
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from runner.distributed.ranks import Ranks
from runner.errors import ConfigError

T = TypeVar("T")
_MOST_VALUES = 6
_BUCKET_BYTES = 2**25
_BROKEN_LINK = re.compile(r"gloo[/\\]transport|Connection (closed|reset) by peer")


class OutOfStepError(ConfigError):
    """The processes made different calls, and would have waited for one another for ever."""


def is_broken_link(error: BaseException) -> bool:
    """Whether this only says that another process is gone."""
    return isinstance(error, dist.DistError) or (
        type(error) is RuntimeError and bool(_BROKEN_LINK.search(str(error)))
    )


def start_group(store: dist.Store, rank: int, size: int) -> None:
    # NCCL connects only once a tensor on a GPU is sent, so a run on CPUs pays nothing for it.
    has_nccl = dist.is_nccl_available() and torch.cuda.is_available()
    backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)


class Group(Ranks):
    """Decisions and Python values go over gloo groups of their own, so they read no device."""

    def __init__(self, local_rank: int) -> None:
        self.rank, self.size, self.local_rank = dist.get_rank(), dist.get_world_size(), local_rank
        self._groups: list[Any] = []
        self._control = self._new_group()
        self._patient = self._new_group(timedelta(days=1))
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        places = self.gather((socket.gethostname(), cores))
        self.local_size = places.count(places[self.rank])

    def _new_group(self, timeout: timedelta = timedelta(minutes=30)) -> Any:
        self._groups.append(dist.new_group(backend="gloo", timeout=timeout))
        return self._groups[-1]

    def close(self) -> None:
        while self._groups:
            dist.destroy_process_group(self._groups.pop())

    @property
    def store(self) -> dist.Store:
        """It stays within reach when a process has broken the group by leaving."""
        return self._control.get_group_store()

    def meet(self, purpose: str, *values: float, advice: str = "") -> tuple[float, ...]:
        """The largest values. Messages have one size, so a mismatch is an error, not a hang."""
        mark = zlib.crc32(purpose.encode())
        padding = [0] * (_MOST_VALUES - len(values))
        message = torch.tensor([mark, -mark, *values, *padding], dtype=torch.float64, device="cpu")
        dist.all_reduce(message, dist.ReduceOp.MAX, self._control)
        highest, lowest, *largest = message.tolist()
        if highest != -lowest:
            raise OutOfStepError(
                "The processes are out of step. "
                + (
                    advice
                    or "A hook that calls trainer.evaluate, trainer.state_dict or trainer.ranks "
                    "must do so in every process, and the data must be the same in each."
                )
            )
        return tuple(largest[: len(values)])

    def largest(self, *values: float) -> tuple[float, ...]:
        return self.meet(f"largest of {len(values)}", *values)

    def gather(self, value: T) -> list[T]:
        self.meet("gather")
        return self._gather(value, self._control)

    def _gather(self, value: T, group: Any) -> list[T]:
        # Through torch.save, as a plain pickle would put each tensor on its sender's GPU.
        torch.save(value, packed := io.BytesIO())
        parts: list[Any] = [None] * self.size
        dist.all_gather_object(parts, packed.getvalue(), group)
        return [torch.load(io.BytesIO(part), "cpu", weights_only=False) for part in parts]

    def add(self, values: Tensor) -> Tensor:
        dist.all_reduce(values)
        return values

    def wait_for_all(self) -> None:
        dist.all_reduce(torch.zeros(1, device="cpu"), group=self._patient)

    @contextmanager
    def main_goes_first(self) -> Iterator[None]:
        if not self.is_main:
            self.wait_for_all()
        yield
        if self.is_main:
            self.wait_for_all()
        self.wait_for_all()

    def share_buffers(self, model: nn.Module) -> None:
        self.meet("buffers")
        self._broadcast_buffers(model)

    def _broadcast_buffers(self, model: nn.Module) -> None:
        if buffers := list(model.buffers()):
            everyone: Any = dist.group.WORLD
            dist._broadcast_coalesced(everyone, buffers, _BUCKET_BYTES, 0)


class Around(nn.Module):
    """A task may use any method or weight of the model, so torch wraps the task's whole call."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


def fit_through(wrapper: nn.Module, fit: Callable[..., Any], *arguments: Any) -> Any:
    """The wrapper sees only the loss, which is all that the backward pass starts from."""
    results = []

    def loss() -> Tensor:
        results.append(fit(*arguments))
        return results[0].loss

    results[0].loss = wrapper(loss)
    return results[0]


class Replicated(Group):
    """DistributedDataParallel.

    Each step starts from the first process's buffers, so neither evaluating nor resuming, which
    also hand those round, changes a result.
    """

    def __init__(self, group: Group) -> None:
        vars(self).update(vars(group))
        _spend_warning()

    def synchronised(self, model: nn.Module, fit: Callable[..., T]) -> Callable[..., T]:
        self._model, self._weights = model, list(model.parameters())
        self._trainable: list[bool] = []
        return lambda *arguments: fit_through(self._wrapper, fit, *arguments)

    def batch_of_step(self, number: int, batches: int) -> AbstractContextManager[Any]:
        trainable = [weight.requires_grad for weight in self._weights]
        if number == 1 and trainable != self._trainable:  # A hook may thaw a layer at any time.
            self._trainable = trainable
            # Looking for unused parameters also stops DDP from regrouping its buckets after the
            # first step, which would give a resumed run another order of sums.
            self._wrapper = DistributedDataParallel(
                Around(self._model), find_unused_parameters=True
            )
        return self._wrapper.no_sync() if number < batches else nullcontext()


def _spend_warning() -> None:
    """Once in a process, DDP's C++ code advises dropping a flag that users can't, and must not."""
    layer = nn.PReLU(device="cpu")
    sys.stderr.flush()
    errors = os.dup(2)
    try:
        wrapped = DistributedDataParallel(layer, find_unused_parameters=True)
        with open(os.devnull, "w") as nowhere, torch.enable_grad():  # noqa: PTH123
            os.dup2(nowhere.fileno(), 2)
            wrapped(torch.ones(1, device="cpu"))
    finally:
        os.dup2(errors, 2)
        os.close(errors)
