"""A composed config, with its interpolations resolved and its values checked."""

from __future__ import annotations

import copy
import re
import shlex
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from enum import Enum
from functools import cached_property
from pathlib import Path

from omegaconf.errors import OmegaConfBaseException

from runner.common import findings, plugins, trees
from runner.common.files.addresses import is_address, local_copy
from runner.common.files.paths import local_path
from runner.common.secrets import hide, is_secret
from runner.common.trees import ABSENT, KeyPath, Tree, assign, dotted, leaves, lookup, subtree
from runner.config import limits, resolvers
from runner.config.hydra_compat import OUTPUT_DIR, with_time
from runner.config.imports import import_modules
from runner.config.schema import GROUPS, declared_facts
from runner.config.settings import Settings
from runner.config.structured import Schemas, Types
from runner.config.validate import SettingError, check_facts, file_of, validate
from runner.errors import ConfigError, UserError, closest
from runner.store.migrations import DEFAULTS

_REFERENCE = re.compile(
    r"\$\{\s*(?:oc\.(?:select|dict\.keys|dict\.values):\s*)?(\.*)([\w.\[\]-]+)\s*(?=[,}]|\$\{)"
)
_ONLY_A_REFERENCE = re.compile(r"\$\{(\w[\w.]*)\}")
_ONLY_A_SELECTION = re.compile(r"\$\{oc\.select:(\w[\w.]*)\.(\w+),null\}")
_ONLY_A_VARIABLE = re.compile(r"[^$]*\$\{oc\.env:[^${}]*\}[^$]*")
_UNKNOWN_RESOLVER = re.compile(r"Unsupported interpolation type ([\w.-]+)")
_ENVIRONMENT = re.compile(r"oc\.env:\s*(\w+)")
_DEFAULT = re.compile(r"oc\.env:\s*\w+\s*,\s*['\"]?([^{}'\"]+)")
_FACTS_OF_TASK = {"task", "rare_positive"}
"""The facts that are known before the data is read."""
_PATH = re.compile(r"(run|sweep)\.dir|init_from|data\.\w*path|loggers\.\w+\.(dir|file)")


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
    calls: resolvers.Calls = field(default_factory=dict)
    """The results of the user's resolvers, and the time under "now". Copies share this dict."""
    timed: dict[KeyPath, str] = field(default_factory=dict)
    """The values that had `${now:...}` in them, as they were written."""
    schemas: Schemas = field(default_factory=list)
    folder: Path | None = None
    """The run's folder, once there is one."""
    import_paths: tuple[Path, ...] = ()
    """Where `imports` may be, besides the working folder."""
    edition: int = DEFAULTS
    """The version of the built-in defaults. A stored run or sweep keeps its own."""

    def changed(self, values: Mapping[str, object]) -> Config:
        """A copy with other values, by dotted key. Only an argument of a `_target_` may be new."""
        tree = trees.copy_tree(self.tree)
        for key, value in values.items():
            path = tuple(key.split("."))
            if lookup(tree, path) is ABSENT and "_target_" not in subtree(tree, path[:-1]):
                raise KeyError(f"The config has no key '{key}'.")
            assign(tree, path, value.value if isinstance(value, Enum) else value)
        return replace(self, tree=tree)

    def with_defaults(self, values: Mapping[str, object]) -> Config:
        """A copy with these values, by dotted key, wherever the user has set none."""
        typed = [word.lstrip("+~").partition("=")[0] for word in self.overrides]
        chosen = [*self.origins, *(key for key in typed if key not in GROUPS)]
        tree = trees.copy_tree(self.tree)
        for key, value in values.items():
            if not any(trees.is_within(key, own) or trees.is_within(own, key) for own in chosen):
                assign(tree, tuple(key.split(".")), value)
        return replace(self, tree=tree)

    @property
    def facts(self) -> dict[str, object]:
        """Every fact by name, with those that a reader or a plug-in has added."""
        return dict(iter(self.settings.facts))

    def with_facts(self, /, **facts: object) -> Config:
        plain = {name: v.value if isinstance(v, Enum) else v for name, v in facts.items()}
        return self.changed({"facts": subtree(self.tree, "facts") | trees.escaped(plain)})

    def without_facts(self) -> Config:
        """A copy with the facts cleared, as before any data was read."""
        return self.changed({"facts": dict.fromkeys(declared_facts())})

    def refuse_unknown_facts(self) -> None:
        """Raise for a `${facts.NAME}` that is no fact, once the reader has given its own."""
        for path in self._unknown_facts:
            self._resolve(path)

    def repeating(self, first: Config) -> Config:
        """A copy with the time and the resolvers' values of `first`, as if composed with it."""
        again = replace(self, tree=trees.copy_tree(self.tree), calls=dict(first.calls))
        for path, text in self.timed.items() if "now" in first.calls else ():
            assign(again.tree, path, with_time(text, datetime.fromisoformat(first.calls["now"])))
        return again

    @contextmanager
    def in_scratch_folder(self) -> Iterator[Config]:
        """A copy whose run folder is temporary, for building parts without making a run."""
        with tempfile.TemporaryDirectory() if self.in_folder else nullcontext() as scratch:
            yield replace(self, folder=Path(scratch)) if scratch else self

    @property
    def as_written(self) -> Tree:
        """The tree without the time, which differs between processes given the same command."""
        tree = trees.copy_tree(self.tree)
        for path, text in self.timed.items():
            assign(tree, path, text)
        return tree

    @cached_property
    def expressions(self) -> dict[KeyPath, str]:
        """The values that have `${...}` in them."""
        found = leaves(self.tree, in_lists=True)
        return {path: value for path, value in found if isinstance(value, str) and "${" in value}

    @property
    def settings(self) -> Settings:
        """The values as a pydantic model. Treat the nodes in it as read-only."""
        return self._validated[1]

    @property
    def values(self) -> Tree:
        """The resolved values as dicts. One that needs a fact is None until that is known."""
        return self._validated[0]

    @cached_property
    def _validated(self) -> tuple[Tree, Settings]:
        limits.check_depth(self.tree)
        for path, text in self.expressions.items():
            limits.check_brackets(dotted(path), text)
        check_facts(self.tree, self.origins)
        if "${" in str(self.tree.get("imports")):
            raise SettingError("imports", "imports is read first, so it can't have ${...} in it.")
        import_modules(self.tree.get("imports"), self.import_paths)
        for key in map(dotted, self.in_folder):
            if key in ("run.dir", "run.name", "sweep.dir"):
                message = f"{key} can't refer to {OUTPUT_DIR}, as that folder is named after it."
                raise SettingError(key, message, self.origins)
        values = trees.copy_tree(self.tree)
        for path in self.expressions:
            if path in self.waiting:
                self._prepare(path)
            assign(values, path, None if path in self.waiting else self._resolve(path))
        if self.expressions:
            limits.check_depth(values)
        if self.schemas:
            Types(self.schemas, values, self.origins).convert(self.expressions, self.waiting)
        read = {str(target[0]) for targets in self._targets.values() for target in targets}
        settings = validate(values, self.origins, set(map(dotted, self.waiting)), read)
        self._refuse_secrets(values, settings)
        self._refuse_addresses(values)
        return values, settings

    def _refuse_secrets(self, values: Tree, settings: Settings) -> None:
        """Refuse a literal secret: a run stores its config and command, and trackers get them."""
        stored = trees.copy_tree(values) if self._unstored else values
        for path in self._unstored:
            assign(stored, path, None)
        typed = [(_key_of(path), value) for path, value in leaves(stored, in_lists=True)]
        for path, text in self.expressions.items():
            typed += [(_key_of(path), each) for each in (text, *_DEFAULT.findall(text))]
        for word in self.overrides:  # A later override may have replaced the value.
            key, _, value = word.lstrip("+~").partition("=")
            typed += [(key, value.strip("'\""))] if value[:1] not in "[{" else [("", value)]
        keys = dict.fromkeys(key for key, value in typed if is_secret(key, value))
        refuse_secrets({key: file_of(key, self.origins) for key in keys}, settings.allow)

    def _refuse_addresses(self, values: Tree) -> None:
        """Refuse a URL where a local path is needed. The user's reader or logger may take one."""
        if is_address(lookup(values, "run.dir", None)):
            for path in self._dependents([("run", "dir")]) - {("run", "dir"), ("sweep", "dir")}:
                raise SettingError(
                    dotted(path),
                    f"{dotted(path)} refers to run.dir, which is an address. For the folder that "
                    f"is uploaded there, write {OUTPUT_DIR}.",
                    self.origins,
                )
        for path, value in leaves(values, in_lists=True):
            if isinstance(value, str) and ":/" in value and _PATH.fullmatch(key := _key_of(path)):
                target = lookup(values, (*key.split(".")[:-1], "_target_"), None)
                try:
                    if is_address(value) and not key.startswith("loggers."):
                        local_copy(value, "view")
                    elif target is None or target in plugins.option_targets():
                        local_path(value, key)
                except UserError as error:
                    raise SettingError(key, hide(str(error), self.environment)) from None

    @cached_property
    def waiting(self) -> set[KeyPath]:
        """The keys that can't be resolved before the data is read."""
        facts = subtree(self.tree, "facts")
        pending: list[KeyPath] = [("facts", name) for name in facts if facts[name] is None]
        if all(facts[name] is None for name in facts.keys() - _FACTS_OF_TASK):
            pending += self._unknown_facts.values()  # The reader may yet give them.
        return self._dependents(pending)

    @cached_property
    def _unknown_facts(self) -> dict[KeyPath, KeyPath]:
        """The expressions that refer to a fact which the config lacks, each with that fact."""
        return {
            path: target[:2]
            for path, targets in self._targets.items()
            for target in targets
            if target[0] == "facts" and lookup(self.tree, target[:2]) is ABSENT
        }

    @cached_property
    def shown(self) -> Tree:
        """The values in a form that is safe to store and print.

        Values from the environment or the run's folder stay expressions, and so do objects that
        a resolver gave.
        """
        shown = trees.escaped(copy.deepcopy(self.values))
        objects = [path for path in self.expressions if not _is_plain(lookup(shown, path))]
        unread = self.waiting if self.settings.facts.total_steps is None else ()
        for path in {*self._unstored, *objects, *unread}:
            assign(shown, path, self.expressions[path])
        return shown

    @cached_property
    def in_folder(self) -> set[KeyPath]:
        """The keys whose values depend on the run's folder."""
        return self._containing(OUTPUT_DIR)

    @cached_property
    def _unstored(self) -> set[KeyPath]:
        return self._containing("oc.env") | self.in_folder

    def _containing(self, part: str) -> set[KeyPath]:
        direct = [path for path, text in self.expressions.items() if part in text]
        return {*direct, *self._dependents(direct)}

    @property
    def environment(self) -> set[str]:
        """The names of the environment variables that the config reads."""
        return {name for text in self.expressions.values() for name in _ENVIRONMENT.findall(text)}

    def label(self, group: str) -> str:
        """The option's name, or the class's where no option gave the `_target_`."""
        target = str(lookup(self.tree, (group, "_target_"), group))
        return str(self.choices.get(group) or target.rpartition(".")[2]).removesuffix(".yaml")

    def resolved(self, key: str) -> object:
        """One key's value, or None, where the rest of the config may not be valid yet."""
        path = tuple(key.split("."))
        return self._resolve(path) if path in self.expressions else lookup(self.tree, path, None)

    def reads(self, key: str) -> bool:
        """Whether any `${...}` refers to the key."""
        return bool(self._dependents([tuple(key.split("."))]))

    def follows(self, key: str, others: Iterable[str]) -> bool:
        """Whether the key's value comes from any of the others."""
        found = self._dependents([tuple(other.split(".")) for other in others])
        return key in map(dotted, found)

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
        text, value = self.expressions[path], ABSENT
        if plain := _ONLY_A_REFERENCE.fullmatch(text):
            value = lookup(self.tree, plain[1])
        elif plain := _ONLY_A_SELECTION.fullmatch(text):
            section = lookup(self.tree, plain[1])
            value = section.get(plain[2]) if isinstance(section, dict) else ABSENT
            value = ABSENT if value == "???" else value
        elif _ONLY_A_VARIABLE.fullmatch(text):
            with suppress(OmegaConfBaseException):
                value = resolvers.Interpolator({"alone": text}).resolve(("alone",))
        if value is not ABSENT and "${" not in str(value):
            self._interpolator.lookups.add(value, dotted(path))
            return copy.deepcopy(value)
        try:
            return self._evaluate(path)
        except (OmegaConfBaseException, RecursionError) as error:
            raise self._explain(path, error) from None

    def _prepare(self, path: KeyPath) -> None:
        """Call the resolvers that need no facts now, so that every rank gets the same values."""
        if resolvers.own_resolvers(self.expressions[path]):
            try:
                self._evaluate(path, constants_only=True)
            except (OmegaConfBaseException, RecursionError) as error:
                if _UNKNOWN_RESOLVER.search(str(error)):
                    raise self._explain(path, error) from None

    def _evaluate(self, path: KeyPath, constants_only: bool = False) -> object:
        folder = self.folder or Path("runs", "new").absolute()
        unstored = set(map(dotted, self._unstored))
        calls = resolvers.RememberedCalls(self.calls, unstored, str(folder), constants_only)
        return self._interpolator.resolve(path, calls)

    @cached_property
    def _interpolator(self) -> resolvers.Interpolator:
        return resolvers.Interpolator(self.tree)

    def _explain(self, path: KeyPath, error: Exception) -> ConfigError:
        reason = str(error).splitlines()[0].rpartition("interpolation: ")[2].strip('"')
        if full_key := getattr(error, "full_key", None):
            path = next((p for p in self.expressions if dotted(p) == full_key), path)
        if reason.startswith("Missing mandatory value: "):
            key = reason.rpartition(" ")[2]
            return SettingError(key, f"{key} needs a value. Add {key}=... to the command.")
        advice = ""
        if "Environment variable" in reason:
            advice = "\nSet it, or give a default: ${oc.env:NAME,default}"
        for target in self._targets[path]:
            if lookup(self.tree, target) is ABSENT:
                match = closest(dotted(target), trees.flatten(self.tree))
                advice = f"\nDid you mean ${{{match}}}?" if match else ""
        key, text = dotted(path), self.expressions[path]
        if isinstance(error, RecursionError) or "recursion" in reason.lower():
            # No SettingError, as looking for further problems would meet this at each key.
            return ConfigError(
                f"{key} is {text}, which can't be resolved: its references go round in a circle, "
                "or are nested too deeply."
            )
        if unknown := _UNKNOWN_RESOLVER.search(reason):
            advice = f"\n{resolvers.advice_for(unknown[1])}"
            reason = f"there is no resolver '{unknown[1]}'"
        return SettingError(key, f"{key} is {text}, which can't be resolved: {reason}.{advice}")


def refuse_secrets(files: Mapping[str, str | None], allowed: Iterable[str]) -> None:
    """Fail the check for each key in `files`, which maps it to the file that sets it."""
    if not files:
        return
    with findings.gathering(allowed, say=print):
        for key, file in files.items():
            variable = re.sub(r"\W+", "_", key.rpartition(".")[2]).upper() or "NAME"
            expression = f"${{oc.env:{variable}}}"
            fix = f"in {file}: {expression}" if file else shlex.quote(f"{key}={expression}")
            findings.fail(
                "typed_secret",
                f"{key or 'An override'} holds a secret, which would be stored with the run. "
                f"Put the value in the environment variable {variable}, and write {fix}",
            )


def _key_of(path: KeyPath) -> str:
    """The dotted key of `path`, without list indices."""
    return ".".join(part for part in path if isinstance(part, str))


def _is_plain(value: object) -> bool:
    found = leaves({"": value}, in_lists=True)
    return all(isinstance(each, str | int | float | dict | None) for _, each in found)
