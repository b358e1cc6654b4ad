"""Hooks: code that runs at the events of training, or on a schedule."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from runner.common.artefacts import Artefact
from runner.common.counter import Counter
from runner.common.trees import Tree
from runner.common.types import StateDict
from runner.errors import ConfigError, did_you_mean

if TYPE_CHECKING:
    from runner.engine.trainer import Trainer

UNITS = ("epoch", "step", "minute", "never")


@dataclass(frozen=True)
class Schedule:
    """When a hook is due.

    Args:
        every: How many units lie between two due times.
        unit: `epoch`, `step`, `minute` of training, or `never`.
        start: The count at which the hook is first due. By default, that is `every`.
    """

    every: float = 1
    unit: str = "epoch"
    start: float | None = None

    def __post_init__(self) -> None:
        if self.unit not in UNITS:
            raise ConfigError(f"unit can't be '{self.unit}'. {did_you_mean(str(self.unit), UNITS)}")
        for name, value in (("every", self.every), ("start", self.start or 0)):
            if isinstance(value, bool) or not isinstance(value, int | float):
                raise ConfigError(f"{name} must be a number, not {value!r}.")
            if self.unit in ("epoch", "step") and value % 1:
                raise ConfigError(f"{name} must be a whole number of {self.unit}s, not {value}.")
        if not self.every > 0:
            raise ConfigError(
                f"every must be above 0, not {self.every}. To switch it off, use unit=never."
            )
        if (self.start or 0) < 0:
            raise ConfigError(f"start can't be negative, but is {self.start}.")

    def is_due(self, counter: Counter) -> bool:
        """Whether the step that `counter` has just completed makes the hook due."""
        if self.unit == "step":
            return self._is_due_at(counter.step)
        if self.unit == "epoch":
            return counter.epoch_ended and self._is_due_at(counter.epoch)
        if self.unit == "minute":
            return self._times_due(counter.minutes) > self._times_due(counter.minutes_before_step)
        return False

    def _is_due_at(self, count: int) -> bool:
        since_start = count - (self.start or 0)
        return since_start >= 0 and since_start % self.every == 0

    def _times_due(self, minutes: float) -> int:
        """How many due times have passed. A step seldom ends exactly on one."""
        first = self.start or self.every
        return max(0, math.floor((minutes - first) / self.every) + 1)


Event = Literal[
    "on_train_start",
    "on_train_end",
    "on_epoch_start",
    "on_epoch_end",
    "on_step_start",
    "on_step_end",
    "on_before_update",
    "after_recorded_monitor",
    "after_phase",
    "on_due",
    "on_evaluation_start",
    "on_evaluation_end",
    "on_metrics",
    "on_artefact",
]
Phase = Literal["data", "forward", "backward", "optimizer", "evaluation", "hooks"]


@dataclass(frozen=True)
class RunInfo:
    """The run that is being trained. Hooks find it as `trainer.run`."""

    id: str
    name: str
    folder: Path
    config: Tree
    """The config as in config.yaml, where values from the environment are not resolved."""


class Stage(IntEnum):
    """The order of hooks after a step. A checkpoint is last, so it holds all the step's effects."""

    TRAIN = -1
    EVALUATE = 0
    DECIDE = 1
    REPORT = 2
    CHECKPOINT = 3


class Hook:
    """Override the events that you need. Events that you leave out cost nothing.

    Args:
        schedule: When `on_due` is called, in place of the class's own schedule.
    """

    schedule: Schedule | None = None
    """The schedule on which `on_due` is called."""
    stage: Stage = Stage.REPORT
    due_at_end: bool = False
    """Whether `on_due` is also called after the last step, if that wasn't on the schedule."""
    main_process_only: bool = False
    """Whether only the first of several processes runs the hook, as for one that writes files."""
    shares_steps: bool = False
    """Whether a sweep may train common steps once. The class promises that it reads no budget, and
    that a checkpoint, the metrics and the artefacts hold all its work. Subclasses promise anew."""

    def __init__(self, schedule: Schedule | None = None) -> None:
        if schedule is not None:
            self.schedule = schedule

    def on_train_start(self, trainer: Trainer) -> None:
        """Called on a resume too, after the state is restored."""

    def on_train_end(self, trainer: Trainer) -> None:
        """Called however training ended. `trainer.status` tells how."""

    def on_epoch_start(self, trainer: Trainer) -> None: ...

    def on_epoch_end(self, trainer: Trainer) -> None: ...

    def on_step_start(self, trainer: Trainer) -> None: ...

    def on_before_update(self, trainer: Trainer, name: str) -> None:
        """Called when optimizer `name`'s gradients are averaged and unscaled, but not clipped."""

    def on_step_end(self, trainer: Trainer) -> None: ...

    def after_phase(self, trainer: Trainer, phase: Phase) -> None:
        """For profilers: after each forward pass, backward pass, update and round of hooks."""

    def on_due(self, trainer: Trainer) -> None: ...

    def on_evaluation_start(self, trainer: Trainer) -> None: ...

    def on_evaluation_end(self, trainer: Trainer, metrics: dict[str, float]) -> None: ...

    def after_recorded_monitor(self, trainer: Trainer) -> None:
        """Called when the monitor gets a value from `trainer.record`, not from an evaluation."""

    def on_metrics(self, trainer: Trainer, row: dict[str, float]) -> None:
        """Called once for each step that recorded anything, with its row of metrics.jsonl."""

    def on_artefact(self, trainer: Trainer, name: str, artefact: Artefact) -> None:
        """Called with each result that isn't a number, such as `val/confusion_matrix`."""

    def state_dict(self) -> StateDict:
        """What must survive a resume: tensors, arrays and plain Python values."""
        return {}

    def load_state_dict(self, state: StateDict) -> None: ...

    def handles(self, event: Event) -> bool:
        method = getattr(self, event)
        return getattr(method, "__func__", method) is not getattr(Hook, event)
