"""Merging files and overrides into one tree, the later over the earlier."""

import copy
import re
from collections.abc import Collection
from inspect import Parameter

from runner.common import plugins, trees
from runner.common.trees import ABSENT, KeyPath, Tree, assign, dotted, lookup, subtree
from runner.config import hydra_compat, schema
from runner.config.arguments import parameters_of
from runner.config.imports import locate, make_importable
from runner.config.overrides import Override
from runner.config.value_types import as_list
from runner.errors import ConfigError, closest, did_you_mean

# These arguments survive a change of `_target_`, as they suit any target in their section.
_PORTABLE = {"optimizer": ("lr", "groups", "layer_decay"), "hooks": tuple(schema.SCHEDULE)}
_PORTABLE["optimizers"] = ("lr", "groups", "layer_decay", "match", "scheduler", "clip_norm")
_TEXT_KEYS = re.compile(r"(^|[._])(name|dir|path|target|init_from|init_prefix)$")
_BUILD_KEYS = ("_partial_", "_recursive_", "_convert_")

Chosen = Collection[str] | None
"""The keys that the user has set. With None, a new `_target_` isn't imported and keeps none."""


def merge(tree: Tree, layer: Tree, chosen: Chosen, path: KeyPath = ()) -> None:
    if "_target_" in tree and layer.get("_target_", tree["_target_"]) != tree["_target_"]:
        _retarget(tree, layer, chosen, path)
    for key, value in layer.items():
        if isinstance(value, dict) and isinstance(section := tree.get(key), dict):
            merge(section, value, chosen, (*path, key))
        elif value != "???" or tree.get(key) is None:
            tree[key] = copy.deepcopy(value)


def _retarget(node: Tree, layer: Tree, chosen: Chosen, path: KeyPath) -> None:
    """Keep the user's arguments that the new `_target_` takes, and drop the built-in ones."""
    portable, own = _PORTABLE.get(dotted(path[:1]), ()), set[str]()
    if chosen is not None:
        own = {key for key in node if any(trees.is_within(c, dotted((*path, key))) for c in chosen)}
        own -= {"_target_", "_args_", *portable}
    lr = dotted((*path, "lr"))
    inherits_rate = "lr" in portable and "lr" in node and "lr" not in layer
    inherits_rate &= chosen is not None and lr not in chosen
    if own - layer.keys() or inherits_rate:
        parameters, takes_any = _parameters(layer["_target_"])
        own = {key for key in own if takes_any or key in parameters or key in _BUILD_KEYS}
        if inherits_rate and "lr" in parameters:  # Spelt out, for ${optimizer.lr} and the header.
            default = parameters["lr"].default
            node["lr"] = default if isinstance(default, int | float | None) else node["lr"]
        elif inherits_rate:
            del node["lr"]
    for key in node.keys() - own - set(portable):
        del node[key]


def _parameters(target: object) -> tuple[dict[str, Parameter], bool]:
    """As `parameters_of`, for a dotted name. A wrong name is reported later, when it is built."""
    make_importable()
    try:
        found = locate(target, "_target_")
    except (ConfigError, ImportError):
        return {}, True
    return parameters_of(found) if callable(found) else ({}, True)


def merge_file(tree: Tree, layer: Tree, chosen: Chosen, where: str) -> list[str]:
    """Merge a file's content, with its `hydra` keys renamed. `where` names it in messages.

    Returns what is wrong with the `hydra` keys that have no equivalent.
    """
    refused: dict[str, str] = {}
    layer = copy.deepcopy(layer)
    for path, value in list(trees.leaves({"hydra": layer.pop("hydra", None) or {}})):
        is_param = path[:3] == ("hydra", "sweeper", "params") and len(path) > 3
        try:
            key = hydra_compat.equivalent(dotted(path), value) if len(path) > 1 else None
        except ConfigError as error:
            refused.setdefault(str(error).partition(" ")[2], str(error))  # Each advice only once.
            continue
        if key == hydra_compat.SEARCHPATH:
            refused[key] = f"{key} works only in the main config file, or on the command line."
        elif key:
            new = ("sweep", "params", dotted(path[3:])) if is_param else tuple(key.split("."))
            assign(layer, new, value)
    for section, kind in schema.SETTINGS.items():
        if isinstance(kind, dict) and layer.get(section, ABSENT) is None:
            del layer[section]  # A heading whose lines are all commented out.
    if "imports" in layer:
        layer["imports"] = _more_imports(tree, layer["imports"])
    merge(tree, layer, chosen)
    _keep_one_budget(tree, layer, where)
    return list(refused.values())


def _more_imports(tree: Tree, more: object) -> list[object]:
    """Append to the tree's `imports`: each file needs its modules, so none replaces another's."""
    names = [*as_list(tree.get("imports") or []), *as_list(more or [])]
    return [name for number, name in enumerate(names) if name not in names[:number]]


