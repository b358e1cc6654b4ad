"""The folders that hold config files, presented to Hydra's defaults-list machinery."""

import importlib.util
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hydra._internal.config_repository import ConfigRepository
from hydra._internal.defaults_list import DefaultsList, create_defaults_list
from hydra.core.override_parser.types import Override
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.common import findings, plugins
from runner.common.files.yaml_files import read_text, read_yaml
from runner.common.trees import Tree, leaves, subtree
from runner.config import hydra_compat, limits, structured
from runner.config.imports import import_modules, make_importable
from runner.config.resolvers import Interpolator
from runner.config.schema import GROUPS
from runner.config.value_types import as_list
from runner.errors import ConfigError, did_you_mean, warn

ConfigDirs = str | Path | Sequence[str | Path] | None
"""One folder or several, of which the last that has a file wins."""
ROOT, BASE, PRIMARY = "_root_", "_base_", "_primary_"
ITEMS = "_items_"
"""The only key in the content of a file that is a YAML list."""
_LOADS_FOR_EACH = 2
"""Hydra loads each included file twice: for its package, and for its defaults list."""
_SUFFIXES = (".yaml", ".yml")
_ENTRY = re.compile(r"((?:(?:override|optional) +)*)(/?)([^@]+)(?:@(.*))?")
_READS = re.compile(r"(?m)^#\s*@reads\s+(.+)")
_PACKAGE = re.compile(r"(?m)^\s*#\s*@package\s+(\S+)")


@dataclass
class ConfigFile:
    """A file, or an entry of the ConfigStore."""

    path: Path | None
    content: Tree
    defaults: list[object]
    package: str | None = None
    before_groups: bool = False
    """Whether `_self_` precedes the groups that it chooses, so that they win over its values."""
    after_experiment: list[object] = field(default_factory=list)
    """The entries that follow both `experiment` and `_self_`, and so win over them."""
    entry: str | None = None
    """The name in the ConfigStore, if it is no file."""
    refused: list[str] = field(default_factory=list)
    """Errors for Hydra's own groups in the file's defaults list, such as hydra/launcher."""

    @property
    def shown(self) -> str:
        return f"the ConfigStore's {self.entry}" if self.entry else str(self.path)

    def chooses(self, group: str) -> bool:
        """Whether the file's defaults list picks an option of one of our groups."""
        return any(isinstance(each, dict) and _choice_of(group) in each for each in self.defaults)


