"""A sweep's folder. Nothing here imports torch or Optuna."""

import os
import re
from pathlib import Path

from runner.common.files import read_json, writing
from runner.common.status import Status
from runner.common.yaml_files import BUILT_IN
from runner.config.sources import PRIMARY, Sources
from runner.store.owned_folder import OwnedFolder
from runner.store.sweep_records import SweepRecord, Workdir


class SweepFolder(OwnedFolder):
    kind = "sweep"

    def __init__(self, path: str | Path) -> None:
        super().__init__(path)
        self.journal = self.path / "optuna.journal"
        self.conf = self.path / ".conf"
        self.jobs = self.path / ".slurm"

    @property
    def is_sweep(self) -> bool:
        return self.record.is_file()

    def trial(self, number: int) -> Path:
        return self.path / f"{number:03}"

    def read(self) -> SweepRecord:
        """sweep.json, with every `dir` where the folder is now."""
        sweep = read_json(self.record, SweepRecord)
        sweep["dir"] = str(self.path)
        for trial in sweep["trials"]:
            trial["dir"] = str(self.path / re.split(r"[/\\]", trial["dir"])[-1])
            trial["status"] = Status(trial["status"])
        for setting in sweep["settings"]:
            setting["status"] = Status(setting["status"])
        if best := sweep["best"]:
            best["dir"] = sweep["trials"][best["trial"]]["dir"]
        return sweep

    def copy_config_files(self, sources: Sources) -> None:
        """Keep the user's files that have been read, as a folder that composes the same configs."""
        primary = sources.file(PRIMARY)
        contents = {} if primary and primary.entry else {self.conf / "config.yaml": b""}
        for name, path in sources.files_read().items():
            if not path.is_relative_to(BUILT_IN):
                name = name.removesuffix(path.suffix) + path.suffix if name != PRIMARY else ""
                contents[self.conf / (name or "config.yaml")] = path.read_bytes()
        with writing(self.conf):
            self.conf.mkdir(exist_ok=True)
        for path, content in contents.items():
            if not (path.is_file() and path.read_bytes() == content):
                with writing(path):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(content)

    def describe_workdir(self, config_text: str) -> Workdir:
        """The working folder, with the files in it that the config seems to name."""
        here = Path.cwd()
        same_drive = here.drive == self.path.drive
        names = (path.name for path in here.iterdir() if f"'{path.stem}" in config_text)
        return {
            "path": str(here),
            "from_sweep": os.path.relpath(here, self.path) if same_drive else str(here),
            "holds": sorted(names)[:20],
        }

    def find_workdir(self, described: Workdir) -> Path:
        """The working folder may have moved with the sweep, be where it was, or be this one."""
        places = [self.path / described["from_sweep"], Path(described["path"]), Path.cwd()]
        return max(
            filter(Path.is_dir, places),
            key=lambda place: sum((place / name).exists() for name in described["holds"]),
        )

    def _has_begun(self) -> bool:
        return self.is_sweep

    def __exit__(self, *_: object) -> None:
        if not self.is_sweep:  # A mistake stopped it before its first trial.
            self._remove_new(self.conf, self.journal, self.jobs, self.lock.path)
        super().__exit__()
