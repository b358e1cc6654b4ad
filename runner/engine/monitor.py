"""The metric that decides which weights are best, and requests to end training early."""

import math
from collections.abc import Collection, Mapping
from typing import TypedDict

from runner.common.status import Direction, Status
from runner.distributed.ranks import Ranks
from runner.errors import ConfigError, closest, warn

_STOPS = (None, Status.EARLY_STOPPED, Status.PRUNED)


class MonitorState(TypedDict):
    value: float
    step: int | None
    best_value: float | None
    best_step: int | None


class Monitor:
    """Follows one metric, from evaluations or from `trainer.record`, and knows its best value.

    Args:
        metric: The metric's name, as in metrics.jsonl.
        mode: Whether `min` or `max` is better. `auto` takes what the evaluator declares.
        strict: Whether it is an error, not a warning, if the first evaluation lacks the metric.
    """

    def __init__(self, metric: str = "val/loss", mode: str = "auto", strict: bool = False) -> None:
        if mode not in ("auto", "min", "max"):
            raise ConfigError(f"monitor.mode must be auto, min or max, not '{mode}'.")
        self.metric, self.mode, self.strict = metric, mode, strict
        self.reset()

    def reset(self) -> None:
        self.value = math.nan
        self.step: int | None = None
        """The step that gave `value`."""
        self.best_value: float | None = None
        self.best_step: int | None = None

    def resolve_mode(self, directions: Mapping[str, Direction | None]) -> None:
        """Check the metric against the declared ones, and take its direction if mode is auto."""
        split, _, rest = self.metric.partition("/")
        in_first_set = f"{split}/{rest.partition('/')[2]}"  # val/noisy/loss is like val/loss.
        known = next((name for name in (self.metric, in_first_set) if name in directions), None)
        if known is None:
            # With a mode given, the user's code may record it, unless it looks like a typo.
            near = closest(self.metric, directions, cutoff=0.85)
            if self.mode == "auto" or (near and near.partition("/")[2] not in self.metric):
                raise ConfigError(self._unknown(directions))
        elif self.mode == "auto":
            if (direction := directions[known]) is None:
                raise ConfigError(
                    f"'{self.metric}' has no better direction. Set monitor.mode to min or max."
                )
            self.mode = direction

    @property
    def direction(self) -> Direction:
        return "max" if self.mode == "max" else "min"

    def report_missing(self, names: Collection[str], as_error: bool) -> None:
        """Report that the metric is not among the values where it was expected."""
        if as_error:
            raise ConfigError(self._unknown(names))
        warn(self._unknown(names))

    def update(self, value: float, step: int) -> None:
        self.value, self.step = float(value), step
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
        """Whether the latest value is the best so far."""
        return self.step is not None and self.step == self.best_step

    def _unknown(self, names: Collection[str]) -> str:
        problem, advice = "nothing has recorded so far", ""
        if self.mode == "auto":
            problem = "no evaluator gives"
            advice = " For a value that your own code records, set monitor.mode too."
        hint = f" Did you mean '{match}'?" if (match := closest(self.metric, names)) else ""
        return (
            f"monitor.metric is '{self.metric}', which {problem}.{hint}\n"
            f"This run has: {', '.join(names)}.{advice}"
        )

    def state_dict(self) -> MonitorState:
        return MonitorState(
            value=self.value, step=self.step, best_value=self.best_value, best_step=self.best_step
        )

    def load_state_dict(self, state: MonitorState) -> None:
        vars(self).update(state)


class Stopping:
    """Requests to end training, which all of a run's processes must act on at the same step."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.signal = 0
        """The number of the signal that has asked for a checkpoint and an exit, if any has."""
        self.reset()

    def reset(self) -> None:
        self.status: Status | None = None
        """How the run ends, once a hook has asked and the processes have agreed."""
        self._asked: Status | None = None
        self.is_paused = False

    def on_signal(self, number: int) -> None:
        """Ask for a checkpoint and an exit. This is safe to call from a signal handler."""
        self.signal = number

    def pause(self) -> None:
        """Ask for a checkpoint and an exit after this step. As with a signal, no row is added."""
        self.is_paused = True

    def ask(self, status: str, too_late: bool) -> None:
        if status not in _STOPS[1:]:
            raise ConfigError(f"A run can stop as early_stopped or pruned, not as '{status}'.")
        if not too_late:
            self._asked = Status(status)
            if self._ranks.size == 1:
                self.status = self._asked

    def agree(self, flag: bool = False) -> tuple[int, bool]:
        """Stop if any process asked to. Returns any signal, and if any of several set `flag`."""
        if self._ranks.size == 1:
            return self.signal, False
        asked = _STOPS.index(self._asked or self.status)
        own = self.signal, asked, flag, self.is_paused
        signal, stop, anywhere, paused = self._ranks.all_reduce_max(*own)
        self.status, self.is_paused = _STOPS[int(stop)], bool(paused)
        if signal:
            self.signal = int(signal)
        return int(signal), bool(anywhere)
