"""Filtering and sorting runs by their fields, settings and metrics."""

import json
import operator
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import TypeGuard, TypeVar

from runner.common.status import Status
from runner.errors import UserError, did_you_mean
from runner.results.compare import label_of
from runner.results.entries import SHORT_DIGEST, RunEntry, RunOrSweep
from runner.results.settings import Settings
from runner.store.places import is_folder

_CONDITION = re.compile(r"\s*([^=!<>]+?)\s*(==|!=|<=|>=|=|<|>)\s*(.*?)\s*", re.DOTALL)
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_Entry = TypeVar("_Entry", bound=RunOrSweep)


class _Several(tuple[str, ...]):
    """Several values of one key, such as tags. A condition is met if any of them meets it."""


def split_words(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """The places to look in, and the conditions."""
    places = [word for word in words if not _CONDITION.fullmatch(word) or is_folder(word)]
    return places, [word for word in words if word not in places]


def key_of(condition: str) -> str:
    return re.split(r"[=!<>]", condition)[0].strip()


def status_conditions(asked: Sequence[str]) -> list[str]:
    """The condition that `--status` stands for."""
    names = [name for each in asked for name in each.split(",")]
    known = [status for status in Status if status not in (Status.PENDING, Status.SKIPPED)]
    for name in names:
        if name not in known:
            raise UserError(f"There is no status '{name}'. {did_you_mean(name, known)}")
    return [f"status={','.join(names)}"] if names else []


def _values(entry: RunOrSweep) -> Settings:
    """All that a condition or a sort key can name."""
    own: Settings = {"id": entry.id, "name": entry.name, "kind": entry.kind, "status": entry.status}
    own |= {"steps": 0, "epochs": 0, "best": entry.best and entry.best["value"]}
    own |= {"created": entry.created, "age": -entry.created, "label": label_of(entry)} | entry.costs
    # A user's setting that is called `tag`, `note` or `code` takes precedence over these.
    tags = _Several(entry.tags)
    labels: Settings = {"tag": tags, "tags": tags, "note": entry.note}
    labels["code"] = _Several(each["digest"][:SHORT_DIGEST] for each in entry.code_versions)
    if not isinstance(entry, RunEntry):
        return labels | own
    metrics = {name: value for name, value in entry.metrics.items() if name != "lr"}
    own |= {"steps": entry.steps, "epochs": entry.epochs}
    return {**labels, **entry.settings, **metrics, **entry.options, **own}


def select(entries: list[_Entry], conditions: Sequence[str]) -> list[_Entry]:
    """The entries that meet every condition, such as `model=cnn` or `val/accuracy>0.9`."""
    if not (entries and conditions):
        return entries
    rows = [_values(entry) for entry in entries]
    tests = [_predicate(condition, rows) for condition in conditions]
    return [e for e, row in zip(entries, rows, strict=True) if all(test(row) for test in tests)]


def _predicate(condition: str, rows: list[Settings]) -> Callable[[Settings], bool]:
    parts = _CONDITION.fullmatch(condition)
    if parts is None:
        raise UserError(f"'{condition}' is no condition. Write model=cnn, or 'val/loss<0.5'.")
    key, sign, text = parts.groups()
    _require_key(key, rows)
    if key in ("age", "created"):
        raise UserError(f"Runs can be sorted by {key}, but not filtered. Try --limit.")
    wanted = _parse_value(text)
    if sign not in _ORDERS:
        # `ls` may show the folder's name, and a user's own setting may be called `tag`.
        keys = {"name": ("name", "label"), "tag": ("tag", "tags")}.get(key, (key,))
        return lambda row: any(_equal(row.get(k), text, wanted) for k in keys) != (sign == "!=")
    if not _is_number(wanted):
        raise UserError(f"In '{condition}', {sign} needs a number on its right.")
    return lambda row: _is_number(value := row.get(key)) and _ORDERS[sign](value, wanted)


def _parse_value(text: str) -> object:
    for read in (json.loads, float):
        with suppress(ValueError):
            return read(text)
    return text


def _equal(value: object, text: str, wanted: object) -> bool:
    if isinstance(value, _Several):
        return any(_equal(each, text, wanted) for each in value) or not (value or text)
    if isinstance(value, str):
        return value == text or any(fnmatchcase(value, each) for each in text.split(","))
    if isinstance(wanted, str) and isinstance(value, list):  # evaluators=confusion_matrix
        return text in value or text.replace(" ", "") == f"[{','.join(map(str, value))}]"
    return value == wanted or (text[:1] != "[" and value in map(_parse_value, text.split(",")))


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _require_key(key: str, rows: list[Settings]) -> None:
    if not any(key in row for row in rows):
        known = list(dict.fromkeys(name for row in rows for name in row))
        ends = [name for name in known if name.endswith((f".{key}", f"/{key}"))]
        advice = f"Did you mean '{ends[0]}'?" if ends else did_you_mean(key, known)
        raise UserError(f"No run has a setting or metric '{key}'. {advice}")


def sort(entries: list[_Entry], key: str, reverse: bool = False) -> list[_Entry]:
    """Sort by a metric with the best first, or else in rising order. Missing values go last."""
    entries = sorted(entries, key=lambda entry: entry.created, reverse=True)
    if key == "age" or not entries:
        return entries[::-1] if reverse else entries
    rows = [_values(entry) for entry in entries]
    _require_key(key, rows)
    highest_first = any(entry.direction(key) == "max" for entry in entries)

    def order(pair: tuple[_Entry, object]) -> tuple[str, float, str]:
        entry, value = pair
        if not _is_number(value):
            return "text", 0, str(value)
        if key == "best" and entry.best:  # Values of different metrics are not ranked together.
            metric = entry.best["metric"]
            return metric, -value if entry.direction(metric) == "max" else value, ""
        return "", -value if highest_first else value, ""

    values = (None if row.get(key) in ((), "") else row.get(key) for row in rows)
    pairs = list(zip(entries, values, strict=True))
    ranked = sorted((pair for pair in pairs if pair[1] is not None), key=order, reverse=reverse)
    return [entry for entry, _ in ranked] + [entry for entry, value in pairs if value is None]
