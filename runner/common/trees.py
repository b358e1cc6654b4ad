"""Nested dicts, addressed by paths of keys."""

from collections.abc import Iterator
from typing import Any

Tree = dict[str, Any]
KeyPath = tuple[Any, ...]
ABSENT: Any = object()


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def lookup(tree: Any, path: KeyPath | str, default: Any = ABSENT) -> Any:
    for key in path.split(".") if isinstance(path, str) else path:
        if isinstance(tree, dict) and key in tree:
            tree = tree[key]
        elif isinstance(tree, list) and str(key).isdigit() and int(key) < len(tree):
            tree = tree[int(key)]
        else:
            return default
    return tree


def assign(tree: Any, path: KeyPath, value: Any) -> None:
    """Set a value, making the dicts on the way to it."""
    for key in path[:-1]:
        if not isinstance(lookup(tree, (key,)), dict | list):
            assign(tree, (key,), {})
        tree = lookup(tree, (key,))
    tree[int(path[-1]) if isinstance(tree, list) else path[-1]] = value


def leaves(tree: Any, path: KeyPath = (), in_lists: bool = False) -> Iterator[tuple[KeyPath, Any]]:
    if isinstance(tree, dict) and tree:
        for key, value in tree.items():
            yield from leaves(value, (*path, key), in_lists)
    elif in_lists and isinstance(tree, list):
        for index, value in enumerate(tree):
            yield from leaves(value, (*path, index), in_lists)
    elif path:
        yield path, tree


def flatten(tree: Tree, keep_empty: bool = True) -> dict[str, Any]:
    """The values by dotted key. With `keep_empty`, a section without keys counts as a value."""
    return {dotted(path): value for path, value in leaves(tree) if keep_empty or value != {}}


def differences(old: Tree, new: Tree) -> dict[str, tuple[Any, Any]]:
    """The keys whose values differ, each with (old, new). An empty mapping counts as null."""
    before, after = flatten(old, keep_empty=False), flatten(new, keep_empty=False)
    keys = [*before, *(key for key in after if key not in before)]
    pairs = {key: (before.get(key), after.get(key)) for key in keys}
    return {k: (a, b) for k, (a, b) in pairs.items() if a != b and repr(a) != repr(b)}  # NaN != NaN


def is_within(key: str, *prefixes: str) -> bool:
    return any(key == prefix or key.startswith(f"{prefix}.") for prefix in prefixes)
