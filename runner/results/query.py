"""Filtering and sorting runs by their fields, settings and metrics."""

import json
import operator
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from runner.errors import UserError, did_you_mean
from runner.results.compare import label_of, options_of
from runner.results.entries import Entry

_CONDITION = re.compile(r"\s*([^=!<>]+?)\s*(==|!=|<=|>=|=|<|>)\s*(.*?)\s*", re.DOTALL)
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def is_condition(word: str) -> bool:
    return _CONDITION.fullmatch(word) is not None


def values_of(entry: Entry) -> dict[str, Any]:
    own = {name: getattr(entry, name) for name in ("id", "name", "kind", "status", "steps")}
    own |= {"epochs": entry.epochs, "best": entry.best and entry.best["value"]}
    own |= {"created": entry.created, "age": -entry.created, "label": label_of(entry)}
    metrics = {name: value for name, value in entry.metrics.items() if name != "lr"}
    return entry.settings | metrics | options_of(entry) | own


def select(entries: list[Entry], conditions: Sequence[str]) -> list[Entry]:
    """Those that meet every condition, such as `model=cnn` or `val/accuracy>0.9`."""
    if not (entries and conditions):
        return entries
    rows = [values_of(entry) for entry in entries]
    tests = [_test(condition, rows) for condition in conditions]
    return [e for e, row in zip(entries, rows, strict=True) if all(test(row) for test in tests)]


def _test(condition: str, rows: list[dict[str, Any]]) -> Callable[[dict[str, Any]], bool]:
    parts = _CONDITION.fullmatch(condition)
    if parts is None:
        raise UserError(f"'{condition}' is no condition. Write model=cnn, or 'val/loss<0.5'.")
    key, sign, text = parts.groups()
    _require(key, rows)
    if key in ("age", "created"):
        raise UserError(f"Runs can be sorted by {key}, but not filtered. Try --limit.")
    wanted = _plain(text)
    if sign not in _ORDERS:
        keys = ("name", "label") if key == "name" else (key,)  # The list may show its folder's.
        return lambda row: any(_equal(row.get(k), text, wanted) for k in keys) != (sign == "!=")
    if not _is_number(wanted):
        raise UserError(f"In '{condition}', {sign} needs a number on its right.")
    return lambda row: _is_number(row.get(key)) and _ORDERS[sign](row[key], wanted)


def _plain(text: str) -> Any:
    for read in (json.loads, float):
        with suppress(ValueError):
            return read(text)
    return text


def _equal(value: Any, text: str, wanted: Any) -> bool:
    if isinstance(value, str):
        return value == text or any(fnmatchcase(value, each) for each in text.split(","))
    if isinstance(wanted, str) and isinstance(value, list):  # evaluators=confusion_matrix
        return text in value or text.replace(" ", "") == f"[{','.join(map(str, value))}]"
    return value == wanted or (text[:1] != "[" and value in map(_plain, text.split(",")))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _require(key: str, rows: list[dict[str, Any]]) -> None:
    if not any(key in row for row in rows):
        known = list(dict.fromkeys(name for row in rows for name in row))
        ends = [name for name in known if name.endswith((f".{key}", f"/{key}"))]
        advice = f"Did you mean '{ends[0]}'?" if ends else did_you_mean(key, known)
        raise UserError(f"No run has a setting or metric '{key}'. {advice}")


def sort(entries: list[Entry], key: str, reverse: bool = False) -> list[Entry]:
    """A metric with the best first, anything else rising. Runs without the key come last."""
    entries = sorted(entries, key=lambda entry: entry.created, reverse=True)
    if key == "age" or not entries:
        return entries[::-1] if reverse else entries
    rows = [values_of(entry) for entry in entries]
    _require(key, rows)
    highest_first = any(entry.direction(key) == "max" for entry in entries)

    def order(pair: tuple[Entry, Any]) -> tuple[str, float, str]:
        entry, value = pair
        if key == "best" and entry.best:  # Values of different metrics are not ranked together.
            metric = entry.best["metric"]
            return metric, -value if entry.direction(metric) == "max" else value, ""
        if _is_number(value):
            return "", -value if highest_first else value, ""
        return "text", 0, str(value)

    pairs = [(entry, row.get(key)) for entry, row in zip(entries, rows, strict=True)]
    ranked = sorted((pair for pair in pairs if pair[1] is not None), key=order, reverse=reverse)
    return [entry for entry, _ in ranked] + [entry for entry, value in pairs if value is None]
