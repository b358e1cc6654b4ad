"""Running a task on one batch without training, to size lazy modules or to try the model."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from runner.common.types import Batch
from runner.graph.snapshot import Snapshot
from runner.tasks import Task, as_result
from runner.tasks.base import LossOf, stateful_parts
from runner.tasks.batches import first_rows, first_tensor
from runner.tasks.inspection import can_evaluate

FEW_ROWS = 3


def try_batch(task: Task, model: nn.Module, batch: Batch) -> None:
    """Run the task on `batch` as evaluation would, or as a step without updates."""
    needs_gradients = batch is None or task.evaluate_with_gradients or not can_evaluate(task)
    with torch.set_grad_enabled(needs_gradients or torch.is_grad_enabled()):
        if can_evaluate(task):
            task.evaluate_batch(model, batch)
        else:
            task.fit_step(model, _WithoutUpdates(batch))  # type: ignore[arg-type]


def fewer_if_large(batch: Batch) -> Batch:
    """A few rows of a batch whose rows are as large as photos, and any other batch whole."""
    few = first_rows(batch, FEW_ROWS)
    tensor = first_tensor(few)
    return few if tensor is not None and tensor.numel() > FEW_ROWS * 2**16 else batch


@contextmanager
def keeping_attributes(task: Task) -> Iterator[None]:
    """Restore the task's attributes on leaving, so that a trial batch changes no count, say."""
    attributes = dict(vars(task))
    # The task's modules may be large, so only their buffers are copied.
    held = [value for value in attributes.values() if not isinstance(value, nn.Module)]
    parts = [part for part in stateful_parts(task).values() if part is not task.val_model]
    held += [getattr(part, "__dict__", None) for part in parts if not isinstance(part, nn.Module)]
    layers = (each for part in parts if isinstance(part, nn.Module) for each in part.modules())
    buffers = [(each, *named) for each in layers for named in each.named_buffers(recurse=False)]
    with Snapshot() as snapshot:
        snapshot.keep(*held, *(buffer for _, _, buffer in buffers))
        try:
            yield
        finally:
            vars(task).clear()
            vars(task).update(attributes)
            for layer, name, buffer in buffers:
                if getattr(layer, name) is not buffer:
                    setattr(layer, name, buffer)


class _WithoutUpdates:
    """Replaces the `step` that a task's `fit_step` gets."""

    def __init__(self, batch: Batch) -> None:
        self.batches = [batch]
        self._losses: dict[str, Tensor] = {}

    def update(self, name: str, loss_of: LossOf) -> Tensor:
        if name not in self._losses:  # A second update would show the same calls again.
            self._losses[name] = as_result(loss_of(self.batches[0]), 1).loss.detach()
        return self._losses[name]
