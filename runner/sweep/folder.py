"""A sweep's folder. Nothing here imports torch or Optuna."""

import os
import re
from pathlib import Path
from typing import Any

from runner.common.files import read_json
from runner.store.owned_folder import OwnedFolder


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

    def read(self) -> dict[str, Any]:
        """sweep.json, with every `dir` where the folder is now."""
        sweep = read_json(self.record)
        sweep["dir"] = str(self.path)
        for row in filter(None, (*sweep["trials"], sweep["best"])):
            row["dir"] = str(self.path / re.split(r"[/\\]", row["dir"])[-1])
        return sweep

    def describe_workdir(self, config_text: str) -> dict[str, Any]:
        """The working folder, with the files in it that the config seems to name."""
        here = Path.cwd()
        same_drive = here.drive == self.path.drive
        names = (path.name for path in here.iterdir() if f"'{path.stem}" in config_text)
        return {
            "path": str(here),
            "from_sweep": os.path.relpath(here, self.path) if same_drive else str(here),
            "holds": sorted(names)[:20],
        }

    def find_workdir(self, described: dict[str, Any]) -> Path:
        """Where relative paths and the user's modules are: moved along, as they were, or here."""
        places = [self.path / described["from_sweep"], Path(described["path"]), Path.cwd()]
        return max(
            filter(Path.is_dir, places),
            key=lambda place: sum((place / name).exists() for name in described["holds"]),
        )

    def _has_begun(self) -> bool:
        return self.is_sweep

    def __exit__(self, *_: object) -> None:
        if not self.is_sweep:  # A mistake stopped it before its first trial.
            self._take_back(self.conf, self.journal, self.jobs, self.lock.path)
        super().__exit__()
