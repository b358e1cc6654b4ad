"""Plug-ins: packages that add config options, commands, exporters and more. See docs/plugins.md.

A plug-in is a package with a `plugin.toml`, and perhaps a `conf/` folder. Both are read without
importing it, so a run loads only the plug-ins that it uses.
"""

import importlib.metadata
import importlib.util
import pkgutil
import re
import sys
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from runner.errors import ConfigError, closest

_PACKAGE = Path(__file__).parents[1]
_MANIFEST = "plugin.toml"
_ENTRY_POINTS = "runner.plugins"
_TABLES = (
    *("tasks", "evaluators", "hooks", "commands", "report_sections", "exporters", "facts"),
    *("example_inputs", "data_adapters", "model_transforms", "task_choosers", "array_targets"),
    "weight_readers",
    "config_translators",
)
"""The tables that the core reads. A plug-in may read others."""

CORE_CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
"""runner's own config files. A wheel has them inside the package."""


@dataclass(frozen=True)
class Extension:
    """One entry of a manifest's table, such as `hf` under `[exporters]`."""

    target: str
    """The object, as `module:name`."""
    help: str = ""
    """One line for lists, such as that of the commands."""
    when_imported: tuple[str, ...] = ()
    """The libraries whose objects the extension handles. It loads once one is imported."""
    when_named: tuple[str, ...] = ()
    """The packages whose configs a translator reads. It loads if a `_target_` is in one."""
    options: tuple[str, ...] = ()
    """The config keys that the extension adds to what it extends, such as `data=table`."""
    tasks: tuple[str, ...] = ()
    """The values of `facts.task` that the extension is for."""

    def load(self) -> object:
        module, _, name = self.target.partition(":")
        try:
            return pkgutil.resolve_name(self.target)
        except (ModuleNotFoundError, AttributeError) as error:
            if not f"{module}.{name}.".startswith(f"{error.name}.") and error.name != name:
                raise  # The entry is right, and the fault is in the code that it names.
            raise ConfigError(f"A {_MANIFEST} names {self.target}, but: {error}.") from None


@cache
def installed() -> dict[str, Path]:
    """Each plug-in's folder by its name: those that come with runner, then the entry points."""
    found = {file.parent.name: file.parent for file in sorted(_PACKAGE.glob(f"*/*/{_MANIFEST}"))}
    for point in sorted(importlib.metadata.entry_points(group=_ENTRY_POINTS), key=lambda p: p.name):
        spec = importlib.util.find_spec(point.module)
        folder = Path(spec.origin).parent if spec and spec.origin else None
        if folder is None or not (folder / _MANIFEST).is_file():
            raise ConfigError(
                f"The plug-in '{point.name}' names the package {point.module}, which is missing or "
                f"has no {_MANIFEST}. Install it again, or uninstall it."
            )
        found[point.name] = folder
    return found


def packages() -> list[str]:
    """The package of each plug-in, as it is imported."""
    own = (folder for folder in installed().values() if folder.parent.parent == _PACKAGE)
    points = importlib.metadata.entry_points(group=_ENTRY_POINTS)
    return [f"runner.{f.parent.name}.{f.name}" for f in own] + [point.module for point in points]


@cache
def extensions(table: str) -> dict[str, Extension]:
    """The entries that all manifests have in this table, by name."""
    found: dict[str, Extension] = {}
    for folder in installed().values():
        for name, entry in _manifest(folder).get(table, {}).items():
            if name in found:
                raise ConfigError(
                    f"{folder / _MANIFEST} has '{name}' under [{table}], and so has another "
                    f"plug-in, for {found[name].target}. Rename one, or uninstall it."
                )
            found[name] = entry
    return found


def active(table: str) -> Iterator[object]:
    """The objects of this table, less those that wait for a library which isn't imported."""
    for each in extensions(table).values():
        if not each.when_imported or any(name in sys.modules for name in each.when_imported):
            yield each.load()


def may_apply(table: str) -> bool:
    """Whether `active` could give anything, once the user's code has imported what it needs."""
    return any(
        not each.when_imported or any(map(importlib.util.find_spec, each.when_imported))
        for each in extensions(table).values()
    )


@cache
def conf_folders() -> list[Path]:
    """The folders of the installed config options, in the order of search."""
    folders = (folder / "conf" for folder in installed().values())
    return [CORE_CONF, *filter(Path.is_dir, folders)]


def conf_folder_of(file: Path) -> Path | None:
    """The installed `conf/` folder that holds `file`, or None for a user's own file."""
    return next(filter(file.is_relative_to, conf_folders()), None)


@cache
def option_targets() -> dict[str, str]:
    """Each `_target_` that an installed option names, with that option's group."""
    return {
        target: file.relative_to(folder).parts[0]
        for folder in conf_folders()
        for file in folder.rglob("*.yaml")
        for target in re.findall(r"_target_: ([\w.]+)", file.read_text(encoding="utf-8"))
    }


@cache
def _manifest(folder: Path) -> dict[str, dict[str, Extension]]:
    def extension(entry: str | dict[str, str]) -> Extension:
        return Extension(entry) if isinstance(entry, str) else Extension(**entry)  # type: ignore[arg-type]

    try:
        tables = tomllib.loads((folder / _MANIFEST).read_text(encoding="utf-8"))
        for table in tables.keys() - set(_TABLES):
            if meant := closest(table, _TABLES, 0.8):
                raise ConfigError(f"{folder / _MANIFEST} has [{table}]. Did you mean [{meant}]?")
        return {
            table: {name: extension(entry) for name, entry in entries.items()}
            for table, entries in tables.items()
        }
    except (tomllib.TOMLDecodeError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"{folder / _MANIFEST} must have tables of name = 'module:object': {error}"
        ) from None
