"""Nested dicts, addressed by paths of keys."""

import pickle
import re
from collections.abc import Iterator, Mapping
from typing import TypeVar, cast

T = TypeVar("T")
Tree = dict[str, object]
KeyPath = tuple[str | int, ...]
ABSENT = object()
"""What `lookup` gives for a missing key, since None is a value."""
MOST_LEVELS = 32
MOST_VALUES, MOST_CHARACTERS = 100_000, 10_000_000
"""Limits on what aliases, references and repeated files may add to a config."""


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def lookup(tree: object, path: KeyPath | str, default: object = ABSENT) -> object:
    for key in path.split(".") if isinstance(path, str) else path:
        if isinstance(tree, dict) and key in tree:
            tree = tree[key]
        elif isinstance(tree, list) and str(key).isdigit() and int(key) < len(tree):
            tree = tree[int(key)]
        else:
            return default
    return tree


def assign(tree: object, path: KeyPath, value: object) -> None:
    """Set a value, making the dicts on the way to it."""
    for key in path[:-1]:
        if not isinstance(lookup(tree, (key,)), dict | list):
            assign(tree, (key,), {})
        tree = lookup(tree, (key,))
    if isinstance(tree, list):
        tree[int(path[-1])] = value
    elif isinstance(tree, dict):
        tree[path[-1]] = value


def copy_tree(tree: Tree) -> Tree:
    """As `copy.deepcopy`, but several times faster: a sweep copies its config for every trial."""
    return pickle.loads(pickle.dumps(tree))


def subtree(tree: object, path: KeyPath | str) -> Tree:
    """The dict at a path, or an empty one if something else is there."""
    return found if isinstance(found := lookup(tree, path), dict) else {}


def leaves(
    tree: object, path: KeyPath = (), in_lists: bool = False
) -> Iterator[tuple[KeyPath, object]]:
    """Each value with its path. A list is one value, unless `in_lists` is set."""
    if isinstance(tree, dict) and tree:
        for key, value in tree.items():
            if isinstance(value, (dict, list)):
                yield from leaves(value, (*path, key), in_lists)
            else:  # A generator for each value would take twice as long.
                yield (*path, key), value
    elif in_lists and isinstance(tree, list):
        for index, value in enumerate(tree):
            yield from leaves(value, (*path, index), in_lists)
    elif path:
        yield path, tree


def flatten(tree: Mapping[str, object], keep_empty: bool = True) -> Tree:
    """The values by dotted key. With `keep_empty`, a section without keys counts as a value."""
    return {dotted(path): value for path, value in leaves(tree) if keep_empty or value != {}}


def differences(old: Tree, new: Tree) -> dict[str, tuple[object, object]]:
    """The keys whose values differ, each with (old, new). An empty mapping counts as null."""
    before, after = flatten(old, keep_empty=False), flatten(new, keep_empty=False)
    pairs = {key: (before.get(key), after.get(key)) for key in before | after}
    return {k: (a, b) for k, (a, b) in pairs.items() if a != b and repr(a) != repr(b)}  # NaN != NaN


def escaped(value: T) -> T:
    """Text, or a tree with text, with each `${` escaped so that a config doesn't resolve it."""
    if isinstance(value, dict) and type(value) is dict:
        return cast(T, {key: escaped(item) for key, item in value.items()})
    if isinstance(value, list) and type(value) is list:
        return cast(T, [escaped(item) for item in value])
    if isinstance(value, str) and "${" in value:
        return cast(T, re.sub(r"(?<!\\)(\\*+)\$\{", r"\1\1\\${", value))
    return value


def is_within(key: str, *prefixes: str) -> bool:
    return any(key == prefix or key.startswith(f"{prefix}.") for prefix in prefixes)
