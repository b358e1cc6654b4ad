"""Checking a whole config, and saying what is wrong with it in the user's terms."""

import types
import warnings
from dataclasses import dataclass

from pydantic import ValidationError

from runner.common.trees import Tree, dotted, flatten, is_within, lookup
from runner.config import schema
from runner.config.settings import HookSettings, Node, Section, Settings
from runner.config.value_types import PENDING, adapter, choices, must_be, union_members, wanted
from runner.errors import ConfigError, RunnerWarning, closest


def validate(values: Tree, origins: dict[str, str], waiting: set[str], read: set[str]) -> Settings:
    """Bring the values to their types in place, or raise for the first mistake.

    Args:
        values: The resolved config.
        origins: The user's file that set each key.
        waiting: The keys that have no value until the data is read.
        read: The top-level keys that interpolations refer to.
    """
    checker = _Checker(values, origins, waiting)
    for key in [key for key in values if key not in (*schema.SETTINGS, *schema.GROUPS, *read)]:
        checker.own_key(key)
    for key, value in flatten(values).items():
        if value == "???":
            raise checker.error(key, f"{key} needs a value. Add {key}=... to the command.")
    return checker.settings()


def check_facts(tree: Tree, origins: dict[str, str]) -> None:
    """This can't wait for `validate`, as resolving the config reads the facts."""
    if not isinstance(tree["facts"], dict):
        message = "facts is read from the data, and can't be set. Leave it out."
        raise ConfigError(message + source_of("facts", origins))


def source_of(key: str, origins: dict[str, str]) -> str:
    """A line for an error message that names the user's file, if one of theirs set the key."""
    files = (file for set_key, file in origins.items() if is_within(set_key, key))
    return next((f"\nIt is set in {file}." for file in files), "")


