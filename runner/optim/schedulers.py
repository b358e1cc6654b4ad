"""Learning-rate schedules that are sized from the run's budget, and when to step any scheduler."""

import inspect
import math
import re
from collections.abc import Callable, Iterable
from typing import Literal, Protocol, runtime_checkable

from torch import Tensor
from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR, ReduceLROnPlateau

from runner.common import findings
from runner.common.signatures import signature
from runner.common.status import Direction
from runner.common.types import StateDict
from runner.errors import ArgumentError, ConfigError

Unit = Literal["step", "epoch", "evaluation"]
_METRIC_NAMES = {"metric", "metrics", "loss", "val_loss"}
_COUNT_NAMES: dict[str, Unit | None] = {"epoch": "epoch", "t": None}
_COUNT_NAMES |= dict.fromkeys(("step", "global_step", "num_updates", "iteration", "iter"), "step")
_LENGTH_IN_EPOCHS: dict[type, str | None] = {
    lr_scheduler.StepLR: "step_size",
    lr_scheduler.MultiStepLR: "milestones",
    lr_scheduler.CosineAnnealingLR: "T_max",
    lr_scheduler.CosineAnnealingWarmRestarts: "T_0",
    lr_scheduler.ConstantLR: "total_iters",
    lr_scheduler.LinearLR: "total_iters",
    lr_scheduler.PolynomialLR: "total_iters",
    lr_scheduler.ExponentialLR: None,
}
"""The schedulers that torch documents by epoch, and the argument that counts those."""
_BY_FUNCTION = (lr_scheduler.LambdaLR, lr_scheduler.MultiplicativeLR)


@runtime_checkable
class Scheduler(Protocol):
    @property
    def step(self) -> Callable[..., object]: ...
    def state_dict(self) -> StateDict: ...
    def load_state_dict(self, state: StateDict, /) -> None: ...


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
        self.warmup_steps = _in_steps(warmup, self.total_steps)
        self.min_lr = min_lr
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        done = self.last_epoch
        if done < self.warmup_steps:
            return [peak * (done + 1) / self.warmup_steps for peak in self.base_lrs]
        progress = (done - self.warmup_steps) / max(1, self.total_steps - self.warmup_steps)
        height = (1 + math.cos(math.pi * min(1.0, progress))) / 2
        return [self.min_lr + (peak - self.min_lr) * height for peak in self.base_lrs]


