"""The target and weight columns: checked against the task, and turned into arrays."""

import ast
import json
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from itertools import compress
from typing import ClassVar

import numpy as np

from runner.common.words import counted
from runner.data import inherited
from runner.data.frames.arrow import Strings
from runner.data.frames.frame import Frame
from runner.data.frames.names import fold_value, natural, override, show, show_all
from runner.data.frames.parsing import MISSING, looks_numeric
from runner.data.frames.sources.base import Source
from runner.data.misreads import distinct_values, find_codes
from runner.data.targets import TRANSFORMS, Targets, TransformName, is_wrong_positive
from runner.domains.tables.reader.encoders import FLAGS, NumericEncoder, flag_aliases, moments
from runner.domains.tables.reader.options import ColumnType, Options, Policy
from runner.errors import ConfigError, DataError

MAX_CLASSES = 10_000
_CODE = re.compile(r"-9{2,}(\.0)?")
_LIST = re.compile(r"(?:array\(|c|set)?[\[({](.*?)[\])}](?:,\s*dtype=\S+)?\)?", re.DOTALL)
_QUOTED = r""" "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*' """
_ITEM = re.compile(
    rf"(?:np\.\w+\()? ({_QUOTED}) \)? | np\.\w+\((.*?)\) | ([^,\s][^,]*)", re.VERBOSE
)


@dataclass
class Target(ABC):
    """The target columns. There is a subclass for each of `Targets` that a table can give."""

    is_numeric: ClassVar[bool] = False
    """Whether the cells are read as numbers, and not as they are spelled."""

    names: list[str]
    task: Targets
    classes: list[str] | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    dtype: str = "float32"
    weight: str | None = None
    missing_target: Policy = "error"
    unseen_label: Policy = "error"
    transform: TransformName | None = None
    """If set, `mean` and `std` describe the transformed values."""

    @property
    def outputs(self) -> int:
        return len(self.classes or self.names)

    def check(self, source: Source) -> None:
        """Refuse columns that can't give this form of target."""
        if not self.is_numeric and (listed := source.lists.intersection(self.names)):
            raise DataError(
                f"{source.path}: the target {show(listed.pop())} holds lists. For several "
                "labels a row, make it the only target, with task=multilabel."
            )

    def fit_column(self, frame: Frame, declared: Collection[str], options: Options) -> None:
        """Learn from all rows. `declared` are the targets whose type the user has set."""

    def fit_training_rows(self, source: Source, values: np.ndarray) -> None:
        """Learn from the encoded training rows."""

    def scaled(self, values: np.ndarray) -> np.ndarray:
        """Encoded targets, on the scale that a model is trained on."""
        return np.asarray(getattr(np, self.transform or "asarray")(values))

    def as_columns(self) -> list[NumericEncoder]:
        """Each target that is a quantity, to compare other files' values with training's."""
        return []

    @abstractmethod
    def encode(self, frame: Frame, names: list[str]) -> np.ndarray:
        """Class ids, with -1 for a label to leave out, or else a float64 column for each target."""

    @abstractmethod
    def summary(self, name: str) -> str: ...

    def labelled_rows(self, frame: Frame, names: list[str]) -> np.ndarray:
        """Which rows have every target. `names` are the targets as this file spells them."""
        keep = np.ones(len(frame), bool)
        for name in names:
            absent = self._absent(frame, name)
            if absent.any() and self.missing_target == "error":
                row = int(np.argmax(absent))
                raise frame.error(
                    row,
                    f"the target {show(name)} has no value ({counted(int(absent.sum()), 'row')} in "
                    "all). Fill it in, or leave such rows out with data.missing_target=drop. "
                    + frame.skip_advice(row),
                )
            keep &= ~absent
        return keep

    def _refuse_unseen(self, frame: Frame, row: int, label: str) -> None:
        if self.unseen_label == "error":
            raise frame.error(
                row,
                f"the label {show(label)} is not in the training file, whose classes are "
                f"{show_all(self.classes or [], 10)}. Correct it, or leave such rows out with "
                "data.unseen_label=drop.",
            )

    def _absent(self, frame: Frame, name: str) -> np.ndarray:
        return np.isnan(self.encode(frame, [name])[:, 0])


