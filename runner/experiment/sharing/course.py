"""A config's learning rates and its end, step by step, worked out without training."""

import copy
import hashlib
import math

from runner.common import findings
from runner.common.counter import Counter
from runner.common.types import StateDict
from runner.config import Config
from runner.engine.checks import epochs_in
from runner.engine.trainer import Trainer
from runner.experiment.assembly.optimizers import build_optimizers, optimizer_sections
from runner.experiment.assembly.training import Training
from runner.hooks import EarlyStop
from runner.optim.scheduled import ScheduledOptimizer
from runner.optim.schedulers import Unit

Optimizers = dict[str, ScheduledOptimizer]
_PARAMETERS = ("params", "param_names")


class Course:
    """Runs the config's own schedulers and early stopping, on optimizers that never update.

    Args:
        config: A config with `training`'s facts. Only its budget and schedule may be others.
        stretch: A factor on the budget.
    """

    def __init__(
        self, config: Config, training: Training, trainer: Trainer, stretch: int = 1
    ) -> None:
        budget, loader = config.settings.trainer, training.data.loaders["train"]
        epochs, steps = (count and count * stretch for count in (budget.epochs, budget.steps))
        per_epoch = loader.steps_per_epoch(budget.accumulate)
        self.counter = Counter(per_epoch, epochs=epochs, steps=steps)
        is_scheduled = any(each.scheduler for each in optimizer_sections(config).values())
        if is_scheduled and config.settings.facts.total_steps != self.counter.total_steps:
            config = config.with_facts(total_steps=self.counter.total_steps)
        model, task = training.components.model, training.components.task
        with findings.recording():  # The trial that has this config reports them.
            length = epochs_in(loader, epochs, self.counter)
            self.optimizers = build_optimizers(config, model, task, length)
        self._schedules = [each.schedule for each in self.optimizers.values() if each.schedule]
        for schedule in self._schedules:
            schedule.follow_monitor(trainer.monitor.direction)
        section, self._monitor = config.settings.hooks.early_stop, trainer.monitor
        self.early_stop = EarlyStop(**dict(section)) if section else None
        self.can_stop = bool(section and section.patience is not None)
        self.has_stopped = False
        self.rates = rates_of(self.optimizers)
        """The rates of the next step."""
        self._used, self._history = list[object](), hashlib.sha256()

    def advance(self, value: float | None) -> None:
        """Go through a step, in the trainer's order. `value` is the monitor's, if it got one."""
        counter = self.counter
        if self.rates != self._used:
            self._used = self.rates
            self._history.update(repr((counter.step, self.rates)).encode())
        counter.advance()
        self._step_schedulers("step", counter.step)
        if counter.epoch_ended:
            self._step_schedulers("epoch", counter.epoch)
        if value is not None:
            self._step_schedulers("evaluation", counter.epoch, value)
            if self.early_stop and self.early_stop.runs_out(self._monitor, value):
                self.has_stopped = True

    def _step_schedulers(self, unit: Unit, done: int, value: float = math.nan) -> None:
        for schedule in self._schedules:
            if call := schedule.calls.get(unit):
                call(done, value)
                self.rates = rates_of(self.optimizers)

    @property
    def history(self) -> str:
        """A digest of the rates of all the steps so far."""
        return self._history.hexdigest()

    @property
    def next_step(self) -> tuple[list[object], bool, bool]:
        """What sets the next step apart. The last one evaluates, logs and saves out of turn."""
        return self.rates, self.counter.is_last_step, self.has_stopped

    @property
    def may_stop(self) -> bool:
        """Whether the next evaluation could end training."""
        stop = self.early_stop
        return stop is not None and stop.patience is not None and stop.waited + 1 >= stop.patience

    def state(self) -> StateDict:
        """The parts of a checkpoint of this step that are the course's own."""
        optimizers = {name: each.state_dict() for name, each in self.optimizers.items()}
        early_stop = self.early_stop and self.early_stop.state_dict()
        return copy.deepcopy({"optimizers": optimizers, "early_stop": early_stop})

    def has_settings_of(self, optimizers: Optimizers) -> bool:
        """Whether the real optimizers' settings are still only what their schedules made them."""
        return all(_settings(own) == _settings(optimizers[n]) for n, own in self.optimizers.items())


def rates_of(optimizers: Optimizers) -> list[object]:
    """All that torch's schedulers set."""
    groups = (group for each in optimizers.values() for group in each.optimizer.param_groups)
    return [(group.get("lr"), group.get("momentum"), group.get("betas")) for group in groups]


def adopt(checkpoint: StateDict, own: StateDict) -> None:
    """Put `own`, a course's state, into another trial's checkpoint of the same step."""
    for name, state in own["optimizers"].items():
        saved = checkpoint["step"]["optimizers"][name]
        old_groups, new_groups = (each["optimizer"]["param_groups"] for each in (saved, state))
        saved["optimizer"]["param_groups"] = [
            new | {key: old[key] for key in _PARAMETERS if key in old}
            for old, new in zip(old_groups, new_groups, strict=True)
        ]
        _replace(saved, "scheduler", state.get("scheduler"))
    _replace(checkpoint["hooks"], "early_stop", own["early_stop"])


def _settings(scheduled: ScheduledOptimizer) -> list[StateDict]:
    groups = scheduled.optimizer.param_groups
    return [{key: group[key] for key in group if key not in _PARAMETERS} for group in groups]


def _replace(state: StateDict, key: str, value: object) -> None:
    if value is None:
        state.pop(key, None)
    else:
        state[key] = value
