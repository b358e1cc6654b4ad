"""This process's place among those that train one model."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from runner.common.types import StateDict
from runner.distributed.environment import LOOPBACK_INTERFACE

T = TypeVar("T")


class Ranks:
    """One process alone. `Replicated` (DDP) and `Sharded` (FSDP) override this for several.

    With several, every process must make the same calls in the same order.
    """

    rank = 0
    size = 1
    local_rank = 0
    """Which of the machine's devices is this process's."""
    local_size = 1
    """How many processes share this one's cores."""
    sharded = False
    """Whether each process holds only a part of the weights."""

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every process's value, by rank."""
        return [value]

    def broadcast(self, value: T, source: int) -> T:
        """The value of the process `source`, with its tensors on the CPU."""
        return value

    def gather_in_background(self, value: T) -> list[T]:
        """`gather`, for the thread that writes checkpoints."""
        return [value]

    def all_reduce_max(self, *values: float) -> tuple[float, ...]:
        """The largest of each value over the processes, which is how they agree to act."""
        return values

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        """The sum over the processes, on the device."""
        return values

    def barrier(self) -> None:
        """Wait, however long, until every process has come here."""

    def main_first(self) -> AbstractContextManager[None]:
        """Run the block in rank 0 first, so that the others find its downloads and caches."""
        return nullcontext()

    def forward(self, model: nn.Module, compute_loss: Callable[[], Tensor]) -> Tensor:
        """Call `compute_loss`, so that its backward pass averages gradients over the processes."""
        return compute_loss()

    def micro_batch(self, model: nn.Module, number: int, of: int) -> AbstractContextManager[None]:
        """Wraps the forward and backward pass of a step's batch `number`, counted from 1."""
        return nullcontext()

    def average_gradients(self, params: list[Tensor]) -> None:
        """Average the gradients of a backward pass that didn't go through `forward`."""

    def broadcast_parameters(self, model: nn.Module) -> None:
        """Give every process the first one's parameters."""

    def broadcast_buffers(self, model: nn.Module) -> None:
        """Give every process the first one's buffers, such as batch-norm statistics."""

    def build(self, build: Callable[[], nn.Module]) -> nn.Module:
        """Call `build`. The weights of a model that is to be sharded take no memory yet."""
        return build()

    def shard(self, models: Sequence[nn.Module], trial: Callable[[], None]) -> None:
        """Spread the weights over the processes, before the optimizer is built.

        `models` are the trained one, and any other that is evaluated. `trial` calls the first on
        a batch, and leaves no trace.
        """

    def with_weights(self, model: nn.Module, work: Callable[[], T], *, casts: bool = False) -> T:
        """Call `work`, inside which a sharded model can be called as a plain one.

        `casts` says that `work` calls the model only under the run's autocast.
        """
        return work()

    def local_shard(self, tensor: Tensor) -> Tensor:
        return tensor

    def full_tensor(self, tensor: Tensor) -> Tensor:
        return tensor

    def shard_like(self, tensor: Tensor, weight: Tensor) -> Tensor:
        """This process's part of a whole tensor, if `weight` is sharded."""
        return tensor

    def empty_shard(self, shape: list[int], dtype: torch.dtype, dim: int | None) -> Tensor:
        """A tensor to read a checkpoint's shards into. They were cut along `dim`."""
        return torch.empty(shape, dtype=dtype)

    def state_dict(self) -> StateDict:
        """What a resume needs for the strategy to sum gradients in the same order."""
        return {}

    def load_state_dict(self, state: StateDict) -> None: ...


def with_group_if_needed(work: Callable[[], T]) -> T:
    """If `work` needs a process group, as a DistributedSampler does, start a group of 1."""
    try:
        return work()
    except Exception as error:
        reasons = f"{error} {error.__cause__} {error.__context__}"
        if "init_process_group" not in reasons or dist.is_initialized():
            raise
    os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK_INTERFACE)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return work()
