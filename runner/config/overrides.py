"""Overrides: Hydra's grammar, values as people really type them, and dicts as the same words."""

import inspect
import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from functools import reduce
from operator import getitem
from pathlib import PurePath
from typing import TypeVar, cast

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, QuotedString
from hydra.core.override_parser.types import Override as HydraOverride
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.common.trees import Tree, assign, escaped, leaves
from runner.common.words import as_text
from runner.common.words import override as as_pasted
from runner.config import hydra_compat, limits, schema
from runner.config.resolvers import plain
from runner.config.schema import suggest_key
from runner.config.structured import content_of
from runner.errors import ConfigError

T = TypeVar("T")
_SHAPE = re.compile(r"(?P<sign>\+\+|\+|~)?(?P<key>[\w$][\w$./@-]*)(=(?P<text>.*))?", re.DOTALL)
_FUNCTION = re.compile(r"(choice|range|interval|tag|glob|sort|shuffle|int|float|str|bool)\(.*\)")
_INNER_BRACE = "\ue000"
_WINDOWS_PATH = re.compile(r"[^'\"\[{,]*\\[^,]*")
Overrides = Sequence[str] | Mapping[str, object] | DictConfig
"""Words as on the command line, or values by key. The keys may be nested or dotted."""
_KEY = re.compile(r"[+~]*[A-Za-z_$][\w./@-]*")
_RUNNER_KEYS = (*schema.SETTINGS, *schema.GROUPS, "optimizers")
_OBJECT_KEY = re.compile(
    rf"{'|'.join(schema.OBJECTS)}|({'|'.join(schema.COLLECTIONS)}|optimizers)\.[^.]+|task\.\w*loss"
)


@dataclass(frozen=True)
class Override:
    """One word of the command line, such as `+model.width=64`."""

    sign: str
    """Empty, `+`, `++` or `~`."""
    key: str
    text: str | None
    """The value as it was typed."""
    value: object = None
    sweep: HydraOverride | None = None
    """Hydra's own parsed override, if this one has several values."""

    def __str__(self) -> str:
        return self.sign + self.key + ("" if self.text is None else f"={self.text}")


def parse_overrides(words: Sequence[str]) -> list[Override]:
    if isinstance(words, str):
        raise ConfigError(f"Give overrides as a list of strings: {shlex.split(words)}")
    rejoined = _rejoin([str(word) for word in words])
    return [_parse(word, rejoined[number + 1 :]) for number, word in enumerate(rejoined)]


def refuse_sweeps(overrides: Sequence[Override]) -> None:
    for override in overrides:
        if override.sweep is None:
            continue
        key, text = override.key, override.text or ""
        ways = [f"To try each of them: runner sweep {shlex.quote(str(override))}"]
        if not _FUNCTION.fullmatch(text):
            ways.append(f"For a list: {shlex.quote(f'{key}=[{text}]')}")
            ways.append(f"For text with a comma: {as_pasted(key, text)}")
        if re.fullmatch(r"-?\d+,\d+", text):
            ways.append(f"For a decimal number: {key}={text.replace(',', '.')}")
        raise ConfigError("\n  ".join([f"{override} gives several values.", *ways]))


def _rejoin(words: list[str]) -> list[str]:
    """Undo the shell's split of `a=[1, 2]`, `a=1, 2` and `a = 1`."""
    joined: list[str] = []
    for word in words:
        last = joined[-1] if joined else ""
        value = last.partition("=")[2]
        nests = value.startswith(("[", "{")) or _FUNCTION.match(f"{value})")
        is_open = nests and sum(map(value.count, "[{(")) > sum(map(value.count, "]})"))
        continues = is_open or (last.endswith((",", "=")) and not word.startswith(("~", "-")))
        if joined and (word.startswith("=") or (continues and "=" not in word)):
            joined[-1] += word
        else:
            joined.append(word)
    return joined


