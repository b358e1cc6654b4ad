"""A composed config, with its interpolations resolved and its values checked."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property, reduce
from operator import getitem
from typing import TYPE_CHECKING

from runner.common import trees
from runner.common.trees import ABSENT, KeyPath, Tree, assign, dotted, leaves, lookup, subtree
from runner.config.settings import Settings
from runner.config.validate import check_facts, validate
from runner.errors import ConfigError, closest

if TYPE_CHECKING:
    from omegaconf import DictConfig

_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.\[\]-]+)\s*[,}]")
_ONLY_A_REFERENCE = re.compile(r"\$\{(\w[\w.]*)\}")
_ENVIRONMENT = re.compile(r"oc\.env:\s*(\w+)")


@dataclass(frozen=True)
class Config:
    """A config that is resolved and checked when `settings` or `values` is first read."""

    tree: Tree
    """As composed, with `${...}` still in it."""
    choices: dict[str, str | list[str] | None] = field(default_factory=dict)
    """The option chosen in each group, or a list of them."""
    overrides: list[str] = field(default_factory=list)
    origins: dict[str, str] = field(default_factory=dict)
    """The user's file that set a key, for error messages."""

    def changed(self, values: Mapping[str, object]) -> Config:
        """A copy with other values, by dotted key. Only an argument of a `_target_` may be new."""
        tree = trees.copy_tree(self.tree)
        for key, value in values.items():
            path = tuple(key.split("."))
            if lookup(tree, path) is ABSENT and "_target_" not in subtree(tree, path[:-1]):
                raise KeyError(f"The config has no key '{key}'.")
            assign(tree, path, value.value if isinstance(value, Enum) else value)
        return replace(self, tree=tree)

    def with_facts(self, **facts: object) -> Config:
        return self.changed({f"facts.{name}": value for name, value in facts.items()})

    @cached_property
    def expressions(self) -> dict[KeyPath, str]:
        """The values that have `${...}` in them."""
        found = leaves(self.tree, in_lists=True)
        return {path: value for path, value in found if isinstance(value, str) and "${" in value}

    @property
    def settings(self) -> Settings:
        """The values, typed. Treat the nodes in it as read-only."""
        return self._validated[1]

    @property
    def values(self) -> Tree:
        """Plain values. One that needs a fact is None until that fact is known."""
        return self._validated[0]

    @cached_property
    def _validated(self) -> tuple[Tree, Settings]:
        check_facts(self.tree, self.origins)
        values = trees.copy_tree(self.tree)
        for path in self.expressions:
            assign(values, path, None if path in self.waiting else self._resolve(path))
        read = {str(target[0]) for targets in self._targets.values() for target in targets}
        return values, validate(values, self.origins, set(map(dotted, self.waiting)), read)

    @cached_property
    def waiting(self) -> set[KeyPath]:
        """The keys that can't be resolved before the data is read."""
        facts = subtree(self.tree, "facts")
        return self._dependents([("facts", name) for name in facts if facts[name] is None])

    @cached_property
    def shown(self) -> Tree:
        """The values, fit to store and print: those from the environment stay expressions."""
        shown = copy.deepcopy(self.values)
        for path, value in list(leaves(shown, in_lists=True)):
            if isinstance(value, str) and "${" in value:
                assign(shown, path, value.replace("${", "\\${"))
        direct = [path for path, text in self.expressions.items() if "oc.env" in text]
        unread = self.waiting if self.settings.facts.total_steps is None else ()
        for path in {*direct, *self._dependents(direct), *unread}:
            assign(shown, path, self.expressions[path])
        return shown

    @property
    def environment(self) -> set[str]:
        """The names of the environment variables that it reads."""
        return {name for text in self.expressions.values() for name in _ENVIRONMENT.findall(text)}

    def label(self, group: str) -> str:
        """The option's name, or the class's where no option gave the `_target_`."""
        target = str(lookup(self.tree, (group, "_target_"), group))
        return str(self.choices.get(group) or target.rpartition(".")[2])

    def reads(self, key: str) -> bool:
        """Whether any `${...}` refers to the key."""
        return bool(self._dependents([tuple(key.split("."))]))

    @cached_property
    def _targets(self) -> dict[KeyPath, list[KeyPath]]:
        """The keys that each expression refers to. Leading dots make a reference relative."""
        return {
            path: [
                (*(map(str, path[: -len(dots)]) if dots else ()), *re.findall(r"[^.\[\]]+", key))
                for dots, key in _REFERENCE.findall(text)
            ]
            for path, text in self.expressions.items()
        }

    def _dependents(self, sources: list[KeyPath]) -> set[KeyPath]:
        """The expressions that refer to any of `sources`, directly or through others."""
        found: set[KeyPath] = set()
        queue = list(sources)
        while queue:
            source = queue.pop()
            for path in self.expressions.keys() - found:
                pairs = (zip(source, target, strict=False) for target in self._targets[path])
                if any(all(str(ours) == theirs for ours, theirs in pair) for pair in pairs):
                    found.add(path)
                    queue.append(path)
        return found

    def _resolve(self, path: KeyPath) -> object:
        # OmegaConf takes 20 ms to start on a config, which a sweep would pay for every trial.
        if plain := _ONLY_A_REFERENCE.fullmatch(self.expressions[path]):
            value = lookup(self.tree, plain[1])
            if value is not ABSENT and "${" not in str(value):
                return copy.deepcopy(value)
        from omegaconf import OmegaConf
        from omegaconf.errors import OmegaConfBaseException

        try:
            value = reduce(getitem, path, self._omegaconf)
            if OmegaConf.is_config(value):
                return OmegaConf.to_container(value, resolve=True)
        except OmegaConfBaseException as error:
            raise ConfigError(self._explain(path, error)) from None
        return value

    @cached_property
    def _omegaconf(self) -> DictConfig:
        from omegaconf import OmegaConf

        return OmegaConf.create(self.tree)

    def _explain(self, path: KeyPath, error: Exception) -> str:
        reason = str(error).splitlines()[0].rpartition("interpolation: ")[2].strip('"')
        if full_key := getattr(error, "full_key", None):
            path = next((p for p in self.expressions if dotted(p) == full_key), path)
        advice = ""
        if "Environment variable" in reason:
            advice = "\nSet it, or give a default: ${oc.env:NAME,default}"
        for target in self._targets[path]:
            if lookup(self.tree, target) is ABSENT:
                match = closest(dotted(target), trees.flatten(self.tree))
                advice = f"\nDid you mean ${{{match}}}?" if match else ""
        text = self.expressions[path]
        return f"{dotted(path)} is {text}, which can't be resolved: {reason}.{advice}"
