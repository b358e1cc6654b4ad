"""The order of a sweep's settings. A running sweep uses this too, so it imports little."""

from collections.abc import Iterable

from runner.common.status import Status
from runner.store.sweep_records import SettingRecord, SweepRecord, TrialRecord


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


def varied_keys(rows: Iterable[SettingRecord | TrialRecord]) -> list[str]:
    """The swept keys, in the order in which they first appear."""
    return list(dict.fromkeys(key for row in rows for key in row["params"]))
