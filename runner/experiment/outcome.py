"""A trainer's progress as a run's result."""

from runner.common.files import strict
from runner.common.status import Status
from runner.engine.trainer import Trainer
from runner.store.records import Result


def result_of(folder: str | None, status: str, trainer: Trainer) -> Result:
    result = Result.empty(folder, Status(status))
    if hasattr(trainer, "metrics"):
        counter, monitor = trainer.counter, trainer.monitor
        result.update(steps=counter.step, epochs=counter.epoch, metrics=strict(trainer.metrics))
        if (step := monitor.best_step) is not None:
            result.best = {"step": step, "metric": monitor.metric, "value": monitor.best_value}
    return result
