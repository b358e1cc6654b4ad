"""A run on disk, opened for work that builds on it, and the job of training it."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from runner.common import findings
from runner.common.files.atomic import write_text
from runner.common.files.json_files import write_json
from runner.common.files.paths import matches
from runner.common.files.yaml_files import read_yaml, to_yaml
from runner.common.trees import ABSENT, KeyPath, Tree, assign, differences, escaped, leaves, lookup
from runner.config import Config
from runner.config.imports import make_importable
from runner.config.validate import SettingError
from runner.errors import ConfigError, StoreError, UserError, warn
from runner.experiment import damage
from runner.experiment.provenance import code, trust
from runner.experiment.provenance.changes import Changes, changes_between
from runner.results.find import find_folder
from runner.store.migrations import edition_of, upgraded_config, with_targets
from runner.store.places import is_sweep
from runner.store.records import Result, RunRecord
from runner.store.run_folder import RunFolder

if TYPE_CHECKING:
    from runner.engine.hook import Hook
    from runner.experiment.assembly.data import SplitRows
    from runner.experiment.sharing.request import Sharing


@dataclass
class SavedRun:
    folder: RunFolder
    config: Config
    record: RunRecord
    edits: Changes = field(default_factory=dict)
    """How config.yaml differs from what runner wrote."""
    distrust: str | None = None
    """Why the run isn't trusted. Nothing is then imported from its folders."""

    @classmethod
    def open(cls, run: str | Path | RunFolder) -> SavedRun:
        """Read a run, and raise if it names code and isn't trusted."""
        saved = cls.read(run)
        saved.require_trust()
        return saved

    @classmethod
    def read(cls, run: str | Path | RunFolder) -> SavedRun:
        """Read a run. Call `require_trust` before resolving its config, which runs code."""
        folder = run if isinstance(run, RunFolder) else RunFolder(find_folder(str(run)))
        if is_sweep(folder.path):
            raise UserError(
                f"{folder.shown} is not a single run. For a sweep, name one of its trials' folders."
            )
        record = damage.read_record(folder)
        tree = damage.read_config(folder, record)
        edits = _edits(folder, record, tree)
        content = trust.run_content(folder, record, tree)
        distrust = trust.distrust_reason(folder.path, folder.shown, record, content)
        _restore_expressions(tree, record)
        config = Config(upgraded_config(tree, record), record["choices"], record["overrides"])
        saved = cls(folder, config, record, edits, distrust)
        saved.config = replace(
            config,
            calls=record.get("calls", {}),
            schemas=[(package, name) for package, name in record.get("schemas", ())],
            folder=folder.path,
            edition=edition_of(record),
            import_paths=saved.import_paths,
        )
        code.forbid_bytecode(folder.path)
        return saved

    def require_trust(
        self, unbuilt: Collection[str] = (), own_config: Config | None = None
    ) -> None:
        """Raise if the run isn't trusted, and names code beyond the installed parts.

        The command doesn't build the `unbuilt` sections, and would run `own_config`'s code anyway.
        """
        if self.distrust is None:
            return
        # Any section may be reached by a reference, and its resolvers are called regardless.
        skipped = [name for name in (*unbuilt, "launcher") if not self.config.reads(name)]
        own = trust.code_named(own_config.tree) if own_config else []
        named = [each for each in trust.code_named(self.config.tree, skipped) if each not in own]
        target = None if own_config else trust.preprocessing_target(self.folder)
        if target and not trust.is_part(with_targets(target)):
            named.append(f"{target} in preprocessing.json")
        if (here := Path.cwd()).is_relative_to(self.folder.path.resolve()):
            # Imports look in the working folder first.
            named += [str(file.relative_to(here)) for file in trust.python_files(here, here)]
        if named:
            raise trust.refusal(self.distrust, named)

    def remember(self) -> None:
        """Add a trusted run's current content to the user's trust list."""
        if self.distrust is None:
            shown = damage.as_json(self.config.shown)
            trust.remember(self.record, trust.run_content(self.folder, self.record, shown))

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
        workdir = self.record["workdir"]
        with suppress(ValueError):  # On another drive, the path stays absolute.
            workdir = os.path.relpath(workdir, self.folder.path)
        self.record["workdir_from_run"] = workdir
        self.remember()
        # A kill between these two writes pairs new values with old expressions. `read` allows that.
        if not self._has_on_disk(shown):
            write_text(self.folder.config, to_yaml(shown))
        self.record["config"] = damage.as_json(read_yaml(self.folder.config))
        write_json(self.folder.record, self.record)

    def _has_on_disk(self, config: Tree) -> bool:
        with suppress(ConfigError):
            stored = read_yaml(self.folder.config) if "config" in self.record else {}
            return sorted(map(repr, stored.items())) == sorted(map(repr, config.items()))
        return False

    @property
    def workdirs(self) -> list[Path]:
        """Where the user's files may be: moved along with the run, or still where they were."""
        moved = self.folder.path / self.record.get("workdir_from_run", ".")
        return [Path(os.path.normpath(moved)), Path(self.record["workdir"])]

    @property
    def import_paths(self) -> tuple[Path, ...]:
        versions = self.record.get("code")
        newest_copy = self.folder.path / versions[-1]["folder"] if versions else self.folder.code
        return () if self.distrust else (*self.workdirs, newest_copy)

    def make_importable(self) -> None:
        make_importable(*self.import_paths)

    def check_config(self) -> None:
        """Validate the stored config, naming config.yaml in any error."""
        try:
            self.config.settings  # noqa: B018  # Reading the settings checks them.
        except SettingError as error:
            raise ConfigError(f"In {self.folder.config}: {error}") from None

    def warn_of_damage(self, *names: str) -> None:
        """Warn of damage in files that the command can do without."""
        readers: dict[str, Callable[[], object]] = {
            "result.json": lambda: damage.read_result(self.folder),
            "preprocessing.json": lambda: damage.read_inputs(self.folder, self.record),
            "splits.npz": self.split_rows,
        }
        for name in names if "data" in self.record else ():
            try:
                with findings.recording() as found:
                    readers[name]()
                for _, message in found:
                    warn(message)
            except StoreError as error:
                warn(str(error))

    def reachable(self, config: Config) -> Config:
        """The config with its relative paths and modules made to work from any folder."""
        self.make_importable()
        lost = [path for path in self.record["local_paths"] if not any(matches(Path(path)))]
        mended = config.changed({})
        for key, value in leaves(config.tree, in_lists=True):
            if key[0] in ("data", "model", "init_from") and value in lost:
                places = (p for folder in self.workdirs if any(matches(p := folder / value)))
                assign(mended.tree, key, next((escaped(str(p)) for p in places), value))
        return mended

    def result(self) -> Result | None:
        """The run's result, or None if result.json is missing or damaged."""
        with suppress(StoreError):
            return damage.read_result(self.folder)
        return None

    def split_rows(self) -> SplitRows:
        return damage.read_split_rows(self.folder, self.record)