class Sources(ConfigRepository):
    """Finds config files: in the user's folders in order, the ConfigStore, then installed ones.

    Every group is always in the root's defaults list. So wherever a file names an option of one,
    that is read as an override, and Hydra's order of precedence does the rest.

    Args:
        config_name: The main file, or its name in the ConfigStore, in place of config.yaml.
        searchpath: In place of the main file's `hydra.searchpath`.
        imports: Whether the modules that files name are imported.
        has_imports: Whether any such module has been imported already.
    """

    def __init__(
        self,
        folders: Sequence[Path],
        config_name: str | None,
        searchpath: object,
        imports: bool,
        has_imports: bool,
    ) -> None:
        self.sources = []
        self._imports, self._has_imports = imports, has_imports
        self._stored = structured.entries()
        primary = _find_primary(folders, config_name)
        self.base = base = _read(plugins.CORE_CONF / "config.yaml", "")
        self.primary = own = self._open(primary, "") if primary else ConfigFile(None, {}, [])
        in_file = subtree(own.content, "hydra").pop("searchpath", None)
        more = _searchpath_folders(in_file if searchpath is None else searchpath, own.content)
        self.folders = [*folders, *more, *plugins.conf_folders()]
        chosen: Tree = {"optimizer": None}  # Above the task, so that a task can choose it.
        chosen |= {"evaluators": ["classification_error"], "task": "classification"}
        chosen["callbacks"] = []
        last = own.after_experiment
        own.defaults = [entry for entry in own.defaults if entry not in last]
        chosen |= _take_choices(base, *GROUPS) | _take_choices(own, "experiment")
        experiment = {"experiment": chosen.pop("experiment")}
        # Hydra reads this from the end, and the first choice for a group that it meets stands.
        groups = [{group: option} for group, option in chosen.items()]
        root = ConfigFile(None, {}, [BASE, *groups, PRIMARY, experiment, *last, "_self_"])
        self._files: dict[str, ConfigFile | None] = {ROOT: root, BASE: base, PRIMARY: own}
        self._results: dict[str, ConfigResult] = {}
        self._loads = Counter[str]()

    def file(self, name: str) -> ConfigFile | None:
        if name not in self._files:
            if (found := self._find(name)) is None:
                return None  # A module that is imported later may yet store it.
            self._files[name] = self._open(found, name.rpartition("/")[0])
        return self._files[name]

    def _find(self, name: str) -> Path | str | None:
        path, entry = _find_file(self.folders, name), name.removesuffix(".yaml")
        if path and (folder := plugins.conf_folder_of(path)):
            others = [each for each in plugins.conf_folders() if each != folder]
            if twin := _find_file(others, name):
                raise ConfigError(f"{entry} is both {path} and {twin}. Rename the plug-in's file.")
        if entry not in self._stored or (path and not plugins.conf_folder_of(path)):
            return path
        if path is None or self._has_imports:
            return entry
        # The script that calls runner may have filled the store for a Hydra program of its own.
        findings.fail(
            "stored_config",
            f"{entry} is both built in and in the ConfigStore. To use yours, name the module that "
            "stores it: imports=[MODULE].",
        )
        return path

    def _open(self, found: Path | str, folder: str) -> ConfigFile:
        if isinstance(found, Path):
            file = _read(found, folder)
        else:
            entry = self._stored[found]
            content = structured.content_of(entry.node)
            file = _sort_defaults(ConfigFile(None, content, [], entry.package, entry=found), folder)
        is_global = file.package == "_global_" or not (folder or file.package)
        names = file.content.get("imports") if is_global and self._imports else None
        if names and "${" not in str(names):
            import_modules(names)
            self._stored, self._has_imports = structured.entries(), True
        return file

    def files_read(self) -> dict[str, Path]:
        return {name: file.path for name, file in self._files.items() if file and file.path}

    def defaults_list(self, overrides: list[Override]) -> DefaultsList:
        """All the files to merge, in order."""
        self._loads.clear()
        try:
            return create_defaults_list(self, ROOT, overrides, False, False)
        except RecursionError:
            raise self._endless("include one another in a circle, or too deeply") from None

    def _endless(self, problem: str) -> ConfigError:
        loads = Counter[str]()
        for name, count in self._loads.items():
            if (file := self._files.get(name)) and (file.path or file.entry):
                loads[os.path.normpath(file.shown)] += count
        names = [name for name, count in loads.most_common(3) if 2 * count > max(loads.values())]
        return ConfigError(
            f"The defaults lists {problem}. Named most often: {', '.join(names)}.\n"
            "A file can't include itself, directly or through others. For its own values, "
            "write _self_."
        )

    def load_config(self, config_path: str) -> ConfigResult | None:
        file = self.file(config_path)
        self._loads[config_path] += 1
        if self._loads.total() > limits.MOST_INCLUSIONS * _LOADS_FOR_EACH:
            raise self._endless(f"pass the limit of {limits.MOST_INCLUSIONS:,} files")
        if file is not None and config_path not in self._results:
            for _, entry in leaves(file.defaults, in_lists=True):
                limits.check_brackets(f"defaults in {file.shown}", str(entry))
            try:
                entries = OmegaConf.create(file.defaults)
                defaults = self._create_defaults_list(file.shown, entries)
            except (ValueError, OmegaConfBaseException) as error:
                raise ConfigError(f"The defaults list of {file.shown} is wrong: {error}") from None
            header = {"package": file.package}
            self._results[config_path] = ConfigResult("", "", OmegaConf.create(), header, defaults)
        return self._results.get(config_path)

    def config_exists(self, config_path: str) -> bool:
        return self.file(config_path) is not None

    def group_exists(self, config_path: str) -> bool:
        if config_path in GROUPS or any((f / config_path).is_dir() for f in self.folders):
            return True
        return any(name.startswith(f"{config_path}/") for name in self._stored)

    def get_group_options(self, group_name: str, results_filter: object = None) -> list[str]:
        return list(self.options(group_name))

    def options(self, group: str) -> dict[str, Path | str]:
        """Each option of the group with its file, or with its name in the ConfigStore."""
        found: dict[str, Path | str] = {
            path.relative_to(folder / group).with_suffix("").as_posix(): path
            for folder in reversed(self.folders)
            for path in (folder / group).rglob("*")
            if path.suffix.lower() in _SUFFIXES and not path.name.startswith(".")
        }
        for name in (name for name in self._stored if name.startswith(f"{group}/")):
            found[name.removeprefix(f"{group}/")] = self._find(name) or name
        return dict(sorted(found.items()))

    def readers_for(self, path: Path) -> list[str]:
        """The options of `data` whose `# @reads` line has the suffix: `/` for a folder, or `*`."""
        reads = {
            name: line[1].split()
            for name, file in self.options("data").items()
            if isinstance(file, Path) and (line := _READS.search(read_text(file)))
        }
        suffix = "/" if path.is_dir() else path.suffix.lower()
        return [n for n in reads if suffix in reads[n]] or [n for n in reads if "*" in reads[n]]

    def groups(self) -> list[str]:
        own = {path.name for folder in self.folders for path in folder.iterdir() if path.is_dir()}
        own |= {name.partition("/")[0] for name in self._stored if "/" in name}
        return [*GROUPS, *sorted(name for name in own - set(GROUPS) if self.options(name))]


