"""A sweep's folder. Nothing here imports torch or Optuna."""

import hashlib
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path

from runner.common import plugins
from runner.common.files.addresses import address_of
from runner.common.files.atomic import writing
from runner.common.files.json_files import read_json
from runner.common.secrets import is_secret
from runner.common.status import Status
from runner.config import Config
from runner.config.sources import PRIMARY, Sources
from runner.errors import ConfigError, StoreError
from runner.store.records import first_misfit
from runner.store.run_folder import OwnedFolder
from runner.store.sweep_records import ConfigFile, SweepRecord, Workdir

_ASSIGNMENT = re.compile(r"([\w.-]+)['\"]?: +(?=(\S+?)[ \t]*(?:$|[,}]| #))", re.MULTILINE)


class SweepFolder(OwnedFolder):
    kind = "sweep"

    def __init__(self, path: str | Path) -> None:
        super().__init__(path)
        self.journal = self.path / "optuna.journal"
        self.conf = self.path / ".conf"
        self.code = self.path / ".code"
        self.shared = self.path / ".shared"
        self.jobs = self.path / ".slurm"

    @property
    def is_sweep(self) -> bool:
        return self.record.is_file()

    def trial(self, number: int) -> Path:
        return self.path / f"{number:03}"

    def read(self) -> SweepRecord:
        """sweep.json, with every `dir` where the folder is now."""
        sweep = read_json(self.record, SweepRecord)
        if (key := _first_damaged_key(sweep)) is not None:
            raise StoreError(
                f"{self.record} is damaged: its `{key}` is not as runner wrote it. The trials are "
                "ordinary runs, and can still be used by their folders."
            )
        sweep["dir"] = str(self.path)
        for trial in sweep["trials"]:
            trial["dir"] = str(self.path / re.split(r"[/\\]", trial["dir"])[-1])
            trial["status"] = Status(trial["status"])
        for setting in sweep["settings"]:
            setting["status"] = Status(setting["status"])
        if best := sweep["best"]:
            best["dir"] = sweep["trials"][best["trial"]]["dir"]
        return sweep

    def refuse_orphans(self) -> None:
        """Refuse trials without a sweep.json: a new sweep would adopt them with any config."""
        if any(self.path.glob("[0-9]*/run.json")):
            raise StoreError(
                f"{self.record} is missing, so the trials beside it can't be continued as a sweep. "
                "Choose another sweep.dir."
            )

    def set_aside(self, number: int) -> Path:
        """Move a trial's folder out of the way, so that it starts over. Returns where it is now."""
        trial = self.trial(number)
        places = (self.path / ".replaced" / f"{trial.name}-{n}" for n in itertools.count(1))
        place = next(place for place in places if not place.exists())
        if self.address:
            from runner.store.bucket.process import call_apart
            from runner.store.bucket.removal import move

            call_apart(move, str(address_of(trial)), str(address_of(place)))
        with writing(place):
            place.parent.mkdir(exist_ok=True)
            return trial.rename(place)

    def check_config_files(self, files: Mapping[str, ConfigFile]) -> None:
        for file in files.values():
            if file["copy"] and digest_of(copy := self.conf / file["copy"]) != file["digest"]:
                raise StoreError(
                    f"{copy} is damaged or edited, so new trials would not compare with the others."
                    f" Put it back; it was a copy of {file['source']}."
                )

    def refuse_new_files(self, files: Mapping[str, ConfigFile], sources: Sources) -> None:
        """Refuse a new file in ./conf that shadows a built-in one which earlier trials used."""
        for name, path in sources.files_read().items():
            was_built_in = name in files and not files[name]["copy"]
            if was_built_in and not (plugins.conf_folder_of(path) or name.startswith("launcher/")):
                raise ConfigError(
                    f"{path} is new since {self.shown} began, and would change its trials. "
                    "Rename it for now, or start a new sweep."
                )

    def copy_config_files(self, sources: Sources, files: dict[str, ConfigFile]) -> None:
        """Copy the user's config files that have been read, and record every one in `files`."""
        primary = sources.file(PRIMARY)
        contents = {} if primary and primary.entry else {self.conf / "config.yaml": b""}
        for name, path in sources.files_read().items():
            if installed := plugins.conf_folder_of(path):
                source = path.relative_to(installed).as_posix()
                files[name] = ConfigFile(source=source, copy=None, digest=None)
                continue
            with_suffix = name.removesuffix(path.suffix) + path.suffix
            copy = "config.yaml" if name == PRIMARY else with_suffix
            contents[self.conf / copy] = content = path.read_bytes()
            if name not in files or not path.is_relative_to(self.conf):
                digest = hashlib.sha256(content).hexdigest()
                files[name] = ConfigFile(source=str(path), copy=copy, digest=digest)
        with writing(self.conf):
            self.conf.mkdir(exist_ok=True)
        for path, content in contents.items():
            if not (path.is_file() and path.read_bytes() == content):
                with writing(path):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(content)

    def describe_workdir(self, configs: Sequence[Config]) -> Workdir:
        """The working folder, with the files in it that the configs seem to name."""
        sections = ("model", "data", "task", "init_from")
        text = repr([[config.shown[key] for key in sections] for config in configs])
        here = Path.cwd()
        same_drive = here.drive == self.path.drive
        names = (path.name for path in here.iterdir() if f"'{path.stem}" in text)
        return {
            "path": str(here),
            "from_sweep": os.path.relpath(here, self.path) if same_drive else str(here),
            "holds": sorted(names)[:20],
        }

    def find_workdir(self, described: Workdir) -> Path:
        """The sweep's working folder: moved along with it, in its old place, or the current one."""
        places = [self.path / described["from_sweep"], Path(described["path"]), Path.cwd()]
        return max(
            filter(Path.is_dir, places),
            key=lambda place: sum((place / name).exists() for name in described["holds"]),
        )

    def __exit__(self, *_: object) -> None:
        if not self.is_sweep:  # A mistake stopped the sweep before its first trial.
            self._remove_new(
                self.conf, self.code, self.journal, self.jobs, self.shared, self.lock.path
            )
        super().__exit__()


def _first_damaged_key(sweep: SweepRecord) -> str | None:
    """The key of the first value that is missing, of a wrong type, or refers to nothing."""
    if (key := first_misfit(sweep, SweepRecord)) is not None:
        return key
    trials, settings, best = sweep["trials"], sweep["settings"], sweep["best"]
    owners = {number: setting["number"] for setting in settings for number in setting["trials"]}
    holds = {
        "request": "request" in sweep,
        "workdir": "workdir" in sweep,
        "created": _is_time(sweep["created"]),
        "settings": all(each["number"] == n and each["trials"] for n, each in enumerate(settings)),
        "trials": all(each["number"] == n for n, each in enumerate(trials))
        and owners == {trial["number"]: trial["setting"] for trial in trials},
        "best": best is None or owners.get(best["trial"]) == best["setting"],
    }
    return next((key for key in holds if not holds[key]), None)


def secrets_in(sources: Sources) -> dict[str, str]:
    """Each key with a secret, and its file. The raw text is searched, as it is copied whole."""
    found = {}
    for path in sources.files_read().values():
        if not plugins.conf_folder_of(path):
            for key, value in _ASSIGNMENT.findall(path.read_text("utf-8", errors="replace")):
                if is_secret(key, value.strip("'\"")):
                    found[key] = str(path)
    return found


def digest_of(path: Path) -> str | None:
    """The file's SHA-256, or None if it can't be read."""
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return None


def _is_time(text: str) -> bool:
    try:
        return bool(datetime.fromisoformat(text))
    except ValueError:
        return False
