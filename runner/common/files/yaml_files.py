"""Reading YAML as people save it, and writing it."""

import io
import re
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import cast

import yaml

from runner.common.files.encodings import detect_encoding
from runner.common.trees import MOST_CHARACTERS, MOST_LEVELS, MOST_VALUES, Tree, copy_tree, leaves
from runner.errors import ConfigError

_EXPONENT = re.compile(r"^[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$")
_TOO_DEEP = (
    f"values are nested more than {MOST_LEVELS} levels deep, which is the limit",
    "Check that each bracket is closed.",
)
_PADDED = re.compile(r"[-+]?0\d+|[-+]?\d[\d_]*(:\d+)+")
_WHOLE = re.compile(r"[-+]?(0x[\da-fA-F_]+|0b[01_]+|[1-9][\d_]*)")
_SAFE_LENGTH = 3500
"""No whole number of so few characters is past Python's 4,300 digits, even in hexadecimal."""


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """YAML with Hydra's reading of 1e-3, and without its traps: dates, 010 and 1:30 stay text."""

    def construct_mapping(
        self, node: yaml.MappingNode, deep: bool = False
    ) -> dict[Hashable, object]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str) and key.value != "<<":
                if key.value in seen:
                    problem = f"the key '{key.value}' stands twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_whole_number(self, node: yaml.ScalarNode) -> object:
        return node.value if _PADDED.fullmatch(node.value) else self.construct_yaml_int(node)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_list(self, data: Iterable[object]) -> yaml.SequenceNode:
        flat = not any(isinstance(item, dict) for item in data)
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=flat)


class _AsciiDumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    """A ten times faster dumper. libyaml would escape emoji, and refuse undecodable names."""

    ignore_aliases = _Dumper.ignore_aliases


for _class in (_Loader, _Dumper, _AsciiDumper):
    _class.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+0123456789."))
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_whole_number)
_Dumper.add_representer(list, _Dumper.represent_list)
_AsciiDumper.add_representer(list, _Dumper.represent_list)


def read_text(path: Path) -> str:
    """A config file's text, without what editors and web pages add that YAML would trip on."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"Can't read {path}: {error.strerror}.") from None
    # Most configs are ASCII, and chardet takes 80 ms to start.
    encoding = "ascii" if raw.isascii() and 0 not in raw else detect_encoding(io.BytesIO(raw))
    text = raw.decode(encoding, errors="replace")
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").rstrip("\x1a")
    # Text pasted from a web page is often indented with no-break spaces.
    return re.sub(r"(?m)^[ \xa0]+|(?<=:)\xa0", lambda spaces: " " * len(spaces[0]), text)


def parse_yaml(text: str | bytes) -> object:
    """Parse YAML, or raise `yaml.YAMLError`. Bytes must be UTF-8, as in runner's own files."""
    check_size(text)
    return yaml.load(text, _Loader)


class _PastLimit(yaml.MarkedYAMLError):
    """YAML that is too large or too deep. The error's `note` is the fix."""


@dataclass
class _Size:
    values: int = 1
    characters: int = 0
    levels: int = 0

    def include(self, part: "_Size") -> None:
        self.values += part.values
        self.characters += part.characters
        self.levels = max(self.levels, part.levels + 1)


