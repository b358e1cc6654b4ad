"""The calls that all of a run's processes make together."""

import io
import os
import re
import socket
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from runner.common.torch_compat import broadcast_all
from runner.distributed.ranks import Ranks
from runner.errors import ConfigError

T = TypeVar("T")
_MOST_VALUES = 6
_BROKEN_LINK = re.compile(r"gloo[/\\]transport|Connection (closed|reset) by peer")
_SAME_CALLS = (
    "A hook that calls trainer.evaluate, trainer.state_dict or trainer.ranks must do so in every "
    "process, and the data must be the same in each."
)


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


class Channels:
    """Process groups on the CPU, so that decisions and Python values never wait for a device.

    Args:
        local_rank: Which of the machine's devices is this process's.
    """

    def __init__(self, local_rank: int) -> None:
        self.local_rank = local_rank
        self._groups: list[dist.ProcessGroup] = []
        self.control = self.open()
        self.patient = self.open(timedelta(days=1))
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        places = all_gather((socket.gethostname(), cores), self.control)
        self.local_size = places.count(places[dist.get_rank()])

    def open(self, timeout: timedelta = timedelta(minutes=30)) -> dist.ProcessGroup:
        self._groups.append(dist.new_group(backend="gloo", timeout=timeout))
        return self._groups[-1]

    def close(self) -> None:
        while self._groups:
            dist.destroy_process_group(self._groups.pop())

    @property
    def store(self) -> dist.Store:
        """It can still be reached when a process has broken the groups by leaving."""
        return self.control.get_group_store()


def all_gather(value: T, group: dist.ProcessGroup) -> list[T]:
    parts = [b""] * group.size()
    dist.all_gather_object(parts, _packed(value), group)
    return [cast(T, _unpacked(part)) for part in parts]


def _packed(value: object) -> bytes:
    # Through torch.save, as a plain pickle would put each tensor on its sender's GPU.
    torch.save(value, packed := io.BytesIO())
    return packed.getvalue()


def _unpacked(packed: bytes) -> object:
    return torch.load(io.BytesIO(packed), "cpu", weights_only=False)


class Group(Ranks):
    """Several processes, before it is known how they will share the model."""

    def __init__(self, channels: Channels) -> None:
        self.channels = channels
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.local_rank, self.local_size = channels.local_rank, channels.local_size

    def checked_barrier(
        self, purpose: str, *values: float, advice: str = _SAME_CALLS
    ) -> tuple[float, ...]:
        """Raises unless all have come for the same `purpose`. Returns the largest of each value.

        Every such message has one size, so a mismatch is an error instead of a hang.
        """
        mark = zlib.crc32(purpose.encode())
        padding = [0] * (_MOST_VALUES - len(values))
        message = torch.tensor([mark, -mark, *values, *padding], dtype=torch.float64, device="cpu")
        dist.all_reduce(message, dist.ReduceOp.MAX, self.channels.control)
        highest, lowest, *largest = message.tolist()
        if highest != -lowest:
            raise OutOfStepError(f"The processes are out of step. {advice}")
        return tuple(largest[: len(values)])

    def all_reduce_max(self, *values: float) -> tuple[float, ...]:
        return self.checked_barrier(f"max of {len(values)}", *values)

    def gather(self, value: T) -> list[T]:
        self.checked_barrier("gather")
        return all_gather(value, self.channels.control)

    def broadcast(self, value: T, source: int) -> T:
        self.checked_barrier("broadcast")
        sent = [_packed(value) if self.rank == source else b""]
        dist.broadcast_object_list(sent, source, self.channels.control)
        return cast(T, _unpacked(sent[0]))

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        dist.all_reduce(values)
        return values

    def barrier(self) -> None:
        dist.all_reduce(torch.zeros(1, device="cpu"), group=self.channels.patient)

    @contextmanager
    def main_first(self) -> Iterator[None]:
        if not self.is_main:
            self.barrier()
        yield
        if self.is_main:
            self.barrier()
        self.barrier()

    def broadcast_buffers(self, model: nn.Module) -> None:
        self.checked_barrier("buffers")
        broadcast_all(list(model.buffers()))


class TaskWrapper(nn.Module):
    """What DDP or FSDP wraps: a task's whole call, as it may use any part of the model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], T]) -> T:
        return work()