def apply_overrides(tree: Tree, overrides: list[Override], chosen: Chosen = None) -> None:
    layer: Tree = {}
    # A new `_target_` clears its section, so it goes before the arguments meant for it.
    for override in sorted(overrides, key=lambda o: not o.key.endswith("_target_")):
        path = tuple(override.key.split("."))
        if path[:2] == ("sweep", "params") and len(path) > 2:
            path = ("sweep", "params", dotted(path[2:]))
        if path[0] == "facts":
            raise ConfigError(
                f"{override.key} is read from the data, and can't be set. Set the argument that "
                "uses it instead, such as model.outputs."
            )
        if override.sign == "~":
            _delete(tree, path, override)
            continue
        if override.sweep is not None:
            # Only a key under sweep.params gets here with several values.
            value: object = override.text
        else:
            value = _intended_value(override, lookup(tree, path))
        if path == ("imports",) and override.sign == "+":
            value = _more_imports(tree, value)
        if not override.sign and lookup(tree, path) is ABSENT:
            _check_new_key(tree, path, overrides)
        parent = lookup(tree, path[:-1])
        if isinstance(parent, list) and lookup(tree, path) is ABSENT:
            raise ConfigError(f"{dotted(path[:-1])} is a list of {len(parent)}, counted from 0.")
        if isinstance(parent, dict):
            merge(parent, {path[-1]: value}, chosen, path[:-1])
        else:
            assign(tree, path, value)
        if path[0] == "trainer":
            assign(layer, path, value)
    _keep_one_budget(tree, layer, "on the command line")


def _intended_value(override: Override, current: object) -> object:
    """A number becomes a list or text where the key calls for that."""
    value = override.value
    if isinstance(value, int | float):
        if isinstance(current, list):
            return [value]
        if _TEXT_KEYS.search(override.key):
            return override.text  # A name such as 007 or 1e3 is not a number.
    return value


def _check_new_key(tree: Tree, path: tuple[str, ...], overrides: list[Override]) -> None:
    """Without a `+`, a key may be new only where a constructor or the schema will check it."""
    key = dotted(path)
    depth = next(n for n in range(len(path)) if lookup(tree, path[: n + 1]) is ABSENT)
    parent = subtree(tree, path[:depth])
    if path[0] not in tree:
        match = schema.suggest_key(key, tuple(trees.flatten(tree)), cutoff=0.7)
        if path[0] in ("loss", "loss_fn", "criterion"):
            match = f"task.loss.{dotted(path[1:]) or '_target_'}"
        advice = f"Did you mean '{match}'?" if match else f"To add it, write +{key}=..."
        raise ConfigError(f"There is no key '{key}'. {advice}")
    retargeted = any(o.key == dotted((*path[:depth], "_target_")) for o in overrides)
    is_object = "_target_" in parent and not retargeted
    names_files = is_object and key in ("data.path", "data.target") and "path" not in parent
    if names_files and parent["_target_"] in plugins.option_targets():
        raise ConfigError(
            f"{key} is for your own files, but the data is a bundled example. Say what kind of "
            "files they are: add data=table for a CSV, or data=images, data=arrays or data=text."
        )
    if is_object and key == "data.target" and parent["_target_"] in plugins.option_targets():
        raise ConfigError("This reader has no data.target. For a table's column, use data=table.")
    if is_object and (match := closest(path[depth], map(str, parent), 0.75)):
        meant = dotted((*path[:depth], match, *path[depth + 1 :]))
        raise ConfigError(
            f"There is no key '{key}'. Did you mean '{meant}'?\n"
            f"If it really is another argument, write +{key}=..."
        )
    is_checked = path[0] in (*schema.SETTINGS, *schema.GROUPS, "optimizers") or retargeted
    if not (is_checked or any("_target_" in subtree(tree, path[: n + 1]) for n in range(depth))):
        advice = did_you_mean(path[depth], map(str, parent))
        raise ConfigError(f"There is no key '{key}'. {advice} To add it, write +{key}=...")


def _delete(tree: Tree, path: KeyPath, override: Override) -> None:
    current = lookup(tree, path)
    if current is ABSENT:
        match = closest(override.key, [*trees.flatten(tree), *tree])
        advice = f" Did you mean '~{match}'?" if match else ""
        raise ConfigError(f"There is no key '{override.key}' to delete.{advice}")
    if override.text is not None and override.value != current:
        raise ConfigError(f"Can't delete {override.key}={override.text}: its value is {current}.")
    parent = lookup(tree, path[:-1])
    if lookup(schema.TYPES, path) is not ABSENT:
        assign(tree, path, None)  # runner reads this key, so it must be there.
    elif isinstance(parent, list):
        del parent[int(path[-1])]
    else:
        del subtree(tree, path[:-1])[str(path[-1])]


def _keep_one_budget(tree: Tree, layer: Tree, where: str) -> None:
    """A layer that sets trainer.epochs clears trainer.steps, and the other way round."""
    given = [key for key in ("epochs", "steps") if subtree(layer, "trainer").get(key) is not None]
    if len(given) == 2:
        raise ConfigError(
            f"Both trainer.epochs and trainer.steps are set {where}. The budget is one or the "
            "other: leave one out."
        )
    if given:
        assign(tree, ("trainer", "steps" if given == ["epochs"] else "epochs"), None)
