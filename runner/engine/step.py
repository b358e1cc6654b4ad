"""One optimizer update from one group of batches."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from runner.distributed.ranks import Ranks
from runner.engine.meter import Meter, Number
from runner.engine.optimizers import load_optimizer_state
from runner.errors import ConfigError
from runner.loading.base import MicroBatch
from runner.tasks import BatchResult

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def autocast(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    dtype = PRECISIONS[precision]
    return nullcontext() if dtype is None else torch.autocast(device.type, dtype)


class Updater:
    """Holds the optimizer, its schedule and the loss scaler."""

    def __init__(
        self,
        optimizer: Optimizer,
        scheduler: Any,
        scheduler_unit: str,
        clip_norm: float | None,
        precision: str,
        device: torch.device,
        ranks: Ranks,
    ) -> None:
        if precision not in PRECISIONS:
            raise ConfigError(f"precision must be fp32, bf16 or fp16, not '{precision}'.")
        if scheduler_unit not in ("step", "epoch"):
            raise ConfigError(f"A scheduler's unit must be step or epoch, not '{scheduler_unit}'.")
        if isinstance(optimizer, torch.optim.LBFGS):
            raise ConfigError("LBFGS evaluates the loss many times a step, which isn't supported.")
        self.optimizer = optimizer
        self.scheduler = scheduler
        plateau = isinstance(scheduler, ReduceLROnPlateau)
        self.scheduler_unit = scheduler and ("evaluation" if plateau else scheduler_unit)
        self.clip_norm = clip_norm
        self.ranks = ranks
        self.scaler = torch.amp.GradScaler(device.type) if precision == "fp16" else None
        self.lr = float(optimizer.param_groups[0]["lr"])
        """The learning rate that the latest step used."""
        self.lap: Callable[[str], None] | None = None
        """Told when each phase of the step ends, while profiling."""
        # The scaler skips the steps that overflow. The schedule goes on, and shouldn't warn of it.
        optimizer._opt_called = True  # type: ignore[attr-defined]

    def step(
        self, fit: Callable[[Any, int], BatchResult], group: list[MicroBatch], meter: Meter
    ) -> None:
        # Not `optimizer.zero_grad()`, which costs ten times as much.
        params = [param for each in self.optimizer.param_groups for param in each["params"]]
        for param in params:
            param.grad = None
        if len(group) == 1 and self.ranks.size == 1:
            result = fit(*group[0])
            self._backward(result.loss * result.count if result.summed else result.loss)
            meter.loss.add(result.loss.detach(), result.count)
            _note_values(result, result.count, meter)
        else:
            self._accumulate(fit, group, params, meter)
        if self.clip_norm is not None:
            if self.scaler is not None:
                self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(params, self.clip_norm)
        self.lr = self.optimizer.param_groups[0]["lr"]
        if self.scaler is None:
            self.optimizer.step()
        else:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        if self.scheduler_unit == "step":
            self.scheduler.step()

    def _backward(self, loss: Tensor) -> None:
        if self.lap:
            self.lap("forward")
        (loss if self.scaler is None else self.scaler.scale(loss)).backward()
        if self.lap:
            self.lap("backward")

    def _accumulate(
        self,
        fit: Callable[[Any, int], BatchResult],
        group: list[MicroBatch],
        params: list[Tensor],
        meter: Meter,
    ) -> None:
        """The gradient of the mean over all the group's items, on all processes.

        How many items there are (tokens, or class weights) is known only afterwards. So each
        batch is weighted against a stand-in, and the gradients are corrected at the end.
        """
        ranks = self.ranks
        stand_in: Any = sum(rows for _, rows in group) if ranks.size == 1 else 32 * len(group)
        loss_sum: Any = 0.0
        total: Any = 0
        for number, (batch, rows) in enumerate(group, start=1):
            with ranks.batch_of_step(number, len(group)):
                result = fit(batch, rows)
                count = result.count if rows else 0
                if number == 1 and self.scaler is not None and ranks.size > 1:
                    # fp16 must overflow when it would in one process, so take that one's scale.
                    own = count if len(group) == 1 else sum(size for _, size in group)
                    everyone = ranks.add(result.loss.new_zeros((), dtype=torch.float32) + own)
                    stand_in = everyone + (everyone == 0)
                self._backward(result.loss * (count / (1 if result.summed else stand_in)))
            weighted = result.loss.detach().float() * count
            if isinstance(count, Tensor) or not count:  # A mean over nothing may be NaN.
                weighted = weighted.masked_fill(
                    torch.as_tensor(count == 0, device=weighted.device), 0
                )
            loss_sum = loss_sum + weighted
            total = total + count
            _note_values(result, count, meter)
        if ranks.size > 1:
            total = torch.as_tensor(total, dtype=loss_sum.dtype, device=loss_sum.device)
            loss_sum, total = ranks.add(torch.stack([loss_sum, total]))
        divisor = total + (total == 0)
        meter.loss.add(loss_sum / divisor, total)
        correction = ranks.size if result.summed else stand_in * ranks.size / divisor
        if isinstance(correction, Tensor) or correction != 1:
            for param in params:
                if param.grad is not None:
                    ranks.local(param.grad).mul_(correction)

    def state_dict(self) -> dict[str, Any]:
        parts = {"optimizer": self.optimizer, "scheduler": self.scheduler, "scaler": self.scaler}
        return {name: part.state_dict() for name, part in parts.items() if part is not None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        load_optimizer_state(self.optimizer, state["optimizer"])
        for name, part in (("scheduler", self.scheduler), ("scaler", self.scaler)):
            if part is not None and name in state:
                part.load_state_dict(state[name])


def _note_values(result: BatchResult, count: Number, meter: Meter) -> None:
    if result.values:
        for name, value in result.values.items():
            meter.others[name].add(value.detach() if isinstance(value, Tensor) else value, count)
