"""Checks that held-out rows, or a column, don't give the target away."""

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
from runner.common.files.paths import fixed_folder
from runner.common.words import override
from runner.data.frames.arrow import Strings, to_numpy
from runner.data.frames.dialect import Dialect
from runner.data.frames.frame import Column, Frame, read_strings
from runner.data.frames.names import show, show_all
from runner.data.frames.parsing import read_date
from runner.data.frames.sources import open_source
from runner.data.frames.sources.base import Source
from runner.data.frames.sources.files import has_parts, table_files
from runner.data.leaks import MOST_SHARED, as_scores, find_near_copies, standardised, unlikeness
from runner.data.splits import SPLITS
from runner.domains.tables.reader.options import Roles
from runner.errors import DataError

# A column's name only chooses whether it is examined, and how strictly. Its values decide.
_ID = re.compile(r".*\b(id|uuid|guid)\b.*")
_INDIVIDUAL = re.compile(
    r"(subj|subject|patient|participant|person|individual|respondent|user|customer|client|speaker"
    r"|writer|author|player|student|employee|animal|household|session|cust|child|worker|member"
    r"|donor|firm|company) ?(id|name|code|no|nr|nbr|num|number|key)?"
    r"|[psu]?id|nr|((full|last|sur) ?)?name"
)
_TIME = re.compile(r".*\b(date|datetime|timestamp)\b.*|time|t|ts|step|period|week")
_CALENDAR = ("year|yr", "quarter", "month|mnth", "day", "hour|hr|time", "minute")
_SPLIT_NAMES = {
    "train": "train(ing|set)?",
    "val": "val(id|idation)?|dev|eval",
    "test": "test(ing|set)?|holdout",
}
_PAIRS, _MOST_COLUMNS = 2000, 12


def check_part_names(table: Path) -> None:
    """Fail if the files of a training table are named for different splits."""
    root, found, is_plain = fixed_folder(table), dict[str | None, Path](), False
    for file in table_files(table) if has_parts(table) else ():
        name = file.relative_to(root)
        words = re.findall("[a-z]+", _name_words(str(name.parent / name.name.partition(".")[0])))
        named = [s for w in words for s, form in _SPLIT_NAMES.items() if re.fullmatch(form, w)]
        found.setdefault(named[-1] if named else None, file)
        is_plain |= bool(named) and len(words) == 1
    held = [split for split in SPLITS[1:] if split in found]
    # Without a training file beside it, a name like blood_test.csv proves nothing.
    train = found.get("train") or (found.get(None) if is_plain else None)
    if held and train:
        fixes = []
        for key, file in {"path": train, **{f"{s}_path": found[s] for s in held}}.items():
            # The pattern covers the parts whose names differ only in their numbers.
            pattern = re.sub(r"[\da-f-]{16,}|\d+", "*", str(file.relative_to(root)))
            fixes.append(override(f"data.{key}", root / pattern))
        findings.fail(
            "mixed_splits",
            f"{table} has files of several splits, and {found[held[-1]].relative_to(root)} would "
            f"be trained on. Name them apart, as in {' '.join(fixes)}.",
        )


def check_shared_groups(path: Path, dialect: Dialect, name: str, trained: pa.Array) -> None:
    """Fail if the held-out file at `path` has many rows of the groups in `trained`."""
    source = open_source(path, dialect, [name])
    if source.headerless or (own := source.match(name)) is None:
        return
    column = read_strings(source, [own]).strings(own).compact()
    is_shared = pc.is_in(column.values, value_set=trained)
    if (rows := int(column.counts()[to_numpy(is_shared)].sum())) > MOST_SHARED * len(column):
        findings.fail(
            "shared_groups",
            f"{rows:,} of the {len(column):,} rows of {path.name} are of groups that are trained "
            f"on: {show_all(column.values.filter(is_shared).to_pylist())} in column {show(own)} "
            "(data.group). Take those groups out of one of the files.",
        )