@dataclass
class _Checker:
    values: Tree
    origins: dict[str, str]
    waiting: set[str]

    def error(self, key: str, message: str) -> ConfigError:
        return ConfigError(message + source_of(key, self.origins))

    def suggestion(self, key: str) -> str | None:
        arguments = flatten({group: self.values.get(group) for group in schema.OBJECTS})
        return schema.suggest_key(key, tuple(arguments))

    def own_key(self, key: str) -> None:
        """A top-level key that nothing reads is a typo if it is near a real one, else a note."""
        spelt_out = next(iter(flatten({key: self.values[key]})))
        match = self.suggestion(spelt_out) or self.suggestion(str(key))
        if match == key:
            raise self.error(key, f"In a YAML file, write '{key}' as nested keys, without dots.")
        if match:
            raise self.error(key, f"There is no key '{spelt_out}'. Did you mean '{match}'?")
        message = f"Nothing reads the key '{key}'. It is only stored with the run."
        warnings.warn(message, RunnerWarning, stacklevel=1)

    def settings(self) -> Settings:
        given: Tree = {
            name: self._prepared(self.values.get(name), kind, name)
            for name, kind in schema.SETTINGS.items()
        }
        given |= {group: self._object(group) for group in schema.OBJECTS}
        given |= {group: self._collection(group) for group in ("evaluators", "loggers")}
        given["hooks"] = self._hooks(self._collection("hooks"))
        try:
            settings = Settings.model_validate(given)
        except ValidationError as error:
            raise self._explain(error, (), schema.SETTINGS, self.values) from None
        _write_back(self.values, settings, schema.SETTINGS)
        self._combinations(settings)
        return settings

    def _prepared(self, value: object, kind: object, key: str) -> object:
        """A missing key is null, as is the word "none" wherever null is allowed."""
        if isinstance(kind, dict) and isinstance(value, dict):
            return value | {
                n: self._prepared(value.get(n), k, f"{key}.{n}") for n, k in kind.items()
            }
        if key in self.waiting and kind is not object:
            return PENDING
        is_none = isinstance(value, str) and value.lower() == "none"
        return None if is_none and types.NoneType in union_members(kind) else value

    def _explain(
        self, error: ValidationError, path: tuple[str, ...], kind: object, value: object
    ) -> ConfigError:
        """The first of pydantic's errors about `value`. An unknown key goes before the others."""
        first = min(
            error.errors(), key=lambda e: e["type"] not in ("extra_forbidden", "invalid_key")
        )
        for name in first["loc"]:
            if not isinstance(kind, dict):
                break  # The rest of the location is an item of a list, or a member of a union.
            if name not in kind:
                return self._unknown(dotted(path), str(name), list(kind))
            path, kind, value = (*path, str(name)), kind[name], lookup(value, (name,), None)
        key = dotted(path)
        if isinstance(kind, dict):
            keys = ", ".join(f"{key}.{name}" for name in kind)
            return self.error(
                key, f"{key} is a section and can't be {value!r}. Set its keys: {keys}."
            )
        match = closest(str(value), choices(kind))
        advice = f" Did you mean '{match}'?" if match else ""
        return self.error(key, must_be(key, wanted(kind), value) + advice)

    def _unknown(self, section: str, name: str, names: list[str]) -> ConfigError:
        key = f"{section}.{name}"
        if section == "trainer" and lookup(self.values, "trainer._target_", None):
            return self.error(
                "trainer._target_",
                "trainer takes no _target_, as runner has its own loop. Keep only these keys: "
                f"{', '.join(names)}.",
            )
        match = self.suggestion(key)
        advice = f"Did you mean '{match}'?" if match else f"{section} has: {', '.join(names)}."
        return self.error(key, f"There is no key '{key}'. {advice}")

    def _node_keys(self, node: Node, *path: str) -> None:
        """Check the keys beside a `_target_` that runner reads too."""
        for name, kind in schema.NODE_TYPES.get(path[0], {}).items():
            if name in node:
                given = self._prepared(node[name], kind, dotted((*path, name)))
                try:
                    node[name] = adapter(kind).validate_python(given)
                except ValidationError as error:
                    raise self._explain(error, (*path, name), kind, node[name]) from None

    def _object(self, group: str) -> Node | None:
        node = self.values[group] = self.values.get(group) or None
        if node is None and group in ("scheduler", "launcher"):
            return None
        if not isinstance(node, dict) or "_target_" not in node:
            near = closest("_target_", map(str, node), 0.7) if isinstance(node, dict) else None
            advice = f"Choose an option with {group}=NAME (see `runner config --options`)."
            if isinstance(node, str):
                advice = f"To choose that option in YAML, write: defaults: [{group}: {node}]"
            elif near:
                advice = f"Did you mean '_target_' for '{near}'?"
            raise self.error(group, f"{group} has no _target_. {advice}")
        self._node_keys(node, group)
        return node

    def _collection(self, group: str) -> Tree:
        nodes = self.values[group] = self.values.get(group) or {}
        if not isinstance(nodes, dict) or "_target_" in nodes:
            raise self.error(
                group, f"{group} maps names to objects, as in {group}.my_name._target_: my.Class"
            )
        built_in = schema.HOOK_SECTIONS if group == "hooks" else {}
        objects = [
            name for name in nodes if isinstance(nodes[name], dict) and "_target_" in nodes[name]
        ]
        for name, node in nodes.items():
            if name in objects:
                self._node_keys(node, group, name)
            elif name not in built_in:
                match = closest(str(name), [*built_in, *objects])
                if node is None and not match:
                    continue
                select = "" if built_in else f"Select it with '+{group}={name}', or give it"
                advice = f"{select or 'To add your own, give it'} a _target_."
                advice = f"Did you mean '{group}.{match}'?" if match else advice
                key = f"{group}.{name}"
                raise self.error(key, f"There is no {key} in this run. {advice}")
        return nodes

    def _hooks(self, nodes: Tree) -> HookSettings:
        ordered: dict[str, Section | Node | None] = {}
        for name, node in nodes.items():
            key = f"hooks.{name}"
            if node is None or node is False:
                nodes[name] = ordered[name] = None
                continue
            if isinstance(node, dict) and "_target_" in node:
                ordered[name] = node
            else:
                kind = lookup(schema.TYPES, ("hooks", name))
                try:
                    given = self._prepared(node, kind, key)
                    ordered[name] = schema.HOOK_SECTIONS[name].model_validate(given)
                except ValidationError as error:
                    raise self._explain(error, ("hooks", name), kind, node) from None
                _write_back(node, ordered[name], kind)
            for part in ("every", "start") if lookup(node, "unit") != "minute" else ():
                if isinstance(number := lookup(node, part), float) and not number.is_integer():
                    raise self.error(
                        f"{key}.{part}",
                        f"{must_be(f'{key}.{part}', 'a whole number', number)} "
                        f"For part of an epoch, use {key}.unit=step.",
                    )
        sections = {name: hook for name, hook in ordered.items() if isinstance(hook, Section)}
        return HookSettings.model_construct(None, ordered=ordered, **sections)

    def _combinations(self, settings: Settings) -> None:
        split = settings.split
        if settings.trainer.epochs is None and settings.trainer.steps is None:
            raise ConfigError("There is no budget. Set trainer.epochs or trainer.steps.")
        for key, seed in (("seed", settings.seed), ("split.seed", split.seed)):
            if (seed or 0) >= 2**64:
                raise self.error(key, must_be(key, "below 2^64", seed))
        if split.val + split.test >= 1:
            raise ConfigError("split.val and split.test together must leave some rows to train on.")
        if split.fold >= split.folds:
            raise ConfigError(f"split.fold counts from 0, so it must be below {split.folds}.")


def _write_back(values: object, section: object, kinds: object) -> None:
    """Put a section's converted values into the plain dict, whose keys keep their order."""
    assert isinstance(values, dict) and isinstance(kinds, dict)
    for name, kind in kinds.items():
        if not isinstance(kind, dict):
            values[name] = getattr(section, name)
        elif name != "facts":
            _write_back(values[name], getattr(section, name), kind)
