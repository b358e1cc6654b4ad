"""Running a task on one batch without training, to size lazy modules or to watch the model."""

import torch
from torch import Tensor, nn

from runner.common.types import Batch
from runner.engine.gradients import LossOf
from runner.tasks import Task, as_result


class _WithoutUpdates:
    """Stands for the `step` that a task's `fit_step` gets."""

    def __init__(self, batch: Batch) -> None:
        self.batches = [batch]
        self._losses: dict[str, Tensor] = {}

    def update(self, name: str, loss_of: LossOf) -> Tensor:
        if name not in self._losses:  # A second update would show the same calls again.
            self._losses[name] = as_result(loss_of(self.batches[0]), 1).loss.detach()
        return self._losses[name]


def try_batch(task: Task, model: nn.Module, batch: Batch) -> None:
    needs_gradients = batch is None or task.evaluate_with_gradients or not task.can_evaluate()
    with torch.set_grad_enabled(needs_gradients or torch.is_grad_enabled()):
        if task.can_evaluate():
            task.evaluate_batch(model, batch)
        else:
            task.fit_step(model, _WithoutUpdates(batch))  # type: ignore[arg-type]
