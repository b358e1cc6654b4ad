"""The forms that `configure_optimizers` may return."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from runner.common.types import ModelOutput, StateDict
from runner.errors import ConfigError, did_you_mean
from runner.optim.schedulers import Scheduler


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


def read_optimizers(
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
    for key in (key for key in given if key not in known):
        raise ConfigError(f"configure_optimizers gave the key '{key}'. {did_you_mean(key, known)}")
