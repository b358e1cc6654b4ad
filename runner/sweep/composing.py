"""Composing many configs from the same files, and keeping a copy of those files."""

import copy
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from runner.common.files import writing
from runner.common.trees import Tree, is_within
from runner.config import Composer, Config, layers
from runner.config.overrides import Override
from runner.config.sources import PRIMARY, built_in_folder

_PRIMARY = "config.yaml"


class SweepComposer(Composer):
    """Every trial sees the same files and the same ${now:...}, however late it starts."""

    def __init__(
        self, config_dir: str | Path | None, config_name: str | None, now: datetime
    ) -> None:
        super().__init__(config_dir, config_name)
        self._now = now
        self._layered: dict[tuple[str, ...], Config] = {}

    def _from_files(self, choosing: list[Override]) -> Config:
        key = tuple(map(str, choosing))
        if key not in self._layered:
            self._layered[key] = super()._from_files(choosing)
        return copy.deepcopy(self._layered[key])

    def parsed(self, overrides: Sequence[Override], words: Sequence[str]) -> Config:
        """As `compose`, without parsing again. `words` are what the run records."""
        choosing, setting = self._sort(list(overrides))
        return self._finish(self._from_files(choosing), setting, list(words))

    def sweep_section(self, overrides: Sequence[Override]) -> Tree:
        """Unchecked, as the rest of the config may be incomplete without the values in it."""
        choosing, setting = self._sort(list(overrides))
        tree = self._from_files(choosing).tree
        layers.lay_overrides(tree, [o for o in setting if is_within(o.key, "sweep")])
        return tree["sweep"] if isinstance(tree["sweep"], dict) else {}

    def copy_files(self, destination: Path) -> None:
        """The user's files that have been read, as a folder that composes the same configs."""
        contents = {destination / _PRIMARY: b""}
        for name, path in self.sources.files_read().items():
            if not path.is_relative_to(built_in_folder()):
                name = _PRIMARY if name == PRIMARY else name.removesuffix(path.suffix) + path.suffix
                contents[destination / name] = path.read_bytes()
        for path, content in contents.items():
            if not (path.is_file() and path.read_bytes() == content):
                with writing(path):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(content)