def _parse(word: str, following: list[str]) -> Override:
    shape = _SHAPE.fullmatch(word)
    if shape is None or (shape["text"] is None and shape["sign"] != "~"):
        raise ConfigError(_explain_shape(word, following))
    sign, key, text = shape["sign"] or "", shape["key"], shape["text"]
    limits.check_depth(None, tuple(key.split(".")))
    limits.check_brackets(key, text or "")
    value, sweep = (None, None) if text is None else _parse_value(key, text)
    if hydra_compat.is_hydra_key(key):
        key = hydra_compat.equivalent(key, value) or key
    return Override(sign, key, text, value, sweep)


def _parse_value(key: str, text: str) -> tuple[object, HydraOverride | None]:
    """Returns (value, None), or for a sweep over several values, (None, Hydra's override)."""
    if text in ("None", "~"):
        return None, None
    if _WINDOWS_PATH.fullmatch(text) and "${" not in text:
        return text, None
    try:
        parsed = OverridesParser.create().parse_overrides([f"{key}={_hide_inner_braces(text)}"])[0]
    except HydraException as error:
        if text.startswith(("[", "{", "'", '"')) or _FUNCTION.match(text) or "${" in text:
            raise ConfigError(_explain_value(key, text, error)) from None
        return text, None  # Plain text with brackets, accents or an equals sign in it.
    except ValueError:  # Python reads whole numbers of up to 4,300 digits.
        raise ConfigError(f"The value of {key} has a number that is too long.") from None
    if not parsed.is_sweep_override():
        return _restore_braces(parsed.value()), None
    if isinstance(choice := parsed.value(), ChoiceSweep):
        choice.list = [_restore_braces(item) for item in choice.list]
    return None, parsed


def _hide_inner_braces(text: str) -> str:
    """Hide the braces inside an interpolation, as Hydra's grammar ends it at the first one."""
    pieces, depth = re.split(r"(\$\{|[{}])", text), 0
    for number, piece in enumerate(pieces):
        if piece == "${" or (piece == "{" and depth):
            depth += 1
        elif piece == "}" and depth:
            depth -= 1
            pieces[number] = _INNER_BRACE if depth else piece
    return text if depth else "".join(pieces)


def _restore_braces(value: T) -> T:
    if isinstance(value, QuotedString):
        return cast(T, QuotedString(_restore_braces(value.text), value.quote))
    if isinstance(value, list):
        return cast(T, [_restore_braces(item) for item in value])
    if isinstance(value, dict):
        return cast(T, {key: _restore_braces(item) for key, item in value.items()})
    return cast(T, value.replace(_INNER_BRACE, "}")) if isinstance(value, str) else value


def _explain_value(key: str, text: str, error: Exception) -> str:
    if text.startswith("[") and text.endswith("]"):
        items = [item.strip(" '\"") for item in text[1:-1].split(",")]
        fix = f"Quote the items: {as_pasted(key, items)}"
    elif _FUNCTION.match(text):
        fix = str(error).splitlines()[0]
    else:
        fix = f"Check its brackets and quotes. For plain text, write: {as_pasted(key, text)}"
    return f"The value in {key}={text} can't be read.\n{fix}"


def _explain_shape(word: str, following: list[str]) -> str:
    name, _, value = word.lstrip("-").partition("=")
    value = value or next((w for w in following[:1] if "=" not in w), "VALUE")
    key = suggest_key(name.replace("-", "_"))
    meant = f"Did you mean {shlex.quote(f'{key}={value}')}?"
    if word.startswith("-"):
        advice = meant if key else "See --help for the flags."
        return f"There is no flag {word.partition('=')[0]}. Settings are key=value. {advice}"
    if word.endswith((".yaml", ".yml")):
        return f"To use the config file {word}, write: --config-name {shlex.quote(word)}"
    if os.path.isfile(word):  # noqa: PTH113 (no error for a long word)
        return f"To use the data in {word}, write: {as_pasted('data.path', word)}"
    advice = meant if key else "Put quotes around a value with spaces."
    return f"'{word}' is not of the form key=value. {advice}"


def as_words(overrides: Overrides) -> Sequence[str]:
    """Overrides that are given as a dict, as the words that the command line would have."""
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
    sign = "++" if key == name and name.partition(".")[0] not in _RUNNER_KEYS else ""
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
    if _OBJECT_KEY.fullmatch(key):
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
