"""The versions of the user's code that have trained a run."""

import hashlib
import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import ModuleType

from runner.common.files.json_files import write_json
from runner.common.words import first_few
from runner.errors import ConfigError, UserError
from runner.experiment.provenance import code, record
from runner.experiment.saved import SavedRun
from runner.store.migrations import names_as_in, unlisted_code
from runner.store.records import CodeVersion


def of_run(run: SavedRun) -> list[CodeVersion]:
    """The run's code versions, oldest first."""
    if "code" in run.record:
        return run.record["code"]
    files = code.digests(code.read_sources(unlisted_code([run.folder.code])))
    return [_version(files, 0, run.folder.code.name)] if files else []


def at_step(run: SavedRun, step: int | None = None) -> CodeVersion | None:
    """The version that took `step`, or else the newest."""
    versions = of_run(run)
    earlier = [each for each in versions if step is None or each["step"] < step]
    return (earlier or versions)[-1] if versions else None


def of_weights(run: SavedRun, weights: str | None) -> CodeVersion | None:
    """The version of the user's code that trained these weights."""
    result = run.result() if weights != "last" else None
    return at_step(run, result.best["step"] if result and result.best else None)


def differing(run: SavedRun, version: CodeVersion | None) -> list[str]:
    """The version's files that this process has, or would import, with another content."""
    if version is None:
        return []
    run.make_importable()
    return sorted(code.edited(version["files"], _current(run, version)))


def describe_change(run: SavedRun, version: CodeVersion | None = None) -> str | None:
    """A sentence on how today's code differs from `version`, by default the newest, or None."""
    version = version or at_step(run)
    if not (version and (names := differing(run, version))):
        return None
    differ = "differs" if len(names) == 1 else "differ"
    copy = Path(run.folder.shown, version["folder"])
    return f"The code has changed: {first_few(names, 8)} {differ} from the copy in {copy}."


def home_of(run: SavedRun) -> Path:
    """The working folder that has most of the run's files. A tie goes to the likeliest."""
    if run.distrust:  # Nothing may be imported from an untrusted run's working folder.
        return Path.cwd()
    version = at_step(run)
    files = version["files"] if version else {}

    def files_in(folder: Path) -> int:
        there = code.digests(code.importable(files, [folder]))
        paths = sum((folder / name).exists() for name in run.record["local_paths"])
        return paths + len(there.items() & files.items())

    moved, first = run.workdirs
    likely = [Path.cwd()] if Path.cwd() in run.workdirs else []
    return max(filter(Path.is_dir, [*likely, first, moved, Path.cwd()]), key=files_in)


def stored(run: SavedRun, version: CodeVersion | None) -> code.Snapshot | None:
    """The version's stored copy, checked for damage. None if the run isn't trusted."""
    if version is None or run.distrust:
        return None
    copy = run.folder.path / version["folder"]
    if name := code.first_damaged(copy, version["files"]):
        problem = "is damaged or was edited" if (copy / name).is_file() else "is missing"
        raise UserError(
            f"{Path(run.folder.shown, version['folder'], name)} {problem}, so the run's "
            "stored code can't be used. Put the file back as it was."
        )
    return code.Snapshot(copy, home_of(run))


@contextmanager
def using(
    run: SavedRun, snapshot: code.Snapshot | None, modules: dict[str, ModuleType] | None = None
) -> Iterator[None]:
    """Inside, imports find runner's names as the run knew them, and the snapshot's copies."""
    with names_as_in(run.config.edition), snapshot.in_use(modules) if snapshot else nullcontext():
        yield


def code_context(
    run: SavedRun, version: CodeVersion | None, new_code: bool, note: Callable[[str], None]
) -> Callable[[], AbstractContextManager[None]]:
    """Gives a context in which models are built with that version, or else from today's files."""
    if not run.distrust and (change := describe_change(run, version)):
        which = "today's files" if new_code else "that copy; --new-code takes today's files"
        note(f"{change} Using {which}.")
    if new_code or (snapshot := stored(run, version)) is None:
        return partial(using, run, None)
    modules: dict[str, ModuleType] = {}
    with snapshot.in_use(modules):
        _require_version(run, version)
    return partial(using, run, snapshot, modules)


def _require_version(run: SavedRun, version: CodeVersion | None) -> None:
    """Raise unless `version` is in use. No copy can replace a running script or another fold's."""
    if not run.distrust and (change := describe_change(run, version)):
        raise ConfigError(
            f"{change} That copy can't be used here. To use today's code, add --new-code, or "
            "new_code=True in Python."
        )


def require_for_folds(folds: Sequence[SavedRun], weights: str | None) -> None:
    """Raise unless every fold was trained by the code in use, which is the first fold's."""
    for fold in folds:
        _require_version(fold, of_weights(fold, weights))


class Keeper:
    """Stores the code that trains a run, and never writes over a copy."""

    def __init__(self, run: SavedRun) -> None:
        self.run = run
        self._modules = 0

    def keep(self, step: int) -> bool:
        """Add to the newest version, or begin one at `step`. Returns whether the record changed."""
        self._modules = len(sys.modules)
        versions = list(of_run(self.run))
        last = versions[-1] if versions else None
        sources = _current(self.run, last)
        files = code.digests(sources)
        if last and not code.edited(last["files"], sources):
            versions[-1] = _version(last["files"] | files, last["step"], last["folder"])
            folder = self.run.folder.path / last["folder"]
            sources = {name: text for name, text in sources.items() if not (folder / name).exists()}
        elif files:
            name = f"code-{len(versions) + 1}" if last else self.run.folder.code.name
            versions.append(_version(files, step, name))
        if versions:
            code.write_sources(self.run.folder.path / versions[-1]["folder"], sources)
        before, self.run.record["code"] = self.run.record.get("code"), versions
        if versions != before:
            self.run.remember()
        return versions != before

    def keep_late_imports(self, step: int) -> None:
        if len(sys.modules) != self._modules and self.keep(step):
            write_json(self.run.folder.record, self.run.record)


def _current(run: SavedRun, version: CodeVersion | None) -> code.Sources:
    """The user's loaded modules, and the version's files that may yet be imported."""
    homes = [Path.cwd(), *run.workdirs, run.folder.path]
    known = version["files"].keys() - {"__main__.py"} if version else set()
    packages = record.packages_in(run.config)
    return code.importable(known) | code.imported(homes, packages, known)


def _version(files: Mapping[str, str], step: int, folder: str) -> CodeVersion:
    ordered = dict(sorted(files.items()))
    digest = hashlib.sha256(json.dumps(ordered).encode()).hexdigest()
    return CodeVersion(digest=digest, step=step, folder=folder, files=ordered)
