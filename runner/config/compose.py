"""From overrides and folders of YAML files to one config."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from hydra._internal.defaults_list import DefaultsList, create_defaults_list
from hydra.core.override_parser import types as hydra_types
from hydra.errors import HydraException, MissingConfigException

from runner.common.trees import Tree, assign, copy_tree, flatten, is_within, lookup, subtree
from runner.common.yaml_files import BUILT_IN
from runner.config import layers, schema
from runner.config.overrides import Override, parse_overrides, refuse_sweeps
from runner.config.resolved import Config
from runner.config.sources import BASE, PRIMARY, ROOT, Sources, find
from runner.config.validate import source_of
from runner.config.value_types import as_list
from runner.errors import ConfigError, RunnerWarning, closest, did_you_mean

_LISTS = ("evaluators", "loggers")
_ORDER = (
    *("seed", "run", "model", "data", "split", "loader", "task", "optimizer", "optimizers"),
    *("scheduler", "trainer", "monitor", "evaluators", "hooks", "loggers"),
)


def compose(
    overrides: Sequence[str] = (),
    config_dir: str | Path | None = None,
    config_name: str | None = None,
) -> Config:
    return Composer(config_dir, config_name).compose(overrides)


class Composer:
    """Composes configs. All of them see the same files and time, however late they are composed.

    Args:
        config_dir: A folder to search before ./conf and the built-in one.
        config_name: The main file, in place of config.yaml.
        now: The time that `${now:...}` gives. By default the present.
    """

    def __init__(
        self,
        config_dir: str | Path | None = None,
        config_name: str | None = None,
        now: datetime | None = None,
    ) -> None:
        folders = [] if config_dir is None else [Path(config_dir).expanduser()]
        if folders and not folders[0].is_dir():
            raise ConfigError(f"--config-dir {config_dir} is not a folder.")
        if Path("conf").is_dir():
            folders.append(Path("conf"))
        folders = [folder for folder in folders if not folder.samefile(BUILT_IN)]
        primary = find(folders, config_name or "config")
        if primary is None and config_name not in (None, "config", "config.yaml"):
            primary = find([Path()], config_name)
            if primary is None:
                names = [path.stem for folder in folders for path in folder.glob("*.y*ml")]
                searched = ", ".join(map(str, folders)) or "conf"
                raise ConfigError(
                    f"There is no config '{config_name}' in {searched}. "
                    f"{did_you_mean(config_name, names)}"
                )
        self.sources = Sources(folders, primary)
        self._now = now or datetime.now()
        self._merged: dict[tuple[str, ...], Config] = {}

    def compose(self, words: Sequence[str] = ()) -> Config:
        """A checked config. Overrides with several values are refused."""
        return self.compose_parsed(parse_overrides(words), words)

    def compose_parsed(self, overrides: Sequence[Override], words: Sequence[str]) -> Config:
        """As `compose`, for overrides that are parsed already. The run records `words`."""
        choosing, setting = self._partition(overrides)
        return self._finish(self._from_files(choosing), setting, list(map(str, words)))

    def unchecked_section(self, name: str, overrides: Sequence[Override]) -> Tree:
        """One top-level section as composed, when the rest of the config may be incomplete."""
        choosing, setting = self._partition(overrides)
        tree = self._from_files(choosing).tree
        layers.apply_overrides(tree, [o for o in setting if is_within(o.key, name)])
        return subtree(tree, name)

    def revise(self, config: Config, words: Sequence[str]) -> Config:
        """A stored config with overrides on top. Choosing an option replaces that section only."""
        choosing, setting = self._partition(parse_overrides(words))
        tree, choices = copy_tree(config.tree), dict(config.choices)
        fresh = self._from_files(choosing) if choosing else config
        for override in choosing:
            group = override.key
            if group not in (*schema.OBJECTS, *schema.COLLECTIONS):
                raise ConfigError(f"{override} can't be applied to a run that exists already.")
            chosen = subtree(fresh.tree, group)
            if group in _LISTS and override.sign == "+":
                chosen = subtree(tree, group) | {k: chosen[k] for k in _names(override.value)}
            tree[group], choices[group] = chosen, fresh.choices.get(group)
        return self._finish(Config(tree, choices), setting, config.overrides)

    def _partition(self, overrides: Sequence[Override]) -> tuple[list[Override], list[Override]]:
        """Those that choose an option of a group, and those that set a value."""
        refuse_sweeps([o for o in overrides if not is_within(o.key, "sweep.params")])
        choosing = [
            override
            for override in overrides
            if self.sources.group_exists(override.key.partition("@")[0])
            and not isinstance(override.value, dict)
        ]
        return choosing, [override for override in overrides if override not in choosing]

    def _finish(self, config: Config, setting: list[Override], words: list[str]) -> Config:
        tree = config.tree
        for group in (*schema.OBJECTS, *schema.COLLECTIONS):
            tree.setdefault(group, None if group in schema.OBJECTS else {})
        layers.apply_overrides(tree, setting)
        base = self.sources.file(BASE)
        for name, defaults in subtree(base and base.content, "hooks").items():
            hook = lookup(tree, ("hooks", name))
            if isinstance(hook, dict) and isinstance(defaults, dict) and "_target_" not in hook:
                assign(tree, ("hooks", name), defaults | hook)  # It may have been off in between.
        layers.fill_hydra_values(tree, self._now)
        ordered = {key: tree[key] for key in _ORDER if key in tree} | tree
        origins = {
            key: file
            for key, file in config.origins.items()
            if not is_within(key, *(override.key for override in setting))
        }
        retargeted = {
            o.key.removesuffix("._target_") for o in setting if o.key.endswith("_target_")
        }
        choices = {group: name for group, name in config.choices.items() if group not in retargeted}
        if ordered.get("optimizers"):
            _drop_single_optimizer(ordered, origins, [*map(str, setting), *words])
            choices.pop("optimizer", None)
        finished = Config(ordered, choices, words, origins)
        finished.settings  # noqa: B018  # Reading it checks it.
        return finished

    def _from_files(self, choosing: list[Override]) -> Config:
        key = tuple(map(str, choosing))
        if key not in self._merged:
            self._merged[key] = self._merge_files(choosing)
        merged = self._merged[key]
        return replace(merged, tree=copy_tree(merged.tree))

    def _merge_files(self, choosing: list[Override]) -> Config:
        defaults = self._defaults_list(choosing)
        entries = list(defaults.defaults)
        primary = self.sources.file(PRIMARY)
        if primary and primary.before_groups:
            entries.sort(key=lambda entry: entry.config_path not in (BASE, PRIMARY))
        tree: Tree = {}
        origins: dict[str, str] = {}
        known = defaults.overrides.known_choices
        choices: dict[str, str | list[str] | None] = {g: known[g] for g in known if known[g]}
        for entry in entries:
            file = self.sources.file(source := entry.config_path or "")
            if file is None or not file.content:
                continue
            layer = copy_tree(file.content)
            for name in reversed(entry.package.split(".") if entry.package else ()):
                layer = {name: layer}
            _drop_replaced(tree, layer, source, choosing)
            for group in schema.OBJECTS:
                target = lookup(layer, (group, "_target_"), None)
                from_option = source.startswith(f"{group}/")
                if target and not from_option and target != lookup(tree, (group, "_target_")):
                    choices.pop(group, None)
            layers.merge_file(tree, layer, f"in {file.path}")
            if file.path and not file.path.is_relative_to(BUILT_IN):
                origins |= dict.fromkeys(flatten(layer), str(file.path))
        for group in _LISTS:
            choices[group] = list(subtree(tree, group))
        return Config(tree, choices, [], origins)

    def _defaults_list(self, choosing: list[Override]) -> DefaultsList:
        adding = [o for o in choosing if o.key in _LISTS and o.sign == "+"]
        plain = [self._for_hydra(o) for o in choosing if o not in adding]
        try:
            defaults = create_defaults_list(self.sources, ROOT, plain, False, False)
            if not adding:
                return defaults
            for group in {override.key for override in adding}:
                prefix = f"{group}/"
                paths = [d.config_path or "" for d in defaults.defaults]
                names = [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]
                names += [name for o in adding if o.key == group for name in _names(o.value)]
                plain.append(self._for_hydra(Override("", group, "", list(dict.fromkeys(names)))))
            return create_defaults_list(self.sources, ROOT, plain, False, False)
        except MissingConfigException as error:
            raise self._no_option(error.missing_cfg_file or "") from None
        except (HydraException, ValueError) as error:
            if isinstance(error, ConfigError):
                raise
            message = str(error).replace(PRIMARY, "config").replace(ROOT, "config")
            raise ConfigError(message) from None

    def _for_hydra(self, override: Override) -> hydra_types.Override:
        group, _, package = override.key.partition("@")
        value = override.value if isinstance(override.value, list | str) else override.text
        kind = hydra_types.OverrideType
        action = {"": kind.CHANGE, "~": kind.DEL}.get(override.sign, kind.ADD)
        if group in schema.GROUPS and not package:
            action = kind.CHANGE  # These groups are always there, so `+` and `~` have no work.
            if override.sign == "~" or override.value is None:
                value = []
            elif group in _LISTS:
                value = [] if value == "none" else _names(value)
        return hydra_types.Override(
            action, group, hydra_types.ValueType.ELEMENT, value, package or None, str(override)
        )

    def _no_option(self, missing: str) -> ConfigError:
        group, _, name = missing.partition("/")
        if not name or not self.sources.group_exists(group):
            match = closest(group, self.sources.groups())
            advice = f" Did you mean the group '{match}'?" if match and name else ""
            return ConfigError(f"A defaults list names '{missing}', which has no file.{advice}")
        options = self.sources.options(group)
        message = f"The group '{group}' has no option '{name}'. {did_you_mean(name, options)}"
        if group == "data" and Path(name).exists():
            reader = {".npz": "arrays", ".txt": "text", "": "images"}.get(
                Path(name).suffix, "table"
            )
            message = f"data= names a reader. To read that, write: data={reader} data.path={name}"
        elif "." in name and group in schema.OBJECTS:
            message += f"\nFor a class of your own, write: {group}._target_={name}"
        return ConfigError(message)


def _drop_single_optimizer(tree: Tree, origins: dict[str, str], words: list[str]) -> None:
    """`optimizers` takes its place, so anything that the user said of it would be ignored."""
    name = next(iter(subtree(tree, "optimizers")), "NAME")
    for word in words:
        if word.lstrip("+").startswith(("optimizer.", "optimizer=")) and word != "optimizer=none":
            raise ConfigError(
                f"{word.partition('=')[0]} would have no effect, as this config has `optimizers`. "
                f"Name one of them, as in optimizers.{name}.lr=..."
            )
    if tree["optimizer"] and (source := source_of("optimizer", origins)):
        message = f"`optimizer` has no effect, as this config has `optimizers`.{source}"
        warnings.warn(message, RunnerWarning, stacklevel=1)
    tree["optimizer"] = None


def _names(value: object) -> list[str]:
    return [str(item) for item in as_list(value)]


def _drop_replaced(tree: Tree, layer: Tree, source: str, choosing: list[Override]) -> None:
    """Drop what a file says about an object that a choice on the command line has replaced."""
    for group in {o.key for o in choosing if o.sign != "+"} & layer.keys():
        node = layer[group]
        if source == BASE or source.startswith(f"{group}/") or not isinstance(node, dict):
            continue
        if group in _LISTS:
            layer[group] = {name: node[name] for name in node if name in subtree(tree, group)}
        elif node.get("_target_") not in (None, lookup(tree, (group, "_target_"))):
            del layer[group]
