"""The order of a sweep's settings. A running sweep uses this too, so it imports little."""

from collections.abc import Iterable, Mapping

from runner.common.status import Status
from runner.store.sweep_records import Entrant, SettingRecord, SweepRecord, TrialRecord


def ranked(sweep: SweepRecord) -> list[SettingRecord]:
    """The settings, best first. One that was cut short never ranks above one that finished."""
    sign = -1 if sweep["mode"] == "max" else 1

    def order(setting: SettingRecord) -> tuple[bool, bool, bool, int, float]:
        status, mean, behind = setting["status"], setting["mean"], lag(setting.get("race"))
        is_short = status != Status.FINISHED
        return is_short, status == Status.FAILED, mean is None, behind, sign * (mean or 0)

    return sorted(sweep["settings"], key=order)


def lag(entrant: Entrant | None) -> int:
    """A sort key. A mean over fewer seeds may be luckier, but ranks behind those that went on."""
    return ("leader", "rival", "dropped", "out").index(entrant["role"]) if entrant else 0


def front_of(losses: Mapping[int, list[float]]) -> list[int]:
    """The keys of the rows that nothing beats, by being as low in each loss and lower in one."""
    front: list[int] = []
    for key, row in sorted(losses.items(), key=lambda item: item[1]):
        others = (losses[each] for each in front if losses[each] != row)
        if not any(all(a <= b for a, b in zip(other, row, strict=True)) for other in others):
            front.append(key)
    return sorted(front)


def losses_of(setting: SettingRecord, sweep: SweepRecord) -> list[float] | None:
    """A finished setting's objectives, signed so that lower is better. None if it lacks any."""
    values, modes = setting.get("objectives", {}), sweep.get("objectives", {})
    found = ((values.get(name), mode) for name, mode in modes.items())
    losses = [-value if mode == "max" else value for value, mode in found if value is not None]
    return losses if losses and len(losses) == len(modes) else None


def has_rank(setting: SettingRecord) -> bool:
    """Whether the setting finished with a value, so that it can be compared with others."""
    return setting["status"] == Status.FINISHED and setting["mean"] is not None


def is_repeated(sweep: SweepRecord) -> bool:
    return any(len(setting["trials"]) > 1 for setting in sweep["settings"])


def varied_keys(rows: Iterable[SettingRecord | TrialRecord]) -> list[str]:
    """The swept keys, in the order in which they first appear."""
    return list(dict.fromkeys(key for row in rows for key in row["params"]))
