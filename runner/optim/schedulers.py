"""Learning-rate schedules that are sized from the run's budget."""

import math

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR

from runner.errors import ArgumentError, ConfigError


def _check_budget(total_steps: int | None) -> int:
    if total_steps is None:
        raise ConfigError(
            "This schedule needs the number of steps, and the data doesn't tell its length. "
            "Give the budget as trainer.steps."
        )
    return total_steps


class Cosine(LRScheduler):
    """A linear rise to each group's learning rate, then half a cosine down.

    Args:
        total_steps: The length of the whole schedule.
        warmup: The length of the rise: steps, or a fraction of the whole if below 1.
        min_lr: Where the cosine ends.
    """

    def __init__(
        self, optimizer: Optimizer, total_steps: int | None, warmup: float = 0, min_lr: float = 0.0
    ) -> None:
        if warmup < 0 or min_lr < 0:
            raise ArgumentError("and min_lr can't be negative.", "warmup")
        self.total_steps = _check_budget(total_steps)
        self.warmup_steps = round(warmup * self.total_steps if warmup < 1 else warmup)
        self.min_lr = min_lr
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        done = self.last_epoch
        if done < self.warmup_steps:
            return [peak * (done + 1) / self.warmup_steps for peak in self.base_lrs]
        progress = (done - self.warmup_steps) / max(1, self.total_steps - self.warmup_steps)
        height = (1 + math.cos(math.pi * min(1.0, progress))) / 2
        return [self.min_lr + (peak - self.min_lr) * height for peak in self.base_lrs]


class OneCycle(OneCycleLR):
    """torch's one-cycle policy, peaking at each parameter group's own learning rate.

    `total_steps` and `warmup` are as for `Cosine`, and the rest as for torch's `OneCycleLR`.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: int | None,
        warmup: float = 0.3,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        cycle_momentum: bool = True,
    ) -> None:
        total = max(3, _check_budget(total_steps))
        if warmup < 0:
            raise ArgumentError("can't be negative.", "warmup")
        share = warmup if warmup < 1 else warmup / total
        # torch divides by zero if the rise or the fall has no length.
        share = min(max(share, 1.5 / total), (total - 0.5) / total)
        has_momentum = "betas" in optimizer.defaults or bool(optimizer.defaults.get("momentum"))
        super().__init__(
            optimizer,
            max_lr=[group["lr"] for group in optimizer.param_groups],
            total_steps=total,
            pct_start=share,
            div_factor=div_factor,
            final_div_factor=final_div_factor,
            cycle_momentum=cycle_momentum and has_momentum,
        )

    def step(self, epoch: int | None = None) -> None:
        if self.last_epoch < self.total_steps - 1:  # A stream may outlast its estimated length.
            super().step()
