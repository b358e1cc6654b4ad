"""Splits a table's rows at random, by group or by time, and stops a random split that leaks."""

import copy
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.common import findings
from runner.common.files.patterns import fixed_folder
from runner.common.words import counted, override
from runner.data.frames.arrow import Strings, to_numpy
from runner.data.frames.collect import read_frame
from runner.data.frames.dates import read_date
from runner.data.frames.dialect import Dialect
from runner.data.frames.frame import Column, Frame
from runner.data.frames.names import show, show_all
from runner.data.frames.sources import open_source
from runner.data.frames.sources.files import has_parts, table_files
from runner.data.leaks import (
    MUCH,
    Input,
    as_scores,
    find_copies,
    find_near_copies,
    standardised,
    unlikeness,
)
from runner.data.splits import SPLITS, SplitPlan
from runner.domains.tables.reader.roles import Roles
from runner.errors import DataError

Parts = dict[str, np.ndarray]

# Names only choose which columns are examined, and how closely. The rows decide.
_ID = re.compile(r".*\b(id|uuid|guid)\b.*")
_INDIVIDUAL = re.compile(
    r"(subj|subject|patient|participant|person|individual|respondent|user|customer|client|speaker"
    r"|writer|author|player|student|employee|animal|household|session|cust|child|worker|member"
    r"|donor|firm|company) ?(id|name|code|no|nr|nbr|num|number|key)?"
    r"|[psu]?id|nr|((full|last|sur) ?)?name"
)
_MOMENT = re.compile(r".*\b(date|datetime|timestamp)\b.*|time|t|ts|step|period|week")
_CALENDAR = ("year|yr", "quarter", "month|mnth", "day", "hour|hr|time", "minute")
_SPLIT_NAMES = {
    "train": "train(ing|set)?",
    "val": "val(id|idation)?|dev|eval",
    "test": "test(ing|set)?|holdout",
}
_PAIRS, _MOST_COLUMNS = 2000, 12


def split_rows(
    frame: Frame,
    roles: Roles,
    plan: SplitPlan,
    targets: np.ndarray | None,
    given: set[str],
    columns: dict[str, Column],
    texts: Collection[str] = (),
) -> Parts:
    """The rows of each split.

    `given` are the splits that have their own file. `columns` are what the model gets, and
    `texts` names those of them that are free text.
    """
    _check_parts(frame.source.path)
    labels = targets if targets is not None and targets.ndim == 1 else None  # Class ids.
    inputs = [_as_input(c, n in texts, len(texts) == len(columns)) for n, c in columns.items()]
    if roles.time or roles.group:
        parts = _by_roles(frame, roles, plan, labels, given, columns)
        if plan.copies == "together" and len(parts) > 1 and inputs:
            _leave_out_copies(parts, inputs if targets is None else [*inputs, targets])
        return parts
    has_val, has_test = "val" in given, "test" in given
    parts = plan.split(len(frame), labels, has_val=has_val, has_test=has_test, inputs=inputs)
    if targets is not None and len(parts) > 1:
        _Neighbours(frame, roles, columns, texts, targets).check()
    return parts


def _by_roles(
    frame: Frame,
    roles: Roles,
    plan: SplitPlan,
    labels: np.ndarray | None,
    given: set[str],
    columns: dict[str, Column],
) -> Parts:
    if roles.time is None:
        return by_group(frame, str(roles.group), plan, labels, given)
    times = _times(frame, roles.time, columns)
    parts = by_time(frame, roles.time, times, plan, given)
    return _new_groups(frame, roles.group, times, parts, plan, given) if roles.group else parts


def _leave_out_copies(parts: Parts, values: list[Input]) -> None:
    """A copy under another group or time can't move to training, so it isn't scored."""
    if (originals := find_copies(values)) is None:
        return
    for name in sorted(parts.keys() - {"train"}):
        rows = parts[name]
        is_copy = np.isin(originals[rows], originals[parts["train"]])
        found = (
            f"{int(is_copy.sum()):,} of the {len(rows):,} {name} rows are copies of training rows"
        )
        if is_copy.mean() > 0.5:
            findings.fail(
                "held_out_copies",
                f"{found}, in another group or at another time. Remove them, or if new rows will "
                "repeat old ones too, set split.copies=apart.",
            )
        elif is_copy.any():
            findings.decide(f"{found}, and are left out.")
            parts[name] = rows[~is_copy]


