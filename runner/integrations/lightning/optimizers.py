"""A LightningModule's optimizers and schedulers, in the forms of `configure_optimizers`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from runner.common.types import ModelOutput, StateDict
from runner.errors import ConfigError, did_you_mean, warn
from runner.optim.scheduled import DEFAULT
from runner.optim.schedulers import Scheduler

if TYPE_CHECKING:
    from runner.integrations.lightning.driver import Driver

Closure = Callable[[], Tensor | None]


@dataclass
class Schedule:
    """Has the fields of Lightning's `LRSchedulerConfig`."""

    scheduler: Scheduler
    name: str | None = None
    interval: str = "epoch"
    frequency: int = 1
    reduce_on_plateau: bool = False
    monitor: str | None = None
    strict: bool = True


class ModuleOptimizers:
    """The module's optimizers and schedules. Empty until training calls `configure`."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self.module = driver, driver.module
        self.named: dict[str, Optimizer] = {}
        self.plain: list[Optimizer] = []
        self.wrapped: list[WrappedOptimizer] = []
        self.schedules: list[Schedule] = []
        self.updates = 0
        """Lightning's `global_step`, to which each optimizer's update adds one."""

    def configure(self) -> None:
        returned = self.module.configure_optimizers()
        self.plain, self.schedules = _read_optimizers(returned, self.is_automatic)
        names = map(str, range(len(self.plain))) if len(self.plain) > 1 else [DEFAULT]
        self.named = dict(zip(names, self.plain, strict=True))
        self.wrapped = [
            WrappedOptimizer(each, name, self._driver) for name, each in self.named.items()
        ]

    @property
    def is_automatic(self) -> bool:
        return bool(self.module.automatic_optimization)

    def step_schedulers(self, interval: str, done: int, plateau: bool) -> None:
        """Step the due schedulers. As in Lightning, `done` counts epochs, or an epoch's batches."""
        if not self.is_automatic:
            return
        for each in self.schedules:
            is_due = each.interval == interval and done % each.frequency == 0
            if not is_due or each.reduce_on_plateau != plateau:
                continue
            value = self._monitored(each) if plateau else None
            if value is not None or not plateau:
                self.module.lr_scheduler_step(each.scheduler, value)

    def _monitored(self, schedule: Schedule) -> Tensor | None:
        latest, name = self._driver.logbook.latest, str(schedule.monitor)
        own = float(latest[name]) if name in latest else None
        if found := [value for value in self._driver.ranks.gather(own) if value is not None]:
            return torch.tensor(sum(found) / len(found), dtype=torch.float64)
        message = f"A scheduler monitors '{name}', which the module hasn't logged so far."
        if schedule.strict:
            raise ConfigError(f"{message} {did_you_mean(name, latest)}")
        warn(f"{message} It waits until then.")
        return None


class WrappedOptimizer:
    """What `self.optimizers()` gives: an optimizer whose `step` goes through runner."""

    def __init__(self, optimizer: Optimizer, name: str, driver: Driver) -> None:
        vars(self).update(optimizer=optimizer, _name=name, _driver=driver)

    __class__ = property(lambda self: type(self.optimizer))

    def __getattr__(self, name: str) -> ModelOutput:
        return getattr(vars(self).get("optimizer"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.optimizer, name, value)

    def step(self, closure: Closure | None = None, **options: object) -> object:
        if (step := self._driver.step) is None:
            return closure() if closure else None
        return step.step_optimizer(self._name, closure, **options)

    @contextmanager
    def toggle_model(self, sync_grad: bool = True) -> Iterator[None]:
        self._driver.module.toggle_optimizer(self)
        yield
        self._driver.module.untoggle_optimizer(self)


def _read_optimizers(
    returned: ModelOutput, automatic: bool
) -> tuple[list[Optimizer], list[Schedule]]:
    parts: list[ModelOutput] = list(returned) if isinstance(returned, list | tuple) else [returned]
    given: list[tuple[object, str | None]]
    if len(parts) == 2 and isinstance(parts[0], list):
        optimizers = parts[0]
        given = [(each, None) for each in (parts[1] if isinstance(parts[1], list) else parts[1:])]
    else:
        groups = [each if isinstance(each, Mapping) else {"optimizer": each} for each in parts]
        for group in groups:
            _check_keys(group, ["optimizer", "lr_scheduler", "monitor"])
        optimizers = [group.get("optimizer") for group in groups]
        given = [(g["lr_scheduler"], g.get("monitor")) for g in groups if "lr_scheduler" in g]
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise ConfigError(
            "configure_optimizers must return an optimizer, a dict with `optimizer` and "
            "`lr_scheduler`, a list of either, or ([optimizers], [schedulers]). It returned "
            f"{', '.join(type(part).__name__ for part in parts) or 'an empty list'}."
        )
    if automatic and len(optimizers) > 1:
        raise ConfigError("Several optimizers need self.automatic_optimization = False.")
    return optimizers, [_schedule(each, monitor, automatic) for each, monitor in given]


def _schedule(given: object, monitor: str | None, automatic: bool) -> Schedule:
    settings: StateDict = dict(given) if isinstance(given, Mapping) else {"scheduler": given}
    _check_keys(settings, [each.name for each in fields(Schedule)])
    if not isinstance(settings.get("scheduler"), Scheduler):
        raise ConfigError(
            "configure_optimizers must give a scheduler with step, state_dict and "
            f"load_state_dict, not {type(settings.get('scheduler')).__name__}."
        )
    settings.setdefault("reduce_on_plateau", isinstance(settings["scheduler"], ReduceLROnPlateau))
    settings.setdefault("monitor", monitor)
    schedule = Schedule(**settings)
    if schedule.interval not in ("step", "epoch"):
        raise ConfigError(f"A scheduler's interval is step or epoch, not '{schedule.interval}'.")
    if automatic and schedule.reduce_on_plateau and schedule.monitor is None:
        raise ConfigError(
            "A plateau scheduler needs the name of a logged value. Have configure_optimizers "
            "return it as `monitor`, beside the scheduler."
        )
    return schedule


def _check_keys(given: Mapping[str, object], known: list[str]) -> None:
    for key in given:
        if key not in known:
            raise ConfigError(
                f"configure_optimizers gave the key '{key}'. {did_you_mean(key, known)}"
            )
