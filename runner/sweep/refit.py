"""The command that trains a cross-validated setting on the rows of all its folds."""

import math
import statistics
from collections.abc import Sequence
from contextlib import suppress

from runner.errors import StoreError
from runner.store.run_folder import RunFolder
from runner.store.sweep_records import SettingRecord, TrialRecord
from runner.sweep.plan import Plan

_MOST_READ = 25


def refit_command(plan: Plan, setting: SettingRecord, trials: Sequence[TrialRecord]) -> str:
    """With nothing to validate on, it can't keep its best weights, so it stops where folds did."""
    settings = plan.compose(plan.parse(setting["overrides"])).settings
    changes: dict[str, object] = {"split.val": 0}
    if settings.split.folds > 1:
        changes |= {"split.folds": 1, "split.fold": 0}
    if settings.hooks.early_stop and settings.hooks.early_stop.patience is not None:
        changes["hooks.early_stop.patience"] = "null"
    if str((settings.scheduler or {}).get("_target_")).endswith("ReduceLROnPlateau"):
        changes["scheduler"] = "none"
    steps, epochs = _bests(trials[:_MOST_READ])
    if settings.trainer.epochs and epochs:
        changes["trainer.epochs"] = math.ceil(statistics.median(epochs))
    elif settings.trainer.steps and steps:
        more_rows = plan.options.folds / (plan.options.folds - 1)
        changes["trainer.steps"] = math.ceil(statistics.median(steps) * more_rows)

    def is_replaced(word: str) -> bool:
        key = word.lstrip("+").partition("=")[0]
        return key in changes or key.partition(".")[0] in changes

    kept = [word for word in plan.train_overrides(setting["overrides"]) if not is_replaced(word)]
    return plan.train_command([*kept, *(f"{key}={value}" for key, value in changes.items())])


def _bests(trials: Sequence[TrialRecord]) -> tuple[list[int], list[float]]:
    """The step and the epoch at which each trial was best."""
    steps, epochs = [], []
    for trial in trials:
        with suppress(StoreError, LookupError, TypeError, AttributeError, ZeroDivisionError):
            if (best := RunFolder(trial["dir"]).read_result().best) and best["step"] > 0:
                steps.append(best["step"])
                epochs += [best["step"] * trial["epochs"] / trial["steps"]] * bool(trial["epochs"])
    return steps, epochs
