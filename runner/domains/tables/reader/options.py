"""The options of `data=table`: checked, and matched to a file's columns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Literal, TypeAlias

from runner.data.frames.dialect import Dialect
from runner.data.frames.names import show
from runner.data.frames.sources.base import Source
from runner.data.frames.sources.files import digest_table, table_files
from runner.data.splits import SPLITS, SplitPlan
from runner.data.targets import TransformName
from runner.errors import ConfigError

Names = str | float | Sequence[str | float] | None
"""One name or several. YAML turns a name such as 2024 into a number."""
ColumnType: TypeAlias = Literal["numeric", "categorical", "date", "text", "id", "empty", "unused"]
"""Columns of the types `id`, `empty` and `unused` make no features."""
Policy: TypeAlias = Literal["error", "drop"]
POLICIES: tuple[Policy, ...] = ("error", "drop")


@dataclass(frozen=True)
class Rules:
    """The rules by which a file is interpreted. All apply today."""

    refuses_data_as_header: bool = True
    sorts_labels_unquoted: bool = True
    """The label `'-1'` comes before `'1'`."""
    accepts_respellings: bool = True
    """In another file, `20` stands for the category `020`, and a blank for `NA`."""
    accepts_shortened_decimals: bool = True
    """In another file, `1.5` stands for the category `1.50`."""
    detects_disguised_numbers: bool = True
    """A column of numbers may turn out to hold dates, row numbers or codes for no value."""
    reads_names_as_categories: bool = True
    """Short texts that recur, such as the names of places, are categories and not text."""
    keeps_rare_categories: bool = True
    """Values beyond `max_categories` are encoded by their mean target."""
    merges_labels: bool = True
    """Labels that differ only in letter case or form are one class."""
    allows_rare_positive: bool = True


_REVISION_2 = Rules(
    accepts_shortened_decimals=False,
    detects_disguised_numbers=False,
    reads_names_as_categories=False,
    keeps_rare_categories=False,
    merges_labels=False,
    allows_rare_positive=False,
)

_REVISION_1 = replace(
    _REVISION_2,
    refuses_data_as_header=False,
    sorts_labels_unquoted=False,
    accepts_respellings=False,
)

_OLD_RULES = {1: _REVISION_1, 2: _REVISION_2}
"""By `data.revision`. A stored run keeps the rules that it began with."""


@dataclass
class Options:
    """The options that `load_table` documents, checked and normalised."""

    task: str
    target: list[str]
    weight: str | None
    group: str | None
    time: str | None
    features: list[str] | None
    drop: list[str]
    types: dict[ColumnType, list[str]]
    """The columns that the user has declared to be of each type."""
    max_categories: int
    text_features: int | None
    missing_target: Policy
    unseen_label: Policy
    dialect: Dialect
    clip: bool = False
    positive: str | None = None
    rare_positive: bool = False
    target_transform: TransformName | None = None
    revision: int = 1

    @property
    def rules(self) -> Rules:
        return _OLD_RULES.get(self.revision, Rules())

    def as_key(self) -> dict[str, object]:
        """The options to fingerprint. Defaults are omitted, since older runs lack them."""
        unused = {f.name for f in fields(self) if getattr(self, f.name) == f.default}
        return {name: value for name, value in asdict(self).items() if name not in unused}


@dataclass(frozen=True)
class Table:
    """What the user asks of `data=table`. A plug-in's reader gets this too."""

    files: dict[str, Path]
    """The file of `train`, and those of `val` and `test` if they have their own."""
    options: Options
    plan: SplitPlan

    def source_files(self) -> list[Path]:
        """Every file that is read. A table may be a folder of parts."""
        return [file for path in self.files.values() for file in table_files(path)]

    def digests(self) -> dict[str, str]:
        """A hash of the content of each split's file."""
        return {split: digest_table(path) for split, path in self.files.items()}

    def vouched_splits(self) -> list[str]:
        """The held-out splits that come from the training file, whose rows are checked here."""
        train = self.files["train"].resolve()
        return [name for name in SPLITS[1:] if self.files.get(name, train).resolve() == train]


@dataclass
class Roles:
    """The columns that the options name, as the file spells them."""

    targets: list[str]
    weight: str | None
    group: str | None
    time: str | None
    dropped: list[str]
    types: dict[str, ColumnType]
    chosen: set[str] | None
    """The columns of `data.features`, if that is set."""

    @classmethod
    def find(cls, source: Source, options: Options) -> Roles:
        targets = list(dict.fromkeys(source.find(name, "target") for name in options.target))
        weight, group, time = (
            None if (name := getattr(options, key)) is None else source.find(name, key)
            for key in ("weight", "group", "time")
        )
        dropped = [source.find(name, "drop") for name in options.drop]
        for name in targets:
            source.check_unique(name, dropped)
        chosen = options.features and {source.find(name, "features") for name in options.features}
        for key, names in (("drop", dropped), ("weight", [weight]), ("features", chosen or [])):
            if both := [name for name in targets if name in names]:
                raise ConfigError(
                    f"{show(both[0])} is in data.target, so it can't be in data.{key}."
                )
        types: dict[str, ColumnType] = {}
        for kind, declared in options.types.items():
            for name in (source.find(name, kind) for name in declared):
                if types.setdefault(name, kind) != kind:
                    raise ConfigError(
                        f"{show(name)} is in both data.{types[name]} and data.{kind}."
                    )
        return cls(targets, weight, group, time, dropped, types, chosen or None)

    def of(self, name: str) -> Literal["target", "weight", "group", "dropped"] | None:
        """The role that keeps a column from being a feature, if it has one."""
        if name in self.targets:
            return "target"
        if name in (self.weight, self.group):
            return "weight" if name == self.weight else "group"
        if name in self.dropped or (self.chosen is not None and name not in self.chosen):
            return "dropped"
        return None
