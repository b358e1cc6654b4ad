"""Finds a file's columns: those that the options name, or those that a model was trained on."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

from runner.common.words import counted
from runner.data.frames.names import fold, show, show_all
from runner.data.frames.sources.base import Source
from runner.domains.tables.reader.options import ColumnType, Options
from runner.errors import ConfigError, DataError, closest


@dataclass
class Roles:
    """The options' columns, as the file spells them."""

    targets: list[str]
    weight: str | None
    group: str | None
    time: str | None
    dropped: list[str]
    types: dict[str, ColumnType]
    chosen: set[str] | None

    @classmethod
    def find(cls, source: Source, options: Options) -> "Roles":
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
        """Why a column makes no features, if it makes none."""
        if name in self.targets:
            return "target"
        if name in (self.weight, self.group):
            return "weight" if name == self.weight else "group"
        if name in self.dropped or (self.chosen is not None and name not in self.chosen):
            return "dropped"
        return None


def match_columns(source: Source, wanted: list[str], header: list[str]) -> list[str]:
    """The file's own name for each wanted column. `header` is all of the training file's."""
    own = {fold(name): name for name in source.names} | {name: name for name in source.names}
    taken = set(header) - set(wanted)
    found = {name: own.get(name) or own.get(fold(name)) for name in wanted}
    shared = Counter(found.values())
    absent = [
        name
        for name, match in found.items()
        # `a` does not stand in for `A` if the training file had both.
        if match is None or (match != name and (match in taken or shared[match] > 1))
    ]
    if absent and (not source.sparse or len(absent) == len(wanted)):
        near = closest(absent[0], sorted(set(source.names) - set(shared) - taken))
        hint = f"Is {show(near)} meant? Rename it." if near else f"It has {show_all(source.names)}."
        if not near and len(absent) == len(wanted) and source.names_look_like_data:
            hint += " If it has no header, add data.header=false."
        raise DataError(
            f"{source.path} lacks {show_all(absent)}, which the model was trained on. {hint}"
        )
    for own_name in found.values():
        source.check_unique(own_name, header)
    return [match or name for name, match in (found | dict.fromkeys(absent)).items()]


def name_by_position(source: Source, header: list[str], targets: list[str]) -> None:
    """Without a header, a file has the training file's columns, or those but the targets."""
    for names in (header, [name for name in header if name not in targets]):
        if len(names) == len(source.names):
            source.names = list(names)
            return
    raise DataError(
        f"{source.path} has no header and {counted(len(source.names), 'column')}, but the "
        f"training file had {len(header)}."
    )
