"""Early stopping."""

from runner.common.types import StateDict
from runner.engine.hook import Hook, Stage
from runner.engine.monitor import Monitor
from runner.engine.trainer import Trainer
from runner.errors import warn


class EarlyStop(Hook):
    """Stops training when the monitored metric no longer improves.

    Args:
        patience: How many evaluations in a row may fail to beat the best. None never stops.
        min_delta: By how much an evaluation must beat it.
        baseline: A value that counts as the best until an evaluation beats it.
    """

    stage = Stage.DECIDE
    shares_steps = True

    def __init__(
        self, patience: int | None = None, min_delta: float = 0.0, baseline: float | None = None
    ) -> None:
        self.patience, self.min_delta, self.baseline = patience, min_delta, baseline
        self.best: float | None = None
        self.waited = 0

    def on_train_start(self, trainer: Trainer) -> None:
        is_monitored = trainer.val_data is not None or trainer.validation.monitors_records
        if self.patience is not None and not is_monitored:
            warn("EarlyStop acts on evaluations, but there is no validation data.")
        if trainer.counter.step == 0:
            self.best, self.waited = None, 0

    def on_evaluation_end(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        if trainer.monitor.step == trainer.counter.step:
            self.after_recorded_monitor(trainer)

    def after_recorded_monitor(self, trainer: Trainer) -> None:
        if self.runs_out(trainer.monitor, trainer.monitor.value):
            trainer.stop()

    def runs_out(self, monitor: Monitor, value: float) -> bool:
        """Count a value of the monitored metric. Returns whether the patience is used up."""
        if all(monitor.beats(value, bar, self.min_delta) for bar in (self.best, self.baseline)):
            self.best, self.waited = value, 0
            return False
        self.waited += 1
        return self.patience is not None and self.waited >= self.patience

    def state_dict(self) -> StateDict:
        return {"best": self.best, "waited": self.waited}

    def load_state_dict(self, state: StateDict) -> None:
        self.best, self.waited = state["best"], state["waited"]