def note_leaks(
    source: Source, columns: dict[str, Column], targets: np.ndarray, train: np.ndarray
) -> None:
    """Warn of columns that give the target away by themselves, in a sample of `train`."""
    # Shuffled, so that the order of a file sorted by class can't settle ties.
    rows = np.random.default_rng(0).permutation(train)[:3000]
    sampled = targets[rows].reshape(len(rows), -1).T[:10]
    are_classes = targets.dtype.kind == "i"
    leaks = []
    for name, column in columns.items():
        if any(_gives_away(column[rows], target, are_classes) for target in sampled):
            leaks.append(name)
    if leaks:
        source.notes.append(
            f"{show_all(leaks)} alone {'gives' if len(leaks) == 1 else 'each give'} the target "
            "almost exactly, which may be a leak. Leave out what is not known at the time of "
            f"prediction: {source.adding('drop', *leaks[:5])}."
        )


def may_show_leak(name: str) -> bool:
    """Whether the name is that of an entity or of time."""
    return any(each.fullmatch(_name_words(name)) for each in (_ID, _INDIVIDUAL, _TIME))


def read_times(frame: Frame, name: str, columns: dict[str, Column]) -> np.ndarray:
    """A column of numbers or dates, as numbers. `columns` are those that are parsed already."""
    times = columns.get(name, frame.columns[name])
    if isinstance(times, np.ndarray):
        return times
    values, bad = frame.try_numbers(name)
    return frame.dates(name, "data.time takes dates or numbers.") if bad.any() else values