class ClassTarget(Target):
    def check(self, source: Source) -> None:
        if len(self.names) > 1:
            raise ConfigError(
                f"data.target has {len(self.names)} columns, but classification takes one. Add "
                "task=multilabel if each holds 0 or 1, or task=regression if they are quantities."
            )
        super().check(source)

    def fit_column(self, frame: Frame, declared: Collection[str], options: Options) -> None:
        name, source = self.names[0], frame.source
        column = frame.strings(name).compact()
        counts = column.counts()
        labels = column.values[: MAX_CLASSES + 1].to_pylist()
        where = f"{source.path}: the target {show(name)}"
        found = f"{len(counts):,} different values in {len(frame):,} rows"
        if not declared and any(re.match(r"""\[['"].*['"],?\s+['"]""", each) for each in labels):
            source.fail(
                "lists_as_classes",
                f"The target {show(name)} holds lists. For several labels a row, add "
                f"task=multilabel. If each is a class, set {source.adding('categorical', name)}.",
            )
        if not declared and _is_continuous(labels, counts):
            raise DataError(
                f"{where} is continuous, with {found} ({show_all(labels[:3])}), but the task is "
                "classification.\nAdd task=regression. If they really are classes, set "
                f"{source.adding('categorical', name)}."
            )
        if len(counts) > MAX_CLASSES or (not declared and 20 < len(counts) > 0.9 * len(frame)):
            raise DataError(
                f"{where} has {found}, too many to be classes (the limit is {MAX_CLASSES:,}, and "
                "classes must recur). Check data.target, or merge the rare labels."
            )
        sizes = dict(zip(labels, counts.tolist(), strict=True))
        if options.rules.merges_labels and not declared:
            sizes = _merged(source, name, sizes)
        if len(labels := list(sizes)) < 2:
            only = show(labels[0])
            raise DataError(f"{where} is {only} in every row, so there is nothing to learn.")
        self.classes, self.dtype = sorted(labels, key=natural), "int64"
        if options.rules.sorts_labels_unquoted:
            self.classes.sort(key=lambda label: natural(_unquoted(label)))
        if not declared:
            _check_labels(source, name, {label: sizes[label] for label in self.classes})
        spelled = _as_spelled_before(self.classes)
        if is_inherited := inherited.are_related(inherited.old_labels(), spelled):
            self.classes = inherited.labels(spelled)
        elif ordered := inherited.in_order_of_head(self.classes):
            self.classes, is_inherited = ordered, True
        if options.positive is not None:
            self.classes = _positive_last(self.classes, options.positive, where)
        elif options.rare_positive and len(labels) == 2 and not is_inherited:
            rare, common = self.classes
            if is_wrong_positive(self.classes, sizes[common] / len(frame)):
                self.classes.reverse()
                source.decide(
                    f"The positive class, with the id 1, is the rarer {show(rare)} "
                    f"({override('positive', common)} undoes it)."
                )

    def fit_training_rows(self, source: Source, values: np.ndarray) -> None:
        sizes = np.bincount(values, minlength=self.outputs)
        if absent := list(compress(self.classes or [], sizes == 0)):
            source.notes.append(
                f"No training row has the label {show_all(absent)}, so this run can't learn it."
            )

    def encode(self, frame: Frame, names: list[str]) -> np.ndarray:
        source, column = frame.source, frame.strings(names[0]).compact()
        classes = self.classes or []
        ids = {label: number for number, label in enumerate(classes)}
        spellings = _spellings(classes)
        labels = column.values.to_pylist()
        for label in labels[:MAX_CLASSES]:
            if label not in ids and (found := _class_of(label, spellings)) is not None:
                ids[label] = found
                if not source.dialect.binding:  # Training reports its merges itself.
                    source.decide(f"The label {show(label)} is read as {show(classes[found])}.")
        encoded = np.array([ids.get(label, -1) for label in labels], np.int64)[column.codes]
        if (encoded < 0).any():
            self._refuse_unseen(frame, row := int(np.argmax(encoded < 0)), column.at(row))
        return encoded

    def summary(self, name: str) -> str:
        return f"{self.outputs} classes: {', '.join((self.classes or [])[:12])}"

    def _absent(self, frame: Frame, name: str) -> np.ndarray:
        return frame.strings(name).blank()


