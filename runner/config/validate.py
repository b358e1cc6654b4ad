"""Checking a whole config, and saying what is wrong with it in the user's terms."""

import types
import warnings
from dataclasses import dataclass

from pydantic import ValidationError

from runner.common.trees import Tree, dotted, flatten, is_within, leaves, lookup, subtree
from runner.config import schema
from runner.config.settings import Node, Settings
from runner.config.value_types import PENDING, adapter, choices, must_be, union_members, wanted
from runner.errors import ConfigError, RunnerWarning, closest


class SettingError(ConfigError):
    """A mistake at one key, without which the rest of the config can still be checked."""

    def __init__(self, key: str, problem: str = "", origins: dict[str, str] | None = None) -> None:
        super().__init__(problem + source_of(key, origins or {}) if problem else key)
        self.key, self.problem = key, problem


def validate(values: Tree, origins: dict[str, str], waiting: set[str], read: set[str]) -> Settings:
    """Convert the values to their types in place, or raise for the first mistake.

    Args:
        values: The resolved config.
        origins: The user's file that set each key.
        waiting: The keys that have no value until the data is read.
        read: The top-level keys that interpolations refer to.
    """
    checker = _Checker(values, origins, waiting)
    known = (*schema.SETTINGS, *schema.GROUPS, "optimizers", *read)
    for key in [key for key in values if key not in known]:
        checker.own_key(key)
    for key in (dotted(path) for path, value in leaves(values) if value == "???"):
        raise checker.error(key, f"{key} needs a value. Add {key}=... to the command.")
    return checker.settings()


def check_facts(tree: Tree, origins: dict[str, str]) -> None:
    """Refuse a `facts` that the user has replaced. This precedes resolving, which reads it."""
    if not isinstance(tree["facts"], dict):
        message = "facts is read from the data, and can't be set. Leave it out."
        raise ConfigError(message + source_of("facts", origins))


def source_of(key: str, origins: dict[str, str]) -> str:
    """A line for an error message that names the user's file, if one of theirs set the key."""
    return f"\nIt is set in {file}." if (file := file_of(key, origins)) else ""


def file_of(key: str, origins: dict[str, str]) -> str | None:
    return next((file for set_key, file in origins.items() if is_within(set_key, key)), None)


