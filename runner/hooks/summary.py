"""The graph summary of the model that is about to be trained."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from runner.engine.hook import Hook
from runner.engine.trainer import Trainer
from runner.errors import RunnerWarning, UserError
from runner.graph import summarize
from runner.loading import Loader
from runner.tasks import Task


@contextmanager
def task_left_as_found(task: Task) -> Iterator[None]:
    """For a batch that isn't part of the run: a task's count of batches, say, must not move."""
    attributes = dict(vars(task))
    try:
        yield
    finally:
        vars(task).clear()
        vars(task).update(attributes)


def graph_of(model: nn.Module, task: Task, loader: Loader) -> dict[str, Any]:
    batch, rows = loader.sample()
    with task_left_as_found(task):
        return summarize(model, lambda: task.evaluate_batch(model, batch), rows)


class Summary(Hook):
    """Publishes the artefact `graph` before the first step."""

    def __init__(self, depth: int = 3) -> None:
        self.depth = depth
        self._graph: dict[str, Any] | None = None

    def on_train_start(self, trainer: Trainer) -> None:
        if trainer.counter.step:
            return
        if not trainer.ranks.sharded:  # Or it had its look before the model was cut up.
            self.look_at(trainer.model, trainer.task, trainer.train_data)
        if self._graph is not None:
            trainer.publish("graph", {"kind": "graph", "depth": self.depth, "graph": self._graph})

    def look_at(self, model: nn.Module, task: Task, loader: Loader) -> None:
        self._graph = None
        try:
            self._graph = graph_of(model, task, loader)
        except UserError:
            return  # The first step meets the same mistake, and reports it.
        except Exception as error:
            reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            warnings.warn(f"The graph summary failed ({reason}).", RunnerWarning, stacklevel=1)