class NumberTarget(Target):
    is_numeric = True

    def fit_column(self, frame: Frame, declared: Collection[str], options: Options) -> None:
        """Fail if a target has a value such as -999, which may be real or mean no value."""
        adding = frame.source.adding
        for name in (name for name in self.names if name not in declared):
            values = frame.numbers(name)
            if codes := find_codes(*distinct_values(values)):
                texts = [f"{code:.15g}" for code in codes]
                frame.source.fail(
                    "missing_code",
                    f"The target {show(name)} is {' or '.join(texts)} in "
                    f"{np.isin(values, codes).sum():,} of {len(values):,} rows, apart from its "
                    f"other values. If that means no value, set {adding('missing', *texts)} "
                    f"data.missing_target=drop. If it is real, set {adding('numeric', name)}.",
                )

    def fit_training_rows(self, source: Source, values: np.ndarray) -> None:
        scaled = self.scaled(values)
        mean, std = zip(*map(moments, scaled.T), strict=True)
        self.mean, self.std = list(mean), list(std)
        rounding = np.abs(self.scaled(values.astype(np.float32).astype(float)) - scaled).max(0)
        self.dtype = "float64" if (rounding > 1e-4 * np.array(std)).any() else "float32"

    def as_columns(self) -> list[NumericEncoder]:
        scales = zip(self.names, self.mean or (), self.std or (), strict=False)
        return [NumericEncoder(name, mean, std, False) for name, mean, std in scales]

    def encode(self, frame: Frame, names: list[str]) -> np.ndarray:
        fix = "If the target holds classes, use task=classification."
        values = np.stack([frame.numbers(name, fix) for name in names], axis=1)
        if self.transform and (low := values <= TRANSFORMS[self.transform].above).any():
            row, place = np.argwhere(low)[0]
            fix = "Train without data.target_transform"
            if np.nanmin(values) > -1:
                fix = "Train with data.target_transform=log1p, which takes 0"
            raise frame.error(
                row,
                f"the target {show(names[place])} is {values[row, place]:g}, which has no "
                f"{self.transform} ({counted(int(low.any(1).sum()), 'row')} in all). {fix}.",
            )
        return values

    def summary(self, name: str) -> str:
        assert self.mean and self.std
        place = self.names.index(name)
        if self.transform:
            return f"{self.transform}: {self.mean[place]:.3g}, std {self.std[place]:.3g}"
        return f"mean {self.mean[place]:.4g}, std {self.std[place]:.3g}"


class LabelTarget(Target):
    """A column of 0 and 1 for each label, or one column of lists: of labels, or of 0 and 1."""

    def check(self, source: Source) -> None:
        if len(self.names) > 1:
            super().check(source)

    def fit_column(self, frame: Frame, declared: Collection[str], options: Options) -> None:
        if not self._has_lists(frame, name := self.names[0]):
            self.classes = self.names
            return
        column, lists = _read_lists(frame, name)
        sizes = Counter[str]()
        for labels, count in zip(lists, column.counts().tolist(), strict=True):
            sizes.update(dict.fromkeys(labels, count))
        if not 0 < len(sizes) <= MAX_CLASSES:
            found = f"{len(sizes):,} different labels, and must have 1 to {MAX_CLASSES:,}"
            raise DataError(f"{frame.source.path}: the target {show(name)} has {found}.")
        are_flags = all(fold_value(label) in FLAGS for label in sizes)
        has_repeats = any(len(set(labels)) < len(labels) for labels in lists)
        if are_flags and (has_repeats or set(map(len, lists)) == {2}):
            self.classes = self._places(len(lists[column.codes[0]]))
            frame.source.decide(f"Each list in {show(name)} is a 0 or 1 for every label.")
            return
        kept = sizes if declared else _merged(frame.source, name, sizes)
        spelled = _as_spelled_before(sorted(kept, key=natural))
        if inherited.are_related(inherited.old_labels(), spelled):
            self.classes = inherited.labels(spelled)
        else:
            self.classes = inherited.in_order_of_head(spelled) or spelled

    def encode(self, frame: Frame, names: list[str]) -> np.ndarray:
        if not self._has_lists(frame, names[0]):
            return np.stack([self._flags(frame, name) for name in names], axis=1)
        (column, lists), classes = _read_lists(frame, names[0]), self.classes or []
        values = np.zeros((len(lists), len(classes)))
        ids, spellings = {label: n for n, label in enumerate(classes)}, _spellings(classes)
        has_flags = classes == self._places(len(classes))
        for code, labels in enumerate(lists):
            if has_flags:
                flags = [FLAGS.get(fold_value(label)) for label in labels]
                if len(flags) != len(classes) or None in flags:
                    wanted = f"a list with a 0 or 1 for each of {len(classes):,} labels"
                    raise frame.bad_cell(names[0], column.codes == code, wanted, "Correct it.")
                values[code] = flags
                continue
            for label in labels:
                if (found := ids[label] if label in ids else _class_of(label, spellings)) is None:
                    values[code] = np.nan
                    self._refuse_unseen(frame, int(np.argmax(column.codes == code)), label)
                    break
                values[code, found] = 1
        return values[column.codes]

    def labelled_rows(self, frame: Frame, names: list[str]) -> np.ndarray:
        keep = super().labelled_rows(frame, names)
        if self.classes and self.unseen_label == "drop" and keep.any():
            keep[keep] = ~np.isnan(self.encode(frame.where(keep), names)[:, 0])
        return keep

    def summary(self, name: str) -> str:
        if self.classes == self.names:
            return "0 or 1"
        return f"{self.outputs} labels: {', '.join((self.classes or [])[:12])}"

    def _absent(self, frame: Frame, name: str) -> np.ndarray:
        if self._has_lists(frame, name):
            return frame.strings(name).blank()
        return super()._absent(frame, name)

    def _has_lists(self, frame: Frame, name: str) -> bool:
        if len(self.names) > 1 or self.classes not in (None, self.names):
            return len(self.names) == 1
        return any(map(_LIST.fullmatch, frame.strings(name).values[:MAX_CLASSES].to_pylist()))

    def _places(self, count: int) -> list[str]:
        """The labels of lists of 0 and 1."""
        return [f"{self.names[0]}_{place}" for place in range(count)]

    def _flags(self, frame: Frame, name: str) -> np.ndarray:
        column = frame.strings(name).compact()
        texts = [fold_value(text) for text in column.values.to_pylist()]
        flags = [FLAGS.get(text, np.nan if text in MISSING else -1.0) for text in texts]
        values = np.array(flags, float)[column.codes]
        if (values < 0).any():
            fix = (
                "task=multilabel takes a column of 0 and 1 for each label, or one of lists such "
                "as [a, b]. Use task=regression for quantities, or task=classification for classes."
            )
            raise frame.bad_cell(name, values < 0, "0 or 1", fix)
        return values


