"""Whether sweep.json has the shape that a resume relies on."""

from datetime import datetime

from runner.common.shapes import misfit
from runner.store.sweep_records import SweepRecord


def first_misfit(sweep: SweepRecord) -> str | None:
    """The key of the first value that is missing, of a wrong type, or a number of nothing."""
    if (key := misfit(sweep, SweepRecord)) is not None:
        return key
    trials, settings, best = sweep["trials"], sweep["settings"], sweep["best"]
    owners = {number: setting["number"] for setting in settings for number in setting["trials"]}
    holds = {
        "request": "request" in sweep,
        "workdir": "workdir" in sweep,
        "created": _is_time(sweep["created"]),
        "settings": all(each["number"] == n and each["trials"] for n, each in enumerate(settings)),
        "trials": all(each["number"] == n for n, each in enumerate(trials))
        and owners == {trial["number"]: trial["setting"] for trial in trials},
        "best": best is None or owners.get(best["trial"]) == best["setting"],
    }
    return next((key for key in holds if not holds[key]), None)


def _is_time(text: str) -> bool:
    try:
        return bool(datetime.fromisoformat(text))
    except ValueError:
        return False
