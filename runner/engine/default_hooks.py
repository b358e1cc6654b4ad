"""The two hooks that a trainer has unless told otherwise."""

from __future__ import annotations

from typing import TYPE_CHECKING

from runner.engine.hook import Hook, Stage
from runner.engine.schedule import Schedule

if TYPE_CHECKING:
    from runner.engine.trainer import Trainer


class Evaluate(Hook):
    """Scores the validation data."""

    schedule = Schedule(1, "epoch")
    stage = Stage.EVALUATE
    due_at_end = True

    def on_due(self, trainer: Trainer) -> None:
        trainer.validate()


class Log(Hook):
    """Records the training loss since the last record, and the learning rate."""

    schedule = Schedule(50, "step")
    due_at_end = True

    def on_due(self, trainer: Trainer) -> None:
        values = trainer.meter.take("log") | trainer.train_scores.take(trainer.ranks)
        trainer.record({f"train/{name}": value for name, value in values.items()})
        trainer.record({"lr": trainer.updater.lr})
