"""The graph summary of the model that is about to be trained."""

from contextlib import suppress

from torch import nn

from runner.common.artefacts import Graph
from runner.common.types import Batch
from runner.common.words import error_line
from runner.engine.hook import Hook
from runner.engine.passes import in_halves
from runner.engine.trainer import Trainer
from runner.engine.trial import FEW_ROWS, fewer_if_large, keeping_attributes, try_batch
from runner.errors import UserError, warn
from runner.graph import summarize
from runner.graph.operators import tensors_in
from runner.loading import Loader
from runner.tasks import Task
from runner.tasks.batches import first_tensor


def graph_of(
    model: nn.Module, task: Task, loader: Loader, quick: bool = False, most: int | None = None
) -> Graph:
    """With `quick`, large rows are cut to a few, unless the model needs a whole batch."""
    batch, rows = loader.sample()
    few, first = fewer_if_large(batch) if quick else batch, first_tensor(batch)
    if few is not batch and first is not None and len(first) == rows:
        with suppress(Exception), keeping_attributes(task):
            return summarize(model, lambda: try_batch(task, model, few), min(rows, FEW_ROWS))

    def graph(part: Batch) -> Graph:
        own = rows if part is batch else len(next(tensors_in(part)))
        with keeping_attributes(task):
            return summarize(model, lambda: try_batch(task, model, part), own)

    return next(in_halves(graph, batch, most))


class Summary(Hook):
    """Publishes the artefact `graph` before the first step, to be shown `depth` levels deep."""

    shares_steps = True

    def __init__(self, depth: int = 3) -> None:
        self.depth = depth
        self._graph: Graph | None = None

    def on_train_start(self, trainer: Trainer) -> None:
        if trainer.counter.step:
            return
        if not trainer.ranks.sharded:
            self._summarise(
                trainer.model, trainer.task, trainer.train_data, trainer.step.passes.rows
            )
        if self._graph is not None:
            trainer.publish("graph", {"kind": "graph", "depth": self.depth, "graph": self._graph})

    def _summarise(
        self, model: nn.Module, task: Task, loader: Loader, most: int | None = None
    ) -> None:
        self._graph = None
        try:
            self._graph = graph_of(model, task, loader, quick=True, most=most)
        except UserError:
            return  # The first step meets the same mistake, and reports it.
        except Exception as error:
            warn(f"The graph summary failed ({error_line(error)}).")

    before_sharding = _summarise  # Under FSDP, the model can be traced only while it is whole.