def may_show_leak(name: str) -> bool:
    """Whether the name is that of an entity or of time."""
    return any(each.fullmatch(_words(name)) for each in (_ID, _INDIVIDUAL, _MOMENT))


def _check_parts(table: Path) -> None:
    """The parts of a table that is trained on must not be named for different splits."""
    root, found, is_plain = fixed_folder(table), dict[str | None, Path](), False
    for file in table_files(table) if has_parts(table) else ():
        name = file.relative_to(root)
        words = re.findall("[a-z]+", _words(str(name.parent / name.name.partition(".")[0])))
        named = [s for w in words for s, form in _SPLIT_NAMES.items() if re.fullmatch(form, w)]
        found.setdefault(named[-1] if named else None, file)
        is_plain |= bool(named) and len(words) == 1
    held = [split for split in SPLITS[1:] if split in found]
    # Without a training file beside it, a name like blood_test.csv proves nothing.
    train = found.get("train") or (found.get(None) if is_plain else None)
    if held and train:
        fixes = [_with_its_like("path", train, table)]
        fixes += [_with_its_like(f"{split}_path", found[split], table) for split in held]
        findings.fail(
            "mixed_splits",
            f"{table} has files of several splits, and {found[held[-1]].relative_to(root)} would "
            f"be trained on. Name them apart, as in {' '.join(fixes)}.",
        )


def _with_its_like(key: str, file: Path, table: Path) -> str:
    """The override for one part, and for those that differ from it only in their numbers."""
    root = fixed_folder(table)
    pattern = root / re.sub(r"[\da-f-]{16,}|\d+", "*", str(file.relative_to(root)))
    return override(f"data.{key}", pattern)


def _words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def _as_input(column: Column, is_text: bool, is_all: bool) -> Input:
    if isinstance(column, np.ndarray):
        return column
    some = column.values[:100].to_pylist()
    is_text = is_text or sum(each.count(" ") for each in some) >= 4 * len(some)
    is_content = is_text and (is_all or 10 * len(column.values) > len(column))  # Not place names.
    return column.codes.tolist() if is_content else column.codes


