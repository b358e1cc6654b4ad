"""The one clock of a run."""

from typing import TypedDict

from runner.errors import ConfigError


class CounterState(TypedDict):
    step: int
    epoch: int
    epoch_began_at: int
    steps_per_epoch: int | None
    minutes: float


class Counter:
    """Counts completed steps. A step is one optimizer update.

    `step` and `epoch` count completed work. The `is_...` flags describe the step in progress, so
    they suit tasks and the `..._start` events. After a step, ask `epoch_ended` and `finished`.

    Args:
        steps_per_epoch: None for a stream whose end has not been seen yet.
        epochs: The budget in epochs.
        steps: The budget in steps. Give one or the other.
    """

    def __init__(
        self, steps_per_epoch: int | None, *, epochs: int | None = None, steps: int | None = None
    ) -> None:
        if (epochs is None) == (steps is None):
            given = "neither" if epochs is None else "both"
            raise ConfigError(f"Give the budget as either epochs or steps; got {given}.")
        sizes = {"epochs": epochs, "steps": steps, "steps_per_epoch": steps_per_epoch}
        for name, size in sizes.items():
            if size is not None and (type(size) is not int or size < 1):
                raise ConfigError(f"{name} must be a whole number of at least 1, not {size!r}.")
        self.steps_per_epoch = steps_per_epoch
        self._epoch_budget = epochs
        self._step_budget = steps
        self.reset()

    def reset(self) -> None:
        self.step = 0
        self.epoch = 0
        self._epoch_began_at = 0
        self.minutes = 0.0
        self.minutes_before_step = 0.0

    def start_at(self, *, epoch: int | None = None, step: int | None = None) -> None:
        """Jump to where this many epochs, or this many steps, are complete."""
        if self.steps_per_epoch is None:
            raise ConfigError("The counter can't jump while the length of an epoch is unknown.")
        if (epoch is None) == (step is None):
            raise ConfigError("Give either epoch or step to start at.")
        target = (step or 0) + (epoch or 0) * self.steps_per_epoch
        if not 0 <= target <= (self.total_steps or 0):
            raise ConfigError(f"Step {target} is outside the budget of {self.total_steps} steps.")
        self.step = target
        self.epoch = target // self.steps_per_epoch
        self._epoch_began_at = self.epoch * self.steps_per_epoch

    def advance(self, minutes: float | None = None) -> None:
        """Count a step, which ended after `minutes` of training in all."""
        if minutes is not None:
            self.minutes_before_step, self.minutes = self.minutes, minutes
        self.step += 1
        if self.step - self._epoch_began_at == self.steps_per_epoch:
            self.epoch += 1
            self._epoch_began_at = self.step

    def set_epoch_length(self, ends_epoch: bool) -> None:
        """Learn from a stream whether the coming step is the last of its epoch."""
        if ends_epoch:
            self.steps_per_epoch = self.step_in_epoch + 1
        elif self.steps_per_epoch is not None:
            self.steps_per_epoch = max(self.steps_per_epoch, self.step_in_epoch + 2)

    @property
    def next_step(self) -> int:
        return self.step + 1

    @property
    def next_epoch(self) -> int:
        return self.epoch + 1

    @property
    def step_in_epoch(self) -> int:
        return self.step - self._epoch_began_at

    @property
    def total_steps(self) -> int | None:
        if self._epoch_budget is None or self.steps_per_epoch is None:
            return self._step_budget
        return self._epoch_began_at + (self._epoch_budget - self.epoch) * self.steps_per_epoch

    @property
    def total_epochs(self) -> int | None:
        """The epochs that the budget reaches into; the last may be partial."""
        if self._step_budget is None or self.steps_per_epoch is None:
            return self._epoch_budget
        return self.epoch - (self._epoch_began_at - self._step_budget) // self.steps_per_epoch

    @property
    def fraction(self) -> float:
        """The share of the budget that is done. It is 1 after the last step."""
        total = self.total_steps
        return min(1.0, self.step / total) if total else 0.0

    @property
    def finished(self) -> bool:
        if self._step_budget is not None:
            return self.step >= self._step_budget
        return self.epoch >= (self._epoch_budget or 0)

    @property
    def epoch_ended(self) -> bool:
        """Whether the step just completed was the last of an epoch."""
        return self.step == self._epoch_began_at > 0

    @property
    def is_first_step(self) -> bool:
        return self.step == 0

    @property
    def is_last_step(self) -> bool:
        return self.next_step == self.total_steps

    @property
    def is_first_epoch(self) -> bool:
        return self.epoch == 0

    @property
    def is_last_epoch(self) -> bool:
        return self.next_epoch == self.total_epochs

    @property
    def is_first_step_of_epoch(self) -> bool:
        return self.step == self._epoch_began_at

    @property
    def is_last_step_of_epoch(self) -> bool:
        return self.step_in_epoch + 1 == self.steps_per_epoch or self.is_last_step

    def every_n_steps(self, n: int) -> bool:
        return self.step > 0 and self.step % n == 0

    def every_n_epochs(self, n: int) -> bool:
        return self.epoch_ended and self.epoch % n == 0

    def watched(self) -> "WatchedCounter":
        """A view of this counter that notes whether it is asked about the budget."""
        view = object.__new__(WatchedCounter)
        view.__dict__, view.has_told_budget = self.__dict__, False
        return view

    def state_dict(self) -> CounterState:
        """Holds only the position. The budget comes from the config, so a resume can extend it."""
        return {
            "step": self.step,
            "epoch": self.epoch,
            "epoch_began_at": self._epoch_began_at,
            "steps_per_epoch": self.steps_per_epoch,
            "minutes": self.minutes,
        }

    def load_state_dict(self, state: CounterState) -> None:
        self.step = state["step"]
        self.epoch = state["epoch"]
        self._epoch_began_at = state["epoch_began_at"]
        self.steps_per_epoch = state["steps_per_epoch"]
        self.minutes = self.minutes_before_step = state["minutes"]


class WatchedCounter(Counter):
    __slots__ = ("has_told_budget",)
    has_told_budget: bool

    def __getattribute__(self, name: str) -> object:
        if name in ("_epoch_budget", "_step_budget", "__dict__"):
            self.has_told_budget = True
        return super().__getattribute__(name)
