"""run.json: where a run came from."""

import platform
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from runner import version
from runner.common import findings
from runner.common.files.locks import LOCK_FILE
from runner.common.files.paths import as_private_as, local_path, matches, restrict
from runner.common.secrets import hide_in_command
from runner.common.trees import KeyPath, leaves
from runner.config import Config
from runner.errors import UserError
from runner.experiment.provenance.environment import keys_from_environment
from runner.results.find import locate
from runner.store.records import Git, RunRecord

_LIBRARIES = {"torch": "torch", "numpy": "numpy", "hydra": "hydra-core"}
_PLACE = re.compile(r".*(path|root|dir|file|folder)s?")


def now() -> str:
    return datetime.now().astimezone().isoformat(timespec="milliseconds")


def name_of(config: Config) -> str:
    """The run's name. It never comes from the environment, which may hold a secret."""
    name = config.settings.run.name
    if name is not None and "run.name" not in keys_from_environment(config):
        return name
    return str(
        config.choices.get("experiment") or f"{config.label('model')}-{config.label('data')}"
    )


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
        "git": _git(),
        "resumes": [],
    }


def command_line() -> list[str]:
    program = Path(sys.argv[0]).name if sys.argv else "python"
    return ["runner" if program == "__main__.py" else program, *hide_in_command(sys.argv[1:])]


def versions() -> dict[str, str]:
    found = {"runner": version.__version__, "python": platform.python_version()}
    loaded = {
        name: sys.modules[module] for module, name in _LIBRARIES.items() if module in sys.modules
    }
    return found | {name: str(module.__version__) for name, module in loaded.items()}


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
                found += [value] if _names_files(key, value) else []
    return found


def _names_files(key: KeyPath, value: str) -> bool:
    return any(matches(Path(value))) if str(key[-1]).endswith("path") else Path(value).exists()


@contextmanager
def as_private_as_inputs(configs: Iterable[Config], folder: Path) -> Iterator[None]:
    """A run or sweep holds rows, vocabularies and weights that are made from its input files."""
    sources = {path for config in configs for path in input_paths(config)}
    with as_private_as(sources, folder) as withheld:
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
                yield from [path] if (path := local_path(value)).is_file() or is_place else []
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
