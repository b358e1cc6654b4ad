"""Comparing the settings of a sweep."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from runner.common.status import Status
from runner.store.sweep_records import SettingRecord, SweepRecord, TrialRecord

if TYPE_CHECKING:
    from runner.results.entries import RunEntry

COMPLETE = (Status.FINISHED, Status.EARLY_STOPPED)


def ranked(sweep: SweepRecord) -> list[SettingRecord]:
    """The settings, best first. One that was cut short never ranks above one that finished."""
    sign = -1 if sweep["mode"] == "max" else 1

    def order(setting: SettingRecord) -> tuple[bool, bool, bool, float]:
        status, mean = setting["status"], setting["mean"]
        return status != Status.FINISHED, status == Status.FAILED, mean is None, sign * (mean or 0)

    return sorted(sweep["settings"], key=order)


def has_rank(setting: SettingRecord) -> bool:
    """Whether the setting finished with a value, so that it can be compared with others."""
    return setting["status"] == Status.FINISHED and setting["mean"] is not None


def is_repeated(sweep: SweepRecord) -> bool:
    return any(len(setting["trials"]) > 1 for setting in sweep["settings"])


def has_moved_on(run: RunEntry, trial: TrialRecord) -> bool:
    """Whether the trial has been trained beyond what its sweep planned."""
    if trial["status"] not in (*COMPLETE, Status.PRUNED) or run.status is Status.DAMAGED:
        return False
    # The steps alone may agree: see `migrations.took_later_figures`.
    with suppress(LookupError, TypeError):
        for resume in run.record["resumes"]:
            if "trainer.epochs" in resume["changed"] or "trainer.steps" in resume["changed"]:
                return True
    return run.steps != trial["steps"] or not run.status.is_done


def varied_keys(rows: Iterable[SettingRecord | TrialRecord]) -> list[str]:
    """The swept keys, in the order in which they first appear."""
    return list(dict.fromkeys(key for row in rows for key in row["params"]))