def check_size(text: str | bytes) -> None:
    """Check the limits before parsing: deep nesting crashes libyaml, and aliases multiply."""
    raw = text.encode(errors="replace") if isinstance(text, str) else text
    # A shortcut for the thousands of small sections that `ls` parses: each level needs a mark.
    is_short = len(raw) <= _SAFE_LENGTH
    if is_short and b"*" not in raw and sum(map(raw.count, b"[{-:?")) * 2 <= MOST_LEVELS:
        return
    parents: list[tuple[str | None, _Size]] = [(None, _Size())]
    anchors: dict[str | None, _Size] = {}
    copied = _Size()
    for event in _events(text):
        problem = fix = ""
        anchor, size = getattr(event, "anchor", None), _Size()
        if isinstance(event, yaml.CollectionStartEvent):
            parents.append((anchor, size))
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == name for name, _ in parents):
                problem, fix = f"*{anchor} stands inside what it refers to", "Write the value out."
            copied.include(size := anchors.get(anchor, size))
            parents[-1][1].include(size)
        elif isinstance(event, yaml.ScalarEvent):
            if _is_too_long_a_number(event):
                problem, fix = "a number is too long", "If it is text, put it in quotes."
            anchors[anchor] = _Size(characters=len(event.value))
            parents[-1][1].include(anchors[anchor])
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, anchors[anchor] = parents.pop()
            parents[-1][1].include(anchors[anchor])
        if len(parents) - 1 + size.levels > MOST_LEVELS:
            problem, fix = _TOO_DEEP
        elif copied.values > MOST_VALUES or copied.characters > MOST_CHARACTERS:
            problem = f"aliases copy more than {MOST_VALUES:,} values or {MOST_CHARACTERS:,} "
            problem += "characters, which is the limit"
            fix = "Look for aliases that repeat one another, level upon level."
        if problem:
            raise _PastLimit(
                problem=problem, problem_mark=cast(yaml.Mark, event.start_mark), note=fix
            )


def _is_too_long_a_number(event: yaml.ScalarEvent) -> bool:
    """Python reads a hexadecimal number of any length, and fails only later, on printing it."""
    may_be_number = event.implicit[0] or event.tag == "tag:yaml.org,2002:int"
    if may_be_number and len(event.value) > _SAFE_LENGTH and _WHOLE.fullmatch(event.value):
        try:
            str(int(event.value.replace("_", ""), 0))
        except ValueError:
            return True
    return False


def _events(text: str | bytes) -> Iterator[yaml.Event]:
    try:
        yield from yaml.parse(text, _Loader)
    except yaml.MarkedYAMLError as error:
        if "nesting depth" not in str(error.problem):  # Some builds of libyaml have a lower limit.
            raise
        raise _PastLimit(None, None, _TOO_DEEP[0], error.problem_mark, _TOO_DEEP[1]) from None


def read_yaml(path: Path, list_key: str | None = None) -> Tree:
    """A file's mapping. With `list_key`, it may hold a list, which comes under that key."""
    text = read_text(path)
    try:
        content = _parsed_once(text)
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_explain(error, text, path)) from None
    except (yaml.YAMLError, ValueError, KeyError) as error:  # As for `!!int x` or `!!bool x`.
        raise ConfigError(f"{path} is not YAML text: {str(error).splitlines()[0]}") from None
    if list_key and isinstance(content, list):
        content = {list_key: content}
    if content is not None and not isinstance(content, dict):
        raise ConfigError(f"{path} must hold `key: value` lines, with a space after each colon.")
    return copy_tree(content or {})


_parsed_once = lru_cache(maxsize=4)(parse_yaml)
"""A resume reads its config several times, and a forked trial has the sweep's reading of it."""


def _explain(error: yaml.MarkedYAMLError, text: str, path: Path) -> str:
    mark = error.problem_mark or error.context_mark
    lines = text.split("\n")
    number = min(mark.line if mark else 0, len(lines) - 1)
    line = lines[number]
    if isinstance(error, _PastLimit):
        fix = str(error.note)
    elif "\t" in line:
        fix = "Indent with spaces, not tabs."
    elif '"' in line and "\\" in line:
        fix = "In double quotes a backslash is an escape. Put the path in single quotes."
    elif line.startswith("```"):
        fix = "Take out the ``` lines, which are Markdown."
    elif "twice" in str(error.problem):
        fix = "Keep one of them."
    else:
        fix = "Check the indentation and colons here and above, and quote text that has : or {."
    return f"{path}, line {number + 1}: {error.problem}.\n  {line.strip()[:100]}\n{fix}"


def to_yaml(tree: Tree) -> str:
    is_ascii = all(f"{path}{value}".isascii() for path, value in leaves(tree, in_lists=True))
    dumper = _AsciiDumper if is_ascii else _Dumper
    return yaml.dump(tree, Dumper=dumper, sort_keys=False, allow_unicode=True, width=1000)