@dataclass
class NeighbourCheck:
    """Fails a random split if rows of one entity, or rows close in time, share their target."""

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
        entities = (n for n, codes in self._grouping_columns(10) if self._is_entity(n, codes))
        if entity := next(entities, None):
            found = f"rows with the same {show(entity)} give each other's target away"
            fix = override("data.group", entity)
            self._fail("split_entities", found, f"To score on new ones, set {fix}.")
        for name, moments in self._time_columns():
            if (key := self._series_key(name, moments)) is not None:
                found = f"rows that are close in {show(name)} give each other's target away"
                fix = override("data.time", name)
                if key:
                    fix += f", or for a new {show(key)}, {override('data.group', key)}"
                self._fail("split_in_time", found, f"To score on later rows, set {fix}.")
                return
        if not entity and self._is_in_sequence():
            numbers = ((n, c) for n, c in self.named.items() if isinstance(c, np.ndarray))
            counter = next((n for n, c in numbers if (np.diff(c) > 0).all()), None)
            found = "rows that follow each other are nearly the same, as in a series"
            fix = override("data.time", counter) if counter else "data.time to a column of order"
            self._fail("split_in_time", found, f"To score on later rows, set {fix}.")
        elif not entity and (advice := self._near_copies_advice()):
            found = "many rows are nearly copies of another, target and all"
            self._fail("split_entities", found, advice)

    def _fail(self, check: str, found: str, advice: str) -> None:
        file = self.frame.source.path.name
        findings.fail(check, f"{file}: {found}, and a random split parts them. {advice}")

    def _near_copies_advice(self) -> str | None:
        """The advice to give, if many rows are near copies of another."""
        numbers = (c for c in self.columns.values() if isinstance(c, np.ndarray))
        if (pairs := find_near_copies(numbers)) is None:
            return None
        near, far = (each[:, ~self._are_copies(*pairs[0])] for each in pairs)
        folds = np.arange(len(self.frame)) % 4
        if near.shape[1] < 25 or self._unlikeness("", near, far, folds)[0] > 0.5:
            return None
        same = {name: _are_equal(column, *near).mean() for name, column in self.named.items()}
        if 0 < len(differ := [name for name in self.columns if same[name] < 0.9]) <= 2:
            drop = self.frame.source.adding("drop", *differ)
            return f"They differ only in {show_all(differ)}. To keep them together, set {drop}."
        keys = (n for n in same if same[n] > 0.9 and _are_equal(self.named[n], *far).mean() < 0.1)
        fix = override("data.group", key) if (key := next(keys, None)) else "data.group to their id"
        return f"To keep them together, set {fix}."

    def _grouping_columns(self, fewest: int) -> Iterator[tuple[str, np.ndarray]]:
        """The columns with at least `fewest` recurring values, as codes with -1 for no value."""
        found = 0
        for name in sorted(self.named, key=lambda name: not may_show_leak(name)):
            column = self.named[name]
            is_time = self._is_time(name) or re.fullmatch("|".join(_CALENDAR), _name_words(name))
            if is_time or found == _MOST_COLUMNS:
                continue
            if isinstance(column, Strings):
                codes = np.where(column.blank(), -1, column.codes)
            elif name not in self.columns or may_show_leak(name) or _may_be_ids(column):
                codes = np.where(np.isnan(column), -1, _ranks(column))
            else:
                continue
            if np.count_nonzero(np.bincount(codes + 1)[1:] > 1) >= fewest:
                found += 1
                yield name, codes

    def _is_time(self, name: str) -> bool:
        read, written = self.named[name], self.frame.columns[name]
        is_date = isinstance(read, np.ndarray) and isinstance(written, Strings)
        if isinstance(read, Strings) and name not in self.columns:
            is_date = any(map(read_date, read.values[:3].to_pylist()))
        return is_date or bool(_TIME.fullmatch(_name_words(name)))

    def _is_entity(self, name: str, codes: np.ndarray) -> bool:
        stride = 1 + min(len(codes) // 50_000, codes.max() // 200)  # Sample the groups.
        order = self.random.permutation(np.flatnonzero((codes >= 0) & (codes % stride == 0)))
        order = order[np.argsort(codes[order], kind="stable")]
        near = np.stack([order[:-1], order[1:]])[:, np.diff(codes[order]) == 0]
        share = near.shape[1] * stride / len(codes)
        near = near[:, self.random.permutation(near.shape[1])[:_PAIRS]]
        differ = ~self._are_copies(*near)  # Exact copies are kept in one split anyway.
        if differ.sum() < 10 or share * differ.mean() < 0.25:
            return False
        near = near[:, differ]
        far = np.stack([near[0], self.random.choice(order, near.shape[1])])
        target, features = self._unlikeness(name, near, far, codes // stride % 4)
        words = _name_words(name)
        is_seen = name in self.columns or bool(self.texts) or (features < 0.5).sum() >= 2
        if _INDIVIDUAL.fullmatch(words):
            return target < 0.75 and is_seen
        if _ID.fullmatch(words):
            return (target < 0.05 and is_seen) or (target < 0.5 and (features < 0.5).mean() > 0.5)
        # A city predicts the target too, but unlike an entity's, its rows' features vary.
        alike = (features < 0.25).mean() if len(features) > 3 else 0
        return (target < 0.25 and alike > 0.75) or (target < 0.1 and alike > 0.5)

    def _is_in_sequence(self) -> bool:
        """Whether the rows are in time order, with the features and target as random walks."""
        wandering = 0
        for column in self.columns.values():
            head = column[:_PAIRS]
            if isinstance(head, np.ndarray) and len(head := head[~np.isnan(head)]) >= 50:
                # A random walk goes up and down, unlike a sorted column or a grid's. Ten of its
                # steps also lead further than one, unlike in a table that is sorted by class.
                steps, strides = np.diff(head), head[10:] - head[:-10]
                is_rough = min(np.mean(steps > 0), np.mean(steps < 0)) > 0.2
                wandering += bool(is_rough and steps.var() < strides.var() / 3)
        is_most = wandering >= max(3, len(self.columns) / 2)
        return is_most and self._series_key("", np.arange(len(self.frame))) is not None

    def _time_columns(self) -> Iterator[tuple[str, np.ndarray]]:
        """Columns that may be the time, each with the rank of each row's moment, or -1."""
        words = {name: _name_words(name) for name in self.named}
        calendar = [n for part in _CALENDAR for n in words if re.fullmatch(part, words[n])]
        dated = filter(self._is_time, self.named)
        # Reading a column must not settle how the file's dates and numbers are written.
        frame = replace(self.frame, conventions=copy.deepcopy(self.frame.conventions))
        for name in list(dict.fromkeys([*dated, *calendar[:1]]))[:3]:
            with suppress(DataError):
                times = read_times(frame, name, self.columns)
                ranks = _ranks(times)
                for finer in (self.named[each] for each in calendar if each != name):
                    if isinstance(finer, Strings):
                        finer = np.argsort(to_numpy(pc.sort_indices(finer.values)))[finer.codes]
                    ranks = _ranks(ranks * len(ranks) + _ranks(finer))
                if ranks.max() >= 9 and len(np.unique(times)) > 1:
                    yield name, np.where(np.isnan(times), -1, ranks)

    def _series_key(self, name: str, moments: np.ndarray) -> str | None:
        """The column that tells many time series apart, "" for one series, or None for none."""
        in_time = self.random.permutation(np.flatnonzero(moments >= 0))
        in_time = in_time[np.argsort(moments[in_time], kind="stable")]
        for key, codes in chain([("", np.zeros(len(moments), int))], self._grouping_columns(2)):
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
                if self._unlikeness(name, near, far, 4 * moments // (moments.max() + 1))[0] < 0.55:
                    return key if len(np.unique(codes[first])) >= 10 else ""
        return None

    def _are_copies(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.logical_and.reduce([_are_equal(c, first, second) for c in self.columns.values()])

    def _unlikeness(
        self, name: str, near: np.ndarray, far: np.ndarray, folds: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """The unlikeness of near rows' targets, and of each of their other features.

        Targets that are alike only because the features predict them are no leak. So the target's
        unlikeness is 1 unless the errors of a linear fit to the other `folds` are alike too.
        """
        rows, pairs = np.unique(np.stack([near, far]), return_inverse=True)
        near, far = pairs.reshape(2, 2, -1)
        scores, folds = as_scores(self.targets[rows]), folds[rows]
        target = float(np.median(unlikeness(scores, near, far)))
        others = [c[rows] for n, c in self.columns.items() if n != name and n not in self.texts]
        is_individual = _INDIVIDUAL.fullmatch(_name_words(name))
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
        if (error_unlikeness := float(np.median(unlikeness(errors, near, far)))) >= 0.75:
            return 1.0, features
        # A trend within each subject makes its targets differ, though their errors are alike.
        shared = (1 - error_unlikeness) * errors.var(0).sum()
        is_hidden = is_individual and shared > scores.var(0).sum() / 10
        return min(target, error_unlikeness) if is_hidden else target, features


def _name_words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def _ranks(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]


def _are_equal(column: Column, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    values = column.codes if isinstance(column, Strings) else column
    return np.isclose(values[first], values[second], 0, 0, equal_nan=True)


def _may_be_ids(numbers: np.ndarray) -> bool:
    """Whether numbers may be ids of entities: whole, and in runs or of about equal frequency."""
    head = numbers[:5000]
    sizes = np.unique(head, return_counts=True)[1]
    in_runs = np.count_nonzero(np.diff(head)) + 1 == len(sizes) <= len(head) / 2
    is_even = len(sizes) >= 20 and sizes.var() <= 1.5 * sizes.mean()
    return (in_runs or is_even) and bool((head == head.round()).all())


def _gives_away(column: Column, target: np.ndarray, are_classes: bool) -> bool:
    if isinstance(column, Strings):
        values = column.codes
    else:
        values, target = column[~np.isnan(column)], target[~np.isnan(column)]
    if len(values) < 20 or np.ptp(values) == 0 or np.ptp(target) == 0:
        return False
    if not are_classes and not isinstance(column, Strings):
        return bool(abs(np.corrcoef(values, target)[0, 1]) > 0.998)
    # Does each row's neighbour in the column's order have the same target?
    order = np.argsort(values, kind="stable")
    values, target = values[order], target[order]
    sizes = np.unique(target, return_counts=True)[1]
    if len(sizes) > len(values) / 5 or len(values) - sizes.max() < 5:
        return False
    changes = np.diff(target) != 0
    tolerance = 0.02 * (len(values) - sizes.max())
    if isinstance(column, Strings):
        same = np.diff(values) == 0
        return bool(same.mean() > 0.8 and (changes & same).sum() <= tolerance)
    return bool(changes.sum() <= len(sizes) - 1 + tolerance)
