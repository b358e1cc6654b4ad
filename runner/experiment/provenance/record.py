"""run.json: where a run came from, and which files it was trained on."""

import hmac
import os
import platform
import re
import subprocess
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from runner import version
from runner.common import findings
from runner.common.files.addresses import address_of
from runner.common.files.locks import LOCK_FILE
from runner.common.files.paths import as_private_as, local_path, matches, restrict
from runner.common.secrets import hide_in_command
from runner.common.trees import is_within, leaves
from runner.config import Config
from runner.errors import UserError
from runner.experiment.provenance.environment import keys_from_environment, user_secret
from runner.experiment.saved import SavedRun
from runner.results.find import locate
from runner.store.records import DataRecord, Git, RunRecord

_LIBRARIES = {"torch": "torch", "numpy": "numpy", "hydra": "hydra-core"}
_PLACE = re.compile(r".*(path|root|dir|file|folder)s?")
_MOST_LISTED = 200
"""Above this many source files, one digest covers all files with one suffix in one folder."""
_kept_git: list[Git | None] = []


class DataReading(NamedTuple):
    """The first trial of a sweep that read some data, and what its run recorded of it."""

    number: int
    config: Config
    data: DataRecord

    def agrees_with(self, other: DataRecord) -> bool:
        ours, theirs = self.data["probes"], other["probes"]
        same_rows = all(ours[row] == theirs[row] for row in ours.keys() & theirs.keys())
        return same_rows and self.data["fingerprint"] == other["fingerprint"]


def now() -> str:
    return datetime.now().astimezone().isoformat(timespec="milliseconds")


def name_of(config: Config) -> str:
    """The run's name. It never comes from the environment, which may hold a secret."""
    name = config.settings.run.name
    if name is not None and "run.name" not in keys_from_environment(config):
        return name
    experiment = config.choices.get("experiment")
    return str(experiment or f"{config.label('model')}-{config.label('data')}")


def new_record(config: Config, identifier: str) -> RunRecord:
    return {
        "id": identifier,
        "name": name_of(config),
        "created": now(),
        "command": command_line(),
        "overrides": config.overrides,
        "choices": config.choices,
        "defaults": config.edition,
        "workdir": str(Path.cwd()),
        "local_paths": _local_paths(config),
        "git": _kept_git[-1] if _kept_git else _git(),
        "resumes": [],
    }


def command_line() -> list[str]:
    program = Path(sys.argv[0]).name if sys.argv else "python"
    return ["runner" if program == "__main__.py" else program, *hide_in_command(sys.argv[1:])]


def versions() -> dict[str, str]:
    found = {"runner": version.__version__, "python": platform.python_version()}
    for module, name in _LIBRARIES.items():
        if module in sys.modules:
            found[name] = str(sys.modules[module].__version__)
    return found


@contextmanager
def keeping_git() -> Iterator[None]:
    """Inside, new runs record git's state as of now, as a sweep's trials run the code as of now."""
    _kept_git.append(_git())
    try:
        yield
    finally:
        _kept_git.pop()


def _git() -> Git | None:
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        status = subprocess.run(command, capture_output=True, timeout=5, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    lines = status.decode(errors="replace").splitlines()
    commit = lines[0].split()[-1]
    dirty = any(not line.startswith("#") for line in lines)
    return None if commit == "(initial)" else {"commit": commit, "dirty": dirty}


def _local_paths(config: Config) -> list[str]:
    """The relative paths in the config, which mean something only in this working folder."""
    found = []
    sections = {key: config.shown[key] for key in ("data", "model", "init_from")}
    for key, value in leaves(sections, in_lists=True):
        with suppress(OSError, ValueError):
            if isinstance(value, str) and value and not Path(value).is_absolute():
                is_pattern = str(key[-1]).endswith("path")
                if any(matches(Path(value))) if is_pattern else Path(value).exists():
                    found.append(value)
    return found


@contextmanager
def as_private_as_inputs(configs: Iterable[Config], folder: Path) -> Iterator[None]:
    """Make `folder` no more readable than the input files, as its contents derive from them."""
    sources = {path for config in configs for path in input_paths(config)}
    # Who can read a bucket is for its own policy to say.
    with as_private_as(() if address_of(folder) else sources, folder) as withheld:
        if withheld:
            restrict(folder, withheld)
            readers = "you" if withheld & 0o070 else "you and your group"
            findings.decide(f"The input files are private, so only {readers} can read this folder.")
        yield


def input_paths(config: Config) -> Iterator[Path]:
    for key, value in leaves(config.settings.data, in_lists=True):
        with suppress(UserError, OSError, ValueError):
            if isinstance(value, str) and value:
                is_place = any(_PLACE.fullmatch(str(part)) for part in key)
                if (path := local_path(value)).is_file() or is_place:
                    yield path
    if source := config.settings.init_from:
        with suppress(UserError, OSError):
            path = local_path(source)
            yield path if path.is_file() else locate(source) / LOCK_FILE


def packages_in(config: Config) -> set[str]:
    """The top-level modules that the config names."""
    named = (
        str(value)
        for key, value in leaves(config.tree, in_lists=True)
        if key[-1] in ("_target_", "collate") or key[0] == "imports"
    )
    return {re.split("[.:]", name)[0] for name in named}


def add_source_files(run: SavedRun, files: Collection[Path]) -> None:
    """Record the input files, which no output may overwrite. Earlier starts' files stay listed.

    run.json holds digests and no paths, since a path may contain a secret or a value from the
    environment. Paths are relative to the run's working folder, so a project can be moved whole.
    """
    if not files:
        return
    if len(files) > _MOST_LISTED:
        files = set(map(_with_siblings, files))
    is_private = any(is_within(key, "data") for key in keys_from_environment(run.config))
    secret = user_secret() if is_private else None  # So that no guess can be tested.
    digests = _digests(run, files, Path(run.record["workdir"]), secret)
    run.record["source_files"] = sorted({*run.record.get("source_files", ()), *digests})


def is_source_file(run: SavedRun, file: Path) -> bool:
    recorded = set(run.record.get("source_files", ()))
    names = (file, _with_siblings(file), _with_siblings(file.resolve()))
    secrets = {None, user_secret() if "environment" in run.record else None}
    return any(
        recorded & _digests(run, names, workdir, secret)
        for workdir in run.workdirs
        for secret in secrets
    )


def _with_siblings(file: Path) -> Path:
    return file.with_name(f"*{file.suffix}")


def _digests(run: SavedRun, files: Iterable[Path], workdir: Path, secret: bytes | None) -> set[str]:
    key, start, digests = run.record["id"].encode() + (secret or b""), workdir.resolve(), set()
    for file in (Path(each).resolve() for each in files):
        name = os.path.relpath(file, start) if file.drive == start.drive else str(file)
        # Letter case plays no part on macOS and Windows.
        digests.add(hmac.digest(key, os.fsencode(name.casefold()), "sha256").hex()[:16])
    return digests
