"""Splits a table's rows: at random, by group, or by time."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.common.words import counted
from runner.data.splits import SplitPlan
from runner.data.table.collect import read_frame
from runner.data.table.frame import Column, Frame
from runner.data.table.names import show, show_all
from runner.data.table.options import Dialect
from runner.data.table.roles import Roles
from runner.data.table.sources import open_source
from runner.errors import DataError

Parts = dict[str, np.ndarray]


def split_rows(
    frame: Frame,
    roles: Roles,
    plan: SplitPlan,
    targets: np.ndarray | None,
    given: set[str],
    columns: dict[str, Column],
) -> Parts:
    """The rows of each split. `given` are the splits that have their own file."""
    labels = targets if targets is not None and targets.ndim == 1 else None  # Class ids.
    if name := roles.time:
        times = columns.get(name, frame.columns[name])
        if not isinstance(times, np.ndarray):
            values, bad = frame.try_numbers(name)
            times = frame.dates(name, "data.time takes dates or numbers.") if bad.any() else values
        return by_time(frame, name, times, plan, given)
    if roles.group:
        return by_group(frame, roles.group, plan, labels, given)
    return plan.split(len(frame), labels, has_val="val" in given, has_test="test" in given)


def by_group(
    frame: Frame, name: str, plan: SplitPlan, labels: np.ndarray | None, given: set[str]
) -> Parts:
    """A group stays in one split. Groups are stratified by their commonest class."""
    column = frame.strings(name).compact()
    _refuse_gaps(frame, name, "group", column.blank())
    groups = len(column.values)
    cuts_val, cuts_test = plan.val > 0 and "val" not in given, plan.test > 0 and "test" not in given
    needed = max(plan.folds, 1 + cuts_val) + cuts_test
    if groups < needed:
        raise DataError(
            f"Column {show(name)} (data.group) has {counted(groups, 'group')}, but the splits need "
            f"at least {needed}. Choose a finer column, or fewer splits or folds."
        )
    usual = None
    if labels is not None:
        classes = int(labels.max()) + 1
        each = column.codes.astype(np.int64) * classes + labels
        pairs, sizes = np.unique(each, return_counts=True)
        ranked = pairs[np.lexsort((sizes, pairs // classes))]
        usual = ranked[np.diff(ranked // classes, append=groups) > 0] % classes
    parts = plan.split(groups, usual, has_val="val" in given, has_test="test" in given)
    return {split: np.flatnonzero(np.isin(column.codes, part)) for split, part in parts.items()}


def by_time(frame: Frame, name: str, times: np.ndarray, plan: SplitPlan, given: set[str]) -> Parts:
    """Train, then val, then test in time. Rows of one moment stay together.

    With folds, time is cut into folds + 1 spans, and each fold is scored on the span that follows
    the ones it trains on.
    """
    _refuse_gaps(frame, name, "time", np.isnan(times))
    if "val" in given and plan.folds > 1:
        plan.split(len(times), has_val=True)  # Refuses, in the same words as for any data.
    order = np.argsort(times, kind="stable")
    starts = np.flatnonzero(np.diff(times[order]) > 0) + 1

    def cut(near: float, before: int) -> int:
        """The start of a moment that is nearest to a row."""
        possible = starts[starts < before]
        if not len(possible):
            raise DataError(
                f"Column {show(name)} (data.time) has "
                f"{counted(len(starts) + 1, 'different value')}, too few to cut into these splits. "
                "Choose a finer column, or fewer splits or folds."
            )
        return int(possible[np.argmin(np.abs(possible - near))])

    parts, rows = {}, len(times)
    end = rows
    if plan.test and "test" not in given:
        end = cut(rows * (1 - plan.test), rows)
        parts["test"] = order[end:]
    if plan.folds > 1:
        span, start = end / (plan.folds + 1), end
        for fold in reversed(range(plan.folds)):
            start, stop = cut(span * (fold + 1), start), start
            if fold == plan.fold:
                parts["val"], end = order[start:stop], start
    elif plan.val and "val" not in given:
        start = cut(end - rows * plan.val, end)
        parts["val"], end = order[start:end], start
    parts["train"] = order[:end]
    return {split: np.sort(part) for split, part in parts.items()}


def _refuse_gaps(frame: Frame, name: str, key: str, absent: np.ndarray) -> None:
    if absent.any():
        raise frame.error(
            int(np.argmax(absent)),
            f"column {show(name)} (data.{key}) has no value, so the row belongs to no split "
            f"({counted(int(absent.sum()), 'row')} in all). Fill it in.",
        )


def shared_groups(path: Path, dialect: Dialect, name: str, trained: pa.Array) -> list[str]:
    """A warning, if a split's own file has rows of the groups that are trained on."""
    source = open_source(path, dialect, [name])
    if source.headerless or (own := source.match(name)) is None:
        return []
    groups = read_frame(source, [own], set(source.names) - {own}).strings(own).compact().values
    shared = groups.filter(pc.is_in(groups, value_set=trained)).to_pylist()
    if not shared:
        return []
    return [
        f"{show_all(shared)} in column {show(own)} (data.group) also "
        f"{'has' if len(shared) == 1 else 'have'} training rows, which flatters this file's scores."
    ]