def listed(config_dir: ConfigDirs) -> list[str]:
    given = [config_dir] if isinstance(config_dir, str | Path) else config_dir or []
    return [str(folder) for folder in given]


def own_folders(config_dir: ConfigDirs) -> list[Path]:
    """The user's folders in the order of search: the named ones from the last, then ./conf."""
    folders = []
    for name in reversed(listed(config_dir)):
        if (folder := _folder(name)) is None:
            raise ConfigError(f"--config-dir {name} is not a folder.")
        folders.append(folder)
    folders += [Path("conf")] if Path("conf").is_dir() else []
    return [folder for folder in folders if not folder.samefile(plugins.CORE_CONF)]


def _searchpath_folders(searchpath: object, primary: Tree) -> list[Path]:
    """The folders of `hydra.searchpath`, which may refer to the main file's keys."""
    names = as_list(searchpath or [])
    if "${" in str(names):
        try:
            names = as_list(Interpolator(primary | {"hydra": names}).resolve(("hydra",)))
        except (OmegaConfBaseException, RecursionError) as error:
            reason = str(error).splitlines()[0].rpartition("interpolation: ")[2].strip('"')
            raise ConfigError(f"hydra.searchpath can't be resolved: {reason}.") from None
    found = {str(name): _folder(str(name)) for name in names}
    for name in (name for name in found if found[name] is None):
        warn(f"hydra.searchpath has {name}, which is no file://FOLDER or pkg://PACKAGE here.")
    return [folder for folder in found.values() if folder is not None]


def _folder(name: str) -> Path | None:
    places = [Path(name.removeprefix("file://")).expanduser()]
    if name.startswith("pkg://"):
        make_importable()
        top, *inner = name.removeprefix("pkg://").replace("/", ".").split(".")
        spec = importlib.util.find_spec(top) if top.isidentifier() else None  # Runs no code.
        places = [Path(root, *inner) for root in (spec and spec.submodule_search_locations) or ()]
    return next(filter(Path.is_dir, places), None)


