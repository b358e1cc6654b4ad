"""What a linear and a boosted model score on a run's own splits."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from runner.common.tensors.devices import to_device
from runner.common.types import Data
from runner.data.targets import Targets
from runner.engine.evaluation import evaluate
from runner.engine.hook import Hook, Stage
from runner.engine.trainer import Trainer
from runner.errors import DataError, warn
from runner.hooks.checkpoint import Checkpoint
from runner.loading import Loader
from runner.loading.samples import Rows, sample_rows
from runner.store.records import Metrics, Result
from runner.tasks import Task

MOST_ROWS = 100_000
_KINDS = (Targets.CLASS, Targets.LABELS, Targets.NUMBERS)


@dataclass(eq=False)
class Baselines(Hook):
    """When training is done, publishes `baselines`: their scores beside the best weights'.

    `names` has `linear`, `boosted` or both. They are fitted on `train`, and scored on `held_out`
    by the run's own task and evaluators, so the values are comparable.
    """

    stage = Stage.EVALUATE

    names: Sequence[str]
    train: Data
    held_out: Sequence[Mapping[str, Loader]]
    saver: Checkpoint
    metrics: dict[str, Metrics] = field(default_factory=dict)
    """Each baseline's values, by its name."""

    def on_train_end(self, trainer: Trainer) -> None:
        if not (trainer.status.is_done and self.held_out):
            return
        try:
            self._compare(trainer)
        except Exception as error:  # The run itself has succeeded.
            reason = str(error).strip().partition("\n")[0]
            warn(f"There are no baselines: {reason} (hooks.baselines=null leaves them out.)")
        finally:
            for sets in self.held_out:
                for loader in sets.values():
                    loader.close()

    def add_to_result(self, result: Result) -> None:
        if self.metrics:
            result.setdefault("baselines", self.metrics)

    def _compare(self, trainer: Trainer) -> None:
        from runner.models.baselines import fit_baseline  # scikit-learn is slow to import.

        task, rows = trainer.task, sample_rows(self.train, MOST_ROWS)
        if trainer.ranks.sharded:
            raise DataError("they can't be scored with trainer.strategy=fsdp.")
        if rows is None or task.targets not in _KINDS:
            raise DataError("they need rows of features, with classes, labels or numbers to learn.")
        training_rows = _as_in_training(rows, task, trainer.device)
        outputs = len(trainer.classes or ()) or int(rows.targets.max()) + 1
        for name in self.names:
            fitted = fit_baseline(name, task.targets, *training_rows, outputs, trainer.seed)
            self.metrics[name] = self._score(trainer, fitted)
        with self.saver.best_in_place(trainer) as model:
            own = self._score(trainer, model)
        is_part = len(rows.inputs) < (trainer.train_data.rows or 0)
        note = f" (on {len(rows.inputs):,} rows)" if is_part else ""
        columns = {"this run": own} | {name + note: each for name, each in self.metrics.items()}
        table = [[name, *(each.get(name) for each in columns.values())] for name in own]
        headings = ["metric", *columns]
        trainer.publish("baselines", {"kind": "table", "columns": headings, "rows": table})

    def _score(self, trainer: Trainer, model: nn.Module) -> Metrics:
        found: dict[str, float] = {}
        for sets in self.held_out:
            found |= evaluate(model, trainer.task, sets, trainer.scores, trainer.precision).metrics
        return {name: value if math.isfinite(value) else None for name, value in found.items()}


def _as_in_training(rows: Rows, task: Task, device: torch.device) -> Rows:
    """The rows as the task's loss sees them: with its class weights, or with scaled targets."""
    by_class = getattr(task.loss, "weight", None)
    if task.targets == Targets.CLASS and isinstance(by_class, Tensor):
        own = by_class.cpu()[rows.targets.long().flatten()]
        return rows._replace(weights=own if rows.weights is None else own * rows.weights)
    if task.targets != Targets.NUMBERS or not hasattr(task, "scaled"):
        return rows
    targets = to_device(rows.targets.reshape(len(rows.targets), -1), device)
    return rows._replace(targets=task.scaled(targets).cpu())
