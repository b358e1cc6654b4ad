"""The metric that decides which weights are best."""

import math
from collections.abc import Collection, Mapping
from typing import TypedDict

from runner.common.direction import Direction
from runner.errors import ConfigError, closest, did_you_mean


class MonitorState(TypedDict):
    value: float
    step: int | None
    best_value: float | None
    best_step: int | None


class Monitor:
    """Follows one metric over the evaluations, and knows its best value.

    Args:
        metric: Its name, as in metrics.jsonl.
        mode: Whether `min` or `max` is better. `auto` takes what its evaluator declares.
    """

    def __init__(self, metric: str = "val/loss", mode: str = "auto") -> None:
        if mode not in ("auto", "min", "max"):
            raise ConfigError(f"monitor.mode must be auto, min or max, not '{mode}'.")
        self.metric = metric
        self.mode = mode
        self.reset()

    def reset(self) -> None:
        self.value = math.nan
        self.step: int | None = None
        """The step of the latest evaluation, which gave `value`."""
        self.best_value: float | None = None
        self.best_step: int | None = None

    def resolve_mode(self, directions: Mapping[str, str | None]) -> None:
        """Check the metric against the declared ones, and take its direction if mode is auto."""
        # With a mode given, an undeclared name may be one that the user's task reports.
        if self.metric not in directions and (
            self.mode == "auto" or closest(self.metric, directions, cutoff=0.85)
        ):
            raise self._unknown(directions)
        if self.mode == "auto":
            direction = directions[self.metric]
            if direction is None:
                raise ConfigError(
                    f"'{self.metric}' has no better direction. Set monitor.mode to min or max."
                )
            self.mode = direction

    @property
    def direction(self) -> Direction:
        return "max" if self.mode == "max" else "min"

    def update(self, metrics: Mapping[str, float], step: int) -> None:
        if self.metric not in metrics:
            raise self._unknown(metrics)
        self.value, self.step = metrics[self.metric], step
        if self.beats(self.value, self.best_value):
            self.best_value, self.best_step = self.value, step

    def beats(self, value: float, other: float | None, by: float = 0.0) -> bool:
        """Whether `value` is better by more than `by`. An undefined value never is."""
        if not math.isfinite(value):
            return False
        if other is None:
            return True
        return value > other + by if self.mode == "max" else value < other - by

    @property
    def improved(self) -> bool:
        """Whether the latest evaluation is the best so far."""
        return self.step is not None and self.step == self.best_step

    def _unknown(self, names: Collection[str]) -> ConfigError:
        return ConfigError(
            f"monitor.metric is '{self.metric}', which no evaluator gives. "
            f"{did_you_mean(self.metric, names)}\n"
            f"This run has: {', '.join(names)}. For a value of your own task, set monitor.mode too."
        )

    def state_dict(self) -> MonitorState:
        return MonitorState(
            value=self.value, step=self.step, best_value=self.best_value, best_step=self.best_step
        )

    def load_state_dict(self, state: MonitorState) -> None:
        vars(self).update(state)
