"""This process's place among those that train one model."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")


class Ranks:
    """One process alone. `runner.distributed.collectives` overrides this for several.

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

    def gather_aside(self, value: T) -> list[T]:
        """`gather`, for the thread that writes checkpoints."""
        return [value]

    def largest(self, *values: float) -> tuple[float, ...]:
        """The largest of each value over the processes: how they agree to act."""
        return values

    def add(self, values: Tensor) -> Tensor:
        """The sum over the processes, on the device."""
        return values

    def wait_for_all(self) -> None:
        """Wait, however long, until every process has come here."""

    def main_goes_first(self) -> AbstractContextManager[Any]:
        """The others enter when the first has left, and so find its downloads and caches."""
        return nullcontext()

    def synchronised(self, model: nn.Module, fit: Callable[..., T]) -> Callable[..., T]:
        """`fit`, made to average the gradients over the processes."""
        return fit

    def batch_of_step(self, number: int, batches: int) -> AbstractContextManager[Any]:
        """Around the forward and backward pass of a step's batch, counted from 1."""
        return nullcontext()

    def share_buffers(self, model: nn.Module) -> None:
        """Give every process the first one's buffers, such as batch-norm statistics."""

    def shard(self, model: nn.Module) -> None:
        """Spread the weights over the processes, before the optimizer is built."""

    def with_weights(self, model: nn.Module, work: Callable[[], T]) -> T:
        """Call `work`, inside which a sharded model can be called as a plain one."""
        return work()

    def local(self, tensor: Tensor) -> Tensor:
        """This process's shard of a tensor."""
        return tensor

    def blank(self, shape: list[int], dtype: torch.dtype, dim: int | None) -> Tensor:
        """A tensor to read a checkpoint's shards into. They were cut along `dim`."""
        return torch.empty(shape, dtype=dtype)

    def whole(self, state: dict[str, Any]) -> dict[str, Any]:
        """A state dict with its shards put together."""
        return state

    def load_weights(self, model: nn.Module, weights: dict[str, Any]) -> None:
        """Whole weights, of which a sharded model takes its part."""
        model.load_state_dict(weights, strict=False)  # Extra state that is no tensor stays.
