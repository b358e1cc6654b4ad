"""An optimizer together with its schedule and its clipping."""

from typing import Literal, NotRequired, Protocol, TypedDict, runtime_checkable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from runner.common.direction import Direction
from runner.common.torch_compat import mark_stepped
from runner.common.types import StateDict
from runner.distributed.ranks import Ranks
from runner.errors import ConfigError

DEFAULT = "default"
"""The name of a run's optimizer if it has only one."""
SchedulerUnit = Literal["step", "epoch", "evaluation"]


@runtime_checkable
class Scheduler(Protocol):
    def step(self) -> None: ...
    def state_dict(self) -> StateDict: ...
    def load_state_dict(self, state: StateDict, /) -> None: ...


class OptimizerState(TypedDict):
    optimizer: StateDict
    scheduler: NotRequired[StateDict]


class ScheduledOptimizer:
    """What turns gradients into an update of one set of parameters.

    Args:
        optimizer: A torch optimizer.
        scheduler: Its learning-rate schedule, if any.
        unit: Whether the scheduler is stepped after each `step` or each `epoch`. A plateau
            scheduler is stepped after each evaluation, whatever this says.
        clip_norm: The largest norm of these parameters' gradients.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        scheduler: Scheduler | ReduceLROnPlateau | None = None,
        unit: str = "step",
        clip_norm: float | None = None,
    ) -> None:
        if unit not in ("step", "epoch"):
            raise ConfigError(f"A scheduler's unit must be step or epoch, not '{unit}'.")
        if clip_norm is not None and not clip_norm > 0:
            raise ConfigError(
                f"clip_norm must be above 0, or None for no clipping, not {clip_norm}."
            )
        if isinstance(optimizer, torch.optim.LBFGS):
            raise ConfigError("LBFGS evaluates the loss many times a step, which isn't supported.")
        if getattr(scheduler, "optimizer", optimizer) is not optimizer:
            raise ConfigError(
                "The scheduler belongs to another optimizer. Pass that one as optimizer."
            )
        self.optimizer, self.scheduler, self.clip_norm = optimizer, scheduler, clip_norm
        self.unit: SchedulerUnit | None = None
        if isinstance(scheduler, ReduceLROnPlateau):
            self.unit = "evaluation"
        elif scheduler is not None:
            self.unit = "step" if unit == "step" else "epoch"
        self.lr: float = optimizer.param_groups[0]["lr"]
        """The learning rate of the latest update."""
        mark_stepped(optimizer)  # The loss scaler may skip the first update; the schedule goes on.

    def parameters(self) -> list[Tensor]:
        return [param for group in self.optimizer.param_groups for param in group["params"]]

    def apply_gradients(self, params: list[Tensor], scaler: torch.amp.GradScaler | None) -> None:
        """Unscale and clip the gradients of `params`, which are its own, and update them."""
        if self.clip_norm is not None:
            if scaler is not None:
                scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(params, self.clip_norm)
        self.lr = self.optimizer.param_groups[0]["lr"]
        if scaler is None:
            self.optimizer.step()
        else:
            scaler.step(self.optimizer)

    def step_scheduler(self, metric: float = 0.0) -> None:
        """One `unit` has passed. Only a plateau scheduler reads the monitored `metric`."""
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(metric)
        elif self.scheduler is not None:
            self.scheduler.step()

    def follow_monitor(self, mode: Direction) -> None:
        """Have a plateau scheduler agree with the monitor on which way is better."""
        if isinstance(self.scheduler, ReduceLROnPlateau) and self.scheduler.mode != mode:
            self.scheduler.mode = mode
            self.scheduler.best = self.scheduler.mode_worse = -self.scheduler.mode_worse

    def state_dict(self) -> OptimizerState:
        state: OptimizerState = {"optimizer": self.optimizer.state_dict()}
        if self.scheduler is not None:
            state["scheduler"] = self.scheduler.state_dict()
        return state

    def load_state_dict(self, state: OptimizerState, ranks: Ranks) -> None:
        saved_groups = state["optimizer"]["param_groups"]
        for group, saved in zip(self.optimizer.param_groups, saved_groups, strict=False):
            if "fused" in group:  # This depends on the device and strategy, which may have changed.
                saved["fused"] = group["fused"]
        self.optimizer.load_state_dict(state["optimizer"])
        for param, moments in self.optimizer.state.items():
            for name, value in moments.items():
                if type(value) is Tensor and value.shape == param.shape:
                    moments[name] = _laid_out_like(ranks.shard_like(value, param), param)
        if self.scheduler is not None and "scheduler" in state:
            self.scheduler.load_state_dict(state["scheduler"])


def _laid_out_like(moment: Tensor, param: Tensor) -> Tensor:
    """Fused kernels walk a parameter and its moments as flat memory, so the strides must agree."""
    is_dense = type(moment) is Tensor and moment.layout == torch.strided
    if is_dense and moment.stride() != param.stride():
        return torch.empty_like(param, dtype=moment.dtype).copy_(moment)
    return moment