def _find_primary(folders: Sequence[Path], name: str | None) -> Path | str | None:
    found = _find_file(folders, name or "config")
    if found is None and name in structured.entries():
        return name
    if found or name is None or name in ("config", "config.yaml"):
        return found
    if found := _find_file([Path()], name):
        return found
    names = [path.stem for folder in folders for path in folder.glob("*.y*ml")]
    searched = ", ".join(map(str, folders)) or "conf"
    raise ConfigError(f"There is no config '{name}' in {searched}. {did_you_mean(name, names)}")


def _find_file(folders: Sequence[Path], name: str) -> Path | None:
    suffixes = (*_SUFFIXES, *map(str.upper, _SUFFIXES))
    names = [name] if name.lower().endswith(_SUFFIXES) else [name + end for end in suffixes]
    paths = (folder / each for folder in folders for each in names)
    return next((path for path in paths if path.is_file()), None)


def describe(path: Path | str) -> str:
    """An option's first comment, or else its `_target_`."""
    if isinstance(path, str):
        return structured.describe(structured.entries()[path])
    for line in read_text(path).splitlines():
        if line.startswith("#") and not line.lstrip("# ").startswith("@"):
            return line.lstrip("# ")
        if line.startswith("_target_:"):
            return line.partition(":")[2].strip()
    return ""


def _read(path: Path, folder: str) -> ConfigFile:
    content = read_yaml(path, ITEMS)
    header = _PACKAGE.search(read_text(path)[:1000])
    return _sort_defaults(ConfigFile(path, content, [], header[1] if header else None), folder)


def _sort_defaults(file: ConfigFile, folder: str) -> ConfigFile:
    """Take the defaults list out of the content, with its choices of our groups as overrides."""
    entries = file.content.pop("defaults", None) or []
    if not isinstance(entries, list):
        raise ConfigError(
            f"In {file.shown}, `defaults` must be a list, with a '- ' before each entry."
        )
    is_experiment = folder.partition("/")[0] == "experiment"
    if is_experiment and not file.package:
        file.package = "_global_"
    overrides: list[object] = []
    for entry in entries:
        parts = _ENTRY.fullmatch(str(next(iter(entry)))) if type(entry) is dict and entry else None
        if parts is None or len(entry) > 1:
            file.defaults.append(entry)
            continue
        keywords, slash, group, package = parts.groups()
        option = next(iter(entry.values()))
        names_a_group = bool(slash) or not folder or is_experiment
        if folder == "hydra" and not slash:
            group = f"hydra/{group}"
        if group == "hydra":
            file.defaults.append(entry)  # A file of hydra.* keys, each checked as it is merged.
        elif hydra_compat.is_hydra_key(group):
            try:
                hydra_compat.equivalent(group, option)
            except ConfigError as error:
                file.refused.append(str(error))
        elif group in GROUPS and names_a_group and package in (None, group, f"_global_.{group}"):
            file.before_groups |= not overrides and "_self_" in file.defaults
            if option is not None or group != "experiment" or not folder:
                overrides.append({_choice_of(group): option})
        else:
            (overrides if "override" in keywords else file.defaults).append(entry)
    names = [next(iter(each), "") if isinstance(each, dict) else each for each in entries]
    if "experiment" in names and "_self_" in names:
        later = entries[max(names.index("experiment"), names.index("_self_")) + 1 :]
        file.after_experiment = [each for each in later if each in file.defaults]
    if "_self_" not in file.defaults:
        file.defaults.append("_self_")
    file.defaults += overrides
    return file


def _take_choices(file: ConfigFile, *groups: str) -> Tree:
    taken = {}
    for entry in [entry for entry in file.defaults if isinstance(entry, dict)]:
        for group in groups:
            if _choice_of(group) in entry:
                taken[group] = entry[_choice_of(group)]
                file.defaults.remove(entry)
    return taken


def _choice_of(group: str) -> str:
    return f"override /{group}@_global_.{group}"