TARGET_TYPES: dict[Targets, type[Target]] = {
    Targets.CLASS: ClassTarget,
    Targets.NUMBERS: NumberTarget,
    Targets.LABELS: LabelTarget,
}


def read_weights(frame: Frame, name: str) -> np.ndarray:
    weights = frame.numbers(name)
    if (bad := ~(weights >= 0)).any():
        row = int(np.argmax(bad))
        found = "missing" if np.isnan(weights[row]) else f"{weights[row]:g}"
        raise frame.error(row, f"the weight {show(name)} is {found}, but must be 0 or more.")
    return weights.astype(np.float32)


def infer_task(frame: Frame, names: list[str], declared: ColumnType | None) -> Targets:
    """How to encode the targets of a task that doesn't say: as classes, unless they can't be."""
    if declared in ("numeric", "categorical"):
        return Targets.NUMBERS if declared == "numeric" else Targets.CLASS
    column = frame.strings(names[0])
    labels = [label for label in column.values[:MAX_CLASSES].to_pylist() if label]
    continuous = len(names) > 1 or _is_continuous(labels, column.counts())
    return Targets.NUMBERS if continuous else Targets.CLASS


def _read_lists(frame: Frame, name: str) -> tuple[Strings, list[list[str]]]:
    """The column, and the items of each of its distinct cells."""
    column, lists = frame.strings(name).compact(), []
    for code, cell in enumerate(column.values.to_pylist()):
        if (items := _items(cell)) is None:
            fix = "Write one label as [a], and none as []."
            raise frame.bad_cell(name, column.codes == code, "a list of labels", fix)
        lists.append(items)
    return column, lists


def _items(cell: str) -> list[str] | None:
    """A list's items, as JSON, Python, NumPy, R, Spark or PostgreSQL prints them, or None."""
    if not (found := _LIST.fullmatch(cell)):
        return None
    items: list[str] = []
    for quoted, number, bare in _ITEM.findall(found[1]):
        if quoted:
            parse = json.loads if quoted[0] == '"' else ast.literal_eval
            try:
                items.append(parse(quoted).strip())
            except (ValueError, SyntaxError):
                return None
        elif re.search(r"""^['"]|[\[\]{}]|\.\.\.|^:|^(None|null|NULL|nan)\b""", bare):
            return None  # Nested, abridged, or with a gap.
        else:  # NumPy puts only spaces between numbers.
            words = (number or bare).split()
            are_values = all(looks_numeric(word) or word in ("True", "False") for word in words)
            items += words if are_values else [" ".join(words)]
    return [re.sub(r"^(-?\d+)\.0?$", r"\1", item) for item in items if item]


