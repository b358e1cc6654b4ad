"""Which of a file's columns the options name, and for what."""

from dataclasses import dataclass
from typing import Literal

from runner.data.table.names import show
from runner.data.table.options import ColumnType, Options
from runner.data.table.sources.base import Source
from runner.errors import ConfigError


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