@dataclass(frozen=True)
class Origin:
    """The run that a rerun repeats."""

    record: RunRecord
    shown: str
    changed: list[str]
    """The keys that the rerun's overrides change."""
    warnings: list[str]
    """Why the rerun may not be bit-identical, as far as is known before it is built."""
    sources: code.Sources


@dataclass(frozen=True)
class Job:
    """A run that has steps left to take, and whose folder this process has locked."""

    run: SavedRun
    is_new: bool
    changed: Changes = field(default_factory=dict)
    """What differs from the config that ran: by an override, an edit or the environment."""
    was_done: bool = False
    """Whether the run had ended, and goes on only because of those changes."""
    hooks: Mapping[str, Hook] = field(default_factory=dict)
    """Hooks from the caller, besides those in the config."""
    is_dry: bool = False
    """Whether to stop after one step, in a folder that is thrown away."""
    data: object = None
    """What the `data` section builds, if a sweep has built it once for all its trials."""
    origin: Origin | None = None
    sharing: Sharing | None = None
    """How a sweep's trial finds the steps that others have trained already."""


def _restore_expressions(tree: Tree, record: RunRecord) -> None:
    """config.yaml has plain values. With the `${...}` put back, they follow an override."""
    written = record.get("config", tree)
    # After a kill between the two files' writes, the values are of newer facts than the record's.
    is_ahead = lookup(tree, "facts.total_steps", None) != lookup(written, "facts.total_steps", None)
    for path, text in leaves(written, in_lists=True) if is_ahead and "data" not in record else ():
        if isinstance(text, str) and "${" in text and lookup(tree, path) is not ABSENT:
            assign(tree, path, text)
    for reference in record.get("references", ()):
        found = lookup(tree, path := cast(KeyPath, tuple(reference["key"])))
        if found == reference["value"] or (is_ahead and found is not ABSENT):
            assign(tree, path, reference["expression"])


def _edits(folder: RunFolder, record: RunRecord, tree: Tree) -> Changes:
    """The edits made to config.yaml. `total_steps` may differ too, after a kill between writes."""
    if "config" not in record or "data" not in record:
        return {}
    written, found = record["config"], damage.as_json(tree)
    edits = changes_between(written, found)
    for key in differences(written, found).keys() - {*edits, "facts.total_steps"}:
        if folder.weights("last").exists():
            raise damage.damaged(folder.config, f"{key} is not what the run found in its data")
    return edits
