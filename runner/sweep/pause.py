"""Pausing a trial: it saves a checkpoint and exits, and a resume goes on to the same bits."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from runner.engine.hook import Hook, Stage
from runner.store.metrics import read_rows
from runner.store.records import Metrics
from runner.store.run_folder import RunFolder

if TYPE_CHECKING:
    from runner.engine.trainer import Trainer


@dataclass(frozen=True)
class PausePoint:
    """Where a trial pauses, unless it ends first.

    That is at the first value of the monitored metric by which there have been `evaluations` of
    them, and the share `progress` of the budget is done.
    """

    evaluations: int = 1
    progress: float = 0.0

    def is_reached(self, evaluations: int, progress: float) -> bool:
        return evaluations >= self.evaluations and progress >= self.progress - 1e-9


def monitored_rows(folder: str | Path, metric: str, last_step: int) -> Iterator[Metrics]:
    """The rows of a run's metrics.jsonl that count as evaluations, up to a step."""
    for row in read_rows(RunFolder(folder).metrics):
        if metric in row and 0 < (row["step"] or 0) <= last_step:
            yield row


class Pause(Hook):
    """Pauses training at a point. It keeps no state, so checkpoints equal those of a lone run."""

    stage = Stage.DECIDE

    def __init__(self, point: PausePoint, folder: Path) -> None:
        self.point, self.folder, self._evaluations = point, folder, 0

    def on_train_start(self, trainer: Trainer) -> None:
        rows = monitored_rows(self.folder, trainer.monitor.metric, trainer.counter.step)
        self._evaluations = sum(1 for _ in rows)

    def on_metrics(self, trainer: Trainer, row: dict[str, float]) -> None:
        if trainer.monitor.metric in row and row["step"]:
            self._evaluations += 1
            if self.point.is_reached(self._evaluations, trainer.counter.fraction):
                trainer.stopping.pause()
