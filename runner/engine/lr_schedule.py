"""Stepping a learning-rate scheduler in the way that its methods ask for."""

import inspect
from collections.abc import Callable
from typing import Literal, Protocol, runtime_checkable

from torch.optim.lr_scheduler import ReduceLROnPlateau

from runner.common.direction import Direction
from runner.common.signatures import signature
from runner.common.types import StateDict
from runner.errors import ConfigError

Unit = Literal["step", "epoch", "evaluation"]
_METRIC_NAMES = {"metric", "metrics", "loss", "val_loss"}
_COUNT_NAMES: dict[str, Unit | None] = {"epoch": "epoch", "t": None}
_COUNT_NAMES |= dict.fromkeys(("step", "global_step", "num_updates", "iteration", "iter"), "step")


@runtime_checkable
class Scheduler(Protocol):
    @property
    def step(self) -> Callable[..., object]: ...
    def state_dict(self) -> StateDict: ...
    def load_state_dict(self, state: StateDict, /) -> None: ...


def required_arguments(method: Callable[..., object]) -> list[str]:
    parameters = signature(method).parameters.values()
    optional = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [
        each.name for each in parameters if each.default is each.empty and each.kind not in optional
    ]


class LRSchedule:
    """Knows when to call a scheduler, and with what.

    Args:
        scheduler: torch's kind, timm's kind with `step_update`, or one whose `step` takes a count
            or a metric.
        unit: Whether `step` is called after each `step` or each `epoch`, if its signature doesn't
            tell.
    """

    def __init__(self, scheduler: Scheduler, unit: str) -> None:
        if unit not in ("step", "epoch"):
            raise ConfigError(f"A scheduler's unit must be step or epoch, not '{unit}'.")
        self.scheduler = scheduler
        parts = (scheduler, *getattr(scheduler, "__dict__", {}).values())
        self._plateau = next((part for part in parts if isinstance(part, ReduceLROnPlateau)), None)
        self.calls = self._plan("step" if unit == "step" else "epoch")
        """What to call after each unit, with the count of those done and the monitored value."""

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
