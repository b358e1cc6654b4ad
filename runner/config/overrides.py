"""Command-line overrides: Hydra's grammar, and values as people really type them."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar, cast

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, QuotedString
from hydra.core.override_parser.types import Override as HydraOverride
from hydra.errors import HydraException

from runner.common.words import override as as_pasted
from runner.config import hydra_compat, limits
from runner.config.schema import suggest_key
from runner.errors import ConfigError

T = TypeVar("T")
_SHAPE = re.compile(r"(?P<sign>\+\+|\+|~)?(?P<key>[\w$][\w$./@-]*)(=(?P<text>.*))?", re.DOTALL)
_FUNCTION = re.compile(r"(choice|range|interval|tag|glob|sort|shuffle|int|float|str|bool)\(.*\)")
_INNER_BRACE = "\ue000"
_WINDOWS_PATH = re.compile(r"[^'\"\[{,]*\\[^,]*")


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
    parsed = (_parse(word, rejoined[number + 1 :]) for number, word in enumerate(rejoined))
    return [override for override in parsed if override is not None]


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
        continues = (
            "=" not in word and last.endswith((",", "=")) and not word.startswith(("~", "-"))
        )
        if joined and (word.startswith("=") or continues or (is_open and "=" not in word)):
            joined[-1] += word
        else:
            joined.append(word)
    return joined


def _parse(word: str, following: list[str]) -> Override | None:
    shape = _SHAPE.fullmatch(word)
    if shape is None or (shape["text"] is None and shape["sign"] != "~"):
        raise ConfigError(_explain_shape(word, following))
    sign, key, text = shape["sign"] or "", shape["key"], shape["text"]
    limits.check_depth(None, tuple(key.split(".")))
    limits.check_brackets(key, text or "")
    value, sweep = (None, None) if text is None else _parse_value(key, text)
    if hydra_compat.is_hydra_key(key):
        renamed = hydra_compat.equivalent(key, value)
        return None if renamed is None else Override(sign, renamed, text, value, sweep)
    return Override(sign, key, text, value, sweep)


def _parse_value(key: str, text: str) -> tuple[object, HydraOverride | None]:
    """A single value, or else Hydra's override with several."""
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
