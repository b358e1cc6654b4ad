"""Reading YAML as people save it, and writing it."""

import codecs
import re
from pathlib import Path
from typing import Any

import yaml

from runner.common.trees import Tree
from runner.errors import ConfigError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_EXPONENT = re.compile(r"^[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$")
_PADDED = re.compile(r"[-+]?0\d+|[-+]?\d[\d_]*(:\d+)+")


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """YAML with Hydra's reading of 1e-3, and without its traps: dates, 010 and 1:30 stay text."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str) and key.value != "<<":
                if key.value in seen:
                    problem = f"the key '{key.value}' stands twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_whole_number(self, node: Any) -> Any:
        return node.value if _PADDED.fullmatch(node.value) else self.construct_yaml_int(node)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_list(self, data: Any) -> Any:
        flat = not any(isinstance(item, dict) for item in data)
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=flat)


for _class in (_Loader, _Dumper):
    _class.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+0123456789."))
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_whole_number)
_Dumper.add_representer(list, _Dumper.represent_list)


def read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"Can't read {path}: {error.strerror}.") from None
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in raw[:2]:
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").rstrip("\x1a")
    # Text pasted from a web page is often indented with no-break spaces.
    return re.sub(r"(?m)^[ \xa0]+|(?<=:)\xa0", lambda spaces: " " * len(spaces[0]), text)


def parse_yaml(text: str | bytes) -> object:
    """Raises `yaml.YAMLError`. Bytes must be UTF-8, as in the files that runner writes."""
    return yaml.load(text, _Loader)


def read_yaml(path: Path) -> Tree:
    text = read_text(path)
    try:
        content = parse_yaml(text)
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_explain(error, text, path)) from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{path} is not YAML text: {str(error).splitlines()[0]}") from None
    if content is not None and not isinstance(content, dict):
        raise ConfigError(f"{path} must hold `key: value` lines, with a space after each colon.")
    return content or {}


def _explain(error: yaml.MarkedYAMLError, text: str, path: Path) -> str:
    mark = error.problem_mark or error.context_mark
    lines = text.split("\n")
    number = min(mark.line if mark else 0, len(lines) - 1)
    line = lines[number]
    if "\t" in line:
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
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)
