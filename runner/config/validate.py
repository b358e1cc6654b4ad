"""Checking a whole config against the schema."""

import warnings
from dataclasses import dataclass
from typing import Any

from runner.common.trees import Tree, flatten, is_within
from runner.config import schema
from runner.config.rules import UnwantedError, number, one_of
from runner.errors import ConfigError, RunnerWarning, closest


def validate(values: Tree, origins: dict[str, str], waiting: set[str], read: set[str]) -> None:
    """Bring the values to their types in place, or raise for the first mistake.

    `waiting` are keys without a value yet, and `read` the top-level keys that others refer to.
    """
    checker = _Checker(values, origins, waiting)
    for key in [key for key in values if key not in (*schema.SETTINGS, *schema.GROUPS, *read)]:
        checker.own_key(key)
    for key, value in flatten(values).items():
        if value == "???":
            raise checker.error(key, f"{key} needs a value. Add {key}=... to the command.")
    for key, rule in schema.SETTINGS.items():
        checker.check(values, key, rule, "")
    for group in schema.OBJECTS:
        checker.one_object(group)
    for group in schema.COLLECTIONS:
        checker.collection(group)
    checker.combinations()


def source_of(key: str, origins: dict[str, str]) -> str:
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
        """A top-level key that nothing reads is a slip if it is near a real one, else a note."""
        spelt_out = next(iter(flatten({key: self.values[key]})))
        match = self.suggestion(spelt_out) or self.suggestion(str(key))
        if match == key:
            raise self.error(key, f"In a YAML file, write '{key}' as nested keys, without dots.")
        if match:
            raise self.error(key, f"There is no key '{spelt_out}'. Did you mean '{match}'?")
        message = f"Nothing reads the key '{key}'. It is only stored with the run."
        warnings.warn(message, RunnerWarning, stacklevel=1)

    def check(self, parent: Tree, name: str, rule: Any, prefix: str) -> None:
        key, value = prefix + name, parent.get(name)
        if key in self.waiting:
            return
        if isinstance(rule, dict):
            if not isinstance(value, dict):
                raise self.error(
                    key,
                    f"{key} is a section and can't be {value!r}. "
                    f"Set its keys: {', '.join(f'{key}.{child}' for child in rule)}.",
                )
            if key == "trainer" and "_target_" in value:
                raise self.error(
                    "trainer._target_",
                    "trainer takes no _target_, as runner has its own loop. Keep only these keys: "
                    f"{', '.join(rule)}.",
                )
            for child in [child for child in value if child not in rule]:
                match = self.suggestion(f"{key}.{child}")
                advice = f"Did you mean '{match}'?" if match else f"{key} has: {', '.join(rule)}."
                raise self.error(f"{key}.{child}", f"There is no key '{key}.{child}'. {advice}")
            for child, child_rule in rule.items():
                self.check(value, child, child_rule, f"{key}.")
            return
        try:
            parent[name] = rule(value)
        except UnwantedError as error:
            given = "null" if value is None else repr(value)
            message = f"{key} must be {error.wanted}, but is {given}. {error.advice}"
            raise self.error(key, message.strip()) from None

    def one_object(self, group: str) -> None:
        node = self.values[group] = self.values.get(group) or None
        if node is None and group in ("scheduler", "launcher"):
            return
        if not isinstance(node, dict) or "_target_" not in node:
            near = closest("_target_", map(str, node), 0.7) if isinstance(node, dict) else None
            advice = f"Choose an option with {group}=NAME (see `runner config --options`)."
            if isinstance(node, str):
                advice = f"To choose that option in YAML, write: defaults: [{group}: {node}]"
            elif near:
                advice = f"Did you mean '_target_' for '{near}'?"
            raise self.error(group, f"{group} has no _target_. {advice}")
        if group == "optimizer" and "lr" in node:
            self.check(node, "lr", number(0), "optimizer.")
        if group == "scheduler" and "unit" in node:
            self.check(node, "unit", one_of("step", "epoch"), "scheduler.")

    def collection(self, group: str) -> None:
        nodes = self.values[group] = self.values.get(group) or {}
        if not isinstance(nodes, dict) or "_target_" in nodes:
            raise self.error(
                group, f"{group} maps names to objects, as in {group}.my_name._target_: my.Class"
            )
        built_in = schema.BUILT_IN_HOOKS if group == "hooks" else {}
        for name, node in list(nodes.items()):
            key = f"{group}.{name}"
            if name in built_in and node is False:
                nodes[name] = None
            elif isinstance(node, dict) and "_target_" in node:
                for part in schema.SCHEDULE.keys() & node.keys() if group == "hooks" else ():
                    self.check(node, part, schema.SCHEDULE[part], f"{key}.")
            elif name in built_in:
                if node is not None:
                    self.check(nodes, name, built_in[name], "hooks.")
            else:
                real = [n for n, v in nodes.items() if isinstance(v, dict) and "_target_" in v]
                match = closest(str(name), [*built_in, *real])
                if node is None and not match:
                    continue
                select = "" if built_in else f"Select it with '+{group}={name}', or give it"
                advice = f"{select or 'To add your own, give it'} a _target_."
                advice = f"Did you mean '{group}.{match}'?" if match else advice
                raise self.error(key, f"There is no {key} in this run. {advice}")

    def combinations(self) -> None:
        trainer, split = self.values["trainer"], self.values["split"]
        if trainer["epochs"] is None and trainer["steps"] is None:
            raise ConfigError("There is no budget. Set trainer.epochs or trainer.steps.")
        for key, seed in (("seed", self.values["seed"]), ("split.seed", split["seed"])):
            if (seed or 0) >= 2**64:
                raise self.error(key, f"{key} must be below 2^64, but is {seed}.")
        if split["val"] + split["test"] >= 1:
            raise ConfigError("split.val and split.test together must leave some rows to train on.")
        if split["fold"] >= split["folds"]:
            raise ConfigError(f"split.fold counts from 0, so it must be below {split['folds']}.")
        for name, hook in self.values["hooks"].items():
            for part in ("every", "start") if hook and hook.get("unit") != "minute" else ():
                if (hook.get(part) or 0) % 1:
                    key = f"hooks.{name}.{part}"
                    raise self.error(
                        key,
                        f"{key} must be a whole number, but is {hook[part]}. "
                        f"For part of an epoch, use hooks.{name}.unit=step.",
                    )
