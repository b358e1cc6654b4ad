"""Validating during training, and giving the monitor its values."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from runner.errors import NonFiniteError
from runner.loading import Loader

if TYPE_CHECKING:
    from runner.engine.trainer import Trainer


class Validation:
    """Lasts for one `fit`. `sets` are its validation sets by name, and may be none."""

    def __init__(self, trainer: Trainer, sets: dict[str, Loader]) -> None:
        self._trainer, self.sets = trainer, sets
        self.recent_loss = math.nan
        """The mean training loss between the last two evaluations."""
        evaluated = trainer.scores.val_directions.keys() | ({"train/loss"} if sets else set())
        self.monitors_records = trainer.monitor.metric not in evaluated
        """Whether the monitored value may come from `trainer.record` instead."""
        self._count = 0

    def run(self, batches: int | None) -> None:
        trainer = self._trainer
        self.recent_loss = trainer.step.meter.take("evaluation").get("loss", math.nan)
        with trainer.step.evaluation_weights():
            trainer.report("on_evaluation_start")
            found = trainer.score(self.sets, batches)
            if not math.isfinite(loss := found.metrics.get("val/loss", 0.0)):
                raise NonFiniteError(
                    f"The validation loss is {loss} at step {trainer.counter.step}.\n"
                    "Try a lower optimizer.lr, and check the validation data for NaN."
                )
            trainer.record(found.metrics)
            self._count += 1
            values = found.metrics | {"train/loss": self.recent_loss}
            if trainer.monitor.metric in values:
                self._update_monitor(values[trainer.monitor.metric])
            for name, artefact in found.artefacts.items():
                trainer.publish(name, artefact)
            trainer.report("on_evaluation_end", found.metrics)

    def read_recorded(self, row: dict[str, float]) -> None:
        """The monitored value may come from any hook, at any step, and in one process only."""
        trainer, monitor = self._trainer, self._trainer.monitor
        if not self.monitors_records or monitor.step == trainer.counter.step:
            return
        own = row.get(monitor.metric)
        if trainer.ranks.all_reduce_max(own is not None)[0]:
            self._update_monitor(next(v for v in trainer.ranks.gather(own) if v is not None))
            trainer.report("after_recorded_monitor")
        elif monitor.step is None:
            is_expected = self._count == 1 and "val/loss" in row and monitor.metric[:4] == "val/"
            if is_expected or trainer.counter.finished:
                monitor.report_missing([*(trainer.metrics | row)], is_expected and monitor.strict)

    def _update_monitor(self, value: float) -> None:
        counter = self._trainer.counter
        self._trainer.monitor.update(value, counter.step)
        self._trainer.step.step_schedulers("evaluation", counter.epoch, value)
