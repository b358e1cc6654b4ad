"""A run on disk, opened for work that builds on it."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from runner.common.files import write_json, write_text
from runner.common.trees import ABSENT, Tree, assign, leaves, lookup
from runner.common.yaml_files import BUILT_IN, read_yaml, to_yaml
from runner.config import Config
from runner.config.instantiate import make_importable
from runner.config.schema import BUILT_IN_HOOKS, SETTINGS
from runner.errors import UserError
from runner.results.find import find_folder
from runner.store.records import RunRecord
from runner.store.run_folder import RunFolder

if TYPE_CHECKING:
    from runner.experiment.build.data import SplitRows


@dataclass
class SavedRun:
    folder: RunFolder
    config: Config
    record: RunRecord

    @classmethod
    def open(cls, run: str | Path | RunFolder) -> SavedRun:
        folder = run if isinstance(run, RunFolder) else RunFolder(find_folder(str(run)))
        if not folder.is_run:
            raise UserError(
                f"{folder.shown} is not a single run. For a sweep, name one of its trials' folders."
            )
        record = folder.read_record()
        tree = read_yaml(folder.config)
        for reference in record.get("references", ()):
            # config.yaml has plain values. With the `${...}` put back, they follow an override.
            if lookup(tree, tuple(reference["key"])) == reference["value"]:
                assign(tree, tuple(reference["key"]), reference["expression"])
        config = Config(with_newer_keys(tree), record["choices"], record["overrides"])
        saved = cls(folder, config, record)
        saved.config = replace(
            config,
            calls=record.get("calls", {}),
            schemas=[(package, name) for package, name in record.get("schemas", ())],
            folder=folder.path,
            import_paths=(*saved.workdirs, folder.code),
        )
        return saved

    def write(self) -> None:
        shown = self.config.shown
        self.record["references"] = [
            {"key": list(path), "expression": expression, "value": lookup(shown, path)}
            for path, expression in self.config.expressions.items()
            if lookup(shown, path) != expression
        ]
        if self.config.calls:
            self.record["calls"] = self.config.calls
        if self.config.schemas or "schemas" in self.record:
            self.record["schemas"] = [list(each) for each in self.config.schemas]
        self.record["choices"] = self.config.choices
        self.record["workdir_from_run"] = _relative(self.record["workdir"], self.folder.path)
        # A kill between these two writes would pair new values with old expressions. So `open`
        # restores an expression only where its recorded value is still the one in config.yaml.
        write_text(self.folder.config, to_yaml(shown))
        write_json(self.folder.record, self.record)

    @property
    def workdirs(self) -> list[Path]:
        """Where its files may be: moved along with the run, or still where they were."""
        moved = self.folder.path / self.record.get("workdir_from_run", ".")
        return [Path(os.path.normpath(moved)), Path(self.record["workdir"])]

    def reachable(self, config: Config) -> Config:
        """The config with its relative paths mended and its modules importable, from anywhere."""
        make_importable(*self.workdirs, self.folder.code)
        lost = [path for path in self.record["local_paths"] if not Path(path).exists()]
        mended = config.changed({})
        for key, value in leaves(config.tree, in_lists=True):
            if key[0] in ("data", "model", "init_from") and value in lost:
                places = (folder / value for folder in self.workdirs)
                assign(mended.tree, key, next((str(p) for p in places if p.exists()), value))
        return mended

    def split_rows(self) -> SplitRows:
        import numpy as np

        if not self.folder.split_rows.exists():
            return {}
        with np.load(self.folder.split_rows) as stored:
            # With NumPy before 2.2, release 0.1.0 stored this argument of `savez` as an array.
            return {name: rows for name, rows in stored.items() if name != "allow_pickle"}


def with_newer_keys(tree: Tree) -> Tree:
    """Keys that didn't exist when the run was stored take their defaults."""
    defaults = read_yaml(BUILT_IN / "config.yaml")
    hooks = [("hooks", name) for name in BUILT_IN_HOOKS]
    for path in [*((name,) for name in (*SETTINGS, "optimizers")), *hooks]:
        stored, default = lookup(tree, path), lookup(defaults, path)
        if stored is ABSENT and path not in hooks:
            assign(tree, path, default)
        elif isinstance(stored, dict) and isinstance(default, dict) and "_target_" not in stored:
            assign(tree, path, default | stored)
    return tree


def _relative(path: str, start: Path) -> str:
    try:
        return os.path.relpath(path, start)
    except ValueError:  # On another drive.
        return path
