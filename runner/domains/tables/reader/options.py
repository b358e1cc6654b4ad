"""The options of `data=table`: checked, and matched to a file's columns."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Literal, Self, TypeAlias

from runner.common import findings
from runner.data.frames.dialect import Dialect
from runner.data.frames.names import show
from runner.data.frames.sources.base import Source
from runner.data.frames.sources.files import digest_table, has_parts, table_files
from runner.data.splits import SPLITS, SplitPlan
from runner.data.targets import TransformName
from runner.errors import ConfigError
from runner.store.migrations import split_key

Names = str | float | Sequence[str | float] | None
"""One name or several. YAML turns a name such as 2024 into a number."""
ColumnType: TypeAlias = Literal["numeric", "categorical", "date", "text", "id", "empty", "unused"]
"""Columns of the types `id`, `empty` and `unused` make no features."""
Kinds: TypeAlias = dict[str, ColumnType]
Policy: TypeAlias = Literal["error", "drop"]
POLICIES: tuple[Policy, ...] = ("error", "drop")


class Rules:
    """The rules by which a file is interpreted. A stored run keeps those of its `data.revision`."""

    def __init__(self, revision: int) -> None:
        self.refuses_data_as_header = revision >= 2
        self.sorts_labels_unquoted = revision >= 2
        """The label `'-1'` comes before `'1'`."""
        self.accepts_respellings = revision >= 2
        """In another file, `20` stands for the category `020`, and a blank for `NA`."""
        self.accepts_shortened_decimals = revision >= 3
        """In another file, `1.5` stands for the category `1.50`."""
        self.detects_disguised_numbers = revision >= 3
        """A column of numbers may turn out to hold dates, row numbers or codes for no value."""
        self.reads_names_as_categories = revision >= 3
        """Short texts that recur, such as the names of places, are categories and not text."""
        self.keeps_rare_categories = revision >= 3
        """Values beyond `max_categories` are encoded by their mean target."""
        self.merges_labels = revision >= 3
        """Labels that differ only in letter case or form are one class."""
        self.allows_rare_positive = revision >= 3
        self.orders_texts = revision >= 4
        """A text model gets its columns in the order that they are listed in, or a query first."""
        self.spares_end_token = revision >= 4
        """A text model's rows aren't padded with the token that they end with."""
        self.reads_chats_verbatim = revision >= 4
        """Prompts and chats are learnt as written, with a row's system prompt and tools."""


@dataclass
class Options:
    """The options that docs/tables.md describes, checked and normalised."""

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
    """Whether the rarer class is positive, where neither `positive` nor the labels tell."""
    target_transform: TransformName | None = None
    revision: int = 1

    @property
    def rules(self) -> Rules:
        return Rules(self.revision)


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

    def fingerprint_key(self) -> dict[str, object]:
        """The files' content and the settings. Defaults are omitted, since older runs lack them."""
        options = asdict(self.options)
        changed = [f.name for f in fields(Options) if options[f.name] != f.default]
        return {
            "content": {split: digest_table(path) for split, path in self.files.items()},
            "options": {name: options[name] for name in changed},
            "split": split_key(asdict(self.plan)),
        }

    def names_of_parts(self) -> list[list[Path]]:
        """The file names for a cache key, because cached messages mention them."""
        return [[path, *table_files(path)] for path in self.files.values() if has_parts(path)]

    def vouched_splits(self) -> list[str]:
        """The held-out splits that come from the training file, whose rows are checked here."""
        train = self.files["train"].resolve()
        return [name for name in SPLITS[1:] if self.files.get(name, train).resolve() == train]

    def reading(self, split: str) -> AbstractContextManager[object]:
        """Goes around reading a held-out file, so that the training file isn't reported twice."""
        is_checked = split in self.vouched_splits() and not self.options.dialect.skip
        return findings.recording() if is_checked else nullcontext()


@dataclass
class Roles:
    """The columns that the options name, as the file spells them."""

    targets: list[str]
    weight: str | None
    group: str | None
    time: str | None
    dropped: list[str]
    types: Kinds
    chosen: set[str] | None
    """The columns of `data.features`, if that is set."""

    @classmethod
    def find(cls, source: Source, options: Options) -> Self:
        targets = list(dict.fromkeys(source.find(name, "target") for name in options.target))
        named = {"weight": options.weight, "group": options.group, "time": options.time}
        found = (None if name is None else source.find(name, key) for key, name in named.items())
        weight, group, time = found
        dropped = [source.find(name, "drop") for name in options.drop]
        for name in targets:
            source.check_unique(name, dropped)
        chosen = options.features and {source.find(name, "features") for name in options.features}
        for key, names in (("drop", dropped), ("weight", [weight]), ("features", chosen or [])):
            if both := [show(name) for name in targets if name in names]:
                raise ConfigError(f"{both[0]} is in data.target, so it can't be in data.{key}.")
        types: Kinds = {}
        for kind, declared in options.types.items():
            for name in (source.find(name, kind) for name in declared):
                if (first := types.setdefault(name, kind)) != kind:
                    raise ConfigError(f"{show(name)} is in both data.{first} and data.{kind}.")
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
