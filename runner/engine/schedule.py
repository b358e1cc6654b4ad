"""The schedules of hooks."""

import math
from dataclasses import dataclass

from runner.engine.counter import Counter
from runner.errors import ConfigError, did_you_mean

UNITS = ("epoch", "step", "minute", "never")


@dataclass(frozen=True)
class Schedule:
    """When a hook is due.

    Args:
        every: How many units lie between two due times.
        unit: `epoch`, `step`, `minute` of training, or `never`.
        start: The count at which it is first due. By default, that is `every`.
    """

    every: float = 1
    unit: str = "epoch"
    start: float | None = None

    def __post_init__(self) -> None:
        if self.unit not in UNITS:
            raise ConfigError(f"unit can't be '{self.unit}'. {did_you_mean(str(self.unit), UNITS)}")
        for name, value in (("every", self.every), ("start", self.start or 0)):
            if isinstance(value, bool) or not isinstance(value, int | float):
                raise ConfigError(f"{name} must be a number, not {value!r}.")
            if self.unit in ("epoch", "step") and value % 1:
                raise ConfigError(f"{name} must be a whole number of {self.unit}s, not {value}.")
        if not self.every > 0:
            raise ConfigError(
                f"every must be above 0, not {self.every}. To switch it off, use unit=never."
            )
        if (self.start or 0) < 0:
            raise ConfigError(f"start can't be negative, but is {self.start}.")

    def is_due(self, counter: Counter) -> bool:
        """Whether the step that `counter` has just completed makes it due."""
        if self.unit == "step":
            return self._is_due_at(counter.step)
        if self.unit == "epoch":
            return counter.epoch_ended and self._is_due_at(counter.epoch)
        if self.unit == "minute":
            return self._marks(counter.minutes) > self._marks(counter.minutes_before_step)
        return False

    def _is_due_at(self, count: int) -> bool:
        since_start = count - (self.start or 0)
        return since_start >= 0 and since_start % self.every == 0

    def _marks(self, minutes: float) -> int:
        """How many due times lie behind. A step seldom ends on one, so passing it counts."""
        first = self.start or self.every
        return max(0, math.floor((minutes - first) / self.every) + 1)
