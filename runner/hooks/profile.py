"""Where the time goes."""

import time
import warnings
from pathlib import Path
from typing import Any

import torch

from runner.engine.hook import Hook, Stage
from runner.engine.trainer import Trainer
from runner.errors import RunnerWarning

PHASES = ("data", "forward", "backward", "optimizer", "evaluation", "hooks")
_WARM_UP, _TRACED = 5, 5


class Profile(Hook):
    """Publishes the table `profile`, and writes a torch profiler trace of a few steps to `trace`.

    It waits for the device after each phase, so a profiled run on a GPU is somewhat slower.
    """

    stage = Stage.EVALUATE  # First, so that other hooks' time is counted as theirs.

    def __init__(self, trace: str | Path | None = None) -> None:
        self.trace = trace

    def on_train_start(self, trainer: Trainer) -> None:
        counter = trainer.counter
        self._device = trainer.device
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._steps = 0
        self._mark: float | None = None
        self._profiler: Any = None
        # Tracing slows a step severalfold, so traced steps are timed only if there are no others.
        self._is_short = (counter.total_steps or 10**9) - counter.step <= _WARM_UP + _TRACED
        self._trace_from = counter.step + (0 if self._is_short else _WARM_UP)
        trainer.updater.lap = self._lap

    def _lap(self, phase: str) -> None:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        now = time.perf_counter()
        if self._mark is not None and (self._profiler is None or self._is_short):
            self._seconds[phase] += now - self._mark
            self._steps += phase == "optimizer"
        self._mark = now

    def on_epoch_start(self, trainer: Trainer) -> None:
        self._lap("hooks")

    def on_step_start(self, trainer: Trainer) -> None:
        self._lap("data")
        if trainer.counter.step == self._trace_from and self.trace is not None:
            self._profiler = torch.profiler.profile(record_shapes=True, acc_events=True)
            self._profiler.start()
        elif trainer.counter.step == self._trace_from + _TRACED:
            self._finish_trace()
        self._mark = time.perf_counter()

    def on_evaluation_start(self, trainer: Trainer) -> None:
        self._lap("hooks")

    def on_evaluation_end(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        self._lap("evaluation")

    def _finish_trace(self) -> None:
        profiler, self._profiler = self._profiler, None
        if profiler is not None:
            profiler.stop()
            try:
                profiler.export_chrome_trace(str(self.trace))
            except (OSError, RuntimeError) as error:
                warnings.warn(f"The trace was not written: {error}", RunnerWarning, stacklevel=1)

    def on_train_end(self, trainer: Trainer) -> None:
        trainer.updater.lap = None
        if getattr(self, "_steps", 0):
            total = sum(self._seconds.values())
            rows = [
                [phase, seconds, 1000 * seconds / self._steps, round(100 * seconds / total)]
                for phase, seconds in (self._seconds | {"total": total}).items()
            ]
            columns = ["phase", "seconds", "ms a step", "%"]
            trainer.publish("profile", {"kind": "table", "columns": columns, "rows": rows})
        if hasattr(self, "_profiler"):
            self._finish_trace()
