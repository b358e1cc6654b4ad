"""From overrides and folders of YAML files to one config."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, cast

from hydra._internal.defaults_list import DefaultsList
from hydra.core.override_parser import types as hydra_types
from hydra.errors import HydraException, MissingConfigException

from runner.common import plugins, trees
from runner.common.files.yaml_files import read_yaml
from runner.common.trees import Tree, copy_tree, is_within, lookup, subtree
from runner.common.words import override as as_pasted
from runner.config import foreign, hydra_compat, layers, limits, schema, structured
from runner.config.hydra_compat import SEARCHPATH
from runner.config.imports import import_modules, locate, make_importable
from runner.config.overrides import Override, Overrides, as_words, parse_overrides, refuse_sweeps
from runner.config.resolved import Config
from runner.config.sources import BASE, ITEMS, PRIMARY, ROOT, ConfigDirs, Sources, own_folders
from runner.config.translation import translated
from runner.config.validate import SettingError, file_of
from runner.config.value_types import as_list
from runner.errors import ConfigError, closest, did_you_mean
from runner.store.migrations import accepts_old_names, with_targets

TaskChooser = Callable[[object], str | None]
"""An entry of `[task_choosers]`: from what `model._target_` names to an option of `task`."""
_LISTS = ("evaluators", "loggers")
_ORDER = (
    *("seed", "allow", "imports", "run", "model", "data", "split", "loader", "task"),
    *("optimizer", "optimizers"),
    *("scheduler", "trainer", "monitor", "evaluators", "hooks", "loggers"),
)


class _Merged(NamedTuple):
    """The merged config files, before the overrides that set values."""

    config: Config
    known: Mapping[str, object]
    """The option of every group in a defaults list, also where it is None."""
    refused: list[foreign.Problem]
    has_chosen_task: bool
    """False if the task is the default, or came with a built-in option."""
    has_chosen_evaluators: bool


def compose(
    overrides: Overrides = (), config_dir: ConfigDirs = None, config_name: str | None = None
) -> Config:
    return Composer(config_dir, config_name).compose(as_words(overrides))


class Composer:
    """Composes configs. All of them see the same files and time, however late they are composed.

    Args:
        config_dir: A folder, or several, to search before ./conf and the built-in one.
        config_name: The main file, in place of config.yaml.
        now: The time that `${now:...}` gives. By default the present.
        imports: Whether modules that the files name may be imported.
        keeps_arguments: Whether a new `_target_` keeps the user's arguments and gets its own lr.
    """

    def __init__(
        self,
        config_dir: ConfigDirs = None,
        config_name: str | None = None,
        now: datetime | None = None,
        imports: bool = True,
        keeps_arguments: bool = True,
    ) -> None:
        self._config_dir, self._config_name = config_dir, config_name
        self._folders = own_folders(config_dir)
        self._now = now or datetime.now()
        self._imports, self._has_imports = imports, False
        self._keeps_arguments = imports and keeps_arguments
        self._searchpath: object = None
        self._merged: dict[tuple[str, ...], _Merged] = {}

    @cached_property
    def sources(self) -> Sources:
        return Sources(
            self._folders, self._config_name, self._searchpath, self._imports, self._has_imports
        )

    def prepare(self, overrides: Sequence[Override]) -> None:
        """Apply `hydra.searchpath` and `imports` overrides. Call it before reading `sources`."""
        for override in overrides:
            if override.key == SEARCHPATH:
                self._searchpath = override.value or []
            elif override.key == "imports" and "${" not in str(override.value):
                self._imports &= override.sign == "+"
                self._has_imports |= bool(override.value)
                import_modules(override.value)

    def compose(self, words: Sequence[str] = ()) -> Config:
        """A checked config. Overrides with several values are refused."""
        return self.compose_parsed(parse_overrides(words), words)

    def compose_parsed(self, overrides: Sequence[Override], words: Sequence[str]) -> Config:
        """As `compose`, for overrides that are parsed already. The run records `words`."""
        choosing, setting = self._partition(overrides)
        if task := self._task_of_model(choosing, setting):
            choosing += parse_overrides([f"task={task}"])
        else:
            choosing = parse_overrides(self._inherited_choices(choosing, setting)) + choosing
        merged, typed = self._from_files(choosing), [override.key for override in overrides]
        refused = [each for each in merged.refused if each.key not in typed]
        try:
            if not refused:
                return self._finish(merged.config, setting, list(map(str, words)), merged.known)
            first = refused[0].text
        except SettingError as error:
            first = str(error)
        merged = self._from_files(choosing)._replace(refused=refused)
        raise self._all_problems(merged, setting) or ConfigError(first)

    def _task_of_model(self, choosing: list[Override], setting: list[Override]) -> str | None:
        """The task option that a plug-in chooses for the user's own model, if the user chose none.

        A model that an installed option names is not imported: that option can choose its task.
        """
        merged = self._from_files(choosing)
        typed = {override.key: override.value for override in setting}
        with warnings.catch_warnings(action="ignore"):  # Composing gives them.
            config = translated(merged.config, ())[0]
        own_keys = {*typed, *config.origins}
        if (
            not self._keeps_arguments
            or merged.has_chosen_task
            or {"task", "task._target_"} & own_keys
            or "model._target_" not in own_keys
            or not plugins.may_apply("task_choosers")
        ):
            return None
        make_importable()
        target = typed.get("model._target_", lookup(config.tree, "model._target_"))
        try:
            model = locate(target, "model._target_")
        except Exception:  # Building the model reports the error, with its key and its file.
            return None
        choosers = cast(Iterator[TaskChooser], plugins.active("task_choosers"))
        return next(filter(None, (choose(model) for choose in choosers)), None)

    def _inherited_choices(self, choosing: list[Override], setting: list[Override]) -> list[str]:
        """For a subclass of a plug-in's task: that task's option, or at least its evaluators."""
        merged = self._from_files(choosing)
        typed = {override.key: override.value for override in setting}
        if not self._keeps_arguments or "task._target_" not in {*typed, *merged.config.origins}:
            return []
        option = _nearest_option(
            typed.get("task._target_", lookup(merged.config.tree, "task._target_"))
        )
        if option and not merged.has_chosen_task:
            return [f"+task={option}"]  # The `+` keeps a file's own `task` section.
        if not option or merged.has_chosen_evaluators:
            return []
        names = self._from_files(parse_overrides([f"task={option}"])).config.choices["evaluators"]
        return [f"evaluators=[{','.join(names or ())}]"]

    def _all_problems(self, merged: _Merged, setting: list[Override]) -> ConfigError | None:
        """One error for all the problems of the user's files, or None if there is only one."""
        if not (merged.config.origins or merged.refused):
            return None
        config, problems = merged.config, merged.refused
        with suppress(ConfigError):
            config = self._with_overrides(config, setting)
        config, untranslated = translated(config, (override.key for override in setting))
        check = partial(self._checked, known=merged.known)
        problems = (
            problems + untranslated + foreign.survey(config, check, self.sources.base.content)
        )
        if max(len(untranslated), sum(problem.file is not None for problem in problems)) < 2:
            return None
        return foreign.report(problems)

    def unchecked(self, words: Sequence[str]) -> Tree:
        """The merged files for these choices. No resolver is called."""
        return self._from_files(self._partition(parse_overrides(words))[0]).config.tree

    def unchecked_section(self, name: str, overrides: Sequence[Override]) -> Tree:
        """One top-level section as composed, when the rest of the config may be incomplete."""
        choosing, setting = self._partition(overrides)
        tree = self._from_files(choosing).config.tree
        layers.apply_overrides(tree, [o for o in setting if is_within(o.key, name)])
        return subtree(tree, name)

    def revise(self, config: Config, words: Sequence[str]) -> Config:
        """A stored config with overrides on top. Choosing an option replaces that section only."""
        make_importable(*config.import_paths)
        import_modules(config.tree.get("imports"))
        self._has_imports |= bool(config.tree.get("imports"))
        choosing, setting = self._partition(parse_overrides(words))
        tree, choices, schemas = copy_tree(config.tree), dict(config.choices), config.schemas
        fresh = config
        if choosing:
            merged = self._from_files(choosing)
            fresh = merged.config
            if merged.refused:
                raise ConfigError(merged.refused[0].text)
        for override in choosing:
            group = override.key
            if group not in (*schema.OBJECTS, *schema.COLLECTIONS):
                raise ConfigError(f"{override} can't be applied to a run that exists already.")
            chosen = subtree(fresh.tree, group)
            if group in _LISTS and override.sign == "+":
                chosen = subtree(tree, group) | {k: chosen[k] for k in _names(override.value)}
            tree[group], choices[group] = chosen, fresh.choices.get(group)
            schemas = [each for each in schemas if not is_within(each[0], group)]
            schemas += [each for each in fresh.schemas if is_within(each[0], group)]
        if retargeted := [o for o in setting if o.key.endswith("_target_")]:
            layers.apply_overrides(tree, retargeted, self._changed_keys(config))
        revised = replace(config, tree=tree, choices=choices, schemas=schemas)
        revised = replace(revised, origins={}, calls=dict(config.calls))
        try:
            return self._finish(revised, setting, config.overrides, choices)
        except SettingError as error:
            raise ConfigError(str(error)) from None

    def _partition(self, overrides: Sequence[Override]) -> tuple[list[Override], list[Override]]:
        """The overrides that choose an option of a group, and the overrides that set a value."""
        refuse_sweeps([o for o in overrides if not is_within(o.key, "sweep.params")])
        if accepts_old_names():
            overrides = [replace(each, value=with_targets(each.value)) for each in overrides]
        self.prepare(overrides)
        overrides = [each for each in overrides if not hydra_compat.is_hydra_key(each.key)]
        for experiment in (o for o in overrides if o.key == "experiment"):
            self.sources.file(f"experiment/{experiment.value}")  # Its imports may add groups.
        of_groups = [o for o in overrides if self.sources.group_exists(o.key.partition("@")[0])]
        choosing = [o for o in of_groups if not isinstance(o.value, dict)]
        return choosing, [o for o in overrides if o not in choosing]

    def _finish(
        self, config: Config, setting: list[Override], words: list[str], known: Mapping[str, object]
    ) -> Config:
        config = replace(self._with_overrides(config, setting), overrides=words)
        config, problems = translated(config, (override.key for override in setting))
        for first in problems:
            raise SettingError(first.key, first.text, config.origins)
        if config.tree.get("optimizers"):
            _drop_single_optimizer(config.tree, config.origins, [*map(str, setting), *words])
            config.choices.pop("optimizer", None)
        return self._checked(config, known, [o.key for o in setting if not o.sign])

    def _checked(
        self, config: Config, known: Mapping[str, object], typed: Sequence[str] = ()
    ) -> Config:
        """Validate `config`. `known` has each group's option; `typed`, keys set without a `+`."""
        if config.schemas:
            types = structured.Types(config.schemas, config.tree, config.origins)
            types.refuse_unknown([*config.origins, *typed])
            types.convert()
        labels = {g: config.label(g) for g in schema.OBJECTS if config.tree.get(g)}
        timed = hydra_compat.fill(config.tree, {**known, **config.choices, **labels}, self._now)
        time = {"now": self._now.isoformat()} if timed else {}
        checked = replace(config, timed=timed, calls=time | config.calls)
        checked.settings  # noqa: B018  # Reading the settings validates them.
        return checked

    def _with_overrides(self, config: Config, setting: list[Override]) -> Config:
        tree = config.tree
        for group in (*schema.OBJECTS, *schema.COLLECTIONS):
            tree.setdefault(group, None if group in schema.OBJECTS else {})
        layers.apply_overrides(tree, setting, self._chosen(config.origins))
        for name, defaults in subtree(self.sources.base.content, "hooks").items():
            hook = lookup(tree, ("hooks", name))
            if isinstance(hook, dict) and isinstance(defaults, dict) and "_target_" not in hook:
                # A layer may have switched the hook off, which dropped its defaults.
                trees.assign(tree, ("hooks", name), defaults | hook)
        if isinstance(facts := tree.get("facts"), dict):
            tree["facts"] = dict.fromkeys(schema.declared_facts()) | facts
        ordered = {key: tree[key] for key in _ORDER if key in tree} | tree
        typed = [override.key for override in setting]
        origins = {key: file for key, file in config.origins.items() if not is_within(key, *typed)}
        retargeted = {key.removesuffix("._target_") for key in typed if key.endswith("_target_")}
        choices = {group: name for group, name in config.choices.items() if group not in retargeted}
        return replace(config, tree=ordered, choices=choices, origins=origins)

    def _chosen(self, origins: dict[str, str]) -> layers.Chosen:
        return origins if self._keeps_arguments else None

    def _changed_keys(self, stored: Config) -> list[str]:
        """The keys of a stored config that don't hold what its built-in options give."""
        groups = (*schema.OBJECTS, "experiment")
        words = [f"{g}={name}" for g, name in stored.choices.items() if name and g in groups]
        try:
            fresh = self._from_files(parse_overrides(words)).config
        except ConfigError:  # The user's own options may be gone.
            fresh = self._from_files([]).config
        return [*trees.differences(fresh.tree, stored.tree), *fresh.origins]

    def _from_files(self, choosing: list[Override]) -> _Merged:
        key = tuple(map(str, choosing))
        if key not in self._merged:
            self._merged[key] = self._merge_files(choosing)
        merged = self._merged[key]
        return merged._replace(config=replace(merged.config, tree=copy_tree(merged.config.tree)))

    def _merge_files(self, choosing: list[Override]) -> _Merged:
        defaults = self._defaults_list(choosing)
        entries = list(defaults.defaults)
        if (primary := self.sources.primary).before_groups:
            # The main file still wins over the options that it has left to runner.
            chosen = {"experiment", *filter(primary.chooses, schema.GROUPS)}
            places = {BASE: 0, PRIMARY: 2} | {g: 1 for g in schema.GROUPS if g not in chosen}
            entries.sort(key=lambda each: places.get(str(each.config_path).partition("/")[0], 3))
        tree: Tree = {}
        origins: dict[str, str] = {}
        schemas: structured.Schemas = []
        refused: list[foreign.Problem] = []
        known = defaults.overrides.known_choices
        choices: dict[str, str | list[str] | None] = {g: known[g] for g in known if known[g]}
        has_task = any(override.key == "task" for override in choosing)
        has_evaluators = any(o.key == "evaluators" and o.sign != "+" for o in choosing)
        repeats, merged = limits.Copies("Files that are included again"), set[str]()
        for entry in entries:
            file = self.sources.file(source := entry.config_path or "")
            if file is None:
                continue
            refused += [_hydra_problem(text, file.shown) for text in file.refused]
            is_own = bool(file.entry or (file.path and not plugins.conf_folder_of(file.path)))
            has_task |= is_own and file.chooses("task")
            if is_own or source.startswith("task/"):
                has_evaluators |= file.chooses("evaluators") or "evaluators" in file.content
            # The built-in options named `none` are empty, and leave their section out.
            section = (entry.package or "").partition(".")[0]
            if not file.content and section in ("", *_ORDER, *schema.GROUPS):
                continue
            if source in merged:
                repeats.add(file.content, file.shown)
            merged.add(source)
            limits.check_depth(None, tuple((entry.package or "").split(".")))
            layer = (with_targets if accepts_old_names() else copy_tree)(file.content)
            if ITEMS in layer and not entry.package:
                raise ConfigError(f"{file.shown} is a list, but must hold `key: value` lines.")
            for name in reversed(entry.package.split(".") if entry.package else ()):
                layer = {name: layer.get(ITEMS, layer)}
            _drop_replaced(tree, layer, source, choosing)
            for group in schema.OBJECTS:
                target = lookup(layer, (group, "_target_"), None)
                from_option = source.startswith(f"{group}/")
                if target and not from_option and target != lookup(tree, (group, "_target_")):
                    choices.pop(group, None)
            for text in layers.merge_file(tree, layer, self._chosen(origins), f"in {file.shown}"):
                refused.append(_hydra_problem(text, file.shown))
            if is_own:
                origins |= dict.fromkeys(trees.flatten(layer), file.shown)
            if file.entry:
                schemas.append((entry.package or "", file.entry))
        for group in _LISTS:
            choices[group] = list(subtree(tree, group))
        config = Config(tree, choices, [], origins, schemas=schemas)
        return _Merged(config, known, refused, has_task, has_evaluators)

    def _defaults_list(self, choosing: list[Override]) -> DefaultsList:
        adding = [o for o in choosing if o.key in _LISTS and o.sign == "+"]
        either = [o for o in choosing if o.sign == "++" and o.key not in schema.GROUPS]
        if either:  # `++` changes a group's option, or else adds the group.
            others = [o for o in choosing if o not in either]
            known = self._defaults_list(others).overrides.known_choices
            signs = {o.key: "" if o.key in known else "+" for o in either}
            choosing = [replace(o, sign=signs[o.key]) if o in either else o for o in choosing]
        plain = [self._for_hydra(o) for o in choosing if o not in adding]
        try:
            defaults = self.sources.defaults_list(plain)
            if not adding:
                return defaults
            for group in {override.key for override in adding}:
                prefix = f"{group}/"
                paths = [d.config_path or "" for d in defaults.defaults]
                names = [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]
                names += [name for o in adding if o.key == group for name in _names(o.value)]
                plain.append(self._for_hydra(Override("", group, "", list(dict.fromkeys(names)))))
            return self.sources.defaults_list(plain)
        except MissingConfigException as error:
            raise self._no_option(error.missing_cfg_file or "") from None
        except ConfigError:
            raise
        except (HydraException, ValueError) as error:
            message = str(error).replace(PRIMARY, "config").replace(ROOT, "config")
            raise ConfigError(message) from None

    def _for_hydra(self, override: Override) -> hydra_types.Override:
        group, _, package = override.key.partition("@")
        value = override.value if isinstance(override.value, list | str) else override.text
        kind = hydra_types.OverrideType
        action = {"": kind.CHANGE, "~": kind.DEL}.get(override.sign, kind.ADD)
        if group in schema.GROUPS and not package:
            action = kind.CHANGE  # These groups always exist, so `+` and `~` only change them.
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
            readers = self.sources.readers_for(Path(name)) or ["READER"]
            ways = (f"data={reader} {as_pasted('data.path', name)}" for reader in sorted(readers))
            message = "data= names a reader. To read that, write: " + "\nOr: ".join(ways)
        elif "." in name and group in schema.OBJECTS:
            file, is_file, inner = name.partition(".py")
            if is_file and inner[:1] in ("", ":"):
                name = f"{file.removeprefix('./').replace('/', '.')}.{inner[1:] or 'CLASS'}"
            message += f"\nFor a class of your own, write: {group}._target_={name}"
        return ConfigError(message)


