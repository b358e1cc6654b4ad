"""An exponential moving average of the weights."""

import copy

import torch
from torch import nn

from runner.common.torch_compat import lerp_all
from runner.common.types import StateDict
from runner.errors import ArgumentError


class EMA:
    """Starts from the weights after the first step. Buffers are copied, not averaged.

    Args:
        decay: The share of the average that each step keeps: at least 0, and below 1.
    """

    def __init__(self, decay: float = 0.999) -> None:
        if not 0 <= decay < 1:
            raise ArgumentError(
                f"is a decay, at least 0 and below 1 (say 0.999), not {decay}.", "ema"
            )
        self.decay = decay
        self.module = nn.Module()  # Empty until `start` copies the model.
        self._started = False

    def start(self, model: nn.Module) -> None:
        # deepcopy refuses computed tensors, such as the weight that `weight_norm` leaves behind.
        held = (value for module in model.modules() for value in vars(module).values())
        computed = {id(t): t.detach() for t in held if isinstance(t, torch.Tensor) and t.grad_fn}
        # It also refuses a lazy module's buffers. `start` runs again once they have a shape.
        lazy = filter(nn.parameter.is_lazy, model.buffers())
        computed |= {id(buffer): nn.parameter.UninitializedBuffer() for buffer in lazy}
        self.module = copy.deepcopy(model, computed)
        for weight in self.module.parameters():
            weight.requires_grad = False

    @torch.no_grad()
    def update(self, model: nn.Module) -> None:
        averages, weights = list(self.module.parameters()), list(model.parameters())
        if self._started:
            lerp_all(averages, weights, 1 - self.decay)
        else:
            for average, weight in zip(averages, weights, strict=True):
                average.copy_(weight)
        for copied, buffer in zip(self.module.buffers(), model.buffers(), strict=True):
            copied.copy_(buffer)
        self._started = True

    def state_dict(self) -> StateDict:
        return {"started": self._started, "module": self.module.state_dict()}

    def load_state_dict(self, state: StateDict) -> None:
        self._started = state["started"]
        self.module.load_state_dict(state["module"])
