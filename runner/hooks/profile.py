"""Timing the phases of a training step."""

import time
from pathlib import Path
from typing import get_args

import torch

from runner.engine.hook import Hook, Phase, Stage
from runner.engine.trainer import Trainer
from runner.errors import warn

_WARM_UP, _TRACED = 5, 5


class Profile(Hook):
    """Publishes the table `profile`, and writes a torch profiler trace of a few steps to `trace`.

    Each phase waits for the device, so a profiled run on a GPU is somewhat slower.
    """

    stage = Stage.EVALUATE  # Run first, so that later hooks count under "hooks".

    def __init__(self, trace: str | Path | None = None) -> None:
        self.trace = trace
        self._seconds: dict[str, float] = dict.fromkeys(get_args(Phase), 0.0)
        self._steps = self._trace_from = 0
        self._is_short = False
        self._mark: float | None = None
        self._profiler: torch.profiler.profile | None = None

    def on_train_start(self, trainer: Trainer) -> None:
        counter = trainer.counter
        # Tracing slows a step severalfold, so traced steps are timed only if there are no others.
        self._is_short = (counter.total_steps or 10**9) - counter.step <= _WARM_UP + _TRACED
        self._trace_from = counter.step + (0 if self._is_short else _WARM_UP)

    def after_phase(self, trainer: Trainer, phase: Phase) -> None:
        if trainer.device.type != "cpu":
            torch.accelerator.synchronize(trainer.device)
        now = time.perf_counter()
        if self._mark is not None and (self._profiler is None or self._is_short):
            self._seconds[phase] += now - self._mark
            self._steps += phase == "optimizer"
        self._mark = now

    def on_epoch_start(self, trainer: Trainer) -> None:
        self.after_phase(trainer, "hooks")

    def on_step_start(self, trainer: Trainer) -> None:
        self.after_phase(trainer, "data")
        if trainer.counter.step == self._trace_from and self.trace is not None:
            self._profiler = torch.profiler.profile(record_shapes=True, acc_events=True)
            self._profiler.start()
        elif trainer.counter.step == self._trace_from + _TRACED:
            self._finish_trace()
        self._mark = time.perf_counter()

    def on_evaluation_start(self, trainer: Trainer) -> None:
        self.after_phase(trainer, "hooks")

    def on_evaluation_end(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        self.after_phase(trainer, "evaluation")

    def _finish_trace(self) -> None:
        profiler, self._profiler = self._profiler, None
        if profiler is not None:
            profiler.stop()
            try:
                profiler.export_chrome_trace(str(self.trace))
            except (OSError, RuntimeError) as error:
                warn(f"The trace was not written: {error}")

    def on_train_end(self, trainer: Trainer) -> None:
        if self._steps:
            total = sum(self._seconds.values())
            rows: list[list[str | float]] = [
                [phase, seconds, 1000 * seconds / self._steps, round(100 * seconds / total)]
                for phase, seconds in (self._seconds | {"total": total}).items()
            ]
            columns = ["phase", "seconds", "ms a step", "%"]
            trainer.publish("profile", {"kind": "table", "columns": columns, "rows": rows})
        self._finish_trace()
