"""config.yaml as flat, plain values. A `${...}` in it stays text."""

import re
from pathlib import Path

import yaml

from runner.common.files.atomic import read_bytes
from runner.common.files.yaml_files import parse_yaml
from runner.common.trees import flatten
from runner.errors import StoreError
from runner.store.migrations import with_targets

Settings = dict[str, object]
"""Values by dotted key, as in `optimizer.lr`."""

_SECTION_START = re.compile(rb"\n(?=[^\s#-])")
_NESTED = re.compile(rb"([a-z_]+):\n  (\w.*(?:\n  .*)*)\n?")
_MAX_VALUES = 20_000  # YAML's aliases let a small file stand for billions.


class SettingsReader:
    """Reads many runs' configs quickly, by parsing each distinct section or line only once."""

    def __init__(self) -> None:
        self._sections: dict[bytes, Settings] = {}

    def read(self, path: str | Path) -> Settings:
        text = read_bytes(path)
        try:
            try:
                return self._by_section(text)
            except (yaml.YAMLError, ValueError):  # A file that was edited by hand may not split.
                return _parse(text)
        except (yaml.YAMLError, ValueError, RecursionError):
            raise StoreError(f"{path} is damaged: it is not the YAML that runner wrote.") from None

    def _by_section(self, text: bytes) -> Settings:
        settings: Settings = {}
        for section in _SECTION_START.split(text):
            if section not in self._sections:
                self._sections[section] = self._section(section)
            settings.update(self._sections[section])
        return settings

    def _section(self, text: bytes) -> Settings:
        nested = _NESTED.fullmatch(text)
        if nested is None:
            return _parse(text)
        inner = self._by_section(nested[2].replace(b"\n  ", b"\n"))
        return {f"{nested[1].decode()}.{key}": value for key, value in inner.items()}


def _parse(text: bytes) -> Settings:
    tree = parse_yaml(text)
    if not isinstance(tree, dict):
        raise ValueError("not a mapping")
    nodes: list[object] = [tree] if b"*" in text else []  # Only aliases make a tree too large.
    for node in nodes:
        if isinstance(node, dict | list):
            nodes.extend(node.values() if isinstance(node, dict) else node)
        if len(nodes) > _MAX_VALUES:
            raise ValueError("too large")
    return flatten(with_targets(tree), keep_empty=False)  # A moved class is the same setting.
