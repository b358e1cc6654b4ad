"""Entries of Hydra's ConfigStore, and the types that their dataclasses declare."""

import copy
from collections.abc import Collection, Iterator, Mapping
from dataclasses import is_dataclass
from typing import cast

from hydra.core.config_store import ConfigNode, ConfigStore
from omegaconf import MISSING, AnyNode, DictConfig, OmegaConf, flag_override
from omegaconf.errors import OmegaConfBaseException

from runner.common.trees import ABSENT, KeyPath, Tree, assign, dotted, is_within, leaves, lookup
from runner.config import schema
from runner.config.resolvers import plain
from runner.config.validate import SettingError
from runner.errors import did_you_mean

Schemas = list[tuple[str, str]]
"""The package and the name of each entry that was merged, in order."""
_READ_BY_RUNNER = (
    *("_target_", "_partial_", "_args_", "_recursive_", "_convert_", "groups", "match"),
    *(key for keys in schema.NODE_TYPES.values() for key in keys if key != "lr"),
)


def entries(folder: Mapping[str, object] | None = None, prefix: str = "") -> dict[str, ConfigNode]:
    """The user's entries, by the name that a file would have."""
    found: dict[str, ConfigNode] = {}
    for name, entry in (ConfigStore.instance().repo if folder is None else folder).items():
        if isinstance(entry, dict) and prefix + name != "hydra":
            found |= entries(entry, f"{prefix}{name}/")
        elif isinstance(entry, ConfigNode) and name != "_dummy_empty_config_.yaml":
            found[prefix + name.removesuffix(".yaml")] = entry
    return found


def content_of(node: DictConfig) -> Tree:
    content = cast(Tree, OmegaConf.to_container(node, enum_to_str=True))
    for path, value in list(leaves(content, in_lists=True)):
        assign(content, path, plain(value))
    return content


def describe(entry: ConfigNode) -> str:
    kind = OmegaConf.get_type(entry.node) or dict
    target = content_of(entry.node).get("_target_", MISSING)
    return f"{kind.__name__}, in the ConfigStore" if target == MISSING else str(target)


class Types:
    """The dataclasses that apply to a tree. One whose `_target_` was replaced no longer does."""

    def __init__(self, schemas: Schemas, tree: Tree, origins: dict[str, str]) -> None:
        self.tree, self.origins = tree, origins
        self.sections: dict[KeyPath, list[DictConfig]] = {}
        stored = entries()
        for package, name in (each for each in schemas if each[1] in stored):
            start = tuple(package.split(".")) if package else ()
            for path, section in self._sections(stored[name].node, start):
                self.sections.setdefault(path, []).append(section)

    def _sections(self, node: DictConfig, path: KeyPath) -> Iterator[tuple[KeyPath, DictConfig]]:
        if node._is_missing() or node._is_none() or node._is_interpolation():
            return
        section, target = lookup(self.tree, path), node._get_node("_target_", False)
        if not isinstance(section, dict):
            return
        if target is not None and str(target) not in (MISSING, section.get("_target_")):
            return
        if is_dataclass(OmegaConf.get_type(node)):
            yield path, node
        for key in node:
            if isinstance(child := node._get_node(key), DictConfig):
                yield from self._sections(child, (*path, str(key)))

    def refuse_unknown(self, keys: Collection[str]) -> None:
        """Refuse any of `keys` that is no field. runner's own sections are checked elsewhere."""
        for path, sections in self.sections.items():
            if lookup(schema.TYPES, path) is not ABSENT or dotted(path) in schema.COLLECTIONS:
                continue
            fields = [str(name) for section in sections for name in section]
            for name in map(str, cast(Tree, lookup(self.tree, path))):
                key = dotted((*path, name))
                if name not in (*fields, *_READ_BY_RUNNER) and any(is_within(k, key) for k in keys):
                    advice = did_you_mean(name, fields)
                    message = f"{key} is no field of {_name(sections[-1])}. {advice}"
                    raise SettingError(key, message, self.origins)

    def convert(
        self, only: Collection[KeyPath] | None = None, waiting: Collection[KeyPath] = ()
    ) -> None:
        """Convert fields to their types in place: all, or those containing a path in `only`.

        A field that holds `${...}`, or one of `waiting`, is left for later.
        """
        for path, sections in self.sections.items():
            for name, section in {str(n): each for each in sections for n in each}.items():
                key = (*path, name)
                is_due = (only is None or _holds(key, only)) and not _holds(key, waiting)
                if is_due and key not in self.sections:
                    self._convert(section, key)

    def _convert(self, section: DictConfig, path: KeyPath) -> None:
        name, value = str(path[-1]), lookup(self.tree, path)
        if value is ABSENT or "${" in str(value) or isinstance(section._get_node(name), AnyNode):
            return
        field = copy.deepcopy(section)
        try:
            with flag_override(field, "readonly", False):
                field[name] = MISSING  # The field's default must not be merged in.
                field.merge_with({name: value})
        except (OmegaConfBaseException, TypeError) as error:
            reason = str(error).splitlines()[0]
            message = f"{dotted(path)} doesn't fit its field in {_name(section)}: {reason}."
            raise SettingError(dotted(path), message, self.origins) from None
        assign(self.tree, path, content_of(field)[name])


def _holds(key: KeyPath, paths: Collection[KeyPath]) -> bool:
    return any(path[: len(key)] == key for path in paths)


def _name(section: DictConfig) -> str:
    return (OmegaConf.get_type(section) or dict).__name__
