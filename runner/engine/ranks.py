"""This process's place among those that train one model."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")


class Ranks:
    """One process alone. `runner.engine.distributed` overrides this for several."""

    rank = 0
    local_rank = 0
    size = 1
    local_size = 1
    sharded = False
    """Whether each process holds only a part of the weights."""

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def shard(self, model: nn.Module) -> None:
        """Spread the weights over the processes, before the optimizer is built."""

    def synchronised(self, model: nn.Module, fit: Callable[..., T]) -> Callable[..., T]:
        """`fit`, made to average the gradients over the processes."""
        return fit

    def accumulating(self) -> AbstractContextManager[Any]:
        """Inside, gradients are not exchanged yet."""
        return nullcontext()

    def loss_scaler(self, device: torch.device) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(device.type)

    def local(self, tensor: Tensor) -> Tensor:
        """This process's shard of a tensor."""
        return tensor

    def share_buffers(self, model: nn.Module) -> None:
        """Give every process the first one's buffers, such as batch-norm statistics."""

    def add(self, values: Tensor) -> Tensor:
        return values

    def largest(self, *values: float) -> tuple[float, ...]:
        """The largest of each value over the processes: how they agree to act."""
        return values

    def gather(self, value: T) -> list[T]:
        return [value]

    def whole(self, state: dict[str, Any]) -> dict[str, Any]:
        """A state dict with its shards put together."""
        return state

    def load_weights(self, model: nn.Module, weights: dict[str, Any]) -> None:
        model.load_state_dict(weights, strict=False)  # Extra state that is no tensor stays.
