"""result.json."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from runner.experiment.failures import exit_code
from runner.store.files import FORMAT, strict

if TYPE_CHECKING:
    from runner.engine.trainer import Trainer


class Result(dict[str, Any]):
    """The content of result.json. `result.status` is the same as `result["status"]`."""

    exception: BaseException | None = None
    """What ended the run early, if anything did."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    @property
    def exit_code(self) -> int:
        return 0 if self.exception is None else exit_code(self.exception)

    @classmethod
    def of(cls, folder: str | None, status: str, trainer: Trainer | None = None) -> Result:
        result = cls(format=FORMAT, dir=folder, status=status, steps=0, epochs=0)
        result.update(metrics={}, best=None, error=None)
        if trainer is not None and hasattr(trainer, "metrics"):
            counter, monitor = trainer.counter, trainer.monitor
            result.update(steps=counter.step, epochs=counter.epoch, metrics=strict(trainer.metrics))
            if monitor.best_step is not None:
                result["best"] = {
                    "step": monitor.best_step,
                    "metric": monitor.metric,
                    "value": monitor.best_value,
                }
        return result