def _is_continuous(labels: list[str], counts: np.ndarray) -> bool:
    numeric = [label for label in labels if looks_numeric(label)]
    distinct, rows = len(counts), int(counts.sum())
    if distinct < 3 or len(numeric) < 0.9 * sum(label.lower() not in MISSING for label in labels):
        return False
    if any(not fold_value(label).lstrip("+-").isdecimal() for label in numeric):
        return distinct > 20 or distinct > rows / 2
    rare = float(np.mean(counts <= 2))
    return (distinct > 20 and rare > 0.25) or (distinct > 5 and distinct > 0.8 * rows)


def _unquoted(label: str) -> str:
    is_quoted = len(label) > 2 and label[0] == label[-1] and label[0] in "'\""
    return label[1:-1] if is_quoted else label


def _spellings(classes: list[str]) -> dict[str, int]:
    """The id for each folded spelling that can mean only one class."""
    folded = [fold_value(_unquoted(label)) for label in classes]
    uses = Counter(folded)
    ids = {text: number for number, text in enumerate(folded) if uses[text] == 1}
    return ids | {word: ids[own] for word, own in flag_aliases(folded).items() if own in ids}


def _class_of(label: str, spellings: dict[str, int]) -> int | None:
    return spellings.get(fold_value(_unquoted(label)))


def _as_spelled_before(labels: list[str]) -> list[str]:
    """The labels as the run of `init_from` spells them, such as `Yes` for `yes`."""
    old = [label for label in inherited.old_labels() if label not in labels]
    spellings = _spellings(old)
    places = ((label, _class_of(label, spellings)) for label in labels)
    return list(dict.fromkeys(label if at is None else old[at] for label, at in places))


def _positive_last(classes: list[str], positive: str, where: str) -> list[str]:
    if len(classes) != 2:
        raise DataError(f"{where} has {len(classes):,} classes, but data.positive is for two.")
    ids = _spellings(classes)
    found = classes.index(positive) if positive in classes else _class_of(positive, ids)
    if found is None:
        only = show_all(classes)
        raise DataError(f"{where} has no label {show(positive)} (data.positive), only {only}.")
    return [classes[1 - found], classes[found]]


def _merged(source: Source, name: str, sizes: dict[str, int]) -> dict[str, int]:
    """Merges the spellings of a label. Returns each class's size under its commonest one."""
    spellings: dict[str, list[str]] = {}
    for label in sorted(sizes, key=lambda label: (-sizes[label], label)):
        spellings.setdefault(fold_value(label), []).append(label)
    alike = [labels for labels in spellings.values() if len(labels) > 1]
    is_alphabet = len(spellings) > 9 and all(len(label) == 1 for label in sizes)
    if not alike or is_alphabet or len(spellings) == 1:
        return sizes
    undo = source.adding("categorical", name)
    source.decide(f"Labels such as {show_all(alike[0])} are one class ({undo} keeps them apart).")
    return {labels[0]: sum(map(sizes.__getitem__, labels)) for labels in spellings.values()}


def _check_labels(source: Source, name: str, sizes: dict[str, int]) -> None:
    """Fail for labels that seem to be missing values or quantities. `sizes` is in class order."""
    labels, confirm = list(sizes), source.adding("categorical", name)
    blanks = MISSING - {"none", "-", ".", "nil"}
    if absent := [each for each in labels if each.lower() in blanks or _CODE.fullmatch(each)]:
        source.fail(
            "missing_code",
            f"The target {show(name)} has the label {show_all(absent)}. If that means no value, "
            f"set {source.adding('missing', *absent)} data.missing_target=drop. If it is a class, "
            f"set {confirm}.",
        )
    counts = np.array(list(sizes.values()))
    are_numbers = all(re.fullmatch(r"-?(0|[1-9]\d*)(\.0)?", label) for label in labels)
    if not are_numbers or len(labels) <= 20 or counts.max() <= 1.5 * counts.min():
        return
    message = (
        f"The target {show(name)} has {len(labels):,} different numbers, from {labels[0]} to "
        f"{labels[-1]}, each a class. For a count or an amount, add task=regression. If they are "
        f"classes, set {confirm}."
    )
    # Real classes are numbered from 0 or 1, and neighbouring ones have unrelated sizes.
    least, most, logs = float(labels[0]), float(labels[-1]), np.log(counts)
    is_range = least not in (-1, 0, 1) and most - least < 1.2 * len(labels)
    if is_range or np.diff(logs).var() < 0.5 * logs.var():
        source.fail("numbers_as_classes", message)
    else:
        source.notes.append(message)
