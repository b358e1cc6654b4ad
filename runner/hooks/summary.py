"""The graph summary of the model that is about to be trained."""

import warnings
from typing import Any

from torch import nn

from runner.engine.hook import Hook
from runner.engine.loading import Loader
from runner.engine.trainer import Trainer
from runner.errors import RunnerWarning, UserError
from runner.graph import summarize
from runner.tasks import Task


def graph_of(model: nn.Module, task: Task, loader: Loader) -> dict[str, Any]:
    batch, rows = loader.sample()
    # The task's own state (a count of batches, say) must not move either.
    attributes = dict(vars(task))
    try:
        return summarize(model, lambda: task.evaluate_batch(model, batch), rows)
    finally:
        vars(task).clear()
        vars(task).update(attributes)


class Summary(Hook):
    """Publishes the artefact `graph` before the first step."""

    def __init__(self, depth: int = 3) -> None:
        self.depth = depth

    def on_train_start(self, trainer: Trainer) -> None:
        if trainer.counter.step:
            return
        try:
            graph = graph_of(trainer.model, trainer.task, trainer.train_data)
        except UserError:
            return  # The first step meets the same mistake, and reports it.
        except Exception as error:
            reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            warnings.warn(f"The graph summary failed ({reason}).", RunnerWarning, stacklevel=1)
            return
        trainer.publish("graph", {"kind": "graph", "depth": self.depth, "graph": graph})
