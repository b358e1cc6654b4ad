"""The two hooks that a trainer has unless told otherwise."""

from __future__ import annotations

from typing import TYPE_CHECKING

from runner.engine.hook import Hook, Stage
from runner.engine.schedule import Schedule

if TYPE_CHECKING:
    from runner.engine.trainer import Trainer


class Evaluate(Hook):
    """Scores the validation data on its `schedule`: by default, after every epoch."""

    schedule = Schedule(1, "epoch")
    stage = Stage.EVALUATE
    due_at_end = True

    def on_due(self, trainer: Trainer) -> None:
        trainer.validate()


class Log(Hook):
    """Records the mean training loss and the learning rate: by default, every 50 steps."""

    schedule = Schedule(50, "step")
    due_at_end = True

    def on_due(self, trainer: Trainer) -> None:
        trainer.record(trainer.step.take_metrics())
