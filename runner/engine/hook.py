"""Code that runs at the events of training."""

from __future__ import annotations

from enum import IntEnum
from typing import TYPE_CHECKING, Any

from runner.engine.schedule import Schedule

if TYPE_CHECKING:
    from runner.engine.trainer import Trainer


class Stage(IntEnum):
    """The order of hooks after a step. A checkpoint is last, so it holds all the step's effects."""

    EVALUATE = 0
    DECIDE = 1
    REPORT = 2
    CHECKPOINT = 3


class Hook:
    """Override the events that you need. Those that you leave out cost nothing."""

    schedule: Schedule | None = None
    """When `on_due` is called."""
    stage: Stage = Stage.REPORT
    due_at_end: bool = False
    """Whether `on_due` is also called after the last step, if that wasn't on the schedule."""
    main_process_only: bool = False
    """Of several processes, whether only the first has it, as suits a hook that writes files."""

    def __init__(self, schedule: Schedule | None = None) -> None:
        if schedule is not None:
            self.schedule = schedule

    def on_train_start(self, trainer: Trainer) -> None:
        """Also on resume, after the state is restored."""

    def on_train_end(self, trainer: Trainer) -> None:
        """However training ended; `trainer.status` tells."""

    def on_epoch_start(self, trainer: Trainer) -> None: ...

    def on_epoch_end(self, trainer: Trainer) -> None: ...

    def on_step_start(self, trainer: Trainer) -> None: ...

    def on_step_end(self, trainer: Trainer) -> None: ...

    def on_due(self, trainer: Trainer) -> None: ...

    def on_evaluation_start(self, trainer: Trainer) -> None: ...

    def on_evaluation_end(self, trainer: Trainer, metrics: dict[str, float]) -> None: ...

    def on_metrics(self, trainer: Trainer, row: dict[str, float]) -> None:
        """Once for each step that recorded anything, with the row of metrics.jsonl."""

    def on_artefact(self, trainer: Trainer, name: str, artefact: dict[str, Any]) -> None:
        """Something to show that isn't a number, such as `val/confusion_matrix`."""

    def state_dict(self) -> dict[str, Any]:
        """What must survive a resume: tensors, arrays and plain Python values."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def handles(self, event: str) -> bool:
        method = getattr(self, event)
        return getattr(method, "__func__", method) is not getattr(Hook, event)