class WarmupStableDecay(LRScheduler):
    """A linear rise to each group's learning rate, that rate, then a straight line to `min_lr`.

    `decay` is the length of that line, and the rest is as for `Cosine`. Where the rise and the
    decay overlap, the lower of the two counts.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: int | None,
        warmup: float = 50,
        decay: float = 0.2,
        min_lr: float = 0.0,
    ) -> None:
        for name, value in (("warmup", warmup), ("decay", decay), ("min_lr", min_lr)):
            if value < 0:
                raise ArgumentError("can't be negative.", name)
        self.total_steps = _check_budget(total_steps)
        self.warmup_steps = _in_steps(warmup, self.total_steps)
        self.decay_steps = _in_steps(decay, self.total_steps)
        self.min_lr = min_lr
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        done, rates = self.last_epoch, list(self.base_lrs)
        if done < self.warmup_steps:
            rates = [peak * (done + 1) / self.warmup_steps for peak in rates]
        if (left := max(0, self.total_steps - done)) < self.decay_steps:
            height = left / self.decay_steps
            falling = (self.min_lr + (peak - self.min_lr) * height for peak in self.base_lrs)
            rates = [min(pair) for pair in zip(rates, falling, strict=True)]
        return rates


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
        has_momentum = has_momentum and getattr(optimizer, "cycles_momentum", True)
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


class LRSchedule:
    """Knows when to call a scheduler, and with what.

    Args:
        scheduler: torch's kind, timm's kind with `step_update`, or one whose `step` takes a count
            or a metric.
        unit: Whether `step` is called after each `step` or each `epoch`, if its signature doesn't
            tell. With None, `choose_unit` decides.
    """

    def __init__(self, scheduler: Scheduler, unit: str | None) -> None:
        if unit not in (None, "step", "epoch"):
            raise ConfigError(f"A scheduler's unit must be step or epoch, not '{unit}'.")
        self.scheduler, self._has_unit = scheduler, unit is not None
        self.unit: Unit = "epoch" if unit == "epoch" else "step"
        parts = (scheduler, *getattr(scheduler, "__dict__", {}).values())
        self._plateau = next((part for part in parts if isinstance(part, ReduceLROnPlateau)), None)
        self.calls = self._plan(self.unit)
        """What to call after each unit, with the count of those done and the monitored value."""

    def choose_unit(self, epochs: float | None, steps: int | None, setting: str) -> None:
        """Step torch's epoch schedulers by epoch, unless their arguments don't fit this budget.

        Args:
            epochs: The budget in epochs: 0 without data, and None if the data's length is unknown.
            setting: The name of the unit's setting, for messages.
        """
        parts = _parts(self.scheduler)
        by_step = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)
        is_undecided = not self._has_unit and epochs != 0 and [*self.calls] == ["step"]
        self._has_unit = True
        if not is_undecided or any(isinstance(part, by_step) for part in parts):
            return
        lengths = {key: value for part in parts for key, value in _lengths(part).items()}
        name, longest = type(self.scheduler).__name__, max(lengths.values(), default=0)
        counts = [count for part in parts for count in _argument_names(part)]
        if not (counts or any(isinstance(part, tuple(_LENGTH_IN_EPOCHS)) for part in parts)):
            return
        if steps != epochs and steps in (longest, sum(lengths.values())):
            findings.decide(f"{name} is stepped after each step, as it is sized for all of them.")
            return
        # A decay this slow is meant for thousands of steps.
        is_slow = not lengths and any(getattr(part, "gamma", 0) > 0.998 for part in parts)
        is_unnamed = not lengths and any("epoch" not in count for count in counts)
        if epochs is None or epochs < 1 or longest > epochs or is_slow or is_unnamed:
            given = "".join(f" ({key}={n})" for key, n in lengths.items() if n == longest)
            findings.fail(
                "scheduler_unit",
                f"{name}{given} could count epochs or steps. Say which with {setting}=epoch or "
                f"{setting}=step.",
            )
        findings.decide(f"{name} is stepped after each epoch. Otherwise, set {setting}=step.")
        self.unit, self.calls = "epoch", self._plan("epoch")

    def lasts(self, steps: int) -> bool:
        """Whether the scheduler was given this number of steps as its length."""
        held = [getattr(part, "__dict__", {}) for part in _parts(self.scheduler)]
        functions = getattr(self.scheduler, "lr_lambdas", ())
        held += [getattr(function, "keywords", {}) for function in functions]
        given = (value for each in held for key, value in each.items() if key != "last_epoch")
        return "step" in self.calls and any(type(n) is int and n == steps for n in given)

    def _plan(self, unit: Unit) -> dict[Unit, Callable[[int, float], object]]:
        step, wanted = self.scheduler.step, required_arguments(self.scheduler.step)
        if step_update := getattr(self.scheduler, "step_update", None):
            # timm's loop makes both calls, and the scheduler heeds the one for its own unit.
            if self._plateau:
                return {"evaluation": step}
            return {"step": lambda n, _: step_update(n), "epoch": lambda n, _: step(n)}
        if not wanted:
            return {unit: lambda *_: step()}
        if len(wanted) == 1 and wanted[0] in _METRIC_NAMES:
            return {"evaluation": lambda _, metric: step(metric)}
        if len(wanted) == 1 and wanted[0] in _COUNT_NAMES:
            return {_COUNT_NAMES[wanted[0]] or unit: lambda n, _: step(n)}
        raise ConfigError(
            f"{type(self.scheduler).__name__}.step needs {', '.join(wanted)}, which runner can't "
            "supply. It can pass one of `epoch`, `step` or `metric`."
        )

    def follow_monitor(self, mode: Direction) -> None:
        """Have a plateau scheduler agree with the monitor on which way is better."""
        if self._plateau and self._plateau.mode != mode:
            self._plateau.mode = mode
            self._plateau.best = self._plateau.mode_worse = -self._plateau.mode_worse


def _parts(scheduler: object) -> list[object]:
    """The scheduler, and those inside it if it is a SequentialLR or the like."""
    inner = getattr(scheduler, "_schedulers", ())
    return [scheduler, *(part for each in inner for part in _parts(each))]


def _lengths(scheduler: object) -> dict[str, float]:
    """The arguments that torch documents as numbers of epochs."""
    names = [name for kind, name in _LENGTH_IN_EPOCHS.items() if isinstance(scheduler, kind)]
    values = {name: getattr(scheduler, name) for name in names if name}
    return {k: max(v, default=0) if isinstance(v, Iterable) else v for k, v in values.items()}


def _argument_names(scheduler: object) -> list[str]:
    """What a LambdaLR's functions call their argument, unless that names steps or is unused."""
    functions = scheduler.lr_lambdas if isinstance(scheduler, _BY_FUNCTION) else ()
    counts = [next(iter(signature(each).parameters), "") for each in functions]
    return [count for count in counts if not re.search("step|iter|batch|update|^(it|_)$", count)]


def _in_steps(length: float, total_steps: int) -> int:
    """A length that is given in steps, or as a fraction of the whole if below 1."""
    return round(length * total_steps if length < 1 else length)


def _check_budget(total_steps: int | None) -> int:
    if total_steps is None:
        raise ConfigError(
            "This schedule needs the number of steps, and the data doesn't tell its length. "
            "Give the budget as trainer.steps."
        )
    return total_steps


def required_arguments(method: Callable[..., object]) -> list[str]:
    parameters = signature(method).parameters.values()
    optional = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [
        each.name for each in parameters if each.default is each.empty and each.kind not in optional
    ]
