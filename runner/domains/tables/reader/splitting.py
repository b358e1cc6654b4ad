"""Splits a table's rows at random, by group or by time."""

from collections.abc import Collection

import numpy as np

from runner.common import findings
from runner.common.words import counted
from runner.data.frames.frame import Column, Frame
from runner.data.frames.names import show
from runner.data.leaks import Input, find_copies
from runner.domains.tables.reader.leaks import NeighbourCheck, check_part_names, read_times
from runner.domains.tables.reader.options import Roles, Table
from runner.errors import DataError

Parts = dict[str, np.ndarray]


def split_rows(
    table: Table,
    frame: Frame,
    roles: Roles,
    columns: dict[str, Column],
    texts: Collection[str],
    targets: np.ndarray | None = None,
) -> Parts:
    """The rows of each split. `columns` are what the model gets, and `texts` the free texts."""
    check_part_names(frame.source.path)
    plan, has_val, has_test = table.plan, "val" in table.files, "test" in table.files
    labels = targets if targets is not None and targets.ndim == 1 else None  # Class ids.
    inputs = [_as_input(c, n in texts, len(texts) == len(columns)) for n, c in columns.items()]
    if roles.time:
        times = read_times(frame, roles.time, columns)
        parts = _by_time(table, frame, roles.time, times)
        if roles.group:
            parts = _by_time_and_group(table, frame, roles.group, times, parts)
    elif roles.group:
        parts = _by_group(table, frame, roles.group, labels)
    else:
        parts = plan.split(len(frame), labels, has_val=has_val, has_test=has_test, inputs=inputs)
        if targets is not None and len(parts) > 1:
            NeighbourCheck(frame, roles, columns, texts, targets).check()
        return parts
    if plan.copies == "together" and len(parts) > 1 and inputs:
        _leave_out_copies(parts, inputs if targets is None else [*inputs, targets])
    return parts


def _by_group(table: Table, frame: Frame, name: str, labels: np.ndarray | None) -> Parts:
    """Split so that a group stays together. Groups are stratified by their commonest class."""
    column = frame.strings(name).compact()
    _refuse_missing(frame, name, "group", column.blank())
    plan, given, groups = table.plan, table.files, len(column.values)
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


def _by_time(table: Table, frame: Frame, name: str, times: np.ndarray, key: str = "time") -> Parts:
    """Train, then val, then test in time. Rows of one moment stay together.

    With folds, time is cut into folds + 1 spans, and each fold is scored on the span that follows
    the ones it trains on.
    """
    _refuse_missing(frame, name, "time", np.isnan(times))
    plan, given = table.plan, table.files
    if "val" in given and plan.folds > 1:
        plan.split(len(times), has_val=True)  # Raises the usual error for this conflict.
    order = np.argsort(times, kind="stable")
    starts = np.flatnonzero(np.diff(times[order]) > 0) + 1

    def cut(near: float, before: int) -> int:
        """The position nearest to `near` at which the time changes."""
        possible = starts[starts < before]
        if not len(possible):
            raise DataError(
                f"Column {show(name)} (data.{key}) has "
                f"{counted(len(starts) + 1, 'different value')}, too few to cut into these splits. "
                "Choose a finer column, or fewer splits or folds."
            )
        return int(possible[np.argmin(np.abs(possible - near))])

    parts, rows, end = {}, len(times), len(times)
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


def _by_time_and_group(
    table: Table, frame: Frame, name: str, times: np.ndarray, timed: Parts
) -> Parts:
    """Split so that held-out rows are both later than training rows and of other groups."""
    column = frame.strings(name).compact()
    _refuse_missing(frame, name, "group", column.blank())
    middles = np.bincount(column.codes, times - times.min()) / column.counts()
    ties = np.random.default_rng(table.plan.seed).permutation(len(middles))
    ranks = np.argsort(np.lexsort((ties, middles)))[column.codes].astype(float)
    grouped = _by_time(table, frame, name, ranks, "group")
    parts = {split: np.intersect1d(rows, grouped[split], True) for split, rows in timed.items()}
    if empty := [split for split, rows in parts.items() if not len(rows)]:
        raise DataError(
            f"No row of '{empty[0]}' is apart from the other splits both in time and in "
            f"{show(name)}. Hold out more, or set only one of data.group and data.time."
        )
    if lost := sum(map(len, timed.values())) - sum(map(len, parts.values())):
        findings.decide(
            f"Held-out rows are later and of other groups, which leaves out {lost:,} of the "
            f"{len(frame):,} rows."
        )
    return parts


def _leave_out_copies(parts: Parts, values: list[Input]) -> None:
    """Drop held-out copies of training rows. Their group or time keeps them out of training."""
    if (originals := find_copies(values)) is None:
        return
    for name in sorted(parts.keys() - {"train"}):
        rows = parts[name]
        is_copy = np.isin(originals[rows], originals[parts["train"]])
        found = f"{is_copy.sum():,} of the {len(rows):,} {name} rows are copies of training rows"
        if is_copy.mean() > 0.5:
            findings.fail(
                "held_out_copies",
                f"{found}, in another group or at another time. Remove them, or if new rows will "
                "repeat old ones too, set split.copies=apart.",
            )
        elif is_copy.any():
            findings.decide(f"{found}, and are left out.")
            parts[name] = rows[~is_copy]


def _as_input(column: Column, is_text: bool, all_are_text: bool) -> Input:
    """The column for `find_copies`, which takes a list as content, such as free text."""
    if isinstance(column, np.ndarray):
        return column
    some = column.values[:100].to_pylist()
    is_text = is_text or sum(each.count(" ") for each in some) >= 4 * len(some)
    is_varied = all_are_text or 10 * len(column.values) > len(column)  # Place names are not.
    return column.codes.tolist() if is_text and is_varied else column.codes


def _refuse_missing(frame: Frame, name: str, key: str, absent: np.ndarray) -> None:
    if absent.any():
        raise frame.error(
            int(np.argmax(absent)),
            f"column {show(name)} (data.{key}) has no value, so the row belongs to no split "
            f"({counted(int(absent.sum()), 'row')} in all). Fill it in.",
        )
