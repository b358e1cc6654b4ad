"""Turning the sections that were written for another program into runner's settings.

A plug-in lists a `Translator` under `[config_translators]`. It gets each merged config that has a
`_target_` in one of the entry's `when_named` packages, with the overrides applied and nothing
checked yet. A run stores the result, so a translator must leave a translated config as it is.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import cast

from runner.common import plugins
from runner.common.trees import ABSENT, assign, copy_tree, is_within, leaves, lookup, subtree
from runner.common.words import as_text
from runner.config.foreign import Problem
from runner.config.resolved import Config
from runner.config.validate import SettingError, file_of

Translator = Callable[["Translation"], None]


class Translation:
    """A config that is being rewritten, by dotted keys. `${...}` keeps its meaning throughout."""

    def __init__(self, config: Config, typed: Iterable[str]) -> None:
        self._source, self._typed = config, list(typed)
        self.tree, self._origins = copy_tree(config.tree), dict(config.origins)
        self._choices = dict(config.choices)
        self.problems: list[Problem] = []

    @property
    def config(self) -> Config:
        return replace(self._source, tree=self.tree, origins=self._origins, choices=self._choices)

    def is_set(self, key: str) -> bool:
        """Whether the user's files or overrides gave the key, or a part of it."""
        return any(is_within(own, key) for own in (*self._typed, *self._origins))

    def value(self, key: str, default: object = None) -> object:
        """The key's value with `${...}` resolved, or `default` if that is missing or null."""
        try:
            found = self.config.resolved(key)
        except SettingError as error:
            self.problems.append(
                Problem(key, error.problem.replace("\n", " "), file_of(key, self._origins))
            )
            return default
        return default if found is None else found

    def put(self, key: str, value: object) -> None:
        """Set one of runner's keys, unless the user has."""
        if not self.is_set(key):
            assign(self.tree, tuple(key.split(".")), value)

    def move(self, key: str, to: str) -> None:
        """Rename a key or a section, if it has a value. What the user has set at `to` wins."""
        if (value := lookup(self.tree, key, None)) is not None and not self.is_set(to):
            self.put(to, value)
            self.substitute(rf"\$\{{\s*\.*{re.escape(key)}(?=[.\s}}])", "${" + to)
            moved = [own for own in self._origins if is_within(own, key)]
            self._origins |= {to + own.removeprefix(key): self._origins[own] for own in moved}
            self._choices.pop(to, None)
            if option := self._choices.pop(key, None):
                self._choices[to] = option
        self.drop(key)

    def drop(self, key: str) -> None:
        """Remove a key. The references to it get its value."""
        parent, _, name = key.rpartition(".")
        value = (subtree(self.tree, parent) if parent else self.tree).pop(name, ABSENT)
        for inner, each in [((), value), *leaves(value)] if value is not ABSENT else ():
            path = re.escape(".".join([key, *map(str, inner)]))
            self.substitute(rf"\$\{{\s*\.*{path}\s*\}}", each)

    def substitute(self, pattern: str, value: object) -> None:
        """Put `value` in place of each match in the config's `${...}` expressions."""
        text = value if isinstance(value, str) else as_text(value)
        for path, old in self.config.expressions.items():
            is_whole = re.fullmatch(pattern, old)
            assign(self.tree, path, value if is_whole else re.sub(pattern, lambda _: text, old))

    def refuse(self, key: str, advice: str) -> None:
        """Report a key that can't be honoured. The run stops, with all such keys in one message."""
        self.problems.append(Problem(key, f"{key}: {advice}", file_of(key, self._origins)))
        self.drop(key)


def translated(config: Config, typed: Iterable[str]) -> tuple[Config, list[Problem]]:
    """The config in runner's terms, and what couldn't be put so. `typed` are overridden keys."""
    found = leaves(config.tree, in_lists=True)
    packages = {str(value).partition(".")[0] for path, value in found if path[-1] == "_target_"}
    entries = plugins.extensions("config_translators").values()
    if not (wanted := [each for each in entries if packages.intersection(each.when_named)]):
        return config, []
    translation = Translation(config, typed)
    for each in wanted:
        cast(Translator, each.load())(translation)
    return translation.config, translation.problems
