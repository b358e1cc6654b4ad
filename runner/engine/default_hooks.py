"""The two hooks that a trainer has unless told otherwise."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from runner.common.types import StateDict
from runner.engine.hook import Event, Hook, Stage
from runner.engine.optimizers import DEFAULT
from runner.engine.schedule import Schedule

if TYPE_CHECKING:
    from runner.engine.trainer import Trainer


class Evaluate(Hook):
    """Scores the validation data.

    Args:
        schedule: By default, after every epoch.
        batches: Score only this many batches of each validation set.
    """

    schedule = Schedule(1, "epoch")
    stage = Stage.EVALUATE
    due_at_end = True
    batches: int | None = None

    def __init__(self, schedule: Schedule | None = None, batches: int | None = None) -> None:
        super().__init__(schedule)
        self.batches = batches

    def on_due(self, trainer: Trainer) -> None:
        trainer.validate(self.batches)


class Log(Hook):
    """Records the mean training loss since its last record, and the learning rates.

    Args:
        schedule: By default, every 50 steps.
        grad_norm: Also record the norm of the latest gradient, before clipping.
    """

    schedule = Schedule(50, "step")
    due_at_end = True
    _norms: dict[str, Tensor] | None = None

    def __init__(self, schedule: Schedule | None = None, grad_norm: bool = False) -> None:
        super().__init__(schedule)
        self._norms = {} if grad_norm else None

    def handles(self, event: Event) -> bool:
        is_idle = self._norms is None and type(self).on_before_update is Log.on_before_update
        return super().handles(event) and not (event == "on_before_update" and is_idle)

    def on_before_update(self, trainer: Trainer, name: str) -> None:
        if self._norms is not None:
            grads = [param.grad for param in trainer.step.optimizers[name].parameters()]
            norm = nn.utils.get_total_norm([grad.to_dense() for grad in grads if grad is not None])
            self._norms[name] = trainer.ranks.full_tensor(norm).float()

    def on_due(self, trainer: Trainer) -> None:
        trainer.record(trainer.step.take_metrics())
        if self._norms:
            whole = torch.stack([norm.cpu() for norm in self._norms.values()]).norm()
            parts = {f"grad_norm/{name}": n for name, n in self._norms.items() if name != DEFAULT}
            trainer.record({"grad_norm": whole} | parts)

    def state_dict(self) -> StateDict:
        return dict(self._norms or {})

    def load_state_dict(self, state: StateDict) -> None:
        if self._norms is not None:
            self._norms = dict(state)
