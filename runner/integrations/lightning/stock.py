"""Lightning's stock callbacks: which ones runner replaces, and which it refuses. The rest run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING

from runner.common import findings
from runner.errors import ConfigError
from runner.integrations.lightning.classes import own_methods, stock_names
from runner.integrations.lightning.logbook import short_name

if TYPE_CHECKING:
    from lightning.pytorch import Callback

_REPLACED = {
    "ModelCheckpoint": "checkpoints",
    "OnExceptionCheckpoint": "checkpoints",
    "ProgressBar": "progress display",
    "ModelSummary": "summary",
    "ThroughputMonitor": "timing",
    "BasePredictionWriter": "predict command",
}
_REFUSED = {
    "LearningRateFinder": "Sweep the module's rate, as in: runner sweep model.lr=1e-4,1e-3,1e-2",
    "BatchSizeFinder": "Set the data module's batch size, and trainer.accumulate.",
    "GradientAccumulationScheduler": "Set trainer.accumulate, which holds for the whole run.",
    "DeviceStatsMonitor": "Use trainer.profile=true.",
    "ModelPruning": "Prune with torch.nn.utils.prune in the module's setup, or after training.",
}


def in_order(given: Sequence[Callback], of_module: object) -> list[Callback]:
    """All callbacks in Lightning's order. The module's replace given ones of the same class."""
    own = list(of_module) if isinstance(of_module, Sequence) else [of_module] * bool(of_module)
    for each in (*given, *own):
        if "Callback" not in stock_names(each):
            raise ConfigError(
                f"{type(each).__name__} is no Lightning Callback. A runner.Hook goes under `hooks`."
            )
    kept = [each for each in given if not any(isinstance(new, type(each)) for new in own)]
    return sorted([*kept, *own], key=lambda each: "Checkpoint" in stock_names(each))


def running(callbacks: Sequence[Callback]) -> list[Callback]:
    """The callbacks that are called. Each of the others is reported."""
    found, replaced = [], {}
    for callback in callbacks:
        name, kinds = type(callback).__name__, stock_names(callback)
        if refused := kinds & _REFUSED.keys():
            advice = _REFUSED[min(refused)]
            findings.fail("lightning_callback", f"runner can't run {name}. Leave it out. {advice}")
        elif known := kinds & _REPLACED.keys():
            replaced[name] = _REPLACED[min(known)]
            own = [each for each in own_methods(type(callback)) if not each.startswith("__")]
            if own and "Checkpoint" in kinds:
                findings.fail(
                    "lightning_callback",
                    f"runner saves the checkpoints itself, so {name}.{min(own)} would not be "
                    "called. Do that work in a plain Callback, which may call "
                    "trainer.save_checkpoint.",
                )
        else:
            found.append(callback)
    if replaced:
        ours = ", ".join(dict.fromkeys(replaced.values()))
        findings.decide(f"In place of {', '.join(replaced)}, the run has runner's {ours}.")
    return found


def monitored(name: str) -> str:
    """The run's name for one in `callback_metrics`: `val/1/acc` for `val_acc/dataloader_idx_1`."""
    logged, _, number = name.partition("/dataloader_idx_")
    short = short_name(logged, "val")
    ours = f"val/{number}/{short}".replace("//", "/").removesuffix("_epoch")
    return name if short == logged else ours


def checkpoint_settings(arguments: Mapping[str, object]) -> dict[str, object]:
    """runner's settings for a ModelCheckpoint with these arguments."""
    settings: dict[str, object] = {}
    kept, monitor = arguments.get("save_top_k"), arguments.get("monitor")
    if isinstance(monitor, str):
        settings["monitor.metric"] = monitored(monitor)
        settings["monitor.mode"] = arguments.get("mode", "min")
        if isinstance(kept, int) and kept > 1:
            settings["hooks.checkpoint.best"] = kept
    if kept == -1:
        settings["hooks.checkpoint.keep"] = None
    for unit, name in (("step", "every_n_train_steps"), ("epoch", "every_n_epochs")):
        if (every := arguments.get(name)) and (unit, every) != ("epoch", 1):  # Both defaults.
            settings |= {"hooks.checkpoint.every": every, "hooks.checkpoint.unit": unit}
    if isinstance(interval := arguments.get("train_time_interval"), timedelta):
        minutes = interval.total_seconds() / 60
        settings |= {"hooks.checkpoint.every": minutes, "hooks.checkpoint.unit": "minute"}
    return settings


def settings_of(callbacks: Sequence[Callback]) -> dict[str, object]:
    """The settings that take the place of all the ModelCheckpoints. The first monitor counts."""
    settings: dict[str, object] = {}
    for callback in (each for each in callbacks if "ModelCheckpoint" in stock_names(each)):
        own = checkpoint_settings({k.removeprefix("_"): v for k, v in vars(callback).items()})
        first = settings.get("monitor.metric")
        if first and own.get("monitor.metric", first) != first:
            findings.fail(
                "lightning_callback",
                f"ModelCheckpoints monitor both {first} and {own['monitor.metric']}, but a run has "
                "best weights by one metric. Leave one out. To keep every checkpoint, set "
                "hooks.checkpoint.keep=null.",
            )
        settings = own | settings
    return settings