@dataclass
class _Checker:
    values: Tree
    origins: dict[str, str]
    waiting: set[str]

    def error(self, key: str, message: str) -> ConfigError:
        return SettingError(key, message, self.origins)

    def suggestion(self, key: str) -> str | None:
        arguments = flatten({group: self.values.get(group) for group in schema.OBJECTS})
        return schema.suggest_key(key, tuple(arguments))

    def own_key(self, key: str) -> None:
        """Warn of a top-level key that nothing reads, or raise if it looks like a typo."""
        spelt_out = next(iter(flatten({key: self.values[key]})))
        match = self.suggestion(spelt_out) or self.suggestion(str(key))
        if match == key:
            raise self.error(key, f"In a YAML file, write '{key}' as nested keys, without dots.")
        if match:
            raise self.error(key, f"There is no key '{spelt_out}'. Did you mean '{match}'?")
        message = f"Nothing reads the key '{key}'. It is only stored with the run."
        warnings.warn(message, RunnerWarning, stacklevel=1)

    def settings(self) -> Settings:
        given = {name: self._prepared(self.values, name) for name in schema.SETTINGS}
        given |= {group: self._object(group) for group in schema.OBJECTS}
        given |= {group: self._collection(group) for group in schema.COLLECTIONS}
        given["optimizers"] = self._optimizers()
        hooks = subtree(given, "hooks")
        given["hooks"] = {"nodes": hooks} | {
            name: self._prepared(hooks, name, schema.BUILT_IN_HOOKS, "hooks.")
            for name in hooks
            if hooks[name] is not None and not _has_target(hooks[name])
        }
        try:
            settings = Settings.model_validate(given)
        except ValidationError as error:
            raise self._explain(error) from None
        _write_back(self.values, settings, schema.TYPES)
        self._combinations(settings)
        return settings

    def _prepared(
        self, parent: Tree, name: str, kinds: Tree = schema.TYPES, prefix: str = ""
    ) -> object:
        """A value for pydantic. A missing one is null, as is "none" wherever null is allowed."""
        key, value, kind = prefix + name, parent.get(name), kinds[name]
        if isinstance(kind, dict) and isinstance(value, dict):
            return value | {child: self._prepared(value, child, kind, f"{key}.") for child in kind}
        if key in self.waiting and kind is not object:
            return PENDING
        is_none = isinstance(value, str) and value.lower() == "none"
        return None if is_none and types.NoneType in union_members(kind) else value

    def _explain(self, error: ValidationError) -> ConfigError:
        """The first of pydantic's errors. An unknown key goes before the others."""
        path = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")["loc"]
        while not isinstance(section := lookup(schema.TYPES, path[:-1]), dict):
            path = path[:-1]  # The last part names a list's item or a union's member.
        key, kind = dotted(path), section.get(path[-1])
        if kind is None:
            match, names = self.suggestion(key), ", ".join(section)
            advice = f"Did you mean '{match}'?" if match else f"{dotted(path[:-1])} has: {names}."
            return self.error(key, f"There is no key '{key}'. {advice}")
        return self._wrong_value(key, kind, lookup(self.values, path, None))

    def _wrong_value(self, key: str, kind: object, value: object) -> ConfigError:
        if isinstance(kind, dict):
            advice = f"Set its keys: {', '.join(f'{key}.{name}' for name in kind)}."
            return self.error(key, f"{key} is a section and can't be {value!r}. {advice}")
        match = closest(str(value), choices(kind))
        advice = f" Did you mean '{match}'?" if match else ""
        return self.error(key, must_be(key, wanted(kind), value) + advice)

    def _node_keys(self, node: Node, group: str, prefix: str) -> None:
        """Check the keys beside a `_target_` that runner reads too."""
        kinds = schema.NODE_TYPES.get(group, {})
        for name in [name for name in kinds if name in node]:
            try:
                given = self._prepared(node, name, kinds, prefix)
                node[name] = adapter(kinds[name]).validate_python(given)
            except ValidationError:
                raise self._wrong_value(prefix + name, kinds[name], node[name]) from None

    def _object(self, group: str) -> Node | None:
        node = self.values[group] = self.values.get(group) or None
        if node is None and group in ("optimizer", "scheduler", "launcher"):
            return None
        if not isinstance(node, dict) or "_target_" not in node:
            near = closest("_target_", map(str, node), 0.7) if isinstance(node, dict) else None
            advice = f"Choose an option with {group}=NAME (see `runner config --options`)."
            if isinstance(node, str):
                advice = f"To choose that option in YAML, write: defaults: [{group}: {node}]"
            elif near:
                advice = f"Did you mean '_target_' for '{near}'?"
            raise self.error(group, f"{group} has no _target_. {advice}")
        self._node_keys(node, group, f"{group}.")
        return node

    def _optimizers(self) -> dict[str, Node]:
        nodes = self.values.get("optimizers") or {}
        example = "optimizers.head: {match: 'head.*', _target_: torch.optim.Adam}"
        if not isinstance(nodes, dict) or "_target_" in nodes:
            raise self.error("optimizers", f"optimizers maps names to optimizers, as in {example}")
        present = {name: node for name, node in nodes.items() if node is not None}
        for name, node in present.items():
            key = f"optimizers.{name}"
            if not isinstance(node, dict) or "_target_" not in node:
                match = closest(str(name), nodes.keys() - {name})
                advice = f"Did you mean 'optimizers.{match}'?" if match else f"Write {example}"
                raise self.error(key, f"{key} has no _target_. {advice}")
            self._node_keys(node, "optimizers", f"{key}.")
            if (scheduler := node.get("scheduler")) is not None:
                if not isinstance(scheduler, dict) or "_target_" not in scheduler:
                    advice = "The config's own `scheduler` applies to those that have none."
                    raise self.error(
                        f"{key}.scheduler", f"{key}.scheduler has no _target_. {advice}"
                    )
                self._node_keys(scheduler, "scheduler", f"{key}.scheduler.")
        return present

    def _collection(self, group: str) -> Tree:
        nodes = self.values[group] = self.values.get(group) or {}
        if not isinstance(nodes, dict) or "_target_" in nodes:
            raise self.error(
                group, f"{group} maps names to objects, as in {group}.my_name._target_: my.Class"
            )
        built_in = schema.BUILT_IN_HOOKS if group == "hooks" else {}
        objects = [name for name in nodes if _has_target(nodes[name])]
        for name, node in nodes.items():
            if name in objects:
                self._node_keys(node, group, f"{group}.{name}.")
            elif name in built_in:
                nodes[name] = None if node is False else node
            else:
                match = closest(str(name), [*built_in, *objects])
                if node is None and not match:
                    continue
                select = "" if built_in else f"Select it with '+{group}={name}', or give it"
                advice = f"{select or 'To add your own, give it'} a _target_."
                advice = f"Did you mean '{group}.{match}'?" if match else advice
                key = f"{group}.{name}"
                raise self.error(key, f"There is no {key} in this run. {advice}")
        return nodes

    def _combinations(self, settings: Settings) -> None:
        split = settings.split
        has_budget = settings.trainer.epochs or settings.trainer.steps
        if not (has_budget or self.waiting & {"trainer.epochs", "trainer.steps"}):
            raise ConfigError("There is no budget. Set trainer.epochs or trainer.steps.")
        for key, seed in (("seed", settings.seed), ("split.seed", split.seed)):
            if (seed or 0) >= 2**64:
                raise self.error(key, must_be(key, "below 2^64", seed))
        if split.val + split.test >= 1:
            raise ConfigError("split.val and split.test together must leave some rows to train on.")
        if split.fold >= split.folds:
            raise ConfigError(f"split.fold counts from 0, so it must be below {split.folds}.")
        for name, hook in settings.hooks.nodes.items():
            for part in ("every", "start") if hook and hook.get("unit") != "minute" else ():
                if isinstance(number := lookup(hook, part), float) and not number.is_integer():
                    key = f"hooks.{name}.{part}"
                    advice = f" For part of an epoch, use hooks.{name}.unit=step."
                    raise self.error(key, must_be(key, "a whole number", number) + advice)


def _has_target(node: object) -> bool:
    return isinstance(node, dict) and "_target_" in node


def _write_back(values: Tree, section: object, kinds: Tree) -> None:
    """Put a section's converted values into the plain dict, whose keys keep their order."""
    for name, kind in kinds.items():
        value = getattr(section, name)
        if not isinstance(kind, dict):
            values[name] = value
        elif value is not None and name != "facts":
            _write_back(subtree(values, name), value, kind)
