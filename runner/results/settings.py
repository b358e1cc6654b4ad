"""config.yaml as flat, plain values, for looking at. A `${...}` in it stays text."""

import re
from pathlib import Path
from typing import Any

import yaml

from runner.common.trees import flatten
from runner.errors import StoreError

_SECTION_START = re.compile(rb"\n(?=[^\s#-])")
_NESTED = re.compile(rb"([a-z_]+):\n  (\w.*(?:\n  .*)*)\n?")
_MOST_KEYS = 20_000  # YAML's aliases let a small file stand for billions.


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    pass


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


class SettingsReader:
    """Runs have most sections and lines in common. Each is parsed once, so a long list is quick."""

    def __init__(self) -> None:
        self._sections: dict[bytes, dict[str, Any]] = {}

    def read(self, path: Path) -> dict[str, Any]:
        try:
            text = path.read_bytes()
            try:
                return self._by_section(text)
            except (yaml.YAMLError, ValueError):  # Edited by hand, into a form that doesn't split.
                return _parse(text)
        except OSError as error:
            raise StoreError(f"Can't read {path}: {error.strerror}.") from None
        except (yaml.YAMLError, ValueError, RecursionError):
            raise StoreError(f"{path} is damaged: it is not the YAML that runner wrote.") from None

    def _by_section(self, text: bytes) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        for section in _SECTION_START.split(text):
            if section not in self._sections:
                self._sections[section] = self._section(section)
            settings.update(self._sections[section])
        return settings

    def _section(self, text: bytes) -> dict[str, Any]:
        nested = _NESTED.fullmatch(text)
        if nested is None:
            return _parse(text)
        inner = self._by_section(nested[2].replace(b"\n  ", b"\n"))
        return {f"{nested[1].decode()}.{key}": value for key, value in inner.items()}


def _parse(text: bytes) -> dict[str, Any]:
    tree = yaml.load(text, _Loader)
    if not isinstance(tree, dict):
        raise ValueError("not a mapping")
    if b"*" in text:
        _check_size(tree)
    return flatten(tree, keep_empty=False)


def _check_size(tree: Any) -> None:
    queue = [tree]
    for node in queue:
        if isinstance(node, dict | list):
            queue.extend(node.values() if isinstance(node, dict) else node)
        if len(queue) > _MOST_KEYS:
            raise ValueError("too large")
