"""Overrides given as a dict, turned into the words that the command line would have."""

import inspect
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import reduce
from operator import getitem
from pathlib import PurePath

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.common.trees import Tree, assign, escaped, leaves
from runner.common.words import as_text
from runner.config import limits, schema
from runner.config.overrides import parse_overrides
from runner.config.resolvers import plain
from runner.config.structured import content_of
from runner.errors import ConfigError

Overrides = Sequence[str] | Mapping[str, object] | DictConfig
"""Words as on the command line, or values by key. The keys may be nested or dotted."""
_KEY = re.compile(r"[+~]*[A-Za-z_$][\w./@-]*")
_OURS = (*schema.SETTINGS, *schema.GROUPS, "optimizers")
_BUILT = re.compile(
    rf"{'|'.join(schema.OBJECTS)}|({'|'.join(schema.COLLECTIONS)}|optimizers)\.[^.]+|task\.\w*loss"
)


def as_words(overrides: Overrides) -> Sequence[str]:
    if isinstance(overrides, DictConfig):
        overrides = _of_config(overrides)
    if not isinstance(overrides, Mapping):
        return overrides
    # A stored run's config has its facts, which are read from the data again.
    given = ((str(key), value) for key, value in overrides.items() if key != "facts")
    return [word for key, value in given for word in _words(key, value)]


def _of_config(config: DictConfig) -> Tree:
    """The config as a tree. A part of a larger one gets the outside values that it refers to."""
    tree = content_of(config)
    for path, text in list(leaves(tree, in_lists=True)) if config._get_parent() else ():
        if isinstance(text, str) and "${" in text and "oc.env" not in text:
            with suppress(OmegaConfBaseException):  # The reference is to one of runner's keys.
                assign(tree, path, plain(reduce(getitem, path, config)))
    return tree


def _words(key: str, given: object) -> Iterator[str]:
    if key.startswith("~"):
        yield key
        return
    name = key.lstrip("+")
    value = _storable(name, given)
    if isinstance(value, dict) and value and all(_KEY.fullmatch(str(inner)) for inner in value):
        for inner, each in value.items():
            sign = key.removesuffix(name) or inner.removesuffix(inner.lstrip("+~"))
            yield from _words(f"{sign}{name}.{inner.lstrip('+~')}", each)
        return
    # As in a file, a key of the user's own needs no `+`.
    sign = "++" if key == name and name.partition(".")[0] not in _OURS else ""
    word = f"{sign}{key}={as_text(value)}"
    if isinstance(value, dict | list) and not _reads_back(value):
        raise ConfigError(f"{name} has keys that an override can't hold. Put it in a YAML file.")
    yield word


def _reads_back(value: object) -> bool:
    with suppress(ConfigError):
        return repr(parse_overrides([f"key={as_text(value)}"])[0].value) == repr(value)
    return False


def _storable(key: str, given: object) -> object:
    limits.check_depth(None, tuple(key.split(".")))
    value = given.value if isinstance(given, Enum) else given
    if isinstance(value, PurePath):
        return escaped(str(value))
    if OmegaConf.is_config(value):
        value = OmegaConf.to_container(value, enum_to_str=True)
    if is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, Mapping):
        return {name: _storable(f"{key}.{name}", each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_storable(f"{key}.{number}", each) for number, each in enumerate(value)]
    if isinstance(value := plain(value), str | int | float | None):
        return value
    name = _importable_name(key, value)
    if key.endswith("_target_") or key == "loader.collate":
        return name
    if _BUILT.fullmatch(key):
        return {"_target_": name}
    return {"_target_": "hydra.utils.get_object", "path": name}


def _importable_name(key: str, value: object) -> str:
    """The dotted name of a class or function, by which a resume or an eval finds it again."""
    if not (inspect.isclass(value) or inspect.isroutine(value)):
        kind = type(value).__name__
        raise ConfigError(
            f"{key} is a {kind} object, which can't be stored with the run. Give a class or "
            f"function and its arguments, as in {{'{key}': {{'_target_': {kind}, ...}}}}."
        )
    module = getattr(value, "__module__", None) or ""
    for name in (value.__qualname__, value.__name__):
        with suppress(AttributeError, KeyError):
            if reduce(getattr, name.split("."), sys.modules[module]) == value:
                return f"{module}.{name}"
    raise ConfigError(
        f"{key} is {value.__qualname__}, which can't be imported by name, so the run couldn't be "
        "opened again. Define it with `def` or `class` at the top level of a module."
    )
