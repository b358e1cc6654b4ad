"""Reporting all of a conf/'s problems at once, as when it was written for another program."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

from runner.common.trees import ABSENT, Tree, assign, copy_tree, lookup, subtree
from runner.config import schema
from runner.config.resolved import Config
from runner.config.validate import SettingError, file_of
from runner.errors import ConfigError

_MOST_PROBLEMS = 100


@dataclass(frozen=True)
class Problem:
    key: str
    text: str
    file: str | None


def survey(config: Config, check: Callable[[Config], object], defaults: Tree) -> list[Problem]:
    """Collect every problem by checking the config repeatedly, removing each refused key."""
    tree, problems = copy_tree(config.tree), list[Problem]()
    removed: list[str] = []
    while len(removed) < _MOST_PROBLEMS:
        try:
            with warnings.catch_warnings(action="ignore"):
                check(replace(config, tree=copy_tree(tree)))
            break
        except SettingError as error:
            key, text = error.key, error.problem
        except ConfigError:
            break
        if removed.count(key) > 1:
            break
        # A key of the user's own looks unused once the values that read it have been taken out.
        is_own = key in tree and key not in (*schema.SETTINGS, *schema.GROUPS) and config.reads(key)
        if not (key in removed or is_own or config.follows(key, removed)):
            problems.append(Problem(key, _shortened(key, text), file_of(key, config.origins)))
        removed.append(key)
        _remove_problem(tree, key, defaults)
    return problems


def _remove_problem(tree: Tree, key: str, defaults: Tree) -> None:
    path = tuple(key.split("."))
    if (default := lookup(defaults, path)) is not ABSENT:
        assign(tree, path, default)
    elif key in schema.OBJECTS:
        assign(tree, path, subtree(tree, path) | {"_target_": "unknown"})
    elif key in tree:
        del tree[key]
    elif isinstance(parent := lookup(tree, path[:-1]), dict):
        parent.pop(path[-1], None)
    elif isinstance(parent, list):
        parent[int(path[-1])] = None


def _shortened(key: str, text: str) -> str:
    if text.startswith(f"There is no key '{key}'. {key.rpartition('.')[0]} has:"):
        return f"There is no key '{key}'."
    return text.replace("\n", " ")


def report(problems: list[Problem]) -> ConfigError:
    """One error that lists the problems by file."""
    by_file: dict[str, list[str]] = {}
    for problem in dict.fromkeys(problems):
        by_file.setdefault(problem.file or "Elsewhere", []).append(problem.text)
    lines = [f"The config has {sum(map(len, by_file.values()))} problems."]
    for file, texts in by_file.items():
        lines += [f"{file}:", *(f"  {text}" for text in texts)]
    return ConfigError("\n".join(lines))