def _are_equal(column: Column, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    values = column.codes if isinstance(column, Strings) else column
    return np.isclose(values[first], values[second], 0, 0, equal_nan=True)


def _may_be_numbering(numbers: np.ndarray) -> bool:
    """Of firms, say: values that come in runs, or many whole ones of equal frequency."""
    head = numbers[:5000]
    sizes = np.unique(head, return_counts=True)[1]
    in_runs = np.count_nonzero(np.diff(head)) + 1 == len(sizes) <= len(head) / 2
    is_even = len(sizes) >= 20 and sizes.var() <= 1.5 * sizes.mean()
    return (in_runs or is_even) and bool((head == head.round()).all())


def _times(frame: Frame, name: str, columns: dict[str, Column]) -> np.ndarray:
    times = columns.get(name, frame.columns[name])
    if isinstance(times, np.ndarray):
        return times
    values, bad = frame.try_numbers(name)
    return frame.dates(name, "data.time takes dates or numbers.") if bad.any() else values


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


def by_time(
    frame: Frame, name: str, times: np.ndarray, plan: SplitPlan, given: set[str], key: str = "time"
) -> Parts:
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
                f"Column {show(name)} (data.{key}) has "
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


def _new_groups(
    frame: Frame, name: str, times: np.ndarray, timed: Parts, plan: SplitPlan, given: set[str]
) -> Parts:
    """Held-out rows are both later than the training rows and of other groups."""
    column = frame.strings(name).compact()
    _refuse_gaps(frame, name, "group", column.blank())
    middles = np.bincount(column.codes, times - times.min()) / column.counts()
    ties = np.random.default_rng(plan.seed).permutation(len(middles))
    ranks = np.argsort(np.lexsort((ties, middles)))[column.codes].astype(float)
    grouped = by_time(frame, name, ranks, plan, given, "group")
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


def _refuse_gaps(frame: Frame, name: str, key: str, absent: np.ndarray) -> None:
    if absent.any():
        raise frame.error(
            int(np.argmax(absent)),
            f"column {show(name)} (data.{key}) has no value, so the row belongs to no split "
            f"({counted(int(absent.sum()), 'row')} in all). Fill it in.",
        )


def check_shared_groups(path: Path, dialect: Dialect, name: str, trained: pa.Array) -> None:
    """`path` is a split's own file, and `trained` has the groups that are trained on."""
    source = open_source(path, dialect, [name])
    if source.headerless or (own := source.match(name)) is None:
        return
    column = read_frame(source, [own], set(source.names) - {own}).strings(own).compact()
    is_shared = pc.is_in(column.values, value_set=trained)
    if (rows := int(column.counts()[to_numpy(is_shared)].sum())) > MUCH * len(column):
        findings.fail(
            "shared_groups",
            f"{rows:,} of the {len(column):,} rows of {path.name} are of groups that are trained "
            f"on: {show_all(column.values.filter(is_shared).to_pylist())} in column {show(own)} "
            "(data.group). Take those groups out of one of the files.",
        )


@dataclass
class _Neighbours:
    """Asks whether rows of one entity, or rows next in time, tell each other's target."""

    frame: Frame
    roles: Roles
    columns: dict[str, Column]
    texts: Collection[str]
    targets: np.ndarray

    def __post_init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.named = {
            name: self.columns.get(name, column)
            for name, column in self.frame.columns.items()
            if name not in (*self.roles.targets, self.roles.weight)
        }

    def check(self) -> None:
        path = self.frame.source.path.name
        if entity := next((n for n, codes in self._keys(10) if self._is_entity(n, codes)), None):
            findings.fail(
                "split_entities",
                f"{path}: rows with the same {show(entity)} give each other's target away, and a "
                "random split parts them. To score on new ones, set "
                f"{override('data.group', entity)}.",
            )
        for name, moments in self._clocks():
            if (key := self._series(name, moments)) is not None:
                or_group = key and f", or for a new {show(key)}, {override('data.group', key)}"
                findings.fail(
                    "split_in_time",
                    f"{path}: rows that are close in {show(name)} give each other's target away, "
                    "and a random split parts them. To score on later rows, set "
                    f"{override('data.time', name)}{or_group}.",
                )
                return
        if not entity and self._is_in_sequence():
            numbers = ((n, c) for n, c in self.named.items() if isinstance(c, np.ndarray))
            counter = next((n for n, c in numbers if (np.diff(c) > 0).all()), None)
            fix = override("data.time", counter) if counter else "data.time to a column of order"
            findings.fail(
                "split_in_time",
                f"{path}: rows that follow each other are nearly the same, as in a series, and a "
                f"random split parts them. To score on later rows, set {fix}.",
            )
        elif not entity and (remedy := self._near_copies()):
            findings.fail(
                "split_entities",
                f"{path}: many rows are nearly copies of another, target and all, and a random "
                f"split parts them. {remedy}",
            )

    def _near_copies(self) -> str | None:
        """The fix, if rows have twins that no id was found for."""
        numbers = (c for c in self.columns.values() if isinstance(c, np.ndarray))
        if (pairs := find_near_copies(numbers)) is None:
            return None
        near, far = (each[:, ~self._are_copies(*pairs[0])] for each in pairs)
        if (
            near.shape[1] < 25
            or self._compare("", near, far, np.arange(len(self.frame)) % 4)[0] > 0.5
        ):
            return None
        same = {name: _are_equal(column, *near).mean() for name, column in self.named.items()}
        if 0 < len(differ := [name for name in self.columns if same[name] < 0.9]) <= 2:
            drop = self.frame.source.adding("drop", *differ)
            return f"They differ only in {show_all(differ)}. To keep them together, set {drop}."
        keys = (n for n in same if same[n] > 0.9 and _are_equal(self.named[n], *far).mean() < 0.1)
        fix = override("data.group", key) if (key := next(keys, None)) else "data.group to their id"
        return f"To keep them together, set {fix}."

    def _keys(self, fewest: int) -> Iterator[tuple[str, np.ndarray]]:
        """Columns whose values recur, with a number for each value and -1 for none."""
        worded = (
            name
            for name, column in self.named.items()
            if isinstance(column, Strings)
            or name not in self.columns
            or may_show_leak(name)
            or _may_be_numbering(column)
        )
        found = 0
        for name in sorted(worded, key=lambda name: not may_show_leak(name)):
            column = self.named[name]
            is_time = self._is_dated(name) or re.fullmatch("|".join(_CALENDAR), _words(name))
            if is_time or found == _MOST_COLUMNS:
                continue
            if isinstance(column, Strings):
                codes = np.where(column.blank(), -1, column.codes)
            else:
                codes = np.where(np.isnan(column), -1, np.unique(column, return_inverse=True)[1])
            if np.count_nonzero(np.bincount(codes + 1)[1:] > 1) >= fewest:
                found += 1
                yield name, codes

    def _is_dated(self, name: str) -> bool:
        read, written = self.named[name], self.frame.columns[name]
        is_date = isinstance(read, np.ndarray) and isinstance(written, Strings)
        if isinstance(read, Strings) and name not in self.columns:
            is_date = any(map(read_date, read.values[:3].to_pylist()))
        return is_date or bool(_MOMENT.fullmatch(_words(name)))

    def _is_entity(self, name: str, codes: np.ndarray) -> bool:
        stride = 1 + min(len(codes) // 50_000, codes.max() // 200)  # Some of many groups will do.
        order = self.random.permutation(np.flatnonzero((codes >= 0) & (codes % stride == 0)))
        order = order[np.argsort(codes[order], kind="stable")]
        near = np.stack([order[:-1], order[1:]])[:, np.diff(codes[order]) == 0]
        share = near.shape[1] * stride / len(codes)
        near = near[:, self.random.permutation(near.shape[1])[:_PAIRS]]
        differ = ~self._are_copies(*near)  # Copies stay together.
        if differ.sum() < 10 or share * differ.mean() < 0.25:
            return False
        near = near[:, differ]
        far = np.stack([near[0], self.random.choice(order, near.shape[1])])
        target, features = self._compare(name, near, far, codes // stride % 4)
        words = _words(name)
        is_seen = name in self.columns or bool(self.texts) or (features < 0.5).sum() >= 2
        if _INDIVIDUAL.fullmatch(words):
            return target < 0.75 and is_seen
        if _ID.fullmatch(words):
            return (target < 0.05 and is_seen) or (target < 0.5 and (features < 0.5).mean() > 0.5)
        # A city tells of the target too, but its rows are not all but the same.
        alike = (features < 0.25).mean() if len(features) > 3 else 0
        return (target < 0.25 and alike > 0.75) or (target < 0.1 and alike > 0.5)

    def _is_in_sequence(self) -> bool:
        """Whether the file's order is a clock, along which the features wander with the target."""
        wandering = 0
        for column in self.columns.values():
            head = column[:_PAIRS]
            if isinstance(head, np.ndarray) and len(head := head[~np.isnan(head)]) >= 50:
                # A sorted column only rises, and one of a grid mostly stands still. In a table that
                # is sorted by kind, ten steps lead no further than one.
                steps, strides = np.diff(head), head[10:] - head[:-10]
                is_rough = min(np.mean(steps > 0), np.mean(steps < 0)) > 0.2
                wandering += bool(is_rough and steps.var() < strides.var() / 3)
        is_most = wandering >= max(3, len(self.columns) / 2)
        return is_most and self._series("", np.arange(len(self.frame))) is not None

    def _clocks(self) -> Iterator[tuple[str, np.ndarray]]:
        """Columns that may be the time, each with the rank of each row's moment, or -1."""
        words = {name: _words(name) for name in self.named}
        calendar = [n for part in _CALENDAR for n in words if re.fullmatch(part, words[n])]
        dated = filter(self._is_dated, self.named)
        # Reading a column must not settle how the file's dates and numbers are written.
        frame = replace(self.frame, conventions=copy.deepcopy(self.frame.conventions))
        for name in list(dict.fromkeys([*dated, *calendar[:1]]))[:3]:
            with suppress(DataError):
                times = _times(frame, name, self.columns)
                ranks = np.unique(times, return_inverse=True)[1]
                for finer in (self.named[each] for each in calendar if each != name):
                    if isinstance(finer, Strings):
                        finer = np.argsort(to_numpy(pc.sort_indices(finer.values)))[finer.codes]
                    within = np.unique(finer, return_inverse=True)[1]
                    ranks = np.unique(ranks * len(ranks) + within, return_inverse=True)[1]
                if ranks.max() >= 9 and len(np.unique(times)) > 1:
                    yield name, np.where(np.isnan(times), -1, ranks)

    def _series(self, name: str, moments: np.ndarray) -> str | None:
        """None if the rows are no series. Else the column that tells many series apart, if any."""
        in_time = self.random.permutation(np.flatnonzero(moments >= 0))
        in_time = in_time[np.argsort(moments[in_time], kind="stable")]
        for key, codes in chain([("", np.zeros(len(moments), int))], self._keys(2)):
            order = in_time[np.argsort(codes[in_time], kind="stable")]
            places = self.random.permutation(len(order))[:_PAIRS]
            # Far rows are only as far as held-out ones would be, so a mere trend doesn't count.
            length = np.bincount(codes[order] + 1)[codes[order[places]] + 1]
            later = places + (length * self.random.uniform(0.05, 0.3, len(places))).astype(int) + 2
            places, later = places[later < len(order)], later[later < len(order)]
            first, second, third = order[places], order[places + 1], order[later]
            usable = (codes[first] == codes[third]) & ~self._are_copies(first, second)
            if usable.sum() >= max(20, len(places) / 4):
                near, far = (np.stack([first, other])[:, usable] for other in (second, third))
                if self._compare(name, near, far, 4 * moments // (moments.max() + 1))[0] < 0.55:
                    return key if len(np.unique(codes[first])) >= 10 else ""
        return None

    def _are_copies(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.logical_and.reduce([_are_equal(c, first, second) for c in self.columns.values()])

    def _compare(
        self, name: str, near: np.ndarray, far: np.ndarray, folds: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """The unlikeness of near rows' targets, and of each of their other features.

        Targets that are alike only because the features predict them are no leak. So the target's
        is 1 unless the errors of a linear fit to the other `folds` are alike too.
        """
        rows, pairs = np.unique(np.stack([near, far]), return_inverse=True)
        near, far = pairs.reshape(2, 2, -1)
        scores, folds = as_scores(self.targets[rows]), folds[rows]
        target = float(np.median(unlikeness(scores, near, far)))
        others = [c[rows] for n, c in self.columns.items() if n != name and n not in self.texts]
        is_individual = _INDIVIDUAL.fullmatch(_words(name))
        if (target > 0.75 and not is_individual) or not others:
            return target, np.ones(1)
        blocks = [
            as_scores(c.codes) if isinstance(c, Strings) else standardised(c[:, None])
            for c in others[:64]
        ]
        features = np.array([np.median(unlikeness(block, near, far)) for block in blocks])
        x = np.column_stack([*blocks, np.ones(len(rows))])
        errors, ridge = scores.copy(), np.eye(x.shape[1])
        for held in (folds == fold for fold in range(4)):
            seen = x[~held]
            errors[held] -= x[held] @ np.linalg.solve(seen.T @ seen + ridge, seen.T @ scores[~held])
        if (of_errors := float(np.median(unlikeness(errors, near, far)))) >= 0.75:
            return 1.0, features
        # A trend within each subject hides in the targets how alike their errors are.
        is_hidden = (
            is_individual and (1 - of_errors) * errors.var(0).sum() > scores.var(0).sum() / 10
        )
        return min(target, of_errors) if is_hidden else target, features