def _hydra_problem(text: str, file: str) -> foreign.Problem:
    """The text begins with its key, an override of which takes the problem away."""
    return foreign.Problem(text.partition(" ")[0], text, file)


def _nearest_option(target: object) -> str | None:
    """The option of `task` for the nearest base class that a plug-in's `[tasks]` table has."""
    make_importable()
    try:
        bases = cast(type, locate(target, "task._target_")).__mro__
    except Exception:  # Building the task reports the error.
        return None
    names = {each.target: name for name, each in plugins.extensions("tasks").items()}
    files = (file for folder in plugins.conf_folders() for file in folder.glob("task/*.yaml"))
    options = {read_yaml(file).get("_target_"): file.stem for file in files}
    known = (names.get(f"{base.__module__}:{base.__name__}") for base in bases)
    return next(filter(None, (options.get(f"runner.tasks.{name}") for name in known)), None)


def _drop_single_optimizer(tree: Tree, origins: dict[str, str], words: list[str]) -> None:
    """`optimizers` replaces `optimizer`, so refuse the user's settings for the single one."""
    name = next(iter(subtree(tree, "optimizers")), "NAME")
    for word in words:
        if word.lstrip("+").startswith(("optimizer.", "optimizer=")) and word != "optimizer=none":
            raise ConfigError(
                f"{word.partition('=')[0]} would have no effect, as this config has `optimizers`. "
                f"Name one of them, as in optimizers.{name}.lr=..."
            )
    # A later file's `optimizers` may replace an earlier file's `optimizer`.
    files = list(dict.fromkeys(origins.values()))
    single, several = file_of("optimizer", origins), file_of("optimizers", origins)
    if tree["optimizer"] and single and several and files.index(single) >= files.index(several):
        raise ConfigError(
            f"`optimizer` would have no effect, as {several} sets `optimizers`. Leave it out of "
            f"{single}, or name one of them, as in optimizers.{name}.lr."
        )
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
