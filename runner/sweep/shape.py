"""Whether sweep.json has the shape that a resume relies on."""

from datetime import datetime
from functools import cache
from types import UnionType
from typing import Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

from runner.common.status import Status
from runner.store.sweep_records import SweepRecord

_STATUSES = [status.value for status in Status]


def first_misfit(sweep: SweepRecord) -> str | None:
    """The key of the first value that is missing, of a wrong type, or a number of nothing."""
    if (key := _misfit(sweep, SweepRecord)) is not None:
        return key.lstrip(".")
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


@cache
def _fields(record: type) -> dict[str, object]:
    return get_type_hints(record, localns={"Json": object})


def _misfit(value: object, kind: object) -> str | None:
    """The path to what doesn't fit, which is empty for `value` itself."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        found = [_misfit(value, each) for each in arguments]
        return None if None in found else max(map(str, found))
    if isinstance(value, dict) and isinstance(kind, type) and is_typeddict(kind):
        if missing := set(getattr(kind, "__required_keys__", ())) - value.keys():
            return f".{min(missing)}"
        parts = [(key, value[key], each) for key, each in _fields(kind).items() if key in value]
    elif isinstance(value, dict) and origin is dict:
        parts = [(key, item, arguments[1]) for key, item in value.items()]
    elif isinstance(value, list) and origin is list:
        parts = [(str(n), item, arguments[0]) for n, item in enumerate(value)]
    elif origin is Literal or kind is Status:
        return None if value in (arguments or _STATUSES) else ""
    else:
        fits = kind in (object, type(value)) or (kind is float and type(value) is int)
        return None if fits else ""
    paths = ((key, _misfit(item, each)) for key, item, each in parts)
    return next((f".{key}{path}" for key, path in paths if path is not None), None)
